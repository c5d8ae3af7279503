"""Elements of tensors as Triton's expressions: loads, views, and elementwise ops."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from kernelloop.compiler.emit.body import Binding, Body, Expression
from kernelloop.compiler.emit.text import called, noun, number, triton_type
from kernelloop.compiler.ir import access, ops
from kernelloop.compiler.ir.access import InRange, broadcast
from kernelloop.compiler.ir.index import Index, Indices, Var, offset, vars_of
from kernelloop.compiler.ir.scalars import ATOM, COMPARISON, FUNCTIONS, SIGN, SUM
from kernelloop.compiler.ir.sizes import Computed, Size
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.plan.strides import Strides

Guards = tuple[InRange, ...]
Looper = Callable[[Tensor, Indices, Guards], Expression]
LONG = 64
"""An expression of more characters gets a variable."""


def working_type(tensor: Tensor) -> str:
    """Of its values inside a kernel."""
    return "tl.float32" if tensor.is_float else triton_type(tensor.dtype)


class Values:
    """Writes the elements that one kernel needs. `loopers` write those of ops that have a loop of their own."""

    def __init__(
        self,
        body: Body,
        strides: Strides,
        pointers: Mapping[Tensor, str],
        inside: Iterable[Tensor],
        stored: list[Tensor],
    ) -> None:
        self.body, self._strides, self.pointers = body, strides, pointers
        self._uses = Counter([*stored, *(arg for tensor in inside for arg in tensor.args)])
        self.loopers: dict[type[ops.TensorOp], Looper] = {}

    def __call__(self, tensor: Tensor, at: Indices, guards: Guards = ()) -> Expression:
        """The element. Where a guard fails it is anything, and no memory is touched for it."""
        if isinstance(tensor.op, ops.Fill):
            return self.literal(tensor.op.value)
        if isinstance(tensor.op, ops.Reindex):
            value = self(tensor.args[0], access.through_view(tensor, at), guards)
            return value if self._uses[tensor] == 1 else self._kept(tensor, at, guards, lambda _: value, True)
        return self._kept(tensor, at, guards, lambda kept: self._compute(tensor, at, kept), self._uses[tensor] > 1)

    def literal(self, value: ops.Number) -> Expression:
        if isinstance(value, Size):
            return self.body.size(value)
        if isinstance(value, Computed):
            is_call, operands = value.form.endswith(")"), map(self.literal, value.operands)
            text = value.form.format(*(each.text if is_call else each.within(ATOM) for each in operands))
            return Expression(text, binding=ATOM if is_call else SUM, is_literal=True)
        negative = not isinstance(value, bool) and math.isfinite(value) and math.copysign(1, value) < 0
        return Expression(number(value), binding=SIGN if negative else ATOM, is_literal=True)

    def named(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        """The element as a variable, for a caller that writes it more than once."""
        value = self(tensor, at, guards)
        return value if value.text.isidentifier() or value.is_literal else self.body.assign(noun(tensor), value)

    def relevant(self, at: Indices, guards: Guards) -> tuple[Guards, frozenset[Var]]:
        """The guards that bear on this index, and the variables of both."""
        used = vars_of(at)
        if guards:
            related = self.body.ancestry(used)
            guards = tuple(guard for guard in guards if not related.isdisjoint(guard.at.vars))
        return guards, used.union(*(guard.at.vars for guard in guards))

    def load(
        self,
        tensor: Tensor,
        at: Indices,
        guards: Guards,
        other: str | None = None,
        summed: frozenset[Var] = frozenset(),
    ) -> Expression:
        """From a stored tensor or a view of one, in its own dtype. Lanes beyond a `summed` variable get `other` too."""
        while isinstance(tensor.op, ops.Reindex):
            tensor, at = tensor.args[0], access.through_view(tensor, at)
        place = offset(at, self._strides(tensor))
        if other is None:
            guards, _ = self.relevant((place,), guards)
        mask = self.body.mask(place.vars | summed, guards)
        axes = {**self.body.axes(place.vars), **(mask.axes if mask else {})}
        arguments = [self.body.pointer(self.pointers[tensor], place, axes)]
        if mask:
            if any(self.body.bindings[var].checked for var in place.vars):
                other = other or ('float("nan")' if tensor.is_float else "0")
            other = other or (None if tensor.is_float else "0")
            arguments += [f"mask={mask.text}", *([f"other={other}"] if other else [])]
        name = self.body.names.new(self.pointers[tensor].removesuffix("_ptr"))
        self.body.add(*called(f"{name} = tl.load", arguments, 4 * len(self.body.scopes)))
        return Expression(name, axes)

    def store(self, pointer: str, tensor: Tensor, at: Indices, guards: Guards, value: Expression) -> None:
        place = offset(at, self._strides(tensor))
        mask = self.body.mask(place.vars, guards)
        arguments = [self.body.pointer(pointer, place, {**value.axes, **(mask.axes if mask else {})}), value.text]
        self.body.call("tl.store", *arguments, *([f"mask={mask.text}"] if mask else []))

    def indirect(self, index: Tensor, at: Indices, guards: Guards, size: int) -> Index:
        """The value of an index tensor's element, as an index."""
        if (plain := access.plain_index(index, at)) is not None:
            return plain
        value, (_, used) = self(index, at, guards), self.relevant(at, guards)
        if not value.text.isidentifier():
            value = self.body.once((index, at, "index"), used, lambda: self.body.assign("source", value))
        var, depth = Var("index", size), max((self.body.bindings[each].depth for each in used), default=0)
        self.body.bindings[var] = Binding(
            value.text, depth, value.axes, checked=index.reads_memory, parents=self.body.ancestry(used)
        )
        return var.index

    def _kept(
        self, tensor: Tensor, at: Indices, guards: Guards, compute: Callable[[Guards], Expression], shared: bool
    ) -> Expression:
        guards, used = self.relevant(at, guards)

        def make() -> Expression:
            value = compute(guards)
            if value.text.isidentifier() or value.is_literal:
                return value
            wanted = shared or len(value.text) > LONG or (tensor.label and tensor.function != "convert")
            return self.body.assign(noun(tensor), value) if wanted else value

        return self.body.once((tensor, at, guards), used, make)

    def _compute(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        if tensor in self.pointers:
            return self._widened(tensor, self.load(tensor, at, guards))
        match tensor.op:
            case ops.Iota(dim):
                return self.body.index(at[dim])
            case ops.Copy():
                return self(tensor.args[0], at, guards)
            case ops.Map() if tensor.function == "abs" and self._is_accumulator(tensor.args[0]):
                # `tl.abs` becomes a mask of bits, and ptxas 12.8 drops a short loop's products if only that reads them.
                value = self.named(tensor.args[0], broadcast(tensor.args[0], at), guards)
                return Expression(f"tl.maximum({value.text}, -{value.text})", value.axes)
            case ops.Map():
                return _applied(tensor, [self(arg, broadcast(arg, at), guards) for arg in tensor.args])
            case ops.Pad() | ops.Concat():
                return self._pieced(tensor, at, guards)
            case ops.Gather():
                source, *indices = tensor.args
                places = zip(indices, source.shape, strict=True)
                return self(source, tuple(self.indirect(i, broadcast(i, at), guards, n) for i, n in places), guards)
        return self.loopers[type(tensor.op)](tensor, at, guards)

    def _is_accumulator(self, tensor: Tensor) -> bool:
        """Whether it may hold the sums of one of this kernel's products, with no arithmetic on them since."""
        if tensor in self.pointers or not tensor.is_float:
            return False
        moves = isinstance(tensor.op, ops.Reindex | ops.Copy | ops.Pad | ops.Concat | ops.Gather)
        if moves or tensor.function in ("convert", "where", "abs"):
            return any(map(self._is_accumulator, tensor.args))
        return isinstance(tensor.op, ops.Contraction)

    def _widened(self, tensor: Tensor, loaded: Expression) -> Expression:
        if tensor.dtype in ("float16", "bfloat16"):
            lines = self.body.scopes[-1].lines
            lines[-1] += ".to(tl.float32)"
        return loaded

    def _pieced(self, tensor: Tensor, at: Indices, guards: Guards) -> Expression:
        found = access.pieces(tensor, at)
        if isinstance(tensor.op, ops.Pad):
            result = self.literal(tensor.op.value)
            if found and found[0].guards and found[0].tensor.base in self.pointers:
                source, inner, own = found[0]
                return self._widened(source, self.load(source, inner, guards + own, result.text))
        else:
            assert isinstance(tensor.op, ops.Concat)
            last = found.pop() if found else access.Read(tensor.args[0], at, (InRange(at[tensor.op.dim], 0),))
            result = self(last.tensor, last.at, guards + last.guards)
        for piece in reversed(found):
            value, mask = self(piece.tensor, piece.at, guards + piece.guards), self.body.mask(frozenset(), piece.guards)
            if mask is not None:
                axes = {**mask.axes, **value.axes, **result.axes}
                value = Expression(f"tl.where({mask.text}, {value.text}, {result.text})", axes)
            result = value if len(value.text) <= LONG else self.body.assign(noun(tensor), value)
        return result


def _applied(tensor: Tensor, operands: list[Expression]) -> Expression:
    name, first, source = tensor.function, operands[0], tensor.args[0]
    if first.is_literal and (name == "where" or all(operand.is_literal for operand in operands)):
        first = operands[0] = Expression(f"tl.full((), {first.text}, {working_type(source)})")
    axes = {axis: length for operand in operands for axis, length in operand.axes.items()}
    if name == "round":
        return Expression(f"{first.within(ATOM)}.to({triton_type(tensor.dtype)}).to(tl.float32)", axes)
    if name == "convert":
        if source.is_float and tensor.is_float:
            return first
        if tensor.dtype == "bool":
            return Expression(f"{first.within(SUM)} != 0", axes, COMPARISON)
        return Expression(f"tl.cast({first.text}, {working_type(tensor)})", axes)
    if name == "shift_left" or (name == "mul" and not tensor.is_float and not _is_small(tensor)):
        operands[0] = Expression(f"tl.cast({first.text}, tl.int64)", first.axes)
    if name in ("maximum", "minimum") and tensor.is_float:
        return Expression(f"{name[:3]}_or_nan({first.text}, {operands[1].text})", axes)
    function = FUNCTIONS[name]
    if function.binding == ATOM:
        texts = [operand.text for operand in operands]
    elif function.binding > SUM:  # Comparisons would chain, and few know how `&` and `|` bind.
        loosest = SUM if function.binding == COMPARISON else SIGN
        texts = [operand.within(loosest) for operand in operands]
    else:
        texts = [
            operand.within(function.binding - (place == len(operands) - 1)) for place, operand in enumerate(operands)
        ]
    return Expression(function.triton.format(*texts), axes, function.binding)


def _is_small(product: Tensor) -> bool:
    """Whether a product of whole numbers is safe as it is. Indices have 32 bits inside a kernel, and not 64."""
    index, factor = (arg.base for arg in product.args)
    if isinstance(index.op, ops.Iota) and isinstance(factor.op, ops.Fill):
        return index.numel * abs(factor.op.value) < 1 << 30
    return any(isinstance(each.op, ops.Source) and each.dtype == "int64" for each in (index, factor))
