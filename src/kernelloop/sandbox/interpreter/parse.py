"""Reads the text of Triton's IR (TTIR) into blocks of ops."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)")
STRING = re.compile(r'"[^"]*"')
VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
TYPE = re.compile(r"(?<![\w%])((?:\d+x)*)(?:!tt\.ptr<(\w+)[^>]*>|[su]?(i\d+|bf16|f\d+\w*)\b)")
OP = re.compile(r'(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
HINT = re.compile(r"tt\.(divisibility|contiguity|constancy) = dense<([^>]*)> : tensor<(\d+)x")
DEPENDENT_LAUNCH = re.compile(r'tt\.elementwise_inline_asm "griddepcontrol\.(wait|launch_dependents)dummy0".*-> i32')
"""Triton's `gdc_wait` and its partner, as `parse` leaves their text. Here a launch ends before the next begins."""
ACCESSES = {
    **dict.fromkeys(["tt.load", "tt.descriptor_load"], "load"),
    **dict.fromkeys(["tt.store", "tt.descriptor_store"], "store"),
    **dict.fromkeys(["tt.atomic_cas", "tt.atomic_rmw", "tt.descriptor_reduce"], "atomic"),
}


class Beyond(Exception):
    """The kernel needs something that this interpreter lacks."""


class Type(NamedTuple):
    """A scalar or a tensor, of numbers or of pointers to them."""

    shape: tuple[int, ...]
    element: str
    pointer: bool


@dataclass(eq=False)
class Op:
    """One operation of the IR, with the answer's line that it came from."""

    name: str
    results: list[str]
    operands: list[str]
    text: str
    """All that follows the name: attributes are read from here."""
    types: list[Type]
    line: int
    regions: list["Region"] = field(default_factory=list)
    hints: dict[str, list[int]] = field(default_factory=dict)
    """What the answer promises of the result, with a number for each axis."""
    in_while: bool = False

    def attribute(self, name: str, default: str = "") -> str:
        found = re.search(rf'\b{name} = "?([\w-]+)', self.text)
        return found[1] if found else default

    @property
    def word(self) -> str:
        """The keyword that some ops begin with: a predicate, an axis or an operation."""
        return self.text.split()[0].rstrip(",")

    @property
    def semantics(self) -> str:
        """How an atomic orders memory for other programs. One whose scope is its own program does not."""
        found = re.search(r"\b(acquire|release|acq_rel), (gpu|sys),", self.text)
        return found[1] if found else "relaxed"


@dataclass
class Block:
    """Ops that run one after another."""

    arguments: list[str]
    ops: list[Op] = field(default_factory=list)


Region = dict[str, Block]
"""Blocks by label; the first is the entry."""


@dataclass
class Module:
    """A kernel, and the functions that it calls."""

    entry: Op
    functions: dict[str, Op]
    ops: list[Op]
    used: set[str]
    """Every value that some op reads."""
    largest: int
    """Elements in the largest tensor."""
    waits: bool
    """Whether a program may wait for another."""

    def reads(self, op: Op) -> bool:
        """Whether anything uses the op's result."""
        return not self.used.isdisjoint(op.results)


def parse(text: str) -> Module:
    lines = _answer_lines(text)
    top = Op("module", [], [], "", [], 0, [{"": Block([])}])
    nesting, every = [top], []
    for raw in map(str.strip, text.splitlines()):
        place = re.search(r"loc\((#loc\d*)\)$", raw)
        line = LOCATION.sub("", STRING.sub(lambda quoted: re.sub(r"[^\w.\"]", "", quoted[0]), raw))
        if not line or line.startswith(("#", "module")) or (line == "}" and len(nesting) == 1):
            continue
        if line.startswith("^"):
            region = nesting[-1].regions[-1]
            if not next(iter(region.values())).ops:
                region.clear()
            region[re.split(r"[(:]", line)[0]] = Block(VALUE.findall(line))
        elif line.startswith("}"):
            if re.match(r"} (else|do) {", line):
                nesting[-1].regions.append({"": Block([])})
            else:
                closed = nesting.pop()
                closed.types = closed.types or _types(line)
        else:
            op = _op(line, lines.get(place[1], 0) if place else 0)
            op.in_while = any(outer.name == "scf.while" for outer in nesting)
            list(nesting[-1].regions[-1].values())[-1].ops.append(op)
            every.append(op)
            if line.endswith("{"):
                op.regions.append({"": Block([])})
                op.types = [] if op.name in ("tt.reduce", "tt.scan", "tt.map_elementwise") else op.types
                nesting.append(op)
    functions = {op.text.split("@")[1].split("(")[0]: op for op in every if op.name == "tt.func"}
    names = {op.name for op in every}
    return Module(
        entry=next(op for op in functions.values() if op.word == "public"),
        functions=functions,
        ops=every,
        used={operand for op in every for operand in op.operands},
        largest=max((math.prod(kind.shape) for op in every for kind in op.types), default=1),
        waits="scf.while" in names and ("isVolatile = true" in text or any("atomic" in name for name in names)),
    )


def _op(line: str, number: int) -> Op:
    found = OP.fullmatch(DEPENDENT_LAUNCH.sub("arith.constant 0 : i32", line))
    if not found:
        raise Beyond(f"the IR line `{line[:80]}`")
    results: list[str] = []
    for result in re.findall(r"%[^, ]+", found[1] or ""):
        name, _, count = result.partition(":")
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return Op(found[2], results, VALUE.findall(found[3]), found[3], _types(found[3]), number, hints=_hints(line))


def _hints(line: str) -> dict[str, list[int]]:
    """One number stands for every axis."""
    hints = {}
    for name, numbers, rank in HINT.findall(line):
        values = [int(number) for number in re.findall(r"-?\d+", numbers)]
        hints[name] = values * int(rank) if len(values) == 1 else values
    return hints


def _types(text: str) -> list[Type]:
    signature = re.sub(r"{[^{}]*}", "", text).rpartition(" : ")[2]
    return [
        Type(tuple(map(int, shape.split("x")[:-1])), pointee or element, bool(pointee))
        for shape, pointee, element in TYPE.findall(signature)
    ]


def _answer_lines(text: str) -> dict[str, int]:
    """The line of the answer that each location stands for."""
    places = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))
    lines: dict[str, int] = {}
    for name, place in places.items():  # Each is defined after those that it refers to.
        own = re.search(r'answer\.py":(\d+)', place)
        lines[name] = int(own[1]) if own else next(filter(None, map(lines.get, re.findall(r"#loc\d*", place))), 0)
    return lines
