"""A tile of a matrix product, a convolution or an attention, on tensor cores."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelloop.compiler.emit.body import Binding, Expression
from kernelloop.compiler.emit.descriptors import Descriptors
from kernelloop.compiler.emit.reductions import finite
from kernelloop.compiler.emit.text import noun, triton_type
from kernelloop.compiler.emit.values import Guards, Values
from kernelloop.compiler.ir import access, ops
from kernelloop.compiler.ir.access import InRange
from kernelloop.compiler.ir.index import ZERO, Index, Indices, Var, unflatten, vars_of
from kernelloop.compiler.ir.scalars import ATOM, PRODUCT
from kernelloop.compiler.ir.spelling import plainly_divides
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.plan.products import MAX_UNROLLED
from kernelloop.compiler.schedule import cdiv, power_of_two


class TapRule(NamedTuple):
    """Along one axis, step `t` multiplies the input at `start + t * move` by the tap `first + t * skip`."""

    start: Index
    move: int
    first: Index
    skip: int
    steps: int
    taps: int
    reaches: InRange
    """Fails where no tap at all reaches the result."""


class Products:
    """Writes them for one kernel. `lengths` names a tile's two axes, and its rows lie along `row_axis`."""

    def __init__(self, values: Values, descriptors: Descriptors, lengths: dict[int, str], row_axis: int) -> None:
        self._values, self._descriptors, self._body = values, descriptors, values.body
        self._lengths, self._row_axis = lengths, row_axis

    def matmul(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        assert isinstance(tensor.op, ops.Matmul)
        (a, b), size, chosen = tensor.args, tensor.args[0].shape[-1], tensor.op.schedule
        block = max(16, power_of_two(size)) if isinstance(tensor.op, ops.Scores) else chosen.tiles[2]
        roles, steps = access.roles(tensor, at), cdiv(size, block)
        lengths = self._lengths | self._body.axes(vars_of((*roles.m, roles.n)))
        total = self._zeros(noun(tensor), lengths) if steps > 1 else None
        by_tma = "tma" in chosen.method and size % block == 0
        with self._steps(steps, self._body.size(steps, "STEPS").text, False) as step:
            left, right = self._terms(step, size, block, by_tma or plainly_divides(block, size))
            operands = [
                (by_tma and self._descriptors.matrix(operand, inner))
                or self._operand(operand, inner, guards, {axis: lengths[axis], 1 - axis: str(block)})
                for operand, inner, axis in (
                    (a, (*at[:-1], left), self._row_axis),
                    (b, (*roles.batch, right, roles.n), 1 - self._row_axis),
                )
            ]
            total = self._dot(noun(tensor), operands, total, lengths)
        return self._narrowed(total, at)

    def conv(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        """If neighbouring pixels differ in their phase, the even ones and the odd ones are each a product."""
        body, axis = self._body, self._row_axis
        pixel = next((var for var in vars_of(access.phases(tensor, at)) if body.bindings[var].axes), None)
        if pixel is None:
            return self._narrowed(self._conv(tensor, at, guards, self._lengths), at)
        whole, pair, length = body.bindings[pixel], Var("pair", pixel.size // 2), f"{self._lengths[axis]} // 2"
        start = "" if whole.start == "0" else f"{whole.start} // 2 + "
        if pair.size > 1:
            body.add(f"pair = {start}{body.lanes(length, axis)}")
        body.bind(pair, "pair", {axis: length}, whole.ragged, f"{whole.start} // 2", whole.block // 2)
        halves = []
        for phase in 0, 1:
            values = {pixel: (pair.index * 2 if pair.size > 1 else ZERO) + phase}
            kept = tuple(InRange(guard.at.substitute(values), guard.size) for guard in guards)
            inner = tuple(part.substitute(values) for part in at)
            halves.append(self._conv(tensor, inner, kept, self._lengths | {axis: length}).text)
        text = "tl.interleave({}, {})" if axis == 1 else "tl.interleave({}.T, {}.T).T"
        return self._narrowed(body.assign(noun(tensor), Expression(text.format(*halves), self._lengths)), at)

    def _conv(self, tensor: Tensor, at: Indices, guards: Guards, lengths: dict[int, str]) -> Expression:
        """The summed axis runs over the taps, and within each over the channels."""
        op, (x, weight), body = tensor.op, tensor.args, self._body
        assert isinstance(op, ops.Conv)
        roles, block, channels = access.roles(tensor, at), op.schedule.tiles[2], x.shape[1] // op.groups
        rules = [_tap_rule(op, axis, at[axis + 2], weight.shape[axis + 2]) for axis in range(tensor.rank - 2)]
        shape, letters = [*(rule.steps for rule in rules), channels], "dhw"[-len(rules) :]
        size, total = math.prod(shape), self._zeros(noun(tensor), lengths)
        in_blocks, steps = channels % block == 0, cdiv(size, block)
        uneven = any(rule.first.bounds[1] + (rule.steps - 1) * rule.skip >= rule.taps for rule in rules)
        counts = self._tap_counts(rules) if uneven and in_blocks else []
        factors = [*counts, body.size(channels // block).within(ATOM)] if counts else [body.size(steps, "STEPS").text]
        count = " * ".join(each for each in factors if each != "1")
        by_tma = "tma" in op.schedule.method and in_blocks and all(rule.reaches.always for rule in rules)
        unrolled = op.schedule.stages == 1 and steps <= MAX_UNROLLED and not counts
        for letter, place in zip(letters, at[2:], strict=True):
            body.name_atom(place, letter)
        with self._steps(steps, count or "1", unrolled, bool(counts)) as step:
            operands, counted = [], self._counted(step, channels // block, counts, rules)
            for term, axis in zip(
                self._terms(step, size, block, in_blocks), (self._row_axis, 1 - self._row_axis), strict=True
            ):
                *taps, channel = unflatten(term, shape)
                if counted:
                    taps, channel = counted, term % channels
                reached = [rule.first + tap * rule.skip for rule, tap in zip(rules, taps, strict=True)]
                own = [*guards, *(rule.reaches for rule in rules)]
                own += map(InRange, reached, weight.shape[2:]) if uneven and not counts else ()
                if axis == self._row_axis:
                    for letter, tap in zip(letters, taps, strict=True):
                        body.name_atom(tap, f"tap_{letter}")
                    places = [rule.start + tap * rule.move for rule, tap in zip(rules, taps, strict=True)]
                    own += map(InRange, places, x.shape[2:])
                    operand, inner = x, (at[0], roles.batch[0] * channels + channel, *places)
                    copied = by_tma and self._descriptors.patch(x, inner)
                elif op.flat_weight:
                    (var,), whole = term.vars, Var("k", steps * block)
                    body.bindings[whole] = body.bindings[var]._replace(ragged=False)
                    operand, inner, term, copied = weight.base, (at[1], whole.index), whole.index, None
                else:
                    pair = (roles.batch[0] * channels + channel, roles.n) if op.transposed else (at[1], channel)
                    reached = list(map(self._in_range, reached, weight.shape[2:])) if counts else reached
                    operand, inner = weight, (*pair, *reached)
                    copied = by_tma and self._descriptors.matrix(weight, inner)
                axes = {axis: lengths[axis], 1 - axis: str(block)}
                operands.append(copied or self._operand(operand, inner, tuple(own), axes, term))
            self._dot(noun(tensor), operands, total, lengths)
        return total

    def attention(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        """Flash attention: a running maximum and sum for each query, over tiles of keys."""
        op, (scores, values), body = tensor.op, tensor.args, self._body
        assert isinstance(op, ops.FlashAttention)
        size, block, rows = scores.shape[-1], str(op.schedule.tiles[2]), {0: self._lengths[0]}
        peak = body.assign("peak", Expression(f'tl.full({body.shape(rows)}, float("-inf"), tl.float32)')).text
        total, result = self._zeros("total", rows).text, self._zeros("weighted", self._lengths).text
        end = body.size(size).text
        if op.causal and at[-2].vars:
            end = body.assign("end", Expression(f"tl.minimum(tl.max({body.index(at[-2]).text}) + 1, {end})")).text
        start, keys = body.names.new("start"), [Var("key", size), Var("key", size)]
        with body.loop(f"{start} in range(0, {end}, {block})"):
            key = body.assign("key", Expression(f"{start} + tl.arange(0, {block})")).text
            for axis, text in enumerate([f"{key}[:, None]", f"{key}[None, :]"]):
                body.bind(keys[axis], text, {axis: block}, not plainly_divides(int(block), size))
            score = self._values(scores, (*at[:-1], keys[1].index), guards)
            if mask := body.mask(frozenset(keys[1:])):
                score = Expression(f'tl.where({mask.text}, {score.text}, float("-inf"))', {**score.axes, **mask.axes})
            score = body.spread(score, {**rows, 1: block}, "tl.float32")
            score = score if score.text.isidentifier() else body.assign("score", score)
            new = body.assign(
                "new_peak", Expression(f"tl.maximum({peak}, tl.max({score.text}, 1, keep_dims=True))")
            ).text
            shift = body.assign("shift", Expression(finite(new))).text
            weights = body.assign("weights", Expression(f"tl.exp({score.text} - {shift})")).text
            decay = body.assign("decay", Expression(f"tl.exp({peak} - {shift})")).text
            body.add(f"{total} = {total} * {decay} + tl.sum({weights}, 1, keep_dims=True)", f"{peak} = {new}")
            right = self._operand(values, (*at[:-2], keys[0].index, at[-1]), guards, {0: block, 1: self._lengths[1]})
            weights += "" if values.dtype == "float32" else f".to({triton_type(values.dtype)})"
            body.add(f"{result} = tl.dot({weights}, {right}, {result} * {decay})")
        return self._narrowed(body.assign("attention", Expression(f"{result} / {total}", self._lengths)), at)

    def _terms(self, step: Index, size: int, block: int, in_blocks: bool) -> tuple[Index, Index]:
        """The summed axis in this step: as the operand with the rows has it, and as the other does.

        With `in_blocks` the step and the lane stay apart, so that what only the step decides is a scalar.
        """
        body, lanes = self._body, f"tl.arange(0, {block})"
        terms = [Var("k", block if in_blocks else size) for _ in range(2)]
        if in_blocks or step == ZERO:
            name, depth = body.once(("k", block), [], lambda: body.assign("k", Expression(lanes))).text, 0
        else:
            name, depth = body.assign("k", Expression(f"{body.index(step * block).text} + {lanes}")).text, body.depth
        for axis, text in enumerate([f"{name}[:, None]", f"{name}[None, :]"]):
            ragged = not plainly_divides(block, terms[axis].size)
            body.bindings[terms[axis]] = Binding(text, depth, {axis: str(block)}, ragged, block=block)
        left, right = (terms[axis].index for axis in (1 - self._row_axis, self._row_axis))
        return (left + step * block, right + step * block) if in_blocks else (left, right)

    @contextlib.contextmanager
    def _steps(self, most: int, count: str, unrolled: bool, may_be_none: bool = False) -> Iterator[Index]:
        if most == 1 and not may_be_none:
            yield ZERO
            return
        step = Var(self._body.names.new("step"), most)
        with self._body.loop(f"{step.name} in {'tl.static_range' if unrolled else 'range'}({count})"):
            self._body.bind(step, step.name)
            yield step.index

    def _tap_counts(self, rules: list[TapRule]) -> list[str]:
        """How many taps reach this program's phase, along each axis."""
        counts = []
        for rule in rules:
            count = self._body.index((rule.first * -1 + rule.taps + rule.skip - 1) // rule.skip)
            counts.append(count.within(ATOM) if count.is_literal else self._body.assign("taps", count).text)
        return counts

    def _counted(self, step: Index, blocks: int, counts: list[str], rules: list[TapRule]) -> list[Index]:
        """A step's taps, where only the running program knows how many there are."""
        found: list[Index] = []
        rest = self._body.index(step // blocks).within(PRODUCT) if counts else ""
        for count, rule, letter in zip(counts[::-1], rules[::-1], "whd", strict=False):
            tap = Var("tap", rule.steps)
            if rule.steps > 1:
                self._body.bind(tap, self._body.assign(f"tap_{letter}", Expression(f"{rest} % {count}")).text)
                rest = f"{rest} // {count}"
            found.insert(0, tap.index if rule.steps > 1 else ZERO)
        return found

    def _in_range(self, tap: Index, taps: int) -> Index:
        """A tap that the loop's own count keeps in range, as a variable whose size says so."""
        if tap.bounds[1] < taps:
            return tap
        var = Var("tap", taps)
        self._body.bind(var, self._body.assign("tap", self._body.index(tap)).text)
        return var.index

    def _operand(self, tensor: Tensor, at: Indices, guards: Guards, axes: dict[int, str], term: Index = ZERO) -> str:
        """A tile of it, with zeros wherever it has no element."""
        body, used = self._body, vars_of(at) | term.vars
        guards = tuple(
            guard
            for guard in dict.fromkeys(guards)
            if not guard.always and all(var in used or not body.bindings[var].axes for var in guard.at.vars)
        )
        summed = frozenset(var for var in used if var.name in ("k", "key"))
        used = used.union(*(guard.at.vars for guard in guards))
        key = tensor, at, guards, "operand"
        value = body.once(key, used, lambda: self._values.load(tensor, at, guards, "0.0", summed))
        if value.axes.keys() == axes.keys():
            return value.text
        return f"tl.broadcast_to({value.text}, {body.shape(axes)})"

    def _dot(self, name: str, operands: list[str], total: Expression | None, lengths: dict[int, str]) -> Expression:
        pair = ", ".join(operands if self._row_axis == 0 else operands[::-1])
        if total is None:
            return self._body.assign(name, Expression(f"tl.dot({pair})", lengths))
        self._body.add(f"{total.text} = tl.dot({pair}, {total.text})")
        return total

    def _zeros(self, name: str, axes: dict[int, str]) -> Expression:
        return self._body.assign(name, Expression(f"tl.zeros({self._body.shape(axes)}, tl.float32)", axes))

    def _narrowed(self, tile: Expression, at: Indices) -> Expression:
        """Without the axes that the product does not have, along which every lane holds the same."""
        axes = self._body.axes(vars_of(at))
        if not axes:
            return Expression(f"tl.max({tile.text})")
        for axis in tile.axes.keys() - axes.keys():
            tile = Expression(f"tl.max({tile.text}, {axis}, keep_dims=True)", axes)
        return tile


def _tap_rule(op: ops.Conv, axis: int, place: Index, taps: int) -> TapRule:
    s, p, d = op.stride[axis], op.padding[axis], op.dilation[axis]
    if not op.transposed:
        return TapRule(place * s - p, d, ZERO, 1, taps, taps, InRange(ZERO, 1))
    # Input i reaches i * s - p + k * d. So k * d must leave the same remainder by s as place + p does.
    common, phase = math.gcd(s, d), (place + p) % s
    skip = s // common
    first = phase // common * pow(d // common, -1, skip) % skip
    start = (place + p) // s + (ZERO if d == 1 else (phase - first * d) // s)
    steps = max(1, cdiv(taps - first.bounds[0], skip))
    return TapRule(start, -(d // common), first, skip, steps, taps, InRange(phase % common, 1))
