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


class Beyond(Exception):
    """The kernel needs something that this interpreter lacks."""


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str
    pointer: bool


@dataclass
class Op:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    """All that follows the name: attributes are read from here."""
    types: list[Type]
    line: int
    regions: list["Region"] = field(default_factory=list)

    def attribute(self, name: str, default: str = "") -> str:
        found = re.search(rf'\b{name} = "?([\w-]+)', self.text)
        return found[1] if found else default

    @property
    def word(self) -> str:
        """The keyword that some ops begin with: a predicate, an axis or an operation."""
        return self.text.split()[0].rstrip(",")


@dataclass
class Block:
    arguments: list[str]
    ops: list[Op] = field(default_factory=list)


Region = dict[str, Block]
"""Blocks by label; the first is the entry."""


@dataclass
class Module:
    entry: Op
    functions: dict[str, Op]
    used: set[str]
    """Every value that some op reads."""
    largest: int
    """Elements in the largest tensor."""
    waits: bool
    """Whether a program may wait for another."""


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
        used={operand for op in every for operand in op.operands},
        largest=max((math.prod(kind.shape) for op in every for kind in op.types), default=1),
        waits="scf.while" in names and ("isVolatile = true" in text or any("atomic" in name for name in names)),
    )


def _op(line: str, number: int) -> Op:
    found = OP.fullmatch(line)
    if not found:
        raise Beyond(f"the IR line `{line[:80]}`")
    results: list[str] = []
    for result in found[1].split(", ") if found[1] else []:
        name, _, count = result.partition(":")
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return Op(found[2], results, VALUE.findall(found[3]), found[3], _types(found[3]), number)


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
