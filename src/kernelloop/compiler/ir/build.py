"""Makes tensors, and works out their shapes and dtypes."""

import math
from collections.abc import Iterable, Sequence

from kernelloop.compiler.errors import NoRule
from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.ops import Ints, Number
from kernelloop.compiler.ir.scalars import FUNCTIONS
from kernelloop.compiler.ir.sizes import Size, as_float, reciprocal
from kernelloop.compiler.ir.tensor import ITEM_SIZE, Tensor

Operand = Tensor | Number


def fill(value: Number, dtype: str, shape: Sequence[int] = ()) -> Tensor:
    if not (isinstance(value, Size) and "int" in dtype):
        value = as_float(value) if "float" in dtype else bool(value) if dtype == "bool" else int(value)
    return Tensor(ops.Fill(value), (), tuple(shape), dtype)


def iota(shape: Sequence[int], dim: int) -> Tensor:
    """The index along `dim`, ready to broadcast to `shape`."""
    dim %= len(shape)
    return Tensor(ops.Iota(dim), (), tuple(size if axis == dim else 1 for axis, size in enumerate(shape)), "int64")


def apply(function: str, *operands: Operand) -> Tensor:
    """A `Map`, with PyTorch's broadcasting. Floats are computed in float32."""
    condition, values = (operands[:1], operands[1:]) if function == "where" else ((), operands)
    result = FUNCTIONS[function].result
    dtype = "float32" if result == "float" else _common_dtype(values)
    if dtype == "bool" and function in ("add", "maximum", "mul", "minimum"):
        function = "or" if function in ("add", "maximum") else "and"
    tensors = [*(convert(each, "bool") for each in condition), *(convert(each, dtype) for each in values)]
    shape = broadcast_shape(tensor.shape for tensor in tensors)
    args = tuple(with_rank(tensor, len(shape)) for tensor in tensors)
    return Tensor(ops.Map(function), args, shape, "bool" if result == "bool" else dtype)


def add(a: Operand, b: Operand) -> Tensor:
    return a if isinstance(a, Tensor) and _is_neutral(b, 0, a) else apply("add", a, b)


def sub(a: Operand, b: Operand) -> Tensor:
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Tensor:
    return a if isinstance(a, Tensor) and _is_neutral(b, 1, a) else apply("mul", a, b)


def div(a: Operand, b: Operand) -> Tensor:
    if isinstance(b, Tensor) or not 1e-30 < abs(b) < 1e30:
        return apply("div", a, b)
    return mul(convert(a, "float32"), reciprocal(b))  # As PyTorch does on a GPU.


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    return apply("where", condition, a, b)


def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def convert(x: Operand, dtype: str) -> Tensor:
    if dtype not in ITEM_SIZE:
        raise NoRule(f"no rule for tensors of {dtype}")
    if not isinstance(x, Tensor):
        return fill(x, dtype)
    if x.dtype == dtype:
        return x
    if isinstance(x.op, ops.Fill) and math.isfinite(x.op.value):
        return fill(x.op.value, dtype, x.shape)
    return Tensor(ops.Map("convert"), (x,), x.shape, dtype)


def broadcast_shape(shapes: Iterable[Ints]) -> Ints:
    listed = list(shapes)
    rank = max(map(len, listed))
    return tuple(map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in listed), strict=True)))


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Tensor, dim: int, rank: int) -> Tensor:
    """A vector, ready to broadcast along `dim`."""
    return reshape(x, [x.numel if axis == dim % rank else 1 for axis in range(rank)])


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if isinstance(x.op, ops.Reshape):
        x = x.args[0]
    return x if x.shape == tuple(shape) else _view(ops.Reshape(), x, shape)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = with_rank(x, len(shape))
    return x if x.shape == tuple(shape) else _view(ops.Expand(), x, shape)


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    dims = tuple(dim % x.rank for dim in dims)
    if isinstance(x.op, ops.Permute):
        earlier = x.op.dims
        x, dims = x.args[0], tuple(earlier[dim] for dim in dims)
    return x if dims == tuple(range(x.rank)) else _view(ops.Permute(dims), x, [x.shape[dim] for dim in dims])


def transpose(x: Tensor, a: int = -2, b: int = -1) -> Tensor:
    dims = list(range(x.rank))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return permute(x, dims)


