"""The first pairs of a stream's blocks, drawn before training, since a GPU outruns the cores beside it."""

import gc
import hashlib
import lzma
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from kernelloop.core.errors import cannot
from kernelloop.core.files import replacing
from kernelloop.core.processes import end_with_parent
from kernelloop.core.progress import say, track
from kernelloop.core.record import Record
from kernelloop.data.stream import BLOCK, PairStream
from kernelloop.sft.samples import TrainingPair

AHEAD = "ahead"


class _Block(Record):
    """The start of a block, as its file holds it."""

    version: Literal[1] = 1
    next: int
    """The index of the draw that follows."""
    pairs: list[TrainingPair]


class StoredStream:
    """The same pairs as a stream, read from a stage's folder as far as they were drawn ahead."""

    def __init__(self, stream: PairStream, folder: Path) -> None:
        name = hashlib.sha256(stream.origin.encode()).hexdigest()[:16]
        self._stream, self._folder = stream, folder / AHEAD / name

    def block(self, number: int) -> Iterator[TrainingPair]:
        """It never ends: take as many as you need."""
        start = number * BLOCK
        if (path := self._path(number)).exists():
            with cannot(f"read {path} (delete it, and it is drawn again)", lzma.LZMAError, ValidationError):
                stored = _Block.model_validate_json(lzma.decompress(path.read_bytes()))
            yield from stored.pairs
            start = stored.next
        for _, pair in self._stream.draws(start):
            yield TrainingPair(pair.prompt, pair.reply)

    def draw_ahead(self, blocks: range, pairs: int) -> None:
        """Store the first `pairs` of each of these blocks that has none yet, on all cores."""
        for folder in self._stale():
            shutil.rmtree(folder)
        if not (missing := [number for number in blocks if not self._path(number).exists()]):
            return
        others, cores = {*active_children()}, min(len(os.sched_getaffinity(0)), len(missing))
        with ProcessPoolExecutor(cores, get_context("fork"), settle_worker) as pool:
            try:
                stored = [pool.submit(self._store, number, pairs) for number in missing]
                for block in track(stored, "Drawing blocks ahead", len(blocks), len(blocks) - len(missing)):
                    block.result()
            finally:  # After a stop, the pool would wait for every block.
                for worker in {*active_children()} - others:
                    worker.kill()

    def say_what_is_stored(self) -> None:
        if count := len([*self._folder.glob("*.json.xz")]):
            say(f"{count:,} blocks have pairs that were drawn ahead")
        elif self._stale():
            say("warning: what was drawn ahead is of other settings, another compiler or another GPU, and is not used")

    def _store(self, number: int, pairs: int) -> None:
        """Up to the end of a draw, since one task may give several pairs."""
        kept, last = list[TrainingPair](), None
        for index, pair in self._stream.draws(number * BLOCK):
            if len(kept) >= pairs and index != last:
                break
            kept.append(TrainingPair(pair.prompt, pair.reply))
            last = index
        with replacing(self._path(number)) as draft:
            draft.write_bytes(lzma.compress(_Block(next=index, pairs=kept).model_dump_json().encode()))

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06}.json.xz"

    def _stale(self) -> list[Path]:
        return [folder for folder in self._folder.parent.glob("*/") if folder != self._folder]


def settle_worker() -> None:
    """Fit a forked process for drawing."""
    end_with_parent()
    os.setpgrp()  # A SIGTERM to the job's group leaves it to serve the trainer's last step.
    os.nice(5)  # The trainer's own threads feed the GPU, so they go first.
    gc.freeze()  # Going over the libraries' objects again and again takes a tenth of the time.
