"""Rules for ops that make or move values. Where the result's spec says all that an argument does, it decides."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.build import Operand, add, apply, convert, iota, mul, narrow, reshape, sub, where
from kernelloop.compiler.ir.ops import Ints, Number
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.rules import require, rule
from kernelloop.graph import TensorSpec

rule("alias detach clone contiguous lift_fresh lift_fresh_copy positive")(lambda x: x)
rule("view.default _unsafe_view")(lambda x, size, out: reshape(x, out.shape))
rule("reshape")(lambda x, shape, out: reshape(x, out.shape))
rule("view_as reshape_as")(lambda x, other, out: reshape(x, out.shape))
rule("flatten")(lambda x, start_dim, end_dim, out: reshape(x, out.shape))
rule("squeeze unsqueeze unflatten")(lambda x, out, dim=None, sizes=None: reshape(x, out.shape))
rule("expand expand_as broadcast_to")(lambda x, out, size=None, other=None: build.expand(x, out.shape))
rule("permute")(lambda x, dims: build.permute(x, dims))
rule("transpose")(lambda x, dim0, dim1: build.transpose(x, dim0, dim1))
rule("t numpy_T")(lambda x: build.permute(x, range(x.rank)[::-1]))
rule("mT")(lambda x: build.transpose(x))
rule("select")(lambda x, dim, index: build.select(x, dim, index))
rule("narrow.default")(lambda x, dim, start, length: narrow(x, dim, start % x.shape[dim], length))
rule("unbind")(lambda x, dim: [build.select(x, dim, index) for index in range(x.shape[dim])])
rule("copy")(lambda x, src: build.expand(src, x.shape))
rule("fill")(lambda x, value: build.expand(convert(value, x.dtype), x.shape))
rule("scalar_tensor")(lambda value, dtype, out: build.fill(value, out.dtype))
rule("tril")(lambda x, diagonal: _triangle(x, "le", diagonal))
rule("triu")(lambda x, diagonal: _triangle(x, "ge", diagonal))
rule("index_select")(lambda x, dim, index: build.take(x, dim, build.along(index, dim, x.rank)))
rule("eye")(lambda n, dtype, out, m=None: apply("eq", iota(out.shape, 0), iota(out.shape, 1)))


def _filled(names: str, value: Number) -> None:
    rule(names)(lambda _, out, dtype=None, size=None, fill_value=value: build.fill(fill_value, out.dtype, out.shape))


_filled("zeros zeros_like new_zeros zero empty empty_like new_empty full full_like new_full", 0)
_filled("ones ones_like new_ones", 1)


@rule("broadcast_tensors")
def _broadcast(tensors: Sequence[Tensor], out: TensorSpec) -> list[Tensor]:
    return [build.expand(tensor, out.shape) for tensor in tensors]


@rule("arange")
def _arange(first: Number, dtype: str | None, out: TensorSpec, end: Number | None = None, step: Number = 1) -> Tensor:
    steps = iota(out.shape, 0) if step == 1 else mul(iota(out.shape, 0), step)
    return steps if end is None or first == 0 else add(steps, first)


@rule("slice")
def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    kept = range(x.shape[dim])[start:end:step]
    return narrow(x, dim, kept.start, len(kept), step)


@rule("split split_with_sizes")
def _split(x: Tensor, dim: int, split_size: int | Ints = (), split_sizes: Ints = ()) -> list[Tensor]:
    sizes = split_sizes or split_size
    if isinstance(sizes, int):
        sizes = tuple(min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes))
    return [narrow(x, dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


@rule("flip")
def _flip(x: Tensor, dims: Ints) -> Tensor:
    for dim in dims:
        x = narrow(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@rule("unfold")
def _unfold(x: Tensor, dimension: int, size: int, step: int, out: TensorSpec) -> Tensor:
    require(x.rank, "windows over a tensor with no axes")
    dimension %= x.rank
    windows = build.windows(build.transpose(x, dimension, -1), (out.shape[dimension],), (size,), (step,), (0,), (1,), 0)
    return build.transpose(windows, dimension, -2)


@rule("repeat")
def _repeat(x: Tensor, repeats: Ints, out: TensorSpec) -> Tensor:
    shape = build.with_rank(x, len(repeats)).shape
    spaced = reshape(x, [part for size in shape for part in (1, size)])
    return reshape(build.expand(spaced, [*itertools.chain(*zip(repeats, shape, strict=True))]), out.shape)


@rule("roll")
def _roll(x: Tensor, shifts: Ints, dims: Ints) -> Tensor:
    if not dims:
        return reshape(_roll(reshape(x, [x.numel]), shifts, (0,)), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        x = narrow(reshape(_twice(x, dim % x.rank), build.resized(x.shape, dim, 2 * size)), dim, -shift % size, size)
    return x


@rule("cat concat concatenate")
def _cat(tensors: Sequence[Tensor], dim: int, out: TensorSpec) -> Tensor:
    parts = [convert(tensor, out.dtype) for tensor in tensors if tensor.numel]
    require(parts, "tensors with no elements")
    return build.concat(parts, dim)


@rule("stack")
def _stack(tensors: Sequence[Tensor], dim: int, out: TensorSpec) -> Tensor:
    return _cat([reshape(tensor, build.resized(out.shape, dim, 1)) for tensor in tensors], dim, out)


@rule("pad")
def _pad(x: Tensor, pad: Ints, mode: str, value: Number | None, out: TensorSpec) -> Tensor:
    before = [0] * (x.rank - len(pad) // 2) + list(pad[::2][::-1])
    if mode == "constant":
        return build.pad(x, before, out.shape, value or 0)
    require(min(pad) >= 0, f"negative padding in {mode} mode")
    indices = []
    for axis, size in enumerate(x.shape):
        index = iota(out.shape, axis)
        if size != out.shape[axis]:
            index = sub(index, before[axis])
            if mode == "reflect":
                index = sub(size - 1, apply("abs", sub(size - 1, apply("abs", index))))
            elif mode == "replicate":
                index = build.clamp(index, 0, size - 1)
            else:
                index = apply("remainder", add(index, size), size)
        indices.append(index)
    return build.gather(x, indices)


rule("chunk")(lambda x, chunks, dim: _split(x, dim, -(-x.shape[dim] // chunks)))
rule("constant_pad_nd")(lambda x, pad, value, out: _pad(x, pad, "constant", value, out))


@rule("slice_scatter")
def _slice_scatter(x: Tensor, src: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    dim %= x.rank
    kept, index, src = range(x.shape[dim])[start:end:step], iota(x.shape, dim), convert(src, x.dtype)
    if src.shape == x.shape:
        return src
    if isinstance(x.op, ops.Source) and 4 * src.numel <= x.numel:  # As a cache is written, which can be done in place.
        places = [iota(src.shape, axis) for axis in range(x.rank)]
        places[dim] = add(mul(places[dim], step), kept.start)
        return Tensor(ops.Scatter(False), (x, src, *places), x.shape, x.dtype)
    inside = apply("and", apply("ge", index, kept.start), apply("lt", index, kept.stop))
    if step > 1:
        inside = apply("and", inside, apply("eq", apply("remainder", sub(index, kept.start), step), 0))
        spread = build.split_axis(src, dim, len(kept))
        spread = build.expand(spread, build.resized(spread.shape, dim + 1, step))
        src = reshape(spread, build.resized(x.shape, dim, len(kept) * step))
    return where(inside, build.pad(src, build.resized((0,) * x.rank, dim, kept.start), x.shape), x)


@rule("select_scatter")
def _select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return _slice_scatter(x, reshape(src, build.resized(x.shape, dim, 1)), dim, index, index + 1, 1)


@rule("gather")
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return build.gather(x, [index if axis == dim % x.rank else iota(index.shape, axis) for axis in range(x.rank)])


@rule("diagonal")
def _diagonal(x: Tensor, offset: int, dim1: int, dim2: int, out: TensorSpec) -> Tensor:
    along, others = iota(out.shape, -1), iter(range(x.rank - 2))
    starts = {dim1 % x.rank: max(-offset, 0), dim2 % x.rank: max(offset, 0)}
    return build.gather(
        x, [add(along, starts[axis]) if axis in starts else iota(out.shape, next(others)) for axis in range(x.rank)]
    )


@rule("diagonal_scatter")
def _diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    row, column = iota(x.shape, dim1), iota(x.shape, dim2)
    others = [iota(x.shape, axis) for axis in range(x.rank) if axis not in (dim1 % x.rank, dim2 % x.rank)]
    along = apply("minimum", row if offset >= 0 else column, src.shape[-1] - 1)
    return where(apply("eq", add(row, offset), column), build.gather(src, [*others, along]), x)


@rule("embedding_bag")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """Its other results serve only the gradient."""
    size = indices.numel // offsets.numel
    counter, step = (offsets.args[0], offsets.args[1].base.op) if offsets.function == "mul" else (offsets, ops.Fill(1))
    even = isinstance(counter.op, ops.Iota) and step == ops.Fill(size)
    require(even and size * offsets.numel == indices.numel, "bags of different sizes")
    require(padding_idx is None and not include_last_offset, "bags with padding, or with a last offset")
    rows = _embedding(weight, reshape(indices, (offsets.numel, size)), -1, False, False)
    rows = mul(rows, reshape(per_sample_weights, (offsets.numel, size, 1))) if per_sample_weights else rows
    kinds: list[ops.ReductionKind] = ["sum", "mean", "max"]
    return [reshape(build.reduce(kinds[mode], rows, [1]), (offsets.numel, weight.shape[1]))]


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Tensor:
    """The last three arguments change only the gradient."""
    return build.gather(weight, [reshape(indices, (*indices.shape, 1)), iota(weight.shape[1:], 0)])


rule("index _unsafe_index")(lambda x, indices: build.gather(x, advanced_indices(x, indices)))


def advanced_indices(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor]:
    """For `x[indices]`: an index tensor for every axis of `x`. They broadcast to the result's shape."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype in ("int32", "int64") for index in given.values()), "indexing by a mask")
    rank = max(index.rank for index in given.values())
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    total = x.rank - len(given) + rank
    others = (axis for axis in range(total) if not first <= axis < first + rank)
    found = []
    for axis, size in enumerate(x.shape):
        if index := given.get(axis):
            index = where(apply("lt", index, 0), add(index, size), index)
            found.append(reshape(index, index.shape + (1,) * (total - first - rank)))
        else:
            found.append(iota((size,) * total, next(others)))
    return found


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _nearest(x: Tensor, output_size: Any, out: TensorSpec, scale_factors: tuple[float, ...] | None = None) -> Tensor:
    indices = [iota(out.shape, axis) for axis in range(x.rank)]
    for axis in range(2, x.rank):
        old, new = x.shape[axis], out.shape[axis]
        factor = scale_factors[axis - 2] if scale_factors else new / old
        require(new not in (old, 2 * old) or math.isclose(factor * old, new), "a scale that the sizes do not show")
        source: Operand = convert(mul(indices[axis], 1 / factor), "int64")
        indices[axis] = apply("minimum", source, old - 1)
    return build.gather(x, indices)


def _twice(x: Tensor, dim: int) -> Tensor:
    spaced = build.split_axis(x, dim, 1)
    return build.expand(spaced, build.resized(spaced.shape, dim, 2))


def _triangle(x: Tensor, comparison: str, diagonal: int) -> Tensor:
    row = iota(x.shape, -2) if diagonal == 0 else add(iota(x.shape, -2), diagonal)
    return where(apply(comparison, iota(x.shape, -1), row), x, build.fill(0, x.dtype))
