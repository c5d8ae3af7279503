"""Rows in JSON Lines, Parquet or Arrow files of any size. A malformed row costs that row only."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelloop.core.errors import UserError
from kernelloop.core.files import json_lines, parse_row, read_lines, replacing, write_atomic
from kernelloop.core.progress import say

Values = dict[str, Any]

BATCH = 1024
SHOWN = 20
_AS_JSON = b"kernelloop.json_columns"


class Rejects:
    """Malformed rows: each is reported once, and copied to `path` by `save`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._problems: dict[Path, dict[int, str]] = {}
        self._unsaved: list[tuple[Path, int]] = []

    def __len__(self) -> int:
        return sum(map(len, self._problems.values()))

    def add(self, file: Path, number: int, problem: str) -> None:
        if number not in (known := self._problems.setdefault(file, {})):
            known[number] = problem
            self._unsaved.append((file, number))

    def first(self, file: Path) -> str:
        return next((f"{place(file, number)}: {why}" for number, why in self._problems.get(file, {}).items()), "")

    def save(self, append: bool = True) -> None:
        """Call it before the files change. With `append`, rows that earlier runs set aside stay."""
        unsaved, self._unsaved = self._unsaved, []
        for file, number in unsaved[:SHOWN]:
            say(f"{place(file, number)}: {self._problems[file][number]}")
        if unsaved:
            earlier = dict.fromkeys(line for _, line in read_lines(self.path)) if append and self.path.exists() else {}
            write_atomic(
                self.path, itertools.chain(earlier, (row for row in self._rows(unsaved) if row not in earlier))
            )
            say(f"Set aside {len(unsaved):,} malformed {'row' if len(unsaved) == 1 else 'rows'} in {self.path}")

    def _rows(self, places: list[tuple[Path, int]]) -> Iterator[str]:
        for file in dict.fromkeys(file for file, _ in places):
            numbers = {number for other, number in places if other == file}
            for number, row in _numbered(file):
                if number in numbers:
                    text = row.rstrip("\n") if isinstance(row, str) else json.dumps(row, default=str)
                    problem = self._problems[file][number]
                    yield as_line({"version": 1, "file": file.name, "line": number, "problem": problem, "text": text})


def place(file: Path, number: int) -> str:
    return f"{file}, {'row' if _kind(file) else 'line'} {number}"


def read_table(path: Path, rejects: Rejects, only: Collection[int] | None = None) -> Iterator[tuple[int, Values]]:
    """Rows with their line or row numbers; `only` those numbers, if given. The content tells the format."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a file")
    for number, line in _numbered(path):
        if only is None or number in only:
            row = parse_row(line) if isinstance(line, str) else line
            if not isinstance(row, str):
                yield number, row
            else:
                torn = isinstance(line, str) and not line.endswith("\n") and line.startswith("{")
                rejects.add(path, number, "the last line is cut short" if torn else row)


def write_table(path: Path, rows: Callable[[], Iterable[Values]]) -> None:
    """Atomically, as Parquet if the name ends so, and else as JSON Lines. For Parquet, `rows` is called twice."""
    if path.suffix.lower() != ".parquet":
        write_atomic(path, map(as_line, rows()))
        return
    arrow = _arrow(path)
    types = _types(arrow, rows())
    as_json = [name for name, kind in types.items() if kind is None]
    fields = [(name, arrow.string() if kind is None else kind) for name, kind in types.items()]
    schema = arrow.schema(fields, {_AS_JSON: json.dumps(as_json)})
    with replacing(path) as draft, arrow.parquet.ParquetWriter(draft, schema, compression="zstd") as writer:
        for batch in _batches(rows()):
            batch = [row | {n: json.dumps(row[n], default=str) for n in as_json if n in row} for row in batch]
            writer.write_table(arrow.Table.from_pylist(batch, schema))


def as_line(row: Values) -> str:
    return json.dumps(row, default=str) + "\n"


def missing_columns(path: Path, wanted: str, found: Iterable[str]) -> UserError:
    names = [name if name.isidentifier() else repr(name[:40]) for name in itertools.islice(found, 40)]
    return UserError(f"{path} has no column {wanted}; the columns found are {', '.join(names) or 'none'}")


def _numbered(path: Path) -> Iterator[tuple[int, Values | str]]:
    return enumerate(_columnar(path), 1) if _kind(path) else json_lines(path)


def _kind(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return {b"PAR1": "parquet", b"\xff\xff\xff\xff": "stream", b"ARRO": "arrow"}.get(file.read(4))
    except OSError:
        return None  # Reading it as text says why.


def _arrow(path: Path) -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} needs pyarrow: pip install 'kernelloop[train]'") from None
    return pyarrow


def _columnar(path: Path) -> Iterator[Values]:
    arrow, kind = _arrow(path), _kind(path)
    try:
        if kind == "parquet":
            # Unbuffered, a whole row group is read at once, and other tools write a million rows to a group.
            file = arrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            schema, batches = file.schema_arrow, file.iter_batches(BATCH, use_threads=False)
        else:
            table = (arrow.ipc.open_stream if kind == "stream" else arrow.ipc.open_file)(arrow.memory_map(str(path)))
            schema, batches = table.schema, table.read_all().to_batches(BATCH)
        as_json = json.loads((schema.metadata or {}).get(_AS_JSON, "[]"))
        for batch in batches:
            for row in batch.to_pylist():
                yield row | {name: json.loads(row[name]) for name in as_json if isinstance(row.get(name), str)}
    except (OSError, ValueError, arrow.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _batches(rows: Iterable[Values]) -> Iterator[list[Values]]:
    rows = iter(rows)
    return iter(lambda: list(itertools.islice(rows, BATCH)), [])


def _types(arrow: ModuleType, rows: Iterable[Values]) -> dict[str, Any]:
    """Each column's type. None for one that is stored as JSON text: mappings, and values of no one type."""
    types: dict[str, Any] = {}
    for batch in _batches(rows):
        for name in dict.fromkeys(name for row in batch for name in row):
            if (before := types.setdefault(name, arrow.null())) is None:
                continue
            try:
                schemas = [arrow.schema([(name, k)]) for k in (before, arrow.array([r.get(name) for r in batch]).type)]
                kind = arrow.unify_schemas(schemas, promote_options="permissive").field(0).type
                types[name] = None if arrow.types.is_struct(kind) or "struct<>" in str(kind) else kind
            except (arrow.ArrowException, ValueError, OverflowError):
                types[name] = None
    return types
