"""The derivation of a `Size` as Python's text: a sum of products, in which equal factors have cancelled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from kernelloop.compiler.ir.scalars import ATOM, PRODUCT, SIGN, SUM
from kernelloop.compiler.ir.sizes import Size

AMPLY = 16
"""Powers of two that hold a block so many times over plainly do: a guess at their product may be that far out."""
SMALL = 8
"""A quotient of a number up to this is given as its value."""
MAX_DEPTH = 24
MAX_TERMS = 8
"""A longer derivation is given as its value."""


class Text(NamedTuple):
    """An expression, and how loosely it binds."""

    text: str
    binding: int

    def within(self, binding: int) -> str:
        return self.text if self.binding <= binding else f"({self.text})"


class Factor(NamedTuple):
    """What a product cannot take apart: a number of the task's, a quotient, or a sum in brackets."""

    value: int
    text: str
    whole: tuple[Factor, ...] = ()
    """For a quotient of one factor by another with no remainder: the two."""


Factors = tuple[Factor, ...]
Terms = dict[Factors, int]
"""Each product has a plain multiplier."""


def spelled(value: int, rename: Callable[[str], str] = str) -> Text:
    """`rename` is given the text of each count of blocks, and may answer with a name for it."""
    if isinstance(value, Size) and (value.origin or value.name):
        return _printed(_expanded(value, rename, 0))
    return Text(str(value), SIGN if value < 0 else ATOM)


def plainly_divides(block: int, size: int) -> bool:
    """Whether one can see that it does, with no multiplying. Only then is a mask left out."""
    if size % block or len(terms := _expanded(size, str, 0)) != 1:
        return block == 1
    ((factors, times),) = terms.items()
    seen = [factor.value for factor in factors if factor.text.isdigit() or factor.whole]
    numbers = [times, *seen]
    powers = [number for number in numbers if number.bit_count() == 1]
    return (
        len(powers) > len(factors)
        or math.prod(powers) % (AMPLY * block) == 0
        or any(number % block == 0 for number in numbers)
    )


def _printed(terms: Terms) -> Text:
    text, binding = "", ATOM
    for factors, times in sorted(terms.items(), key=lambda term: (term[1] < 0, not term[0])):
        words = [factor.text for factor in factors]
        if abs(times) != 1 or not words:
            words.append(str(abs(times)))
        binding = SUM if text else PRODUCT if len(words) > 1 else SIGN if times < 0 else ATOM
        sign = (" - " if times < 0 else " + ") if text else "-" if times < 0 else ""
        text += sign + " * ".join(words)
    return Text(text[1:-1], SUM) if binding == ATOM and text.startswith("(") else Text(text or "0", binding)


def _expanded(value: int, rename: Callable[[str], str], depth: int) -> Terms:
    number = int(value)
    if not isinstance(value, Size) or -1 <= number <= 1:
        return {(): number} if number else {}
    if value.origin and depth < MAX_DEPTH:
        symbol, a, b = value.origin
        left, right = _expanded(a, rename, depth + 1), _expanded(b, rename, depth + 1)
        if symbol == "*":
            is_scaled = [*left] == [()] or [*right] == [()]
            terms = _product(left, right) if is_scaled else _product(_bracketed(left, a), _bracketed(right, b))
        elif symbol != "//":
            terms = _sum(left, right, 1 if symbol == "+" else -1)
        elif abs(a) <= SMALL and not getattr(b, "name", ""):
            terms = _expanded(Size(number), rename, depth)
        elif b == 1:
            terms = left
        elif a < 0 < b:  # Rounding up is written `-(-size // block)`.
            text = f"triton.cdiv({_printed(_sum({}, left, -1)).text}, {_printed(right).text})"
            terms = {(Factor(-number, rename(text)),): -1}
        else:
            terms = _quotient(left, right, number, exact=b > 0 and a % b == 0)
        if len(terms) <= MAX_TERMS:
            return terms
    return {(Factor(abs(number), value.name or str(abs(number))),): 1 if number > 0 else -1}


def _sum(left: Terms, right: Terms, sign: int) -> Terms:
    terms = dict(left)
    for factors, times in right.items():
        known = next((each for each in terms if sorted(each) == sorted(factors)), factors)
        terms[known] = terms.get(known, 0) + sign * times
    return {factors: times for factors, times in terms.items() if times}


def _bracketed(terms: Terms, value: int) -> Terms:
    """A sum as one factor."""
    return {(Factor(int(value), f"({_printed(terms).text})"),): 1} if len(terms) > 1 else terms


def _product(left: Terms, right: Terms) -> Terms:
    terms: Terms = {}
    for ours, a in left.items():
        for theirs, b in right.items():
            term = {_undivided(ours + theirs): a * b}
            terms = _sum(terms, term, 1) if terms else term
    return terms


def _undivided(factors: Factors) -> Factors:
    """`8 * (128 // 8)` is 128."""
    for place, factor in enumerate(factors):
        if factor.whole and factor.whole[1] in factors:
            rest = [*factors[:place], factor.whole[0], *factors[place + 1 :]]
            rest.remove(factor.whole[1])
            return _undivided(tuple(rest))
    return factors


def _quotient(above: Terms, below: Terms, value: int, exact: bool) -> Terms:
    whole: Factors = ()
    if exact and len(above) == len(below) == 1:
        ((factors, times),), ((divisors, divisor),) = above.items(), below.items()
        kept, left = list(factors), []
        for factor in divisors:
            if factor in kept:
                kept.remove(factor)
            else:
                left.append(factor)
        if times % divisor == 0:
            times, divisor = times // divisor, 1
        elif equal := next((each for each in kept if each.value == divisor), None):
            kept.remove(equal)
            divisor = 1
        above, below = {tuple(kept): times}, {tuple(left): divisor}
        if below == {(): 1}:
            return above
        if len(kept) == len(left) == times == divisor == 1:
            whole = (kept[0], left[0])
    return {(Factor(value, f"({_printed(above).within(PRODUCT)} // {_printed(below).within(ATOM)})", whole),): 1}
