"""Sums, means and average pools of a product, moved to its operands. The product then has far fewer results."""

import math
from collections import Counter
from dataclasses import replace

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.build import Operand, add, apply, iota, mul, reshape, sub, where
from kernelloop.compiler.ir.ops import Ints
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.rewrite.affine import affine_of, axes_kept, column_axis, per_column, scaled


def sum_first(tensor: Tensor, readers: Counter[Tensor]) -> Tensor | None:
    op = tensor.op
    if not isinstance(op, ops.Reduce) or op.kind not in ("sum", "mean") or readers[tensor.args[0]] > 1:
        return None
    x = tensor.args[0]
    windows = x.args[0] if x.function == "convert" else x
    if isinstance(windows.op, ops.Windows):
        total = _pool_first(windows, op.dims, readers) if readers[windows] <= 1 else None
    else:
        total = _total_first(x, op.dims, readers)
    if total is None:
        return None
    total = reshape(build.convert(total, "float32"), tensor.shape)
    return build.div(total, x.numel // tensor.numel) if op.kind == "mean" else total


def _total_first(x: Tensor, dims: Ints, readers: Counter[Tensor]) -> Tensor | None:
    found = affine_of(x, readers)
    if found is None or found.product.dtype != "float32":
        return None
    product, scale, shift = found
    if not _is_constant(scale, x, dims):
        factors = per_column(scale, product) if product.shape == x.shape else None
        if factors is None:
            return None
        product, scale = scaled(product, factors), 1.0
    kept = axes_kept(product.shape, x.shape) or {}
    axes = sorted(kept[dim] for dim in dims)
    total = _conv_total(product, axes) if isinstance(product.op, ops.Conv) else _matmul_total(product, axes)
    if total is None:
        return None
    shape = [1 if axis in dims else size for axis, size in enumerate(x.shape)]
    if isinstance(shift, Tensor):
        shift = build.with_rank(shift, x.rank)
        shift = mul(build.reduce("sum", shift, dims), math.prod(x.shape[d] for d in dims if shift.shape[d] == 1))
    else:
        shift *= x.numel // math.prod(shape)
    return add(mul(reshape(total, shape), scale), shift)


def _matmul_total(product: Tensor, axes: list[int]) -> Tensor | None:
    a, b = product.args
    rows = [axis for axis in axes if axis != product.rank - 1]
    if b.rank > 2 and any(axis < product.rank - 2 for axis in rows):
        return None
    a = build.reduce("sum", a, rows).named("row_sum")
    if product.rank - 1 in axes:
        b = build.reduce("sum", b, [-1]).named("weight_sum")
    return _of_sums(a, b, product.label)


def _conv_total(conv: Tensor, axes: list[int]) -> Tensor | None:
    op, (x, weight) = conv.op, conv.args
    assert isinstance(op, ops.Conv)
    if op.groups > 1 or any(conv.shape[axis] < 2 * weight.shape[axis] for axis in axes if axis > 1):
        return None
    if op.transposed:
        weight = build.transpose(weight, 0, 1)
    if 0 in axes:
        x = build.reduce("sum", x, [0]).named("batch_sum")
    if 1 in axes:
        weight = build.reduce("sum", weight, [0]).named("weight_sum")
    spatial = [axis for axis in axes if axis > 1]
    uncropped = [axis for axis in spatial if op.transposed and op.padding[axis - 2] == 0]
    x, weight = (build.reduce("sum", each, uncropped).named("total") for each in (x, weight))
    for axis in spatial:
        if axis not in uncropped:
            x, weight = _taps_to_channels(conv, op, x, weight, axis)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(conv.shape))
    if len(spatial) == conv.rank - 2:
        return _of_sums(reshape(x, x.shape[:2]), build.transpose(reshape(weight, weight.shape[:2])), "conv")

    def without(values: Ints, neutral: int) -> Ints:
        return tuple(neutral if axis in axes else value for axis, value in enumerate(values, 2))

    op = replace(op, stride=without(op.stride, 1), padding=without(op.padding, 0), dilation=without(op.dilation, 1))
    return Tensor(op, (x, build.transpose(weight, 0, 1) if op.transposed else weight), shape, conv.dtype, conv.label)


