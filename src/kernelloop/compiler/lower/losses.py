"""Rules for the losses whose decompositions in PyTorch would store more than they need. The others take PyTorch's."""

from dataclasses import replace

from kernelloop.compiler.ir import build
from kernelloop.compiler.ir.build import add, along, apply, div, mul, reduce, reshape, sub, where
from kernelloop.compiler.ir.sizes import computed
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.reductions import log_softmax
from kernelloop.compiler.lower.rules import rule
from kernelloop.graph import TensorSpec

NONE, MEAN = 0, 1
"""Values of `reduction`. The third is the sum."""


@rule("cross_entropy_loss")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
    out: TensorSpec,
) -> Tensor:
    dim = min(1, x.rank - 1)
    logs = log_softmax(x, dim)
    if not target.is_float:
        return _likelihood(logs, target, weight, reduction, ignore_index, out, label_smoothing)
    classes, shares = x.shape[dim], target
    if label_smoothing:
        even = computed(label_smoothing / classes, "{} / {}", label_smoothing, classes)
        shares = add(mul(target, _complement(label_smoothing)), even)
    weighted = mul(mul(logs, shares), along(weight, dim, x.rank) if weight else 1)
    return _reduced(apply("neg", reduce("sum", weighted, [dim])), reduction, out)


@rule("nll_loss nll_loss_nd nll_loss2d")
def _nll(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, out: TensorSpec
) -> Tensor:
    return _likelihood(x, target, weight, reduction, ignore_index, out, 0)


@rule("mse_loss")
def _mse(x: Tensor, target: Tensor, reduction: int, out: TensorSpec) -> Tensor:
    error = sub(x, target).named("error")
    return _reduced(mul(error, error), reduction, out)


def _likelihood(
    logs: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, out: TensorSpec, smoothing: float
) -> Tensor:
    dim = min(1, logs.rank - 1)
    label = reshape(target, build.resized(logs.shape, dim, 1))
    counts = apply("ne", label, ignored).named("counts")
    weighted = mul(logs, along(weight, dim, logs.rank) if weight else 1)
    picked = _picked(weighted, dim, where(counts, label, 0)).named("picked")
    if smoothing:
        picked = add(mul(picked, _complement(smoothing)), mul(reduce("mean", weighted, [dim]), smoothing))
    losses = where(counts, apply("neg", picked), 0.0).named("loss")
    if reduction != MEAN:
        return _reduced(losses, reduction, out)
    shares = where(counts, build.gather(weight, [where(counts, label, 0)]) if weight else 1.0, 0.0)
    return reshape(div(*(reduce("sum", each, range(logs.rank)) for each in (losses, shares))), ())


def _complement(share: float) -> float:
    return computed(1 - share, "1 - {}", share)


def _picked(x: Tensor, dim: int, label: Tensor, depth: int = 4) -> Tensor:
    """`x` at each label. The logits are picked first, so that a row's statistics take one pass and no second."""
    if x.shape[dim] == 1:
        return x
    if x.function in ("sub", "mul", "convert") and depth:
        return replace(
            x, args=tuple(_picked(arg, dim, label, depth - 1) for arg in x.args), shape=label.shape, label=""
        )
    return build.expand(build.take(x, dim, label), label.shape)


def _reduced(losses: Tensor, reduction: int, out: TensorSpec) -> Tensor:
    if reduction != NONE:
        losses = reduce("mean" if reduction == MEAN else "sum", losses, range(losses.rank))
    return reshape(losses, out.shape)
