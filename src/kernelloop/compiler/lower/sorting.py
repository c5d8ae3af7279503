"""Rules for the largest few elements of an axis, and for sorting a short one. Equal elements keep their order."""

import math

from kernelloop.compiler.ir import build
from kernelloop.compiler.ir.build import apply, convert, iota, reduce, reshape, where
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.pointwise import as_stored
from kernelloop.compiler.lower.rules import require, rule
from kernelloop.graph import TensorSpec

MAX_ROUNDS = 8
"""Up to this many are found one after the other. More are found by comparing every pair."""
MAX_SORTED = 2048


@rule("topk")
def _topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    require(x.rank, "sorting a tensor with no axes")
    x, dim = convert(as_stored(x), x.dtype), dim % x.rank
    places = _one_by_one(x, k, dim, largest) if k <= MAX_ROUNDS and x.is_float else _ranked(x, k, dim, largest)
    return build.take(x, dim, places), places


@rule("sort")
def _sort(x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return _topk(x, x.shape[dim] if x.rank else 1, dim, descending, True)


@rule("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool, out: TensorSpec) -> list[Tensor]:
    return [reshape(build.select(each, dim, (x.shape[dim] - 1) // 2), out.shape) for each in _sort(x, dim, False)]


def _one_by_one(x: Tensor, count: int, dim: int, largest: bool) -> Tensor:
    index, found = iota(x.shape, dim), []
    free: build.Operand = True
    for _ in range(count):
        best = reduce("max" if largest else "min", where(free, x, -math.inf if largest else math.inf), [dim])
        hits = apply("and", apply("eq", x, best), free)
        found.append(reduce("min", where(hits, index, x.shape[dim] - 1), [dim]).named("place"))
        free = apply("and", apply("ne", index, found[-1]), free)
    return build.concat(found, dim)


def _ranked(x: Tensor, count: int, dim: int, largest: bool) -> Tensor:
    require(x.shape[dim] <= MAX_SORTED, f"sorting more than {MAX_SORTED:,} elements")
    ours, others = build.split_axis(x, dim, x.shape[dim]), build.split_axis(x, dim, 1)
    own, other = iota(ours.shape, dim), iota(others.shape, dim + 1)
    tied = apply("and", apply("eq", others, ours), apply("lt", other, own))
    ranks = reduce("sum", apply("or", apply("gt" if largest else "lt", others, ours), tied), [dim + 1]).named("rank")
    wanted = iota(build.resized(others.shape, dim + 1, count), dim + 1)
    places = reduce("max", where(apply("eq", ranks, wanted), own, 0), [dim]).named("place")
    return reshape(places, build.resized(x.shape, dim, count))
