"""Gives each product its method, and its operands the layout which that method needs."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.access import is_library
from kernelloop.compiler.ir.tensor import Computation, Tensor, operands_first
from kernelloop.compiler.plan import products
from kernelloop.compiler.plan.fusion import is_called
from kernelloop.compiler.plan.products import Surroundings, extents
from kernelloop.compiler.plan.strides import Strides, channels_last, copied
from kernelloop.compiler.plan.tails import Tails, identity
from kernelloop.compiler.rewrite import direct
from kernelloop.compiler.rewrite.affine import stored_anyway
from kernelloop.compiler.schedule import Chooser, KernelSchedule, Unit, cdiv

MANY_SLICES = 12
"""More slices along one axis than this are the steps of a loop."""
WORTH_PACKING = 1 << 14
"""With this many pixels, a launch that puts a convolution's weights in the order of their use pays for itself."""


def choose_methods(
    program: Computation, chooser: Chooser, strides: Strides, budget: Mapping[str, float]
) -> Computation:
    """`budget` says how many calls of each kind may go to the library."""
    chosen = program.rewritten(Methods(program, chooser, strides, budget).rule)
    if not any(isinstance(each.op, ops.Matmul) and is_library(each) for each in chosen.tensors()):
        return chosen
    return _with_biases(chosen)


