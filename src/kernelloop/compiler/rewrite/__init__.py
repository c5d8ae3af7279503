"""Identities that leave less to compute or to store. None depends on the schedule."""

import math
from collections import Counter
from typing import NamedTuple

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.tensor import Computation, Tensor
from kernelloop.compiler.rewrite.affine import fold_scale
from kernelloop.compiler.rewrite.attention import flash_attention
from kernelloop.compiler.rewrite.sums import sum_first

MAX_ROUNDS = 3
FOLDED = "All that follows the product is a scale and a shift for each column: fold the scale into the weights."


class Simplified(NamedTuple):
    """What `simplify` finds."""

    program: Computation
    notes: dict[str, str]
    """A sentence on each identity that was used, by its name."""
    collapsed: bool
    """Whether more than half of the products' arithmetic is gone."""


def simplify(program: Computation) -> Simplified:
    notes: dict[str, str] = {}
    moved: list[Tensor] = []

    def rule(tensor: Tensor, readers: Counter[Tensor]) -> Tensor | None:
        if new := sum_first(tensor, readers):
            moved.append(new)
            sizes = f"{tensor.numel:,} sums of the product's {tensor.args[0].numel:,} terms"
            notes.setdefault("sum_first", f"Only {sizes} are needed, and it is linear: sum its operands first.")
            return new
        return flash_attention(tensor, readers)

    before = _multiplications(program)
    if not before:
        return Simplified(program, notes, False)
    for _ in range(MAX_ROUNDS):
        moved.clear()
        program = program.rewritten(rule)
        if not moved:
            break
    collapsed = bool(notes) and 2 * _multiplications(program) < before
    uses = program.uses()
    outputs = tuple((uses[each] == 1 and fold_scale(each, uses)) or each for each in program.outputs)
    if outputs != program.outputs:
        notes["fold_scale"] = FOLDED
    return Simplified(Computation(outputs, program.updates), notes, collapsed)


def _multiplications(program: Computation) -> int:
    count = 0
    for tensor in program.tensors():
        if isinstance(tensor.op, ops.Conv):
            count += (tensor.args[0] if tensor.op.transposed else tensor).numel * math.prod(tensor.args[1].shape[1:])
        elif isinstance(tensor.op, ops.Matmul):
            count += tensor.numel * tensor.args[0].shape[-1]
    return count
