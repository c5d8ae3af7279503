"""Markdown for cards. Names come from strangers' data, and must not become markup."""

import re
from collections.abc import Iterable, Sequence

from kernelloop.core.progress import printable


def plain(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable(text).split()))


def table(head: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ([f"{cell:,}" if isinstance(cell, int) else plain(str(cell)) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *lines])
