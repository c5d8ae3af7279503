"""Rules for norms and pools."""

import math
from collections.abc import Sequence
from typing import Literal

from kernelloop.compiler.ir import build
from kernelloop.compiler.ir.build import add, along, apply, div, iota, mul, reduce, reshape, sub
from kernelloop.compiler.ir.ops import Ints, ReductionKind
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.reductions import moments
from kernelloop.compiler.lower.rules import per_axis, require, rule
from kernelloop.graph import TensorSpec

MAX_SERIAL = 64
"""A window with more taps than this is reduced across a tile, and not by each lane alone."""
FLOAT32_EPS = 2.0**-23


@rule("layer_norm")
def _layer_norm(x: Tensor, normalized_shape: Ints, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _affine(_standardized(x, range(x.rank - len(normalized_shape), x.rank), eps), weight, bias)


@rule("rms_norm")
def _rms_norm(x: Tensor, normalized_shape: Ints, weight: Tensor | None, eps: float | None) -> Tensor:
    mean_square = reduce("mean", mul(x, x), range(x.rank - len(normalized_shape), x.rank)).named("mean_square")
    return _affine(mul(x, apply("rsqrt", add(mean_square, FLOAT32_EPS if eps is None else eps))), weight, None)


@rule("group_norm")
def _group_norm(x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    groups = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:])))
    return _affine(reshape(_standardized(groups, (2, 3), eps), x.shape), *_per_channel(x, weight, bias))


@rule("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor | tuple[Tensor, ...]:
    """In training, it also gives the new running statistics."""
    if training or running_mean is None or running_var is None:
        dims = (0, *range(2, x.rank))
        y = _affine(_standardized(x, dims, eps), *_per_channel(x, weight, bias))
        if running_mean is None or running_var is None:
            return y
        moved = zip((running_mean, running_var), moments(x, dims, 1), strict=True)
        return y, *(add(mul(old, 1 - momentum), mul(reshape(new, old.shape), momentum)) for old, new in moved)
    scale = _affine(apply("rsqrt", add(running_var, eps)), weight, None).named("scale")
    shift = sub(bias or 0.0, mul(running_mean, scale)).named("shift")
    return _affine(x, *_per_channel(x, scale, shift))


@rule("instance_norm")
def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor | tuple[Tensor, ...]:
    if use_input_stats:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)


def _pools(count: int) -> None:
    @rule(f"max_pool{count}d")
    def largest(
        x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool, out: TensorSpec
    ) -> Tensor:
        require(x.is_float, "a pool of whole numbers")
        settings = (per_axis(each, count) for each in (kernel_size, stride or kernel_size, padding, dilation))
        return _pool("max", x, out.shape, *settings)

    @rule(f"max_pool{count}d_with_indices")
    def largest_and_where(
        x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool, out: TensorSpec
    ) -> tuple[Tensor, Tensor]:
        peak = largest(x, kernel_size, stride, padding, dilation, ceil_mode, out)
        taps, stride, padding, gaps = (
            per_axis(each, count) for each in (kernel_size, stride or kernel_size, padding, dilation)
        )
        area = math.prod(x.shape[-count:])
        flat = build.with_rank(reshape(iota((area,), 0), x.shape[-count:]), x.rank)
        values, places = (
            build.windows(each, out.shape[-count:], taps, stride, padding, gaps, beyond)
            for each, beyond in ((x, -math.inf), (flat, area))
        )
        found = build.where(apply("eq", values, reshape(peak, peak.shape + (1,) * count)), places, area)
        return peak, reshape(reduce("min", found, range(x.rank, found.rank), serial=True), out.shape)

    @rule(f"avg_pool{count}d")
    def average(
        x: Tensor,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_include_pad: bool,
        out: TensorSpec,
        divisor_override: int | None = None,
    ) -> Tensor:
        require(x.is_float, "a pool of whole numbers")
        taps, stride, padding = (per_axis(each, count) for each in (kernel_size, stride or kernel_size, padding))
        total = _pool("sum", x, out.shape, taps, stride, padding, (1,) * count)
        if divisor_override:
            return div(total, divisor_override)
        whole = 1
        for axis, k, s, p in zip(range(-count, 0), taps, stride, padding, strict=True):
            low, high = (-p, x.shape[axis] + p) if count_include_pad else (0, x.shape[axis])
            if low <= -p and (out.shape[axis] - 1) * s - p + k <= high:
                whole *= k
            else:
                start = sub(mul(iota(out.shape, axis), s), p)
                total = div(total, sub(apply("minimum", add(start, k), high), apply("maximum", start, low)))
        return div(total, whole)

    @rule(f"adaptive_avg_pool{count}d _adaptive_avg_pool{count}d")
    def adaptive_average(x: Tensor, output_size: Ints, out: TensorSpec) -> Tensor:
        return _adaptive("mean", x, out.shape, count)

    @rule(f"adaptive_max_pool{count}d")
    def adaptive_largest(x: Tensor, output_size: Ints, out: TensorSpec) -> tuple[Tensor, Tensor]:
        peak = _adaptive("max", x, out.shape, count)
        return peak, _adaptive_places(x, peak, count)


