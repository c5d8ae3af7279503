"""Rules for ops that write at computed indices. Where two indices are equal, PyTorch too leaves the winner open."""

from collections.abc import Sequence

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.build import Operand, convert, iota
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.rules import require, rule
from kernelloop.compiler.lower.shapes import advanced_indices

rule("scatter.src")(lambda x, dim, index, src: _scatter_along(x, dim, index, src, False))
rule("scatter_add")(lambda x, dim, index, src: _scatter_along(x, dim, index, src, True))
rule("index_copy")(lambda x, dim, index, source: _rows(x, dim, index, source, False))
rule("index_add")(lambda x, dim, index, source, alpha: _rows(x, dim, index, build.mul(source, alpha), True))


@rule("scatter.value")
def _scatter_value(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    if x.rank and index.shape == build.resized(x.shape, dim, 1):
        return build.where(build.apply("eq", iota(x.shape, dim), index), convert(value, x.dtype), x)
    return _scatter_along(x, dim, index, build.expand(convert(value, x.dtype), index.shape), False)


@rule("index_put _unsafe_index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    first = indices[0]
    if len(indices) == 1 and first and first.dtype == "bool" and values.numel == 1:
        mask, value = build.reshape(first, first.shape + (1,) * (x.rank - first.rank)), build.reshape(values, ())
        return build.where(mask, build.add(x, value) if accumulate else value, x)
    found = advanced_indices(x, indices)
    shape = build.broadcast_shape(index.shape for index in found)
    values = build.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    return _scatter(x, found, build.expand(values, shape), accumulate)


def _scatter_along(x: Tensor, dim: int, index: Tensor, src: Tensor, accumulate: bool) -> Tensor:
    for axis, size in enumerate(index.shape):
        src = build.narrow(src, axis, 0, size)
    indices = [index if axis == dim % x.rank else iota(index.shape, axis) for axis in range(x.rank)]
    return _scatter(x, indices, src, accumulate)


def _rows(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return _scatter_along(x, dim, build.expand(build.along(index, dim, x.rank), source.shape), source, accumulate)


def _scatter(x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    require(x.rank, "writing at an index of a tensor with no axes")
    x = convert(x, "float32" if x.is_float else "int64") if accumulate else x
    places = (build.with_rank(convert(index, "int64"), values.rank) for index in indices)
    return Tensor(ops.Scatter(accumulate), (x, convert(values, x.dtype), *places), x.shape, x.dtype)
