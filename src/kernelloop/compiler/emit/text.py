"""Names, numbers and calls as Python's text."""

import builtins
import itertools
import keyword
import math
import re
import struct
from collections.abc import Iterable, Sequence

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.spelling import spelled
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.graph.types import weight_path

WIDTH = 120
RESERVED = frozenset({*keyword.kwlist, *dir(builtins), "tl", "torch", "nn", "triton", "libdevice", "self"})
NOUNS = {"sum": "total", "max": "largest", "min": "smallest", "abs": "magnitude", "pow": "power", "round": "rounded"}
NOUNS |= {"add": "added", "sub": "difference", "mul": "scaled", "div": "ratio", "slice": "piece", "any": "found"}


class Names:
    """Hands out names, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*RESERVED, *taken}

    def new(self, wanted: str) -> str:
        wanted = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_") or "value"
        wanted = f"layer{wanted}" if wanted[0].isdigit() else NOUNS.get(wanted, wanted)
        name, number = wanted, 1
        while name in self.taken:
            number += 1
            name = f"{wanted}_{number}" if wanted[-1].isdigit() else f"{wanted}{number}"
        self.taken.add(name)
        return name


def noun(tensor: Tensor) -> str:
    """What to call a tensor. An input is named by whoever knows `forward`'s parameters."""
    op = tensor.op
    if isinstance(op, ops.Source):
        return tensor.label or weight_path(op.name).rpartition(".")[2]
    if tensor.label or not tensor.args:
        return NOUNS.get(tensor.label, tensor.label) or "value"
    if isinstance(op, ops.Reduce | ops.Scan):
        return NOUNS.get(op.kind, op.kind)
    return noun(tensor.args[0]) if _passes_on(tensor) else "value"


def _passes_on(tensor: Tensor) -> bool:
    moves = isinstance(tensor.op, ops.Copy | ops.HostView | ops.Reindex | ops.Pad)
    return moves or tensor.function in ("convert", "round")


def number(value: ops.Number) -> str:
    """A float with no more digits than float32 holds."""
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    if abs(value) > 1e38:
        return repr(value)
    single = struct.pack("f", value)
    shortened = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return repr(next((short for short in shortened if struct.pack("f", short) == single), value))


def listed(sizes: Iterable[int]) -> list[str]:
    return [spelled(size).text for size in sizes]


def as_tuple(sizes: Sequence[int]) -> str:
    return f"({', '.join(listed(sizes))}{',' if len(sizes) == 1 else ''})"


def called(head: str, arguments: Sequence[str], indent: int, tail: str = "") -> list[str]:
    """`head(arguments)tail`, on as few lines as the width allows."""
    joined = ", ".join(arguments)
    if indent + len(head) + len(joined) + len(tail) + 2 <= WIDTH:
        return [f"{head}({joined}){tail}"]
    if indent + 4 + len(joined) <= WIDTH:
        return [f"{head}(", f"    {joined}", f"){tail}"]
    lines = (line for argument in arguments for line in _broken(f"{argument},", WIDTH - indent - 4))
    return [f"{head}(", *indented(lines), f"){tail}"]


def _broken(text: str, width: int) -> list[str]:
    """A sum that is too long, with a line for each term."""
    if len(text) <= width:
        return [text]
    pluses = (found.start() for found in re.finditer(r" \+ ", text))
    cuts = [0, *(at + 1 for at in pluses if text.count("(", 0, at) == text.count(")", 0, at)), len(text)]
    return [text[start:end].rstrip() for start, end in itertools.pairwise(cuts)]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def triton_type(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"