class Methods:
    """The rule of `choose_methods`."""

    def __init__(self, program: Computation, chooser: Chooser, strides: Strides, budget: Mapping[str, float]) -> None:
        self._chooser, self._strides, self._left = chooser, strides, dict(budget)
        self._tails = Tails(program)
        slices = {(each.args[0].shape, each.op) for each in program.tensors() if isinstance(each.op, ops.Slice)}
        self._slices = Counter((shape, op.dim) for shape, op in slices)
        self._packed: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def rule(self, tensor: Tensor, _: Counter[Tensor]) -> Tensor | None:
        match tensor.op:
            case ops.Conv():
                return self._conv(tensor, tensor.op)
            case ops.Scores():
                return replace(tensor, op=ops.Scores(schedule=KernelSchedule(method="fused", tiles=(32, 32, 32))))
            case ops.Matmul():
                return self._matmul(tensor)
            case ops.FlashAttention():
                return self._attention(tensor, tensor.op)
            case ops.Recurrence():
                return replace(tensor, args=tuple(self._arranged(arg, range(arg.rank)) for arg in tensor.args))
            case ops.Slice(dim) if self._slices[tensor.args[0].shape, dim] > MANY_SLICES:
                viewed = tensor.reads_memory and self._strides.is_strided(tensor)
                return Tensor(ops.HostView(), (tensor,), tensor.shape, tensor.dtype) if viewed else None
            case ops.Scatter():
                return replace(tensor, args=(self._viewed(tensor.args[0]), *tensor.args[1:]))
            case ops.Concat() if is_called(tensor):
                return replace(tensor, args=tuple(map(self._viewed, tensor.args)))
        return None

    def _conv(self, conv: Tensor, op: ops.Conv) -> Tensor:
        (x, weight), last = conv.args, channels_last(conv.rank)
        is_last = self._strides.lies_in(x, last) and x.shape[1] > 1
        around = Surroundings(self._left.get("convolution", 0) >= 1, is_last, **self._tails.of(conv))
        kind = f"{'conv_transpose' if op.transposed else 'conv'}{conv.rank - 2}d"
        unit = self._choose(kind, conv, around, products.conv_options(conv, around))
        choice, name = unit.choice, unit.name
        if choice.method == "direct":
            if is_last and not op.transposed:  # Neighbouring lanes then differ in their channel.
                weight = self._arranged(weight, (*range(1, conv.rank), 0), name)
            return direct.conv(replace(conv, args=(x, weight)), name)
        if choice.method == "unfolded":
            return direct.unfolded(conv, self._matmul)
        if choice.method == "library":
            self._left["convolution"] -= 1
            order = last if choice.layout else tuple(range(conv.rank))
            x, weight = self._arranged(x, order, name), self._arranged(weight, order, name)
        else:
            x = self._arranged(x, last, name) if choice.layout else x
            size = extents(conv)
            if size.m >= WORTH_PACKING and size.k % choice.tiles[2] and not op.transposed:
                op, flat = replace(op, flat_weight=True), build.permute(weight, last)
                rows = self._padded(build.reshape(flat, (weight.shape[0], size.k)), choice.tiles[2], name)
                weight = build.permute(build.reshape(rows, flat.shape), [last.index(axis) for axis in range(conv.rank)])
            elif size.m >= WORTH_PACKING or choice.layout:
                weight = self._arranged(weight, (1, *last[1:-1], 0) if op.transposed else last, name)
        return replace(conv, op=replace(op, schedule=choice, unit=name), args=(x, weight))

    def _matmul(self, matmul: Tensor) -> Tensor:
        a, b = matmul.args
        copies = sum(arg.numel for arg in matmul.args if not self._strides.is_strided(arg))
        fits = copies <= 2 * (a.base.numel + b.base.numel) and a.dtype == b.dtype == matmul.dtype
        unpacked = self._strides(a)[-1] != 1 or self._strides(b)[-2] != 1
        around = Surroundings(self._left.get("matmul", 0) >= 1 and fits, unpacked=unpacked, **self._tails.of(matmul))
        unit = self._choose("matmul", matmul, around, products.matmul_options(matmul, around))
        choice, name = unit.choice, unit.name
        if choice.method == "direct":
            return direct.matmul(matmul, name)
        op = ops.Matmul(schedule=choice, unit=name)
        if choice.method == "library":
            self._left["matmul"] -= 1
            if b.rank == 2 and not self._strides.is_strided(build.reshape(a, (a.numel // a.shape[-1], a.shape[-1]))):
                a = self._arranged(a, range(a.rank), name)
            return replace(matmul, op=op, args=(self._viewed(a), self._viewed(b)))
        if choice.layout == "packed":
            a, b = self._depth_last(a, name), build.transpose(self._depth_last(build.transpose(b), name))
        if choice.splits > 1:
            return _split_depth(matmul, a, b, op)
        return replace(matmul, op=op, args=(a, b))

    def _attention(self, attention: Tensor, op: ops.FlashAttention) -> Tensor:
        inside = operands_first(attention.args[:1], lambda each: isinstance(each.op, ops.Map))
        head = max(each.args[0].shape[-1] for each in inside if isinstance(each.op, ops.Scores))
        unit = self._choose("attention", attention, (head, len(inside)), products.attention_options(attention, head))
        return replace(attention, op=replace(op, schedule=unit.choice, unit=unit.name))

    def _choose(self, kind: str, product: Tensor, around: object, options: list[KernelSchedule]) -> Unit:
        return self._chooser.choose(f"{kind}_{product.dtype}", extents(product), (identity(product), around), options)

    def _arranged(self, tensor: Tensor, order: tuple[int, ...] | range, unit: str = "") -> Tensor:
        key = tensor, tuple(order)
        if key not in self._packed:
            self._packed[key] = self._strides.arranged(tensor, order, unit)
        return self._packed[key]

    def _viewed(self, tensor: Tensor) -> Tensor:
        return tensor if self._strides.is_strided(tensor) else copied(tensor, range(tensor.rank))

    def _depth_last(self, tensor: Tensor, unit: str) -> Tensor:
        """Tensor cores read 32-bit operands along the summed axis, and in aligned pieces of 16 bytes."""
        *others, step = self._strides(tensor)
        if step == 1 and not any(stride % 4 for stride in others):
            return tensor
        return self._padded(tensor, 16, unit)

    def _padded(self, tensor: Tensor, multiple: int, unit: str) -> Tensor:
        """A view of a dense copy, whose last axis is filled up with zeros."""
        depth = tensor.shape[-1]
        padded = build.pad(tensor, [0] * tensor.rank, build.resized(tensor.shape, -1, cdiv(depth, multiple) * multiple))
        return build.narrow(self._arranged(padded, range(tensor.rank), unit), -1, 0, depth)


def _split_depth(matmul: Tensor, a: Tensor, b: Tensor, op: ops.Matmul) -> Tensor:
    """Each part of the summed axis is a product of its own, in float32, and the parts are added up."""
    splits, lead = op.schedule.splits, b.shape[:-2]
    a = build.reshape(a, (*lead, a.numel // a.shape[-1] // math.prod(lead), splits, a.shape[-1] // splits))
    a, b = build.transpose(a, -3, -2), build.split_axis(b, b.rank - 2, splits)
    parts = Tensor(op, (a, b), (*a.shape[:-1], b.shape[-1]), "float32", "partial_product")
    return build.convert(
        build.reshape(build.reduce("sum", parts, [-3], serial=splits <= 16), matmul.shape), matmul.dtype
    )


def _with_biases(program: Computation) -> Computation:
    """The library adds a bias itself where no kernel of ours follows that could."""
    final = {(each.shape, each.dtype) for each in stored_anyway(program) if each.function in ("add", "convert")}

    def rule(tensor: Tensor, readers: Counter[Tensor]) -> Tensor | None:
        total = tensor.args[0] if tensor.function == "convert" else tensor
        if (tensor.shape, tensor.dtype) not in final or total.function != "add":
            return None
        product, bias = (arg.args[0] if arg.function == "convert" else arg for arg in total.args)
        if isinstance(bias.op, ops.Reshape) and bias.args[0].function == "convert":
            bias = build.reshape(bias.args[0].args[0], bias.shape)
        if not (isinstance(product.op, ops.Matmul) and is_library(product) and readers[product] == 1):
            return None
        if len(product.args) > 2 or product.args[1].rank > 2 or not bias.dtype == product.dtype == tensor.dtype:
            return None
        if product.shape != tensor.shape or not bias.numel == bias.shape[-1] == tensor.shape[-1]:
            return None
        return replace(product, args=(*product.args, build.reshape(bias, bias.shape[-1:])))

    return program.rewritten(rule)
