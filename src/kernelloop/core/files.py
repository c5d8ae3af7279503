"""Reading files as people save them, and writing files so that a kill leaves them whole."""

import codecs
import io
import itertools
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kernelloop.core.errors import UserError, cannot

MAX_LINE = 256 << 20
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: str | Path, limit: int = 256 << 20) -> str:
    """UTF-8, marked UTF-16 or Windows-1252 text of at most `limit` bytes, with Unix line ends."""
    with cannot(f"read {path}", ValueError), Path(path).open("rb") as file:
        raw = file.read(limit + 1)
    if len(raw) > limit:
        raise UserError(f"{path} is larger than the limit of {limit:,} bytes")
    marked = raw.startswith(UTF16_MARKS)
    for encoding in ["utf-16"] if marked else ["utf-8-sig", "cp1252"]:
        try:
            return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise UserError(f"{path} is not text: save it as UTF-8")


def read_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, decoded as by `read_text`. The file may be of any size."""
    with cannot(f"read {path}", ValueError), Path(path).open("rb") as raw:
        marked = raw.peek(2).startswith(UTF16_MARKS)
        file = io.TextIOWrapper(raw, *(("utf-16", "replace") if marked else ("utf-8", "surrogateescape")))
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise UserError(f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters")
            if not line.isascii():
                line = _decoded(line).removeprefix("\ufeff")  # Files that were joined have a mark each.
            if line and not line.isspace():
                yield number, line


def _decoded(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        return line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    return line


def json_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """As `read_lines`, but a file that is one JSON array or one object over many lines is refused as such."""
    lines = read_lines(path)
    head = list(itertools.islice(lines, 2))
    first = head[0][1].strip() if head else ""
    # A whole array that other lines follow is only a malformed row, and so is a title in brackets.
    opens_array = re.fullmatch(r"\[\s*(\{.*|\])?", first, re.DOTALL) and (len(head) == 1 or not first.endswith("]"))
    if opens_array or first == "{":
        kind, remedy = ("a JSON array", ".[]") if opens_array else ("JSON with an object over several lines", ".")
        raise UserError(f"{path} is {kind}, not JSON Lines: put one object on each line, as `jq -c '{remedy}'` does")
    yield from head
    yield from lines


def parse_row(line: str | bytes) -> dict[str, Any] | str:
    """The JSON object on a line, or why there is none."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        return f"not JSON ({getattr(error, 'msg', error)})"
    if isinstance(row, dict):
        return row
    return "expected one JSON object a line" + (", not a JSON array" if isinstance(row, list) else "")


def read_jsonl(path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row of a JSON Lines file with its line number. Blank lines are passed over."""
    for number, line in json_lines(path):
        if isinstance(row := parse_row(line), str):
            raise UserError(f"{path}, line {number}: {row}")
        yield number, row


def write_atomic(path: str | Path, parts: str | Iterable[str]) -> None:
    """Replace `path` in one step: a reader sees the old text or the new, never a part."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines([parts] if isinstance(parts, str) else parts)


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A name to write under, which becomes `path` if the block ends well."""
    path = Path(path)
    draft = path.parent / f".{path.name}.{secrets.token_hex(4)}.tmp"
    try:
        with cannot(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