for _count in (1, 2, 3):
    _pools(_count)


def _pool(kind: ReductionKind, x: Tensor, shape: Ints, taps: Ints, stride: Ints, padding: Ints, gaps: Ints) -> Tensor:
    windows = build.windows(x, shape[-len(taps) :], taps, stride, padding, gaps, -math.inf if kind == "max" else 0)
    return reshape(reduce(kind, windows, range(x.rank, windows.rank), math.prod(taps) <= MAX_SERIAL), shape)


def _adaptive(kind: Literal["mean", "max"], x: Tensor, shape: Ints, count: int) -> Tensor:
    axes = range(x.rank - count, x.rank)
    if all(shape[axis] in (1, x.shape[axis]) for axis in axes):
        return reduce(kind, x, [axis for axis in axes if shape[axis] == 1])
    if all(x.shape[axis] % shape[axis] == 0 for axis in axes):
        taps = tuple(x.shape[axis] // shape[axis] for axis in axes)
        return _pool(kind, x, shape, taps, taps, (0,) * count, (1,) * count)
    for axis in axes:
        x = _uneven(kind, x, axis, shape[axis])
    return x


def _uneven(kind: Literal["mean", "max"], x: Tensor, axis: int, count: int) -> Tensor:
    spaced = build.split_axis(x, axis, x.shape[axis])
    place, start, end = _window(x.shape[axis], count, spaced.rank, axis + 1, axis)
    taps, serial = build.take(spaced, axis, apply("minimum", place, sub(end, 1))), place.shape[axis] <= MAX_SERIAL
    if kind == "max":
        pooled = reduce("max", taps, [axis], serial)
    else:
        pooled = div(reduce("sum", build.where(apply("lt", place, end), taps, 0.0), [axis], serial), sub(end, start))
    return reshape(pooled, build.resized(x.shape, axis, count))


def _adaptive_places(x: Tensor, peak: Tensor, count: int) -> Tensor:
    """Where in its image each window's first maximum is."""
    rank, lead = x.rank + count, x.rank - count
    indices = [iota(x.shape + (1,) * count, axis) for axis in range(lead)]
    flat: build.Operand = 0
    for axis in range(lead, x.rank):
        place, _, end = _window(x.shape[axis], peak.shape[axis], rank, axis, axis + count)
        indices.append(apply("minimum", place, sub(end, 1)))
        flat = add(mul(flat, x.shape[axis]), indices[-1]) if axis > lead else indices[-1]
    hits = apply("eq", build.gather(x, indices), reshape(peak, peak.shape + (1,) * count))
    return reshape(
        reduce("min", build.where(hits, flat, math.prod(x.shape[lead:]) - 1), range(x.rank, rank)), peak.shape
    )


def _window(size: int, count: int, rank: int, axis: int, tap_axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """For `count` windows that cover `size`: the place of each tap, and where each window starts and ends."""
    number = mul(iota((count,) * rank, axis), size)
    start, end = apply("quotient", number, count), apply("quotient", add(number, size + count - 1), count)
    return add(start, iota((-(-size // count) + 1,) * rank, tap_axis)), start, end


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    mean, variance = moments(x, tuple(dims))
    return mul(sub(x, mean), apply("rsqrt", add(variance, eps)).named("inverse_std"))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return add(mul(x, weight or 1), bias or 0)


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [vector and along(vector, 1, x.rank) for vector in vectors]
