"""A kernel's lines as they are written: its loops, its variables, and the text of offsets and masks.

Each statement goes into the outermost loop that has its variables, so nothing is computed more often than it changes.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from kernelloop.compiler.emit.text import Names, called, indented
from kernelloop.compiler.ir.access import InRange
from kernelloop.compiler.ir.index import Atom, Div, Index, Var, in_order
from kernelloop.compiler.ir.scalars import ATOM, PRODUCT, SUM
from kernelloop.compiler.ir.spelling import spelled
from kernelloop.compiler.plan.frame import INT32_LIMIT

Axes = Mapping[int, str]
"""The axes of a tile along which a value changes, each with the text of its length."""
SCALAR: Axes = MappingProxyType({})


class Expression(NamedTuple):
    """A value in a kernel."""

    text: str
    axes: Axes = SCALAR
    binding: int = ATOM
    is_literal: bool = False

    def within(self, binding: int) -> str:
        """Its text as an operand that may bind no more loosely than this."""
        return self.text if self.binding <= binding else f"({self.text})"


class Binding(NamedTuple):
    """What a variable is in the kernel's text."""

    text: str
    depth: int
    axes: Axes = SCALAR
    ragged: bool = False
    """Whether some lanes are beyond its size."""
    start: str = "0"
    block: int = 1
    """For a variable along a tile: its first lane's value, and how many lanes there are."""
    checked: bool = False
    """It comes from data, which may be out of range. No memory is then touched, and a float reads as NaN."""
    parents: frozenset[Var] = frozenset()
    """For an index that was loaded or computed: the variables that it came from."""


@dataclass
class Scope:
    """The kernel's top level, or the inside of one loop."""

    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Expression] = field(default_factory=dict)


