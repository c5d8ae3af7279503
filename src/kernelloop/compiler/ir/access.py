"""Which elements of its operands an op reads. Fusion and the printer both go by this."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.index import ZERO, Index, Indices, flatten, unflatten
from kernelloop.compiler.ir.tensor import Tensor


class InRange(NamedTuple):
    """The condition `0 <= index < size`."""

    at: Index
    size: int

    @property
    def always(self) -> bool:
        return self.at.bounds[0] >= 0 and self.at.bounds[1] < self.size

    @property
    def never(self) -> bool:
        return self.at.bounds[1] < 0 or self.at.bounds[0] >= self.size


class Read(NamedTuple):
    """An element of a tensor, which is there only if the guards hold."""

    tensor: Tensor
    at: Indices
    guards: tuple[InRange, ...] = ()


def broadcast(operand: Tensor, at: Indices) -> Indices:
    return tuple(ZERO if size == 1 else part for size, part in zip(operand.shape, at, strict=True))


def through_view(view: Tensor, at: Indices) -> Indices:
    source = view.args[0]
    match view.op:
        case ops.Permute(dims):
            return tuple(at[dims.index(axis)] for axis in range(len(dims)))
        case ops.Slice(dim, start, step):
            return replaced(at, [dim], [at[dim] * step + start])
        case ops.Windows(stride, dilation):
            lead, taps = source.rank - len(stride), at[source.rank :]
            places = zip(at[lead : source.rank], stride, taps, dilation, strict=True)
            return at[:lead] + tuple(place * s + tap * d for place, s, tap, d in places)
        case ops.Expand():
            return broadcast(source, at)
    return _reshaped(at, view.shape, source.shape)


def pieces(tensor: Tensor, at: Indices) -> list[Read]:
    """For a `Pad` or a `Concat`: the operands that the element may come from."""
    found = []
    start = 0
    for part in tensor.args:
        if isinstance(tensor.op, ops.Pad):
            inner = tuple(place - before for place, before in zip(at, tensor.op.before, strict=True))
        else:
            assert isinstance(tensor.op, ops.Concat)
            inner = replaced(at, [tensor.op.dim], [at[tensor.op.dim] - start])
            start += part.shape[tensor.op.dim]
        axes = zip(inner, at, part.shape, tensor.shape, strict=True)
        guards = [InRange(new, size) for new, old, size, whole in axes if new != old or size != whole]
        if not any(guard.never for guard in guards):
            found.append(Read(part, inner, tuple(guard for guard in guards if not guard.always)))
    return found


def plain_index(tensor: Tensor, at: Indices) -> Index | None:
    """The value of an index tensor's element, if it is one of `at` or a constant."""
    while isinstance(tensor.op, ops.Reindex):
        tensor, at = tensor.args[0], through_view(tensor, at)
    if isinstance(tensor.op, ops.Fill):
        return ZERO + int(tensor.op.value)
    return at[tensor.op.dim] if isinstance(tensor.op, ops.Iota) else None


def is_library(tensor: Tensor) -> bool:
    return isinstance(tensor.op, ops.Contraction) and tensor.op.schedule.method == "library"


def reduced_shape(reduction: Tensor) -> list[int]:
    assert isinstance(reduction.op, ops.Reduce)
    return [reduction.args[0].shape[dim] for dim in reduction.op.dims]


def reduced_at(reduction: Tensor, at: Indices, position: Index) -> Indices:
    """Where a reduction's operand is read for its `position`-th term."""
    assert isinstance(reduction.op, ops.Reduce)
    return replaced(at, reduction.op.dims, unflatten(position, reduced_shape(reduction)))


class Roles(NamedTuple):
    """The index of a product's element, by the parts that it plays in a matrix product."""

    batch: Indices
    """Both operands depend on these, so they are the same throughout a tile."""
    m: Indices
    n: Index


def roles(product: Tensor, at: Indices) -> Roles:
    op = product.op
    if isinstance(op, ops.Conv):
        width = product.shape[1] // op.groups
        return Roles((at[1] // width,), (at[0], *at[2:]), at[1] % width)
    if product.args[1].rank == 2 and isinstance(op, ops.Matmul):
        return Roles((), at[:-1], at[-1])
    return Roles(at[:-2], at[-2:-1], at[-1])


def phases(conv: Tensor, at: Indices) -> Indices:
    """For a transposed convolution: each position's remainder by the stride, which decides the taps that reach it."""
    if not (isinstance(conv.op, ops.Conv) and conv.op.transposed):
        return ()
    return tuple((place + p) % s for place, p, s in zip(at[2:], conv.op.padding, conv.op.stride, strict=True))


def replaced(at: Indices, dims: Sequence[int], parts: Sequence[Index]) -> Indices:
    new = dict(zip(dims, parts, strict=True))
    return tuple(new.get(axis, old) for axis, old in enumerate(at))


def _reshaped(at: Indices, shape: Sequence[int], source: Sequence[int]) -> Indices:
    """Each run of axes is mapped apart from the others, so that axes which are left alone keep their index."""
    found: list[Index] = []
    start = end = 0
    ours = theirs = 1
    for axis, size in enumerate(source):
        theirs *= size
        while ours < theirs:
            ours, end = ours * shape[end], end + 1
        if ours == theirs:
            found += unflatten(flatten(at[start:end], shape[start:end]), source[len(found) : axis + 1])
            start = end
    return tuple(found)
