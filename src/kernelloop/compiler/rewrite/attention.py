"""Finds `softmax(f(q @ k)) @ v`, for any elementwise `f`, so that the scores need never be stored."""

import math
from collections import Counter
from dataclasses import replace

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.access import broadcast, through_view
from kernelloop.compiler.ir.index import Index, Indices, Var, variables
from kernelloop.compiler.ir.ops import Number
from kernelloop.compiler.ir.tensor import Tensor, operands_first

MAX_HEAD = 256
MAX_CHANGES = 40
"""Elementwise ops between the product and the softmax."""


def flash_attention(tensor: Tensor, readers: Counter[Tensor]) -> Tensor | None:
    if type(tensor.op) is not ops.Matmul or tensor.shape[-1] > MAX_HEAD:
        return None
    weights, values = tensor.args
    while weights.function in ("convert", "round") and readers[weights] == 1:
        weights = weights.args[0]
    if weights.function != "div" or readers[weights] > 1 or values.rank != tensor.rank:
        return None
    numerator, total = weights.args
    if total.op != ops.Reduce("exps", (tensor.rank - 1,)) or numerator.function != "exp":
        return None
    shifted = numerator.args[0]
    if shifted.function != "sub" or shifted.args != total.args:
        return None
    scores = _with_private_product(total.args[0])
    if scores is None:
        return None
    return Tensor(ops.FlashAttention(_is_causal(scores)), (scores, values), tensor.shape, tensor.dtype, "attention")


def _with_private_product(scores: Tensor) -> Tensor | None:
    """A copy of the ops from the product on, which nothing else reads."""
    found = operands_first([scores], lambda each: isinstance(each.op, ops.Map) and each.shape == scores.shape)
    products = [each for each in found if type(each.op) is ops.Matmul and each.shape == scores.shape]
    if not products or len(found) > MAX_CHANGES:
        return None
    product = products[0]
    if product.args[0].shape[-1] > MAX_HEAD or product.args[1].rank != product.rank:
        return None
    new = {product: replace(product, op=ops.Scores(), label="scores")}
    for each in found:
        if isinstance(each.op, ops.Map) and any(arg in new for arg in each.args):
            new[each] = replace(each, args=tuple(new.get(arg, arg) for arg in each.args))
    return new[scores]


def _is_causal(scores: Tensor) -> bool:
    """Whether every score right of the diagonal is minus infinity, whatever the inputs hold."""
    row, gap = Var("row", scores.shape[-2]).index, Var("gap", scores.shape[-1]).index
    return _known(scores, (*variables(scores.shape[:-2]), row, row + gap + 1), MAX_CHANGES // 3) == -math.inf


def _known(tensor: Tensor, at: Indices, depth: int) -> Number | Index | None:
    """The element, if its index alone decides it."""
    match tensor.op:
        case ops.Fill(value):
            return value
        case ops.Iota(dim):
            return at[dim]
        case ops.Reshape() if [n for n in tensor.shape if n > 1] != [n for n in tensor.args[0].shape if n > 1]:
            return None
        case ops.Reindex():
            return _known(tensor.args[0], through_view(tensor, at), depth)
    if not tensor.function or not depth:
        return None
    if tensor.function == "where":
        condition = _known(tensor.args[0], broadcast(tensor.args[0], at), depth - 1)
        if condition is None or isinstance(condition, Index):
            return None
        chosen = tensor.args[1 if condition else 2]
        return _known(chosen, broadcast(chosen, at), depth - 1)
    values = [_known(arg, broadcast(arg, at), depth - 1) for arg in tensor.args]
    return _combined(tensor, values[0], values[-1])


def _combined(tensor: Tensor, a: Number | Index | None, b: Number | Index | None) -> Number | Index | None:
    function = tensor.function
    if function in ("convert", "round"):
        exact = a in (0, 1) or (a == -math.inf and tensor.is_float)
        return a if exact or (isinstance(a, Index) and tensor.dtype == "int64") else None
    if function == "add" and -math.inf in (a, b):
        return -math.inf
    if tensor.dtype == "bool" and function in ("and", "or") and (function == "or") in (a, b):
        return function == "or"
    if a is None or b is None:
        return None
    if function == "not" and tensor.dtype == "bool":
        return not a
    if not (isinstance(a, Index) or isinstance(b, Index)):
        return {"eq": a == b, "ne": a != b}.get(function)
    if isinstance(a, float) or isinstance(b, float):
        return None
    if function == "add":
        return Index() + a + b
    difference = Index() + a - b
    low, high = difference.bounds
    if function == "sub":
        return difference
    tests = {
        "lt": (low < 0, high < 0),
        "le": (low <= 0, high <= 0),
        "gt": (low > 0, high > 0),
        "ge": (low >= 0, high >= 0),
    }
    ends = tests.get(function, (True, False))
    return ends[0] if ends[0] == ends[1] else None