class Body:
    """One kernel's statements."""

    def __init__(self, names: Names, rank: int, atom_names: Mapping[Atom, str]) -> None:
        self.names, self.rank, self._atom_names = names, rank, dict(atom_names)
        self.scopes = [Scope()]
        self.bindings: dict[Var, Binding] = {}

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def add(self, *lines: str) -> None:
        self.scopes[-1].lines += lines

    def call(self, head: str, *arguments: str) -> None:
        self.add(*called(head, arguments, 4 * len(self.scopes)))

    def assign(self, wanted: str, value: Expression) -> Expression:
        name = self.names.new(wanted)
        self.add(f"{name} = {value.text}")
        return Expression(name, value.axes)

    def bind(
        self, var: Var, text: str, axes: Axes = SCALAR, ragged: bool = False, start: str = "0", block: int = 1
    ) -> None:
        self.bindings[var] = Binding(text, self.depth, axes, ragged, start, block)

    def size(self, value: int, name: str = "BLOCKS") -> Expression:
        """A whole number with its derivation, in which each count of blocks is a constant of the kernel's."""

        def constant(text: str) -> str:
            def make() -> Expression:
                new = self.names.new(name)
                self.add(f"{new}: tl.constexpr = {text}")
                return Expression(new)

            return self.once(text, [], make).text

        text, binding = spelled(value, constant)
        return Expression(text, binding=binding, is_literal=True)

    def lanes(self, length: str, axis: int) -> str:
        """The numbers from 0 along one axis of a tile."""
        return f"tl.arange(0, {length})" + (("[:, None]", "[None, :]")[axis] if self.rank == 2 else "")

    @contextlib.contextmanager
    def loop(self, header: str) -> Iterator[None]:
        self.scopes.append(Scope())
        yield
        inside = self.scopes.pop()
        self.add(f"for {header}:", *indented(inside.lines))

    @contextlib.contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Writes ahead of the loops that are open below `depth`."""
        suspended, bindings = self.scopes[depth + 1 :], dict(self.bindings)
        del self.scopes[depth + 1 :]
        yield
        self.scopes += suspended
        self.bindings |= bindings

    def once(self, key: Hashable, used: Iterable[Var], make: Callable[[], Expression]) -> Expression:
        """What `make` gives, which is written only the first time, and as far out as `used` allows."""
        depth = max((self.bindings[var].depth for var in used), default=0)
        known = self.scopes[depth].known
        if key not in known:
            with self.outside(depth) if depth < self.depth else contextlib.nullcontext():
                known[key] = make()
        return known[key]

    def axes(self, used: Iterable[Var]) -> dict[int, str]:
        return {axis: length for var in used for axis, length in self.bindings[var].axes.items()}

    def shape(self, axes: Axes) -> str:
        if not axes:
            return "()"
        return f"({axes[0]},)" if self.rank == 1 else f"({axes.get(0, 1)}, {axes.get(1, 1)})"

    def spread(self, value: Expression, axes: Axes, dtype: str) -> Expression:
        """The value, with these axes even if it does not change along them."""
        if axes.keys() <= value.axes.keys() and not value.is_literal:
            return value
        text = f"{value.within(SUM)} + tl.zeros({self.shape(axes)}, {dtype})"
        return Expression(text, {**value.axes, **axes}, SUM)

    def ancestry(self, used: frozenset[Var]) -> frozenset[Var]:
        return used.union(*(self.bindings[var].parents for var in used))

    def index(self, index: Index, wide: bool = False) -> Expression:
        """With `wide`, or if it may not fit 32 bits, it is computed in 64."""
        wide = wide or max(map(abs, index.bounds)) >= INT32_LIMIT
        text = ""
        for atom, factor in sorted(index.terms, key=lambda term: term[1] < 0):
            term = self._atom(atom)
            if wide:
                term = f"tl.cast({term}, tl.int64)"
            elif factor < 0 and not text and not term.isidentifier():
                term = f"({term})"
            term = term if abs(factor) == 1 else f"{term} * {self.size(abs(factor)).within(ATOM)}"
            text += f" {'-' if factor < 0 else '+'} {term}" if text else f"-{term}" if factor < 0 else term
        if not text:
            return self.size(index.constant)
        if index.constant:
            text += f" {'-' if index.constant < 0 else '+'} {self.size(abs(index.constant)).within(PRODUCT)}"
        simple = PRODUCT if len(index.terms) == 1 and not index.constant and text[0] != "-" else SUM
        return Expression(text, self.axes(index.vars), ATOM if text.isidentifier() else simple)

    def pointer(self, base: str, place: Index, axes: Axes) -> str:
        """`base + place`, with at least these axes. Terms that change together are added up first, and in 32 bits."""
        groups: dict[tuple[int, tuple[int, ...]], list[tuple[Atom, int]]] = {}
        for atom, factor in place.terms:
            used = {atom} if isinstance(atom, Var) else atom.of.vars
            key = max(self.bindings[var].depth for var in used), tuple(sorted(self.axes(used)))
            groups.setdefault(key, []).append((atom, factor))
        parts = [Index(tuple(groups[key])) for key in sorted(groups)] or [Index()]
        parts[-1] += place.constant
        texts = [self.index(part) for part in parts if part != Index()]
        plain = len(texts) == 1 and place.constant >= 0 and len(place.terms) < 2
        text = " + ".join([base, *(part.within(SUM if plain else PRODUCT) for part in texts)])
        return self.spread(Expression(text, self.axes(place.vars), SUM), axes, "tl.int32").text

    def mask(self, used: frozenset[Var], guards: Sequence[InRange] = ()) -> Expression | None:
        """True in the lanes where these variables are in range and the guards hold."""
        used = self.ancestry(used.union(*(guard.at.vars for guard in guards)))
        ragged = [var for var in in_order(used) if self.bindings[var].ragged or self.bindings[var].checked]
        parts = [self.once((var, "mask"), [var], partial(self._in_range, var)) for var in ragged]
        parts += [self.holds(guard) for guard in guards]
        if not parts:
            return None
        axes = {axis: length for part in parts for axis, length in part.axes.items()}
        return Expression(
            " & ".join(dict.fromkeys(part.text for part in parts)), axes, ATOM if len(parts) == 1 else SUM + 1
        )

    def holds(self, guard: InRange) -> Expression:
        def make() -> Expression:
            place, (low, high) = self.index(guard.at), guard.at.bounds
            if low < 0 and high >= guard.size and place.binding != ATOM:
                place = self.assign("place", place)
            tests = [f"{place.text} >= 0"] if low < 0 else []
            tests += [f"{place.text} < {self.size(guard.size).text}"] if high >= guard.size or not tests else []
            text = tests[0] if len(tests) == 1 else f"({tests[0]}) & ({tests[1]})"
            return self.assign("inside", Expression(text, place.axes))

        return self.once(guard, guard.at.vars, make)

    def drop_unused(self) -> None:
        """Removes the indices and constants that nothing came to need, as where TMA does the loads."""
        lines = self.scopes[0].lines
        mentions = Counter(re.findall(r"\w+", "\n".join(lines)))
        for line in lines[::-1]:
            found = re.match(r"(\w+)(: tl.constexpr =| = .*tl.arange)", line)
            if found and mentions[found[1]] == 1:
                mentions.subtract(re.findall(r"\w+", line))
                lines.remove(line)

    def name_atom(self, index: Index, name: str) -> None:
        """If it is a quotient or a remainder, it gets a variable of this name where it is first needed."""
        if index.atom:
            self._atom_names.setdefault(index.atom, name)

    def _in_range(self, var: Var) -> Expression:
        binding = self.bindings[var]
        test = f"{binding.text} < {self.size(var.size).text}"
        test = f"({binding.text} >= 0) & ({test})" if binding.checked else test
        return self.assign(f"{var.name}_mask", Expression(test, binding.axes))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.bindings[atom].text
        if atom not in self._atom_names:
            return self._divided(atom).text
        return self.once(atom, atom.of.vars, lambda: self.assign(self._atom_names[atom], self._divided(atom))).text

    def _divided(self, atom: Atom) -> Expression:
        assert not isinstance(atom, Var)
        of, by = self.index(atom.of), self.size(atom.by).within(ATOM)
        return Expression(f"{of.within(PRODUCT)} {'//' if isinstance(atom, Div) else '%'} {by}", of.axes, PRODUCT)
