"""Tensors that are a product times a scale plus a shift, and the folding of that scale into the weights."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.build import Operand
from kernelloop.compiler.ir.sizes import computed
from kernelloop.compiler.ir.tensor import Computation, Tensor

MAX_DEPTH = 16


class Affine(NamedTuple):
    """`product * scale + shift`, where `product` is taken in the shape of the whole, which adds only axes of 1."""

    product: Tensor
    scale: Operand
    shift: Operand


def affine_of(tensor: Tensor, readers: Counter[Tensor], depth: int = 0) -> Affine | None:
    """None unless `tensor` is all that needs the product."""
    if isinstance(tensor.op, ops.Matmul | ops.Conv):
        return Affine(tensor, 1.0, 0.0)
    if depth == MAX_DEPTH or not tensor.is_float:
        return None
    if isinstance(tensor.op, ops.Reshape) and axes_kept(tensor.args[0].shape, tensor.shape) is not None:
        inner = _operand(tensor.args[0], readers, depth)
        return inner and Affine(inner.product, *(_moved(each, tensor.args[0], tensor) for each in inner[1:]))
    if tensor.function == "add" and (twice := _with_own_multiple(tensor, readers, depth)):
        return twice
    if tensor.function not in ("add", "sub", "mul", "div", "neg", "convert"):
        return None
    for place, arg in enumerate(tensor.args):
        if arg.shape == tensor.shape and (inner := _operand(arg, readers, depth)):
            return _applied(tensor.function, inner, tensor.args[place - 1], place == 0)
    return None


def axes_kept(old: tuple[int, ...], new: tuple[int, ...]) -> dict[int, int] | None:
    """For shapes that differ only in axes of 1: the old place of each longer axis, by its new place."""
    before, after = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    same = [old[axis] for axis in before] == [new[axis] for axis in after]
    return dict(zip(after, before, strict=True)) if same else None


def stored_anyway(program: Computation) -> set[Tensor]:
    """The results, and the operands of products: no kernel that reads them can take over their last ops."""
    operands = (arg for each in program.tensors() if isinstance(each.op, ops.Contraction) for arg in each.args)
    return {each.base for each in (*program.results, *operands)}


def column_axis(product: Tensor) -> int:
    return 1 if isinstance(product.op, ops.Conv) else product.rank - 1


def scaled(product: Tensor, scale: Tensor) -> Tensor:
    """The product with each column, or output channel, times its element of `scale`."""
    (x, weight), op = product.args, product.op
    if isinstance(op, ops.Conv) and op.transposed:
        grouped = build.split_axis(weight, 0, op.groups)
        factors = build.reshape(scale, (op.groups, 1, weight.shape[1], *[1] * (weight.rank - 2)))
        folded = build.reshape(build.mul(grouped, factors), weight.shape)
    elif isinstance(op, ops.Conv):
        folded = build.mul(weight, build.along(scale, 0, weight.rank))
    else:
        folded = build.transpose(build.mul(build.transpose(weight), build.along(scale, -2, weight.rank)))
    folded.base.named("folded_weight")
    return replace(product, args=(x, build.convert(folded, weight.dtype)))


def per_column(value: Operand, product: Tensor) -> Tensor | None:
    """As a vector with an element for each column, if it is the same in every row."""
    width = product.shape[column_axis(product)]
    if not isinstance(value, Tensor):
        return build.fill(value, "float32", (width,))
    value = build.with_rank(value, product.rank)
    if value.numel != value.shape[column_axis(product)]:
        return None
    return build.expand(build.reshape(value, (value.numel,)), (width,))


def fold_scale(tensor: Tensor, readers: Counter[Tensor]) -> Tensor | None:
    """`(x @ w) * scale + shift` is `x @ (w * scale) + shift`. It pays where the weights are the smaller tensor."""
    found = affine_of(tensor, readers)
    if not found or found.scale == 1 or found.product.shape != tensor.shape or tensor.dtype != "float32":
        return None
    weight = found.product.args[1]
    scale, shift = per_column(found.scale, found.product), per_column(found.shift, found.product)
    if not scale or not shift or weight.dtype != "float32" or 2 * weight.numel > tensor.numel:
        return None
    product = scaled(found.product, scale)
    if found.shift == 0:
        return product
    return build.add(product, build.along(shift, column_axis(product), product.rank)).named("biased")


def _operand(arg: Tensor, readers: Counter[Tensor], depth: int) -> Affine | None:
    return affine_of(arg, readers, depth + 1) if readers[arg] <= 1 else None


def _with_own_multiple(total: Tensor, readers: Counter[Tensor], depth: int) -> Affine | None:
    """`y * c + y`, which reads `y` twice."""
    for multiple, y in total.args, total.args[::-1]:
        if multiple.function == "mul" and multiple.args[0] is y and readers[y] == 2 and readers[multiple] == 1:
            inner = affine_of(y, readers, depth + 1) if y.shape == total.shape else None
            return inner and _applied("mul", inner, build.add(multiple.args[1], 1.0), True)
    return None


def _applied(function: str, inner: Affine, other: Tensor, is_first: bool) -> Affine | None:
    product, scale, shift = inner
    match function:
        case "convert":
            return inner
        case "neg":
            return Affine(product, _times(scale, -1.0), _times(shift, -1.0))
        case "add":
            return Affine(product, scale, _plus(shift, other))
        case "sub" if is_first:
            return Affine(product, scale, _plus(shift, _times(other, -1.0)))
        case "sub":
            return Affine(product, _times(scale, -1.0), _plus(_times(shift, -1.0), other))
        case "mul":
            return Affine(product, _times(scale, other), _times(shift, other))
        case "div" if is_first:
            return _applied("mul", inner, build.div(1.0, other), True)
    return None


def _times(a: Operand, b: Operand) -> Operand:
    a, b = _number(a), _number(b)
    if not isinstance(a, Tensor):
        return _folded(a, "*", b, 1) if not isinstance(b, Tensor) else 0.0 if a == 0 else build.mul(b, a)
    return build.mul(a, b)


def _plus(a: Operand, b: Operand) -> Operand:
    a, b = _number(a), _number(b)
    if not isinstance(a, Tensor):
        return build.add(b, a) if isinstance(b, Tensor) else _folded(a, "+", b, 0)
    return build.add(a, b)


def _folded(a: float, symbol: str, b: float, neutral: int) -> float:
    if neutral in (a, b):
        return b if a == neutral else a
    return computed(a * b if symbol == "*" else a + b, f"{{}} {symbol} {{}}", a, b)


def _number(value: Operand) -> Operand:
    return value.op.value if isinstance(value, Tensor) and isinstance(value.op, ops.Fill) else value


def _moved(value: Operand, old: Tensor, new: Tensor) -> Operand:
    """What broadcast to `old`, made to broadcast to `new`."""
    if not isinstance(value, Tensor):
        return value
    kept, shape = axes_kept(old.shape, new.shape) or {}, build.with_rank(value, old.rank).shape
    return build.reshape(value, [shape[kept[axis]] if axis in kept else 1 for axis in range(new.rank)])
