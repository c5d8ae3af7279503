"""A curation's folder. Stages append to JSON Lines; Parquet is unpacked before they run, and packed after."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.files import UTF16_MARKS, json_lines, read_lines, write_atomic
from kernelloop.core.journal import Journal
from kernelloop.data import records
from kernelloop.data.records import StageRow, TaskRow
from kernelloop.data.tables import Rejects, Values, missing_columns, read_table, write_table

R = TypeVar("R", bound=StageRow)

TABLES = (records.TASKS, records.DROPPED, records.ADMISSIONS, records.SAMPLES, records.JUDGED, records.SELECTED)


def has(folder: Path, name: str) -> bool:
    return (folder / name).exists() or (folder / name).with_suffix(".parquet").exists()


class Folder:
    """Reads and writes the stages' files, and sets their malformed rows aside."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rejects = Rejects(path / "rejected.jsonl")

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def rows(self, name: str, kind: type[R]) -> Iterator[R]:
        """The sound rows of a stage's file so far."""
        if not (self / name).exists():
            return
        columns, sound = dict[str, None](), False
        for number, values in read_table(self / name, self.rejects):
            try:
                row = kind.model_validate(values)
            except ValidationError as error:
                self.rejects.add(self / name, number, explain(error))
                columns |= dict.fromkeys(values)
            else:
                sound = True
                yield row
        missing = [key for key, field in kind.model_fields.items() if field.is_required() and key not in columns]
        if columns and missing and not sound:
            raise missing_columns(self / name, ", ".join(missing), columns)
        self.rejects.save()

    def tasks(self) -> dict[str, TaskRow]:
        return {row.name: row for row in self.rows(records.TASKS, TaskRow)}

    def values(self, file: Path) -> Iterator[Values]:
        """Rows as they are, users' own columns included. Parquet has a null wherever a row had no such key."""
        for _, row in read_table(file, self.rejects):
            yield row if file.suffix == ".jsonl" else {key: value for key, value in row.items() if value is not None}
        self.rejects.save()


@contextmanager
def opened(path: Path, parquet: bool) -> Iterator[Folder]:
    """For one run at a time. If both forms of a file exist, the JSON Lines one is the newer."""
    with Journal(path / records.LOCK):
        folder = Folder(path)
        pairs = [(path / name, (path / name).with_suffix(".parquet")) for name in TABLES]
        for lines, packed in pairs:
            if lines.is_file():
                _make_appendable(lines)
            elif packed.exists():
                write_table(lines, partial(_unpacked, folder, packed))
        yield folder
        for lines, packed in pairs:
            if parquet and lines.exists():
                write_table(packed, partial(folder.values, lines))
                lines.unlink()


def curated_rows(path: Path) -> list[TaskRow]:
    """The tasks of the curation in `path`, in either format. Its files stay as they are."""
    if not has(path, records.TASKS):
        raise UserError(f"{path} has no {records.TASKS}, which the stages that are left need")
    name = records.TASKS if (path / records.TASKS).exists() else Path(records.TASKS).with_suffix(".parquet").name
    return [*Folder(path).rows(name, TaskRow)]


def _unpacked(folder: Folder, packed: Path) -> Iterator[Values]:
    """A missing speedup is a value of its own, which selection asks for."""
    timed = packed.with_suffix(".jsonl").name in (records.JUDGED, records.SELECTED)
    return ({"speedup": None} | row if timed else row for row in folder.values(packed))


def _make_appendable(path: Path) -> None:
    """PowerShell saves UTF-16, to which a journal cannot add. And a journal would take a JSON array for a torn row."""
    next(json_lines(path), None)
    with path.open("rb") as file:
        if file.read(2) in UTF16_MARKS:
            write_atomic(path, (line for _, line in read_lines(path)))
