"""How each tensor lies in memory, or would if it were stored. A result follows the layout of its largest operand."""

import math
from collections.abc import Sequence

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.access import through_view
from kernelloop.compiler.ir.index import Var, dense_strides, offset, variables
from kernelloop.compiler.ir.ops import Ints
from kernelloop.compiler.ir.tensor import Tensor, operands_first


class Strides:
    """Each tensor's strides. Those of a view that strides cannot describe say only how far its first steps go."""

    def __init__(self) -> None:
        self._known: dict[Tensor, Ints] = {}

    def __call__(self, tensor: Tensor) -> Ints:
        if tensor not in self._known:
            for each in operands_first([tensor], lambda other: other not in self._known):
                if each not in self._known:
                    self._known[each] = self._derive(each)
        return self._known[tensor]

    def is_strided(self, tensor: Tensor) -> bool:
        """Whether PyTorch can give it as a view of its base, with no copy."""
        while isinstance(tensor.op, ops.Reindex):
            source = tensor.args[0]
            if isinstance(tensor.op, ops.Windows) or (isinstance(tensor.op, ops.Slice) and tensor.op.step < 0):
                return False
            if isinstance(tensor.op, ops.Reshape) and not has_order(source.shape, self(source), range(source.rank)):
                place = offset(through_view(tensor, variables(tensor.shape)), self(source))
                if not all(isinstance(atom, Var) for atom, _ in place.terms):
                    return False
            tensor = source
        return True

    def lies_in(self, tensor: Tensor, order: Sequence[int]) -> bool:
        return has_order(tensor.shape, self(tensor), order) and self.is_strided(tensor)

    def arranged(self, tensor: Tensor, order: Sequence[int], unit: str = "") -> Tensor:
        """The tensor, or a copy of it if it does not lie densely in this order."""
        return tensor if self.lies_in(tensor, order) else copied(tensor, order, unit)

    def _derive(self, tensor: Tensor) -> Ints:
        op = tensor.op
        match op:
            case ops.Source(strides=strides) | ops.Part(strides=strides) | ops.Joined(strides=strides):
                return strides
            case ops.HostView():
                return self._known[tensor.args[0]]
            case ops.Reindex():
                return _through(tensor, self._known[tensor.args[0]])
            case ops.Copy(order):
                return dense_strides(tensor.shape, order)
            case ops.Conv() if op.schedule.layout == "channels_last":
                return dense_strides(tensor.shape, channels_last(tensor.rank))
            case ops.Map() | ops.Pad() | ops.Concat() | ops.Reduce() | ops.Scan():
                largest = max(tensor.args, key=self._distinct)
                return dense_strides(tensor.shape, order_of(largest.shape, self._known[largest]))
        return dense_strides(tensor.shape)

    def _distinct(self, tensor: Tensor) -> int:
        steps = zip(tensor.shape, self._known[tensor], strict=True)
        return math.prod(size for size, stride in steps if stride) if tensor.reads_memory else 0


def copied(tensor: Tensor, order: Sequence[int], unit: str = "") -> Tensor:
    if isinstance(tensor.op, ops.Reshape) and tuple(order) == tuple(range(tensor.rank)):
        return build.reshape(copied(tensor.args[0], range(tensor.args[0].rank), unit), tensor.shape)
    return Tensor(ops.Copy(tuple(order), unit=unit), (tensor,), tensor.shape, tensor.dtype)


def channels_last(rank: int) -> Ints:
    return (0, *range(2, rank), 1)


def order_of(shape: Ints, strides: Ints) -> Ints:
    """The axes from the outermost to the innermost. One that takes no steps stays behind the axis before it."""
    keys = [math.inf]
    for size, stride in zip(shape, strides, strict=True):
        keys.append(abs(stride) if size > 1 and stride else keys[-1])
    return tuple(sorted(range(len(shape)), key=lambda axis: -keys[axis + 1]))


def has_order(shape: Ints, strides: Ints, order: Sequence[int]) -> bool:
    wanted = dense_strides(shape, order)
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, strides, wanted, strict=True))


def _through(view: Tensor, strides: Ints) -> Ints:
    source = view.args[0]
    match view.op:
        case ops.Permute(dims):
            return tuple(strides[dim] for dim in dims)
        case ops.Slice(dim, _, step):
            return build.resized(strides, dim, strides[dim] * step)
        case ops.Expand():
            return tuple(stride if size > 1 else 0 for size, stride in zip(source.shape, strides, strict=True))
        case ops.Windows(stride, dilation):
            lead, last = strides[: -len(stride)], strides[-len(stride) :]
            return lead + tuple(a * b for a, b in zip(last * 2, stride + dilation, strict=True))
    axes = list(zip(dense_strides(source.shape), source.shape, strides, strict=True))
    return tuple(sum(flat // unit % size * stride for unit, size, stride in axes) for flat in dense_strides(view.shape))
