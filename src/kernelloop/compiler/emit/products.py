"""A tile of a matrix product, a convolution or an attention, on tensor cores."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelloop.compiler.emit.body import Expression
from kernelloop.compiler.emit.reductions import finite
from kernelloop.compiler.emit.text import noun, triton_type
from kernelloop.compiler.emit.values import Guards, Values
from kernelloop.compiler.ir import access, ops
from kernelloop.compiler.ir.access import Guard
from kernelloop.compiler.ir.index import ZERO, Index, Indices, Var, unflatten, vars_of
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.schedule import cdiv, power_of_two

MAX_UNROLLED = 16


class TapRule(NamedTuple):
    """Along one axis, step `t` multiplies the input at `start + t * move` by the tap `first + t * skip`."""

    start: Index
    move: int
    first: Index
    skip: int
    steps: int
    guards: Guards = ()


class Products:
    """Writes them for one kernel. `lengths` names a tile's two axes, and its rows lie along `row_axis`."""

    def __init__(self, values: Values, lengths: dict[int, str], row_axis: int) -> None:
        self._values, self._body, self._lengths, self._row_axis = values, values.body, lengths, row_axis

    def matmul(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        assert isinstance(tensor.op, ops.Matmul)
        (a, b), size = tensor.args, tensor.args[0].shape[-1]
        block = max(16, power_of_two(size)) if isinstance(tensor.op, ops.Scores) else tensor.op.schedule.tiles[2]
        roles, steps = access.roles(tensor, at), cdiv(size, block)
        lengths = self._lengths | self._body.axes(vars_of((*roles.m, roles.n)))
        total = self._zeros(noun(tensor), lengths) if steps > 1 else None
        left, right = self._depth_lanes(block)
        with self._steps(steps, str(steps), False) as step:
            operands = []
            for operand, lane, axis in (a, left, self._row_axis), (b, right, 1 - self._row_axis):
                k = step * block + lane
                inner = (*at[:-1], k) if lane is left else (*roles.batch, k, roles.n)
                own = (*guards, Guard(k, size))
                operands.append(self._operand(operand, inner, own, {axis: lengths[axis], 1 - axis: str(block)}))
            total = self._dot(noun(tensor), operands, total, lengths)
        return self._narrowed(total, at)

    def conv(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        """The summed axis runs over the taps, and within each over the channels."""
        op, (x, weight), body = tensor.op, tensor.args, self._body
        assert isinstance(op, ops.Conv)
        roles, block, channels = access.roles(tensor, at), op.schedule.tiles[2], x.shape[1] // op.groups
        rules = [_tap_rule(op, axis, at[axis + 2], weight.shape[axis + 2]) for axis in range(tensor.rank - 2)]
        shape = [*(rule.steps for rule in rules), channels]
        size, total = math.prod(shape), self._zeros(noun(tensor), self._lengths)
        uneven = any(taps % rule.skip for taps, rule in zip(weight.shape[2:], rules, strict=True))
        counts = self._tap_counts(rules, weight) if uneven and channels % block == 0 else None
        steps = cdiv(size, block)
        count = " * ".join(each for each in [*counts, str(channels // block)] if each != "1") if counts else str(steps)
        left, right = self._depth_lanes(block)
        unrolled = op.schedule.stages == 1 and steps <= MAX_UNROLLED and not counts
        with self._steps(steps, count or "1", unrolled) as step:
            operands = []
            counted = self._counted(step, channels // block, counts, rules) if counts else None
            for lane, axis in (left, self._row_axis), (right, 1 - self._row_axis):
                k = step * block + lane
                if counted:
                    *taps, channel = *counted[:-1], counted[-1] * block + lane
                    own = list(guards)
                else:
                    *taps, channel = unflatten(k, shape)
                    own = [*guards, Guard(k, size)]
                    body.name_atom(channel, "in_channel")
                own += [guard for rule in rules for guard in rule.guards]
                if lane is left:
                    places = [rule.start + tap * rule.move for rule, tap in zip(rules, taps, strict=True)]
                    own += map(Guard, places, x.shape[2:])
                    operand, inner = x, (at[0], roles.batch[0] * channels + channel, *places)
                else:
                    places = [rule.first + tap * rule.skip for rule, tap in zip(rules, taps, strict=True)]
                    pair = (roles.batch[0] * channels + channel, roles.n) if op.transposed else (at[1], channel)
                    operand, inner = weight, (*pair, *places)
                if uneven and not counted:
                    reached = (rule.first + tap * rule.skip for rule, tap in zip(rules, taps, strict=True))
                    own += map(Guard, reached, weight.shape[2:])
                operands.append(
                    self._operand(operand, inner, tuple(own), {axis: self._lengths[axis], 1 - axis: str(block)})
                )
            self._dot(noun(tensor), operands, total, self._lengths)
        return self._narrowed(total, at)

    def attention(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        """Flash attention: a running maximum and sum for each query, over tiles of keys."""
        op, (scores, values), body = tensor.op, tensor.args, self._body
        assert isinstance(op, ops.Attention)
        size, block, rows = scores.shape[-1], str(op.schedule.tiles[2]), {0: self._lengths[0]}
        peak = body.assign("peak", Expression(f'tl.full({body.shape(rows)}, float("-inf"), tl.float32)')).text
        total, result = self._zeros("total", rows).text, self._zeros("weighted", self._lengths).text
        end = str(size)
        if op.causal and at[-2].vars:
            end = body.assign("end", Expression(f"tl.minimum(tl.max({body.index(at[-2]).text}) + 1, {size})")).text
        start, keys = body.names.new("start"), [Var("key", size), Var("key", size)]
        with body.loop(f"{start} in range(0, {end}, {block})"):
            key = body.assign("key", Expression(f"{start} + tl.arange(0, {block})")).text
            for axis, text in enumerate([f"{key}[:, None]", f"{key}[None, :]"]):
                body.bind(keys[axis], text, {axis: block}, size % int(block) > 0)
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

    def _depth_lanes(self, block: int) -> tuple[Index, Index]:
        """The summed axis within a step: as the operand with the rows has it, and as the other does."""
        body, lanes = self._body, [Var("k", block), Var("k", block)]
        name = body.once(("k", block), [], lambda: body.assign("k", Expression(f"tl.arange(0, {block})"))).text
        with body.outside(0):
            for axis, text in enumerate([f"{name}[:, None]", f"{name}[None, :]"]):
                body.bind(lanes[axis], text, {axis: str(block)})
        return lanes[1 - self._row_axis].index, lanes[self._row_axis].index

    @contextlib.contextmanager
    def _steps(self, most: int, count: str, unrolled: bool) -> Iterator[Index]:
        if most == 1:
            yield ZERO
            return
        step = Var(self._body.names.new("step"), most)
        with self._body.loop(f"{step.name} in {'tl.static_range' if unrolled else 'range'}({count})"):
            self._body.bind(step, step.name)
            yield step.index

    def _tap_counts(self, rules: list[TapRule], weight: Tensor) -> list[str]:
        """How many taps reach this program's phase, along each axis."""
        counts = []
        for rule, taps in zip(rules, weight.shape[2:], strict=True):
            count = self._body.index((rule.first * -1 + taps + rule.skip - 1) // rule.skip)
            counts.append(count.text if count.is_literal else self._body.assign("taps", count).text)
        return counts

    def _counted(self, step: Index, blocks: int, counts: list[str], rules: list[TapRule]) -> list[Index]:
        """A step's taps and its block of channels, where only the running program knows how many taps there are."""
        found, rest = [step % blocks], self._body.index(step // blocks).within(2)
        for count, rule in zip(counts[::-1], rules[::-1], strict=True):
            tap = Var("tap", rule.steps)
            if rule.steps > 1:
                self._body.bind(tap, self._body.assign("tap", Expression(f"{rest} % {count}")).text)
                rest = f"{rest} // {count}"
            found.insert(0, tap.index if rule.steps > 1 else ZERO)
        return found

    def _operand(self, tensor: Tensor, at: Indices, guards: Guards, axes: dict[int, str]) -> str:
        """A tile of it, with zeros wherever it has no element."""
        body, used = self._body, vars_of(at)
        tiled = {var for var in used if body.bindings[var].axes}
        guards = tuple(
            guard
            for guard in dict.fromkeys(guards)
            if not guard.always and all(body.axes([var]).items() <= axes.items() for var in guard.at.vars)
            if all(var in tiled or var.name == "k" or not body.bindings[var].axes for var in guard.at.vars)
        )
        used = used.union(*(guard.at.vars for guard in guards))
        value = body.once((tensor, at, guards, "operand"), used, lambda: self._values.load(tensor, at, guards, "0.0"))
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
        for axis in tile.axes.keys() - axes.keys():
            tile = Expression(f"tl.max({tile.text}, {axis}, keep_dims=True)", axes)
        return tile


def _tap_rule(op: ops.Conv, axis: int, place: Index, taps: int) -> TapRule:
    s, p, d = op.stride[axis], op.padding[axis], op.dilation[axis]
    if not op.transposed:
        return TapRule(place * s - p, d, ZERO, 1, taps)
    # Input i reaches i * s - p + k * d. So k * d must leave the same remainder by s as place + p does.
    common, phase = math.gcd(s, d), (place + p) % s
    skip = s // common
    first = phase // common * pow(d // common, -1, skip) % skip
    start = (place + p) // s + (ZERO if d == 1 else (phase - first * d) // s)
    return TapRule(start, -(d // common), first, skip, cdiv(taps, skip), (Guard(phase % common, 1),))