def _taps_to_channels(conv: Tensor, op: ops.Conv, x: Tensor, weight: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Sums, for each tap along `axis`, the inputs that it meets. The taps then count as further channels."""
    s, p, d, taps = op.stride[axis - 2], op.padding[axis - 2], op.dilation[axis - 2], weight.shape[axis]
    spaced = build.split_axis(x, 1, x.shape[1])
    shape = build.resized(spaced.shape, 2, taps)
    place, reach = iota(shape, axis + 1), sub(mul(iota(shape, 2), d), p)
    if op.transposed:
        meets = _within(add(mul(place, s), reach), conv.shape[axis])
    else:
        meets = _hits(sub(place, reach), s, conv.shape[axis])
    sums = build.reduce("sum", where(meets, spaced, 0.0), [axis + 1]).named("tap_sum")
    weight = build.permute(weight, [0, 1, axis, *(other for other in range(2, weight.rank) if other != axis)])
    rest = iter(weight.shape[3:])
    sizes = (weight.shape[0], weight.shape[1] * taps, *(1 if a == axis else next(rest) for a in range(2, x.rank)))
    return reshape(sums, build.resized(build.resized(x.shape, axis, 1), 1, sizes[1])), reshape(weight, sizes)


def _pool_first(windows: Tensor, dims: Ints, readers: Counter[Tensor]) -> Tensor | None:
    op, x = windows.op, windows.args[0]
    assert isinstance(op, ops.Windows)
    found = affine_of(x, readers) if readers[x] <= 1 else None
    taps, lead = windows.shape[x.rank :], x.rank - len(op.stride)
    if found is None or found.product.dtype != "float32" or set(op.dilation) != {1}:
        return None
    if dims != tuple(axis for axis, size in enumerate(taps, x.rank) if size > 1):
        return None
    product, scale, shift = found
    kept, shape = axes_kept(product.shape, x.shape) or {}, windows.shape[: x.rank]
    settings = zip(range(lead, x.rank), taps, op.stride, strict=True)
    pools: dict[int, Ints] = {kept[a]: (shape[a], k, s) for a, k, s in settings if a in kept and (k, s) != (1, 1)}
    if not _is_constant(scale, x, range(lead, x.rank)):
        return None
    pooled = _pooled_conv(product, pools) if isinstance(product.op, ops.Conv) else _pooled_matmul(product, pools)
    if pooled is None:
        return None
    if isinstance(shift, Tensor) and not _is_constant(shift, x, range(lead, x.rank)):
        whole = build.expand(shift, build.with_rank(shift, x.rank).shape[:lead] + x.shape[lead:])
        shift = _pool(whole, shape[lead:], taps, op.stride)
    else:
        shift = mul(shift, math.prod(taps)) if isinstance(shift, Tensor) else shift * math.prod(taps)
    return add(mul(reshape(pooled, shape), scale), shift)


def _pooled_matmul(product: Tensor, pools: dict[int, Ints]) -> Tensor | None:
    if list(pools) != [column_axis(product)]:
        return None
    count, taps, stride = pools[column_axis(product)]
    weight = _pool(product.args[1], (count,), (taps,), (stride,)).named("pooled_weight")
    return build.matmul(product.args[0], weight).named(product.label) if stride > 1 else None


def _pooled_conv(conv: Tensor, pools: dict[int, Ints]) -> Tensor | None:
    """A convolution and then a pool are one convolution, whose taps are sums of the first's."""
    op, (x, weight) = conv.op, conv.args
    assert isinstance(op, ops.Conv)
    if min(pools, default=0) < 2 or (op.transposed and op.groups > 1):
        return None
    if op.transposed:
        weight = build.transpose(weight, 0, 1)
    old, strides, paddings, natural, wanted = weight.shape[2:], [], [], [], []
    spaced = reshape(weight, (*weight.shape[:2], *[1] * len(old), *old))
    meets: Operand = True
    for axis, (k, s, p, d) in enumerate(zip(old, op.stride, op.padding, op.dilation, strict=True), 2):
        count, taps, stride = pools.get(axis, (conv.shape[axis], 1, 1))
        if op.transposed:
            padding = ((k - 1) * d - p) // s
            width = (taps - 1 + p) // s + padding + 1
            if stride % s or padding < 0:
                return None
        else:
            padding, width = p, (taps - 1) * s + (k - 1) * d + 1
        shape = build.resized(spaced.shape, axis, width)
        new, reach = iota(shape, axis), mul(iota(shape, axis + len(old)), d)
        if op.transposed:
            meets = apply("and", meets, _within(add(mul(new, s), sub(reach, padding * s + p)), taps))
        else:
            meets = apply("and", meets, _hits(sub(new, reach), s, taps))
        strides.append(stride // s if op.transposed else stride * s)
        paddings.append(padding)
        natural.append((x.shape[axis] + 2 * padding - width) // strides[-1] + 1)
        wanted.append(count)
    terms = where(meets, spaced, 0.0)
    weight = reshape(build.reduce("sum", terms, range(conv.rank, terms.rank), True), terms.shape[: conv.rank])
    before = math.prod(old) * math.prod((x if op.transposed else conv).shape[2:])
    if math.prod(weight.shape[2:]) * math.prod(wanted) > before:
        return None
    longer = [size + max(0, w - n) * s for size, w, n, s in zip(x.shape[2:], wanted, natural, strides, strict=True)]
    x = build.pad(x, [0] * x.rank, (*x.shape[:2], *longer))
    op = ops.Conv(tuple(strides), tuple(paddings), (1,) * len(old), op.groups)
    weight.base.named("pooled_weight")
    pooled = Tensor(op, (x, weight), (*conv.shape[:2], *map(max, wanted, natural)), conv.dtype, "conv")
    for axis, count in enumerate(wanted, 2):
        pooled = build.narrow(pooled, axis, 0, count)
    return pooled


def _of_sums(a: Tensor, b: Tensor, label: str) -> Tensor:
    return replace(build.matmul(a, b), op=ops.Matmul(of_sums=True), label=label)


def _pool(x: Tensor, counts: Ints, taps: Ints, stride: Ints) -> Tensor:
    windows = build.windows(x, counts, taps, stride, (0,) * len(taps), (1,) * len(taps), 0)
    return reshape(build.reduce("sum", windows, range(x.rank, windows.rank), True), windows.shape[: x.rank])


def _within(index: Tensor, size: int) -> Tensor:
    return apply("and", apply("ge", index, 0), apply("lt", index, size))


def _hits(index: Tensor, step: int, count: int) -> Tensor:
    """Whether it is one of 0, `step`, ..., `(count - 1) * step`."""
    inside = _within(index, count * step)
    return apply("and", inside, apply("eq", apply("remainder", index, step), 0)) if step > 1 else inside


def _is_constant(value: Operand, x: Tensor, dims: Ints | range) -> bool:
    return not isinstance(value, Tensor) or all(build.with_rank(value, x.rank).shape[dim] == 1 for dim in dims)
