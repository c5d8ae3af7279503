"""Concatenations that are never copied: each piece's kernel writes straight to its place in the whole."""

from collections import Counter

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.access import is_library
from kernelloop.compiler.ir.tensor import Computation, Tensor, operands_first
from kernelloop.compiler.plan.strides import Strides, order_of
from kernelloop.compiler.plan.survey import is_anchor
from kernelloop.compiler.rewrite.affine import stored_anyway

SHORTEST_RUN = 16
"""Elements of a piece that lie side by side in the whole. Shorter runs would write parts of sectors."""


def join_in_place(program: Computation, strides: Strides) -> Computation:
    """For each that must be stored, if half of it or more would otherwise be stored twice."""
    if not any(isinstance(each.op, ops.Concat) for each in program.tensors()):
        return program
    stored = {(each.op, each.shape) for each in stored_anyway(program) if isinstance(each.op, ops.Concat)}

    def rule(tensor: Tensor, readers: Counter[Tensor]) -> Tensor | None:
        is_copy = isinstance(tensor.op, ops.Copy) and readers[tensor.args[0]] == 1
        whole = tensor.args[0] if is_copy else tensor
        if not isinstance(whole.op, ops.Concat) or not (is_copy or (whole.op, whole.shape) in stored):
            return None
        steps, dim = strides(tensor), whole.op.dim
        saved = sum(piece.numel for piece in whole.args if _ends_a_kernel(piece, readers))
        if 2 * saved < whole.numel or any(piece.shape[dim] * steps[dim] < SHORTEST_RUN for piece in whole.args):
            return None
        order = order_of(tensor.shape, steps)
        part = ops.Part(order, steps, unit=tensor.op.unit)
        parts = tuple(Tensor(part, (piece,), piece.shape, tensor.dtype, piece.label) for piece in whole.args)
        return Tensor(ops.Joined(dim, steps), parts, tensor.shape, tensor.dtype, whole.label)

    return program.rewritten(rule)


def _ends_a_kernel(piece: Tensor, readers: Counter[Tensor]) -> bool:
    """Whether it is the tail of a product or a reduction of ours, and nothing else reads it."""

    def in_tail(tensor: Tensor) -> bool:
        return readers[tensor] <= 1 and tensor.numel >= piece.numel

    tail = operands_first([piece], lambda each: in_tail(each) and isinstance(each.op, ops.Map | ops.Reindex))
    return any(in_tail(each) and is_anchor(each) and not is_library(each) for each in tail)