def narrow(x: Tensor, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    if (start, length, step) == (0, x.shape[dim], 1):
        return x
    return _view(ops.Slice(dim % x.rank, start, step), x, resized(x.shape, dim, length))


def select(x: Tensor, dim: int, index: int) -> Tensor:
    dim %= x.rank
    return reshape(narrow(x, dim, index % x.shape[dim], 1), x.shape[:dim] + x.shape[dim + 1 :])


def split_axis(x: Tensor, dim: int, parts: int) -> Tensor:
    return reshape(x, (*x.shape[:dim], parts, x.shape[dim] // parts, *x.shape[dim + 1 :]))


def pad(x: Tensor, before: Sequence[int], shape: Sequence[int], value: Number = 0) -> Tensor:
    if not any(before) and x.shape == tuple(shape):
        return x
    return Tensor(ops.Pad(tuple(before), float(value) if x.is_float else int(value)), (x,), tuple(shape), x.dtype)


def windows(x: Tensor, counts: Ints, taps: Ints, stride: Ints, padding: Ints, dilation: Ints, value: Number) -> Tensor:
    """`counts` windows over the last axes. Where one reaches outside `x`, it holds `value`."""
    lead = x.rank - len(taps)
    reach = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(counts, taps, stride, dilation, strict=True)]
    sizes = [max(far, size + p) for far, size, p in zip(reach, x.shape[lead:], padding, strict=True)]
    padded = pad(x, (0,) * lead + padding, (*x.shape[:lead], *sizes), value)
    return _view(ops.Windows(stride, dilation), padded, x.shape[:lead] + counts + taps)


def concat(parts: Sequence[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    return Tensor(ops.Concat(dim % len(shape)), tuple(parts), shape, parts[0].dtype)


def gather(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    if not x.rank:
        raise NoRule("no rule for reading at an index of a tensor with no axes")
    shape = broadcast_shape(index.shape for index in indices)
    return Tensor(ops.Gather(), (x, *(with_rank(convert(i, "int64"), len(shape)) for i in indices)), shape, x.dtype)


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`torch.gather`, with an `index` that may broadcast against the other axes of `x`."""
    return gather(x, [index if axis == dim % x.rank else iota(x.shape, axis) for axis in range(x.rank)])


def reduce(kind: ops.ReductionKind, x: Tensor, dims: Iterable[int], serial: bool = False) -> Tensor:
    dims = tuple(sorted({dim % x.rank for dim in dims if x.rank and x.shape[dim] > 1}))
    x = convert(x, "float32" if x.is_float or kind in ("mean", "squares", "exps") else "int64")
    args: tuple[Tensor, ...] = (x,)
    if kind == "squares":
        args = x, reduce("mean", x, dims).named("mean")
    if kind == "exps":
        args = x, reduce("max", x, dims).named("peak")
    if kind in ("argmax", "argmin"):
        args = x, reduce("max" if kind == "argmax" else "min", x, dims)
    dtype = "int64" if kind in ("argmax", "argmin") else x.dtype
    if not dims:
        return fill(kind == "exps", dtype, x.shape) if len(args) > 1 else x
    shape = tuple(1 if axis in dims else size for axis, size in enumerate(x.shape))
    return Tensor(ops.Reduce(kind, dims, serial), args, shape, dtype)


def center(statistic: Tensor, x: Tensor) -> Tensor:
    """The mean or maximum that a `squares` or `exps` of `x` is taken about."""
    return statistic.args[1] if statistic.args else x


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Of operands with two axes or more."""
    if math.prod(b.shape[:-2]) == 1:
        a, b = with_rank(a, max(a.rank, b.rank)), reshape(b, b.shape[-2:])
    else:
        batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
        a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    return Tensor(ops.Matmul(), (a, b), (*a.shape[:-1], b.shape[-1]), a.dtype)


def resized(shape: Ints, dim: int, size: int) -> Ints:
    return tuple(size if axis == dim % len(shape) else old for axis, old in enumerate(shape))


def _is_neutral(value: Operand, neutral: int, x: Tensor) -> bool:
    return value == neutral and (x.is_float or (_is_whole(value) and x.dtype == "int64"))


def _view(op: ops.Reindex, x: Tensor, shape: Sequence[int]) -> Tensor:
    if isinstance(x.op, ops.Fill):
        return fill(x.op.value, x.dtype, shape)
    return Tensor(op, (x,), tuple(shape), x.dtype)


def _common_dtype(values: Sequence[Operand]) -> str:
    dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
    if any("float" in dtype for dtype in dtypes) or any(isinstance(value, float) for value in values):
        return "float32"
    return "bool" if dtypes <= {"bool"} and not any(map(_is_whole, values)) else "int64"


def _is_whole(value: Operand) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
