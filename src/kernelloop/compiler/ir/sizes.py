"""Numbers that remember how they follow from the task's own, so that an answer can say `12 * 16` and not 192.

A reader can then check each offset, and a small model, which copies well but cannot multiply, can learn to write it.
Each equals its plain number, so a derivation that is lost on the way changes the text and never the result.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any


def _remembering(symbol: str, function: Callable[[int, int], int], reflected: bool = False) -> Callable[..., Any]:
    def method(self: int, other: Any) -> Any:
        value = function(self, other)
        if value is NotImplemented or -1 <= value <= 1:
            return value
        if value == self and (symbol == "*" or symbol == "+"):
            return self
        result = Size(value)
        result.origin = (symbol, other, self) if reflected else (symbol, self, other)
        return result

    return method


class Size(int):
    """A whole number that the graph shows, or the result of arithmetic on such numbers."""

    origin: tuple[str, int, int] | None = None
    name = ""
    """What a kernel calls it."""

    __add__, __radd__ = _remembering("+", int.__add__), _remembering("+", int.__radd__, True)
    __sub__, __rsub__ = _remembering("-", int.__sub__), _remembering("-", int.__rsub__, True)
    __mul__, __rmul__ = _remembering("*", int.__mul__), _remembering("*", int.__rmul__, True)
    __floordiv__, __rfloordiv__ = _remembering("//", int.__floordiv__), _remembering("//", int.__rfloordiv__, True)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else self


class Computed(float):
    """A float with the arithmetic that gives it: `form` has a place for the text of each operand."""

    form: str
    operands: tuple[float, ...]


def shown(lengths: Iterable[int]) -> tuple[int, ...]:
    """As numbers of the graph's own, which an answer may use with no derivation."""
    return tuple(Size(length) if length > 1 else int(length) for length in lengths)


def named(value: int, name: str) -> Size:
    size = Size(value)
    size.name = name
    return size


def computed(value: float, form: str, *operands: float) -> float:
    found = Computed(value)
    found.form, found.operands = form, operands
    return found


def as_float(value: float) -> float:
    if isinstance(value, Size) and value.origin:
        return computed(value, "float({})", value)
    return value if isinstance(value, Computed) else float(value)


def reciprocal(value: float) -> float:
    return 1.0 if value == 1 else computed(1 / value, "1 / {}", value)


def gcd(a: int, b: int) -> int:
    """One of the two, with its derivation, if it divides the other."""
    common = math.gcd(a, b)
    return b if common == b else a if common == a else common
