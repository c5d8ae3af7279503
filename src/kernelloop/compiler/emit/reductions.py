"""Reductions and scans: by each lane alone, across one tile, or across many tiles in a loop."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator

from kernelloop.compiler.emit.body import Axes, Expression
from kernelloop.compiler.emit.text import noun
from kernelloop.compiler.emit.values import Guards, Values, working_type
from kernelloop.compiler.ir import access, ops
from kernelloop.compiler.ir.index import ZERO, Indices, Var
from kernelloop.compiler.ir.scalars import ATOM, PRODUCT, SUM
from kernelloop.compiler.ir.spelling import plainly_divides
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.plan.fusion import FusedKernel

MAX_UNROLLED = 32


class Reductions:
    """Writes them for one kernel. `block` names the tile's length along the reduced axis."""

    def __init__(self, values: Values, kernel: FusedKernel, axis: int, block: str, block_size: int) -> None:
        self._values, self._body, self._frame = values, values.body, kernel.frame
        self._block, self._block_size = block, block_size
        self._across = kernel.frame.across or Var("none", 1)
        self._axis, self._start = axis, ""
        self.looped = kernel.frame.across is not None and block_size < kernel.frame.length
        self.levels: dict[Tensor, int] = {}
        """How many passes over the reduced axis must end before a tensor is known."""
        for tensor in kernel.inside:
            runs = isinstance(tensor.op, ops.Reduce) and not tensor.op.serial
            self.levels[tensor] = (
                max((self.levels.get(arg, 0) for arg in tensor.args[: 1 if runs else None]), default=0) + runs
            )
        self.in_pass: Callable[[int], None] = lambda _: None
        """Called inside each pass, with its level."""

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[None]:
        """One pass over the reduced axis."""
        start = self._body.names.new("start")
        frame, name = self._frame, self._across.name
        with self._body.loop(f"{start} in range(0, {self._body.size(frame.length).text}, {self._block})"):
            first = f"{self._part_start()} + {start}" if frame.part else start
            self._body.add(f"{name} = {first} + {self._body.lanes(self._block, self._axis)}")
            ragged = not plainly_divides(frame.chunk or self._block_size, self._across.size)
            self._body.bind(self._across, name, {self._axis: self._block}, ragged)
            self._start = start
            yield

    def reduce(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        assert isinstance(tensor.op, ops.Reduce)
        if tensor.op.serial:
            return self._serial(tensor, tensor.op, at, guards)
        if not self.looped:
            return self._in_tile(tensor, tensor.op, at, guards)
        found = self._in_loop(self._siblings(tensor), at, guards)
        self._body.scopes[-1].known |= {(each, at, guards): value for each, value in found.items()}
        return found[tensor]

    def scan(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        assert isinstance(tensor.op, ops.Scan)
        body, kind, dtype = self._body, tensor.op.kind, working_type(tensor)
        axes = body.axes(self._values.relevant(at, guards)[1])
        terms = body.spread(self._values.named(tensor.args[0], at, guards), axes, dtype)
        running = f"tl.cum{kind}({terms.text}, {self._axis})"
        if not self.looped:
            return Expression(running, axes)
        with body.outside(body.depth - 1):
            carry = self._filled("carry", _neutral(kind, tensor), self._without_axis(axes), dtype)
        symbol = "+" if kind == "sum" else "*"
        result = body.assign(noun(tensor), Expression(f"{carry.text} {symbol} {running}", axes))
        body.add(f"{carry.text} {symbol}= {self._folded(kind, terms).text}")
        return result

    def _serial(self, tensor: Tensor, op: ops.Reduce, at: Indices, guards: Guards) -> Expression:
        body, shape = self._body, access.reduced_shape(tensor)
        axes = body.axes(self._values.relevant(at, guards)[1])
        total = self._filled(noun(tensor), _neutral(op.kind, tensor), axes, working_type(tensor))
        taps = []
        with contextlib.ExitStack() as loops:
            for axis, size in enumerate(shape):
                unrolled = math.prod(shape[axis:]) <= MAX_UNROLLED and not self._frame.products
                counter = "tl.static_range" if unrolled else "range"
                taps.append(Var(body.names.new("tap"), size))
                loops.enter_context(body.loop(f"{taps[-1].name} in {counter}({body.size(size).text})"))
                body.bind(taps[-1], taps[-1].name)
            inner = access.replaced(at, op.dims, [tap.index for tap in taps])
            self._accumulate(tensor, total, self._values(tensor.args[0], inner, guards))
        if op.kind == "mean":
            return Expression(f"{total.text} / {body.size(math.prod(shape)).within(ATOM)}", axes, PRODUCT)
        return total

    def _in_tile(self, tensor: Tensor, op: ops.Reduce, at: Indices, guards: Guards) -> Expression:
        terms = self._terms(tensor, at, guards)
        total = self._folded(op.kind, terms, tensor.is_float)
        if op.kind == "mean":
            return Expression(f"{total.text} / {self._count().within(ATOM)}", total.axes, PRODUCT)
        return total

    def _in_loop(self, tensors: list[Tensor], at: Indices, guards: Guards) -> dict[Tensor, Expression]:
        """One pass for them all. Each lane keeps a result of its own, and the lanes' are joined at the end."""
        body = self._body
        axes = {**body.axes(self._values.relevant(at, guards)[1]), self._axis: self._block}
        partners = {each.args[1]: each for each in tensors if len(each.args) > 1 and each.args[1] in tensors}
        lanes = {}
        for each in tensors:
            start = _neutral(_kind(each), each)
            if each in partners.values() and _kind(each).startswith("arg"):
                start = "0"  # Stays only where every term is the worst that there is, and then the first is the answer.
            lanes[each] = self._filled(f"lane_{noun(each)}", start, axes, working_type(each))
        with self.each_tile():
            for each in tensors:
                if each in partners:
                    terms = self._values.named(each.args[0], self._inner(each, at), guards)
                    self._online(_kind(partners[each]), terms, lanes[each].text, lanes[partners[each]].text)
                elif each not in partners.values():
                    self._accumulate(each, lanes[each], self._terms(each, at, guards))
            self.in_pass(self.levels[tensors[0]])
        found = {}
        for each in tensors:
            if each in partners:
                found[each], found[partners[each]] = self._joined(each, partners[each], lanes)
            elif each not in partners.values():
                total = self._folded(_kind(each), lanes[each], each.is_float)
                text = f"{total.text} / {self._count().within(ATOM)}" if _kind(each) == "mean" else total.text
                found[each] = body.assign(noun(each), Expression(text, total.axes))
        return found

    def _online(self, kind: str, terms: Expression, center: str, total: str) -> None:
        """Updates an extreme and its place, a mean and its squares as Welford does, or an online softmax."""
        body = self._body
        if kind.startswith("arg"):
            mask = body.mask(frozenset({self._across}))
            test = f"~({terms.text} {'<=' if kind == 'argmax' else '>='} {center}) & ({center} == {center})"
            better = body.assign("better", Expression(f"{test} & {mask.text}" if mask else test)).text
            body.add(f"{center} = tl.where({better}, {terms.text}, {center})")
            body.add(f"{total} = tl.where({better}, {self._across.name}, {total})")
            return
        if kind == "squares":
            delta = body.assign("delta", self._masked(Expression(f"{terms.within(SUM)} - {center}"), "0.0")).text
            body.add(f"{center} += {delta} * (1.0 / ({self._start} // {self._block} + 1))")
            body.add(f"{total} += {self._masked(Expression(f'{delta} * ({terms.text} - {center})'), '0.0').text}")
            return
        terms = self._masked(terms, 'float("-inf")')
        terms = terms if terms.text.isidentifier() else body.assign("score", terms)
        peak = body.assign("new_peak", Expression(f"tl.maximum({center}, {terms.text})")).text
        shift = body.assign("shift", Expression(finite(peak))).text
        body.add(
            f"{total} = {total} * tl.exp({center} - {shift}) + tl.exp({terms.text} - {shift})", f"{center} = {peak}"
        )

    def _joined(self, center: Tensor, total: Tensor, lanes: dict[Tensor, Expression]) -> tuple[Expression, Expression]:
        body, centers, totals = self._body, lanes[center], lanes[total]
        if _kind(total).startswith("arg"):
            middle = body.assign(noun(center), self._folded(_kind(center), centers, center.is_float))
            terms = f"tl.where({_is_extreme(centers.text, middle.text)}, {totals.text}, {self._last()})"
            return middle, body.assign(noun(total), self._folded("min", Expression(terms, centers.axes)))
        if _kind(total) == "exps":
            middle = body.assign(noun(center), self._folded("max", centers))
            terms = f"{totals.text} * tl.exp({centers.text} - {finite(middle.text)})"
        else:
            count, lane = self._count().within(ATOM), body.lanes(self._block, self._axis)
            seen = body.assign("seen", Expression(f"({count} + {self._block} - 1 - {lane}) // {self._block}")).text
            weighted = self._folded("sum", Expression(f"{centers.text} * {seen}", centers.axes))
            middle = body.assign(noun(center), Expression(f"{weighted.text} / {count}", weighted.axes))
            shift = body.assign("shift", Expression(f"{centers.text} - {middle.text}")).text
            terms = f"{totals.text} + {seen} * {shift} * {shift}"
        return middle, body.assign(noun(total), self._folded("sum", Expression(terms, centers.axes)))

    def _siblings(self, tensor: Tensor) -> list[Tensor]:
        """The reductions that can share its pass."""
        visits = Counter(read.tensor for read in set(self._frame.reductions))
        places = {read.tensor: read.at for read in self._frame.reductions if isinstance(read.tensor.op, ops.Reduce)}
        if visits[tensor] > 1:
            return [tensor]
        alike = (each for each, at in places.items() if visits[each] == 1 and at == places[tensor])
        return [each for each in alike if self.levels[each] == self.levels[tensor] and each.shape == tensor.shape]

    def _inner(self, tensor: Tensor, at: Indices) -> Indices:
        return access.reduced_at(tensor, at, self._across.index if self._across.size > 1 else ZERO)

    def _terms(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        """What is folded, with the neutral element in the lanes beyond the end."""
        kind, value = _kind(tensor), self._values(tensor.args[0], self._inner(tensor, at), guards)
        if len(tensor.args) > 1:
            center = self._values.named(tensor.args[1], at, guards)
            axes = {**center.axes, **value.axes}
            if kind.startswith("arg"):
                place = self._body.index(self._across.index)
                found = _is_extreme(
                    self._values.named(tensor.args[0], self._inner(tensor, at), guards).text, center.text
                )
                value = Expression(f"tl.where({found}, {place.text}, {self._last()})", {**axes, **place.axes})
            elif kind == "exps":
                peak = finite(center.text) if self._frame.part else center.text
                value = Expression(f"tl.exp({value.within(SUM)} - {peak})", axes)
            else:
                shift = self._body.assign("centered", Expression(f"{value.within(SUM)} - {center.text}", axes))
                value = Expression(f"{shift.text} * {shift.text}", axes, PRODUCT)
        if not tensor.is_float and not value.text.endswith("tl.int64)"):
            value = Expression(f"tl.cast({value.text}, tl.int64)", value.axes)
        value = self._masked(value, _neutral(kind, tensor))
        return self._body.spread(value, {self._axis: self._block}, working_type(tensor))

    def _masked(self, value: Expression, neutral: str) -> Expression:
        mask = self._body.mask(frozenset({self._across}))
        return (
            Expression(f"tl.where({mask.text}, {value.text}, {neutral})", {**value.axes, **mask.axes})
            if mask
            else value
        )

    def _folded(self, kind: str, terms: Expression, keeps_nan: bool = False) -> Expression:
        axes, function = self._without_axis(terms.axes), "max" if kind == "max" else "sum"
        function = "min" if kind in ("min", "argmax", "argmin") else function
        arguments = [terms.text, str(self._axis if axes or self._body.rank == 1 else None)]
        if kind == "prod" or (keeps_nan and kind in ("max", "min")):
            function, arguments = "reduce", [*arguments, "product_of" if kind == "prod" else f"{kind}_or_nan"]
        return Expression(f"tl.{function}({', '.join(arguments)}{', keep_dims=True' if axes else ''})", axes)

    def _accumulate(self, tensor: Tensor, total: Expression, value: Expression) -> None:
        kind = _kind(tensor)
        if kind in ("max", "min", "argmax", "argmin"):
            function = f"{kind}_or_nan" if tensor.is_float else "tl.maximum" if kind == "max" else "tl.minimum"
            self._body.add(f"{total.text} = {function}({total.text}, {value.text})")
        else:
            self._body.add(f"{total.text} {'*' if kind == 'prod' else '+'}= {value.text}")

    def _filled(self, name: str, value: str, axes: dict[int, str], dtype: str) -> Expression:
        shape = self._body.shape(axes)
        text = f"tl.zeros({shape}, {dtype})" if value in ("0", "0.0") else f"tl.full({shape}, {value}, {dtype})"
        return self._body.assign(name, Expression(text, axes))

    def _count(self) -> Expression:
        """Of the terms that this program reduces."""
        frame, size = self._frame, self._across.size
        if not frame.part or plainly_divides(frame.chunk, size):
            return self._body.size(frame.length)
        text = f"tl.minimum({self._body.size(size).text} - {self._part_start()}, {frame.chunk})"
        return self._body.once("count", [], lambda: self._body.assign("count", Expression(text)))

    def _last(self) -> str:
        return self._body.size(self._across.size - 1).text

    def _part_start(self) -> str:
        assert self._frame.part
        return self._body.index(self._frame.part.index * self._frame.chunk).text

    def _without_axis(self, axes: Axes) -> dict[int, str]:
        return {axis: length for axis, length in axes.items() if axis != self._axis}


def finite(peak: str) -> str:
    """Zero in the place of minus infinity, which would make every `exp(x - peak)` a NaN."""
    return f'tl.where({peak} == float("-inf"), 0.0, {peak})'


def _is_extreme(value: str, extreme: str) -> str:
    """A NaN counts as the extreme, as in PyTorch."""
    return f"({value} == {extreme}) | ({value} != {value})"


def _kind(reduction: Tensor) -> str:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op.kind


def _neutral(kind: str, like: Tensor) -> str:
    if kind in ("max", "min", "argmax", "argmin"):
        sign = "-" if kind == "max" else ""
        return f'float("{sign}inf")' if like.is_float else "-(2**63)" if sign else "2**63 - 1"
    return ("1" if kind == "prod" else "0") + (".0" if like.is_float else "")
