"""Integer arithmetic on loop variables, kept in a simplified form, so that a view of a view costs nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kernelloop.compiler.ir.sizes import Size, gcd

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Var:
    """A variable that runs from 0 to `size - 1`."""

    name: str
    size: int
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def index(self) -> Index:
        return Index(((self, 1),))


@dataclass(frozen=True)
class Div:
    """`of // by`. `of` is never negative, so Triton's division agrees with Python's."""

    of: Index
    by: int


@dataclass(frozen=True)
class Mod:
    """`of % by`. `of` is never negative."""

    of: Index
    by: int


Atom = Var | Div | Mod


class Index:
    """A constant plus whole multiples of atoms. It never changes. Planning makes thousands, so it is kept lean."""

    __slots__ = ("_hash", "bounds", "constant", "terms", "vars")

    def __init__(self, terms: tuple[tuple[Atom, int], ...] = (), constant: int = 0) -> None:
        self.terms, self.constant, self._hash = terms, constant, hash((terms, constant))
        low = high = int(constant)  # A plain number, which is quicker than a `Size`.
        used: list[Var] = []
        for atom, factor in terms:
            if isinstance(atom, Var):
                first, last = 0, int(atom.size) - 1
                used.append(atom)
            else:
                first, last = _bounds(atom)
                used += atom.of.vars
            if (times := int(factor)) < 0:
                first, last = last, first
            low, high = low + times * first, high + times * last
        self.vars: frozenset[Var] = frozenset(used)
        self.bounds = low, high
        """No value is below the first, or above the second."""

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __repr__(self) -> str:
        return f"Index({self.terms}, {self.constant})"

    @property
    def atom(self) -> Atom | None:
        """The atom, if it is nothing more than one."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return _combined(((self, 1), (other, 1)))

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(tuple((atom, k * factor) for atom, k in self.terms), self.constant * factor) if factor else ZERO

    def __floordiv__(self, by: int) -> Index:
        return self._divide(by)[0]

    def __mod__(self, by: int) -> Index:
        return self._divide(by)[1]

    def _divide(self, by: int) -> tuple[Index, Index]:
        if by == 1:
            return self, ZERO
        if 0 <= self.bounds[0] <= self.bounds[1] < by and all(factor % by for _, factor in self.terms):
            return ZERO, self
        whole, rest = self._separate(by)
        if rest.bounds[1] < by:
            return whole, rest
        for step in sorted({gcd(factor, by) for _, factor in rest.terms} - {1}, reverse=True):
            coarse, fine = rest._separate(step)
            if fine.bounds[1] < step:
                quotient, remainder = coarse._divide(by // step)
                return whole + quotient, remainder * step + fine
        match rest.atom:
            case Div(of, first):
                return whole + of // (first * by), _of(Mod(rest, by))
            case Mod(of, period) if period % by == 0:
                return whole + of // by % (period // by), of % by
        return whole + _of(Div(rest, by)), _of(Mod(rest, by))

    def _separate(self, by: int) -> tuple[Index, Index]:
        """`whole` and `rest`, with `self == whole * by + rest`, where the least `rest` is in `range(by)`."""
        rest = Index(tuple(term for term in self.terms if term[1] % by), self.constant)
        carried = rest.bounds[0] // by
        return Index(tuple((atom, k // by) for atom, k in self.terms if k % by == 0), carried), rest - carried * by

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if self.vars.isdisjoint(values):
            return self
        return _combined((_substituted(atom, values), factor) for atom, factor in self.terms) + self.constant

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones too."""
        for atom, _ in self.terms:
            yield atom
            if not isinstance(atom, Var):
                yield from atom.of.atoms()

    def step(self, var: Var) -> int:
        """How far it moves when `var` goes from 0 to 1, and the others stay at 0."""
        return self.at({var: 1}) - self.at({})

    def at(self, values: Mapping[Var, int]) -> int:
        """Its value. A variable that is not given is 0."""
        return self.constant + sum(factor * _at(atom, values) for atom, factor in self.terms)


ZERO = Index()
Indices = tuple[Index, ...]


def _combined(parts: Iterable[tuple[Index, int]]) -> Index:
    factors: dict[Atom, int] = {}
    constant = 0
    for part, times in parts:
        if part.constant:
            constant += part.constant * times
        for atom, factor in part.terms:
            factor = times if factor == 1 else factor if times == 1 else factor * times
            factors[atom] = factors[atom] + factor if atom in factors else factor
    terms = [term for term in factors.items() if term[1]]
    if len(terms) < 2:
        return Index(tuple(terms), constant)
    terms.sort(key=lambda term: (-abs(int(term[1])), _rank(term[0])))
    return _rejoined(Index(tuple(terms), constant))


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return offset(index, dense_strides(shape))


def offset(index: Sequence[Index], strides: Sequence[int]) -> Index:
    return _combined(zip(index, strides, strict=True))


def unflatten(flat: Index, shape: Sequence[int]) -> Indices:
    """The inverse of `flatten`, for a `flat` that is in range."""
    if len(shape) == 1 and shape[0] > 1:
        return (flat,)
    index = []
    for axis, (size, stride) in enumerate(zip(shape, dense_strides(shape), strict=True)):
        outermost = math.prod(shape[:axis]) == 1
        index.append(ZERO if size == 1 else flat // stride if outermost else flat // stride % size)
    return tuple(index)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the axes from the outermost in memory to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = shape[axis] * step
    return tuple(strides)


def derived_strides(shape: Sequence[int], given: Sequence[int]) -> tuple[int, ...]:
    """The given strides, as products of the lengths wherever they are that."""
    dense = dense_strides(shape, sorted(range(len(shape)), key=lambda axis: -given[axis]))
    return tuple(product if product == stride else Size(stride) for product, stride in zip(dense, given, strict=True))


def variables(shape: Sequence[int], name: str = "i") -> Indices:
    """A new variable for each axis that has more than one element."""
    return tuple(Var(name, size).index if size > 1 else ZERO for size in shape)


def vars_of(index: Iterable[Index]) -> frozenset[Var]:
    return frozenset().union(*(part.vars for part in index))


def in_order(found: Iterable[Var]) -> list[Var]:
    """As they were made. A set's own order changes from run to run."""
    return sorted(found, key=lambda var: var.serial)


def volume(found: Iterable[Var]) -> int:
    return math.prod(var.size for var in found)


def _of(atom: Atom) -> Index:
    return Index(((atom, 1),))


def _rejoined(index: Index) -> Index:
    """`i // 8 * 8 + i % 8` is `i`, and `i // 8 % 4 * 8 + i % 8` is `i % 32`."""
    for low, factor in index.terms:
        if not isinstance(low, Mod):
            continue
        for high, other in index.terms:
            if other != factor * low.by or isinstance(high, Var):
                continue
            quotient = low.of // low.by
            if quotient.atom == high:
                joined = low.of
            elif isinstance(high, Mod) and high.of == quotient:
                joined = low.of % (low.by * high.by)
            else:
                continue
            rest = Index(tuple(term for term in index.terms if term[0] not in (low, high)), index.constant)
            return rest + joined * factor
    return index


def _bounds(atom: Div | Mod) -> tuple[int, int]:
    by = int(atom.by)
    if isinstance(atom, Div):
        return atom.of.bounds[0] // by, atom.of.bounds[1] // by
    return 0, by - 1


def _rank(atom: Atom) -> tuple[int, ...]:
    if isinstance(atom, Var):
        return (atom.serial,)
    return min(var.serial for var in atom.of.vars), atom.by, isinstance(atom, Mod)


def _substituted(atom: Atom, values: Mapping[Var, Index]) -> Index:
    if isinstance(atom, Var):
        return values.get(atom, atom.index)
    of = atom.of.substitute(values)
    return of // atom.by if isinstance(atom, Div) else of % atom.by


def _at(atom: Atom, values: Mapping[Var, int]) -> int:
    if isinstance(atom, Var):
        return values.get(atom, 0)
    return atom.of.at(values) // atom.by if isinstance(atom, Div) else atom.of.at(values) % atom.by
