"""Rules for reductions, softmax and scans."""

import math
from typing import Literal

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.build import add, apply, center, convert, div, reduce, reshape, sub, where
from kernelloop.compiler.ir.ops import Ints
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.pointwise import as_stored, power
from kernelloop.compiler.lower.rules import rule
from kernelloop.graph import TensorSpec

Dims = int | Ints | None


def axes(x: Tensor, dim: Dims) -> Ints:
    if not x.rank:
        return ()
    return (dim,) if isinstance(dim, int) else dim or tuple(range(x.rank))


def moments(x: Tensor, dims: Ints, correction: float = 0) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    squares = reduce("squares", x, dims)
    return center(squares, x), div(squares, max(x.numel // squares.numel - correction, 0)).named("variance")


def _plain(names: str, kind: ops.ReductionKind) -> None:
    @rule(names)
    def lower(x: Tensor, out: TensorSpec, dim: Dims = None, keepdim: bool = False, dtype: str | None = None) -> Tensor:
        return reshape(reduce(kind, convert(x, dtype or x.dtype), axes(x, dim)), out.shape)


def _extreme(kind: Literal["max", "min"], logical: str) -> None:
    @rule(f"{kind}.dim")
    def with_place(x: Tensor, dim: int, keepdim: bool, out: TensorSpec) -> tuple[Tensor, Tensor]:
        return reshape(reduce(kind, x, axes(x, dim)), out.shape), place(x, dim, keepdim, out)

    @rule(f"arg{kind}")
    def place(x: Tensor, dim: int | None, keepdim: bool, out: TensorSpec) -> Tensor:
        if dim is None or not x.rank:
            x, dim = reshape(x, [x.numel]), 0
        found = reduce("argmax" if kind == "max" else "argmin", convert(as_stored(x), x.dtype), [dim])
        return reshape(found, out.shape)

    @rule(logical)
    def truth(x: Tensor, out: TensorSpec, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return reshape(reduce(kind, convert(x, "bool"), () if dim == () else axes(x, dim)), out.shape)

    _plain(f"a{kind} {kind}.default", kind)


def _scan(kind: Literal["sum", "prod"]) -> None:
    @rule(f"cum{kind}")
    def lower(x: Tensor, dim: int, dtype: str | None) -> Tensor:
        x = convert(x, dtype or x.dtype)
        x = convert(x, "float32" if x.is_float else "int64")
        return Tensor(ops.Scan(kind, dim % x.rank), (x,), x.shape, x.dtype) if x.rank and x.shape[dim] > 1 else x


_plain("sum", "sum")
_plain("mean", "mean")
_plain("prod", "prod")
_extreme("max", "any")
_extreme("min", "all")
_scan("sum")
_scan("prod")


def _spread(name: str, exponent: float, with_mean: bool = False) -> None:
    @rule(name)
    def lower(
        x: Tensor,
        out: TensorSpec,
        dim: Dims = None,
        keepdim: bool = False,
        unbiased: bool = True,
        correction: float | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        mean, variance = moments(x, axes(x, dim), unbiased if correction is None else correction)
        spread = power(reshape(variance, out.shape), exponent)
        return (spread, reshape(mean, out.shape)) if with_mean else spread


_spread("var", 1)
_spread("std", 0.5)
_spread("var_mean", 1, with_mean=True)


@rule("softmax _softmax special_softmax")
def softmax(x: Tensor, dim: int, dtype: str | None = None, half_to_float: bool = False) -> Tensor:
    total = reduce("exps", x, axes(x, dim)).named("total")
    return div(apply("exp", sub(x, center(total, x))), total)


@rule("log_softmax _log_softmax special_log_softmax")
def log_softmax(x: Tensor, dim: int, dtype: str | None = None, half_to_float: bool = False) -> Tensor:
    total = reduce("exps", x, axes(x, dim)).named("total")
    return sub(sub(x, center(total, x)), apply("log", total))


@rule("logsumexp special_logsumexp")
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool, out: TensorSpec) -> Tensor:
    total = reduce("exps", x, axes(x, dim)).named("total")
    peak = center(total, x)
    if total.args:
        peak = where(apply("eq", apply("abs", peak), math.inf), peak, add(peak, apply("log", total)))
    return reshape(peak, out.shape)


@rule("linalg_vector_norm")
def _vector_norm(x: Tensor, ord: float, dim: Dims, keepdim: bool, dtype: str | None, out: TensorSpec) -> Tensor:
    dims, size = axes(x, dim), x if ord == 2 else apply("abs", x)
    if math.isinf(ord):
        return reshape(reduce("max" if ord > 0 else "min", size, dims), out.shape)
    if ord == 0:
        return reshape(reduce("sum", apply("ne", x, 0), dims), out.shape)
    return reshape(power(reduce("sum", power(size, ord), dims), 1 / ord), out.shape)


@rule("cdist")
def _distances(x: Tensor, x2: Tensor, p: float, compute_mode: int | None, out: TensorSpec) -> Tensor:
    """`compute_mode` only lets PyTorch be less exact."""
    differences = sub(build.split_axis(x, x.rank - 2, x.shape[-2]), build.split_axis(x2, x2.rank - 2, 1))
    return _vector_norm(differences, p, -1, False, None, out)


@rule("norm")
def _norm(
    x: Tensor, out: TensorSpec, p: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: str | None = None
) -> Tensor:
    return _vector_norm(x, 2 if p is None else p, dim, keepdim, dtype, out)
