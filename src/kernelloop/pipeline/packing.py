"""A stopped run as a few small files, from which it continues on another machine.

They are one `tar.xz` in parts. It holds all of the run's records and data, and of its weights only those that the next
step needs, in 16 bits and with no optimiser.
"""

import io
import json
import lzma
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from kernelloop.core.errors import UserError, cannot
from kernelloop.core.journal import Journal
from kernelloop.core.progress import say
from kernelloop.pipeline.recipe import Recipe
from kernelloop.pipeline.stages import TrainingStage, is_recorded, training_stages
from kernelloop.policy.checkpoint import ADAPTER
from kernelloop.training import output

PART, PART_BYTES = "run.tar.xz.", 15 << 20
RECORD_FILTER = {"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 1 << 26}
"""Quick, and with a window that spans a curation's files, which hold the same answers."""
WEIGHT_FILTER = {"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 1 << 12, "lc": 0, "lp": 1, "pb": 1}
"""For 16-bit words that never repeat. Searching a wide window for them takes four times as long, and finds nothing."""
_END = bytes(2 * tarfile.BLOCKSIZE)
_OPTIMISER = ("optimizer.pt", "scheduler.pt", "scaler.pt")


def check_target(target: Path, folder: Path) -> None:
    """Refuse to replace anything but an earlier pack."""
    if target.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"--pack: {target} is inside the run's folder: choose a folder beside it")
    if target.exists() and (not target.is_dir() or {*target.iterdir()} - {*_parts(target)}):
        raise UserError(f"--pack: {target} holds something other than a packed run: choose a new or empty folder")


@contextmanager
def packed_afterwards(recipe: Recipe, folder: Path, target: Path) -> Iterator[None]:
    """Pack the run when the block ends, after a failure too. A recipe that the folder refused replaces no pack."""

    def write() -> None:
        say(f"Packed the run into {target}: {pack(recipe, folder, target) / 2**20:.1f} MiB")

    import_module("safetensors.torch")  # A stop may interrupt the block's import of torch, which cannot be repeated.
    try:
        yield
    except Exception:
        if is_recorded(recipe, folder):
            write()
        raise
    write()


def pack(recipe: Recipe, folder: Path, target: Path) -> int:
    """Write the run in `folder` to the folder `target`, and return its size in bytes. The run stays as it is."""
    check_target(target, folder)
    with Journal(folder / output.RUN_RECIPE), cannot(f"write {target}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            whole, draft = Path(scratch, "whole"), Path(scratch, "new")
            with whole.open("wb") as raw:
                _write_archive(_contents(recipe, folder), folder, raw)
            draft.mkdir()
            with whole.open("rb") as packed:
                for number, part in enumerate(iter(lambda: packed.read(PART_BYTES), b"")):
                    (draft / f"{PART}{number:04}").write_bytes(part)
            if target.exists():
                target.rename(Path(scratch, "old"))
            draft.rename(target)
            return whole.stat().st_size


def unpack(source: Path, folder: Path) -> bool:
    """Make `folder` the run that is packed in `source`. False, with nothing done, if it holds a run already."""
    if (folder / output.RUN_RECIPE).exists():
        return False
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--unpack: {folder} is there already, and holds no run: choose a new or empty output")
    if not (parts := _parts(source)):
        raise UserError(f"--unpack: {source} holds no files named {PART}*")
    with cannot(f"unpack {source}, which needs every part of one pack", lzma.LZMAError, tarfile.TarError, EOFError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            whole, draft = Path(scratch, "whole"), Path(scratch, "run")
            with whole.open("wb") as joined:
                for part in parts:
                    joined.write(part.read_bytes())
            with lzma.open(whole) as file, tarfile.open(fileobj=file, mode="r|") as archive:
                archive.extractall(draft, filter="data")
                shutil.copyfileobj(file, io.BytesIO())  # The checksum comes last.
                if file.tell() < archive.offset + len(_END):  # Neither library minds a loss of whole streams.
                    raise EOFError("it ends early")
            draft.replace(folder)
    return True


def _write_archive(contents: Iterable[tuple[Path, bytes]], folder: Path, raw: BinaryIO) -> None:
    """One tar file as several xz streams, which every reader joins, so that dense files have a filter of their own."""
    for dense, files in groupby(contents, lambda file: file[0].suffix in (".safetensors", ".xz")):
        with lzma.open(raw, "wb", filters=[WEIGHT_FILTER if dense else RECORD_FILTER]) as stream:
            for path, data in files:
                member = tarfile.TarInfo(path.relative_to(folder).as_posix())
                member.size, member.mtime = len(data), path.stat().st_mtime if path.exists() else 0
                stream.writelines([member.tobuf(), data, bytes(-len(data) % tarfile.BLOCKSIZE)])
    raw.write(lzma.compress(_END))


def _parts(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{PART}[0-9]*"))


def _contents(recipe: Recipe, folder: Path) -> Iterator[tuple[Path, bytes]]:
    chain = [each for each in training_stages(recipe, folder) if output.has_progress(each.folder)]
    needed, left_out = _needed(chain), {folder / "eval" / "base"}
    for each in training_stages(recipe, folder):
        left_out |= {each.folder / name for name in ("base", output.RESUME, output.BEST, output.KEPT)}
        left_out |= {*output.checkpoints(each.folder)}
    left_out -= needed
    for place, folders, names in os.walk(folder):
        here = Path(place)
        folders[:] = sorted(name for name in folders if here / name not in left_out and not name.startswith("."))
        for name in sorted(names):
            if name.endswith(".safetensors"):
                if here in needed:
                    yield here / name, _halved(here / name)
            elif name not in (*_OPTIMISER, output.PACKED) and not name.startswith("."):
                yield here / name, (here / name).read_bytes()
    for each in chain:
        record, kept = each.folder / output.PACKED, not needed.isdisjoint([each.folder, _latest(each.folder)])
        row = output.Packed(step=output.reached(each.folder).step, weights="16-bit" if kept else "left out")
        rows = dict.fromkeys([*output.packings(each.folder), row])
        yield record, "".join(json.dumps(row.model_dump()) + "\n" for row in rows).encode()


def _needed(chain: Sequence[TrainingStage]) -> set[Path]:
    """The folders whose weights stay: the latest, and those under an adapter or behind a KL term."""
    if not chain:
        return set()
    latest, last = _latest(chain[-1].folder), chain[-1]
    if (latest / ADAPTER).exists() or (latest != last.folder and last.config.options.get("beta")):
        return {_latest(each.folder) for each in chain}
    return {latest}


def _latest(folder: Path) -> Path:
    return folder if output.read_summary(folder) else output.last_checkpoint(folder) or folder


def _halved(path: Path) -> bytes:
    """A file of weights with float16 for float32, but for a tensor that is out of its range."""
    import torch
    from safetensors.torch import load_file, save

    tensors = load_file(path)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float32 and (half := tensor.half()).isfinite().all():
            tensors[name] = half
    return save(tensors, metadata={"format": "pt"})
