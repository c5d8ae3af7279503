"""Where imports come from: a file, a folder or the Hugging Face hub."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.core.progress import printable
from kernelloop.data.config import Import
from kernelloop.data.importers.convert import convert
from kernelloop.data.importers.formats import TASK_COLUMNS, Answer, Fields, format_of, read_row
from kernelloop.data.importers.runs import RunAnswer, read_run, run_folder
from kernelloop.data.records import TaskRow
from kernelloop.data.tables import Rejects, missing_columns, read_table
from kernelloop.tasks import MAX_SOURCE_BYTES, Task
from kernelloop.tasks.suite import natural

UNKNOWN = "unknown"
_TABLES = (".parquet", ".arrow", ".jsonl", ".ndjson")
"""Data sets often hold the same rows in several forms, so only the first form that is present is read."""


class Imported(NamedTuple):
    """An imported task, the turns of one conversation about it, and the name of their data set."""

    task: TaskRow
    answers: list[Answer]
    dataset: str
    attempts: Sequence[RunAnswer] = ()
    """A run's answers, each of which stands alone."""


class _Source(NamedTuple):
    """The files of one import, and the names that their tasks are credited under."""

    root: Path
    files: list[Path]
    label: str
    provenance: str


def read_import(spec: Import, rejects: Rejects) -> Iterator[Imported]:
    """A task's name ends in a hash of its text, so the rows that answer one task name it alike."""
    if run := imported_run(spec):
        yield from _read_run(spec, run, rejects)
        return
    source = _find(spec)
    stated = spec.licence or _card_licence(source.root)
    rows = (fields for file in source.files for fields in _read(file, source.root, rejects))
    count = 0
    for fields in itertools.islice(rows, spec.limit):
        answers = fields.answers if spec.answers else []
        text, codes = convert(fields.task, fields.entry, [answer.code for answer in answers])
        both = fields.licence and stated and fields.licence.lower() != stated.lower()
        row = TaskRow(
            name=printable(f"{source.label}/{fields.name[:80] or 'task'}-{Task('', text).digest[:10]}"),
            source=text,
            group=printable(fields.group or source.label),
            provenance=_clean(source.provenance + (f" ({fields.repository})" if fields.repository else "")),
            licence=_clean(f"{fields.licence}; data set: {stated}" if both else fields.licence or stated or UNKNOWN),
            split="train",
            program="",
            operators=0,
        )
        turns = [
            Answer(_clean(a.reasoning), code, _clean(a.said_before)) for a, code in zip(answers, codes, strict=True)
        ]
        yield Imported(row, turns, source.provenance.partition("@")[0])
        count += 1
    rejects.save()
    if not count:
        raise UserError(f"{spec.path} holds no tasks")


def imported_run(spec: Import) -> Path | None:
    """The folder of the GRPO run or evaluation that `spec` names, if it names one."""
    path = Path(spec.path).expanduser()
    return run_folder(path) if path.is_dir() and not spec.files else None


def _read_run(spec: Import, run: Path, rejects: Rejects) -> Iterator[Imported]:
    label, found = run.resolve().name, [*itertools.islice(read_run(run, spec.tasks, rejects), spec.limit)]
    rejects.save()
    if not found:
        raise UserError(f"{run} holds no answers")
    for task, attempts in found:
        row = TaskRow(
            name=printable(f"{label}/{task.name[:80]}-{task.task.digest[:10]}"),
            source=task.source,
            group=task.group or label,
            provenance=_clean(f"the run {label}"),
            licence=spec.licence or task.licence or UNKNOWN,
            split="train",
            program="",
            operators=0,
            from_run=True,
        )
        yield Imported(row, [], label, attempts if spec.answers else ())


def _clean(text: str) -> str:
    return text.encode(errors="replace").decode()


def _find(spec: Import) -> _Source:
    path = Path(spec.path).expanduser()
    path = path if path.exists() else Path(spec.path.replace("\\", "/"))
    if path.is_file():
        return _Source(path, [path], path.stem, path.name)
    if path.is_dir():
        label = path.resolve().name
        source = _Source(path, _files(path, spec.files, (".py", *_TABLES)), label, label)
    else:
        name = spec.path.removeprefix("hf:")
        a_file = path.suffix.lower() in (".py", ".json", *_TABLES) or path.parent.is_dir()
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or (a_file and name == spec.path):
            raise UserError(f"no file or folder {spec.path}; a data set on the hub is named hf:OWNER/NAME")
        root = _download(name, spec.files)
        source = _Source(root, _files(root, spec.files, _TABLES), name.partition("/")[2], f"{name}@{root.name[:12]}")
    if not source.files:
        raise UserError(f"{spec.path} has no {spec.files or 'Python, JSON Lines, Parquet or Arrow'} files")
    return source


def _files(root: Path, pattern: str | None, suffixes: tuple[str, ...]) -> list[Path]:
    try:
        found = [file for file in root.glob(pattern or "**/*") if file.is_file()]
    except (ValueError, NotImplementedError):
        raise UserError(f"files: expected a pattern within {root}, such as data/*.parquet") from None
    found = [file for file in found if not any(p.startswith((".", "__")) for p in file.relative_to(root).parts)]
    if not pattern:
        found = next((files for s in suffixes if (files := [f for f in found if f.suffix.lower() == s])), [])
    return sorted(found, key=lambda file: natural(str(file)))


def _download(name: str, pattern: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        for wanted in [pattern] if pattern else [f"*{suffix}" for suffix in _TABLES]:
            root = Path(snapshot_download(name, repo_type="dataset", allow_patterns=["README.md", wanted]))
            if _files(root, pattern, _TABLES):
                break
    except Exception as error:  # The hub's client has many kinds of error, and the remedy is the same.
        raise UserError(
            f"{name} is no file or folder, and cannot be downloaded from the hub ({type(error).__name__}): "
            "fetch its files, and give their folder"
        ) from None
    return root


def _card_licence(root: Path) -> str:
    if not (card := root / "README.md").is_file() or not (head := re.match(r"(?s)---\n(.*?)\n---", read_text(card))):
        return ""
    try:
        fields = yaml.safe_load(head[1])
        licence = fields.get("license_name") or fields.get("license") or ""
    except (yaml.YAMLError, AttributeError, ValueError, RecursionError):
        return ""
    return ", ".join(name for name in (licence if isinstance(licence, list) else [licence]) if isinstance(name, str))


def _read(file: Path, root: Path, rejects: Rejects) -> Iterator[Fields]:
    if file.suffix.lower() == ".py":
        text = read_text(file, MAX_SOURCE_BYTES)
        spdx = re.search(r"SPDX-License-Identifier:[ \t]*(\S.*)", text)
        inside = file.relative_to(root).as_posix() if root.is_dir() else ""
        yield Fields(text, "", file.stem, "", spdx[1].strip() if spdx else "", inside, [])
        return
    columns, known = dict[str, None](), False
    for number, row in read_table(file, rejects):
        try:
            if (form := format_of(row)) is None:
                columns |= dict.fromkeys(row)
                raise ValueError(f"expected {TASK_COLUMNS}")
            known, fields = True, read_row(row, form)
        except ValueError as error:
            rejects.add(file, number, str(error))
        else:
            yield fields
    if not known and {"task", "verdict"} <= columns.keys():
        raise UserError(f"{file} is a run's file, which only names its tasks: import the run's own folder")
    if columns and not known:
        raise missing_columns(file, f"with tasks ({TASK_COLUMNS})", columns)
