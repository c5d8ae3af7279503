"""Products in other forms: as sums of elementwise products where they are too thin for a tile, or as a matmul."""

import math
from collections.abc import Callable
from dataclasses import replace

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.build import reshape
from kernelloop.compiler.ir.tensor import Tensor

MAX_SERIAL = 256


def matmul(product: Tensor, unit: str) -> Tensor:
    a, b = product.args
    a, b = build.split_axis(a, a.rank - 1, 1), build.split_axis(build.transpose(b), b.rank - 2, 1)
    return _summed(product, build.mul(a, b), [-1], a.shape[-1] <= 8, unit)


def conv(product: Tensor, unit: str) -> Tensor:
    op, (x, weight) = product.op, product.args
    assert isinstance(op, ops.Conv)
    taps, stride, padding = weight.shape[2:], op.stride, op.padding
    weight = build.split_axis(weight, 0, op.groups)
    if op.transposed:
        weight = build.transpose(weight, 1, 2)
        for axis, step in enumerate(op.stride, 2):
            x = _spread(x, axis, step)
            weight = build.narrow(weight, axis + 1, taps[axis - 2] - 1, taps[axis - 2], -1)
        stride = (1,) * len(taps)
        padding = tuple(d * (k - 1) - p for d, k, p in zip(op.dilation, taps, op.padding, strict=True))
    windows = build.windows(x, product.shape[2:], taps, stride, padding, op.dilation, 0)
    windows = reshape(windows, (x.shape[0], op.groups, 1, weight.shape[2], *windows.shape[2:]))
    terms = build.mul(windows, reshape(weight, (1, *weight.shape[:3], *[1] * len(taps), *taps)))
    serial = weight.shape[2] * math.prod(taps) <= MAX_SERIAL or product.numel >= 1 << 16
    return _summed(product, terms, [3, *range(-len(taps), 0)], serial, unit)


def unfolded(product: Tensor, decided: Callable[[Tensor], Tensor]) -> Tensor:
    """A convolution as the matmul of its patches, whose sum can be split. `decided` gives that matmul its method."""
    op, (x, weight) = product.op, product.args
    assert isinstance(op, ops.Conv)
    rank, depth = product.rank, weight.numel // weight.shape[0]
    windows = build.windows(x, product.shape[2:], weight.shape[2:], op.stride, op.padding, op.dilation, 0)
    patches = build.permute(windows, [0, *range(2, rank), 1, *range(rank, windows.rank)])
    filters = build.transpose(reshape(weight, (weight.shape[0], depth)))
    rows = decided(build.matmul(reshape(patches, (patches.numel // depth, depth)), filters).named(product.label))
    return build.permute(
        reshape(rows, (*patches.shape[: rank - 1], weight.shape[0])), [0, rank - 1, *range(1, rank - 1)]
    )


def _spread(x: Tensor, axis: int, step: int) -> Tensor:
    """With `step - 1` zeros after each element."""
    spaced = build.split_axis(x, axis, x.shape[axis])
    padded = build.pad(spaced, [0] * spaced.rank, build.resized(spaced.shape, axis + 1, step))
    return reshape(padded, build.resized(x.shape, axis, x.shape[axis] * step))


def _summed(product: Tensor, terms: Tensor, dims: list[int], serial: bool, unit: str) -> Tensor:
    total = build.reduce("sum", terms, dims, serial)
    total = replace(total, op=replace(total.op, unit=unit), label=product.label)
    return build.convert(reshape(total, product.shape), product.dtype)
