"""Every operator. A new one needs a row here or in `pointwise.py`, and rules in `compiler/chains/lowering.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelloop.tasks.synthesis import probes, shape_rules
from kernelloop.tasks.synthesis.op import Kind, Operator, each
from kernelloop.tasks.synthesis.pointwise import MATRICES, POINTWISE

EPSILON: dict[str, Any] = {"constants": each(1e-05, 1e-06), "parameters": ("eps",)}
IMAGES = (3, 4, 5)


def _fold(probe: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: probe(x, axis=-1, keepdims=True)


def _reduce(probe: Callable[..., Any], *calls: str, several: bool = False, **rest: Any) -> Operator:
    return Operator("reduction", _fold(probe), calls, place=shape_rules.reduce(several), **rest)


def _total(probe: Callable[..., Any], *calls: str) -> Operator:
    return Operator("reduction", _fold(probe), calls, place=shape_rules.everything(folds=True), weight=1, last=True)


def _along(kind: Kind, probe: Callable[..., Any], *calls: str, **rest: Any) -> Operator:
    return Operator(kind, probe, calls, place=shape_rules.along, **rest)


def _pool(name: str, rank: int, probe: Callable[..., Any]) -> Operator:
    return Operator(
        "pool",
        _fold(probe),
        (f"F.{name}_pool{rank}d(x{{wrap}}, {{args}}){{unwrap}}",),
        f"nn.{name.title()}Pool{rank}d({{args}})",
        "self.{name}(x{wrap}){unwrap}",
        place=shape_rules.pool(dilated=name == "max"),
        ranks=(2, 3, 3) if rank == 1 else (rank + 2,),
        weight=4,
    )


def _global_pool(name: str, probe: Callable[..., Any], weight: int) -> Operator:
    call, module = (
        f"F.adaptive_{name}_pool{{d}}d(x, {{size}}){{unwrap}}",
        f"nn.Adaptive{name.title()}Pool{{d}}d({{size}})",
    )
    applied = "self.{name}(x){unwrap}"
    return Operator(
        "pool", _fold(probe), (call,), module, applied, place=shape_rules.global_pool, ranks=IMAGES, weight=weight
    )


def _loss(*calls: str, module: str = "", place: shape_rules.Placer | None = None, **rest: Any) -> Operator:
    rest = {"applied": "self.{name}(x, {y})", "ranks": (1, 2, 2, 2, 3, 4), "last": True, **rest}
    return Operator("loss", lambda x, *_: x - probes.other(x), calls, module, place=place or shape_rules.loss(), **rest)


def _matmul(layout: str, ranks: tuple[int, ...], *calls: str, weight: int = 2) -> Operator:
    return Operator(
        "matmul",
        probes.layer,
        calls,
        parameters=("matrix",),
        place=shape_rules.matmul(layout),
        ranks=ranks,
        weight=weight,
    )


def _conv(name: str, rank: int, weight: int, **how: bool) -> Operator:
    place = shape_rules.conv(name == "ConvTranspose", **how)
    return Operator(
        "conv", probes.layer, module=f"nn.{name}{rank}d({{args}})", place=place, ranks=(rank + 2,), weight=weight
    )


OPS: dict[str, Operator] = {
    **POINTWISE,
    "sum": _reduce(np.sum, "torch.sum(x, dim={dim}{keep})", "x.sum(dim={dim}{keep})", several=True, weight=6),
    "mean": _reduce(np.mean, "torch.mean(x, dim={dim}{keep})", "x.mean(dim={dim}{keep})", several=True, weight=7),
    "max": _reduce(np.max, "torch.amax(x, dim={dim}{keep})", "torch.max(x, dim={dim}{keep})[0]", weight=5),
    "min": _reduce(np.min, "torch.amin(x, dim={dim}{keep})", "torch.min(x, dim={dim}{keep})[0]", weight=4),
    "logsumexp": Operator(
        "reduction",
        probes.log_sum_exp,
        ("torch.logsumexp(x, dim={dim}{keep})",),
        place=shape_rules.reduce(several=False),
        weight=4,
    ),
    "var": _reduce(np.var, "x.var(dim={dim}{keep})", "torch.var(x, dim={dim}, unbiased=False{keep})", weight=1),
    "std": _reduce(np.std, "x.std(dim={dim}{keep})", "torch.std(x, dim={dim}, correction=0{keep})", weight=1),
    "length": _reduce(np.linalg.norm, "torch.linalg.vector_norm(x, dim={dim}{keep})", weight=1),
    "argmax": _reduce(np.argmax, "torch.argmax(x, dim={dim}{keep})", weight=2, last=True),
    "argmin": _reduce(np.argmin, "torch.argmin(x, dim={dim}{keep})", weight=2, last=True),
    "total_sum": _total(np.sum, "torch.sum(x)", "x.sum()"),
    "total_mean": _total(np.mean, "torch.mean(x)", "x.mean()"),
    "total_max": _total(np.max, "torch.max(x)", "x.amax()"),
    "softmax": _along(
        "softmax",
        lambda x: np.exp(probes.log_softmax(x)),
        "torch.softmax(x, dim={dim})",
        "F.softmax(x, dim={dim})",
        module="nn.Softmax(dim={dim})",
        weight=5,
    ),
    "log_softmax": _along(
        "softmax",
        probes.log_softmax,
        "torch.log_softmax(x, dim={dim})",
        "F.log_softmax(x, dim={dim})",
        module="nn.LogSoftmax(dim={dim})",
    ),
    "cumsum": _along("scan", lambda x: x.cumsum(-1), "torch.cumsum(x, dim={dim})", "x.cumsum({dim})", weight=5),
    "cumprod": _along("scan", lambda x: probes.sigmoid(x).cumsum(-1), "torch.cumprod(torch.sigmoid(x), dim={dim})"),
    "reverse_cumsum": _along("scan", lambda x: x.cumsum(-1), "x.flip({dim}).cumsum({dim}).flip({dim})"),
    "exclusive_cumsum": _along("scan", lambda x: x.cumsum(-1) - x, "torch.cumsum(x, dim={dim}) - x"),
    "layer_norm": Operator(
        "norm", probes.standard, module="nn.LayerNorm({n}{more})", place=shape_rules.trailing, weight=4
    ),
    "rms_norm": Operator(
        "norm", probes.rms, module="nn.RMSNorm({n}, eps={a}{more})", place=shape_rules.trailing, **EPSILON
    ),
    "rms_scale": _along(
        "norm",
        probes.rms,
        "x / torch.sqrt(torch.mean(x ** 2, dim={dim}, keepdim=True) + {a})",
        rare_calls=("x * torch.rsqrt(x.pow(2).mean({dim}, keepdim=True) + {a})",),
        **EPSILON,
    ),
    "l1_norm": _along(
        "norm",
        lambda x: x / probes.mean(np.abs(x)),
        "x / torch.mean(torch.abs(x), dim={dim}, keepdim=True)",
        rare_calls=("x / x.abs().sum(dim={dim}, keepdim=True)",),
        weight=1,
    ),
    "l2_norm": _along(
        "norm",
        probes.unit,
        "x / torch.norm(x, p=2, dim={dim}, keepdim=True)",
        rare_calls=("F.normalize(x, dim={dim})",),
        weight=1,
    ),
    "center": _along("norm", lambda x: x - probes.mean(x), "x - x.mean(dim={dim}, keepdim=True)", weight=1),
    "frobenius_norm": Operator(
        "norm", probes.unit, ("x / torch.norm(x)", "x / x.norm(p='fro')"), place=shape_rules.everything(False), weight=1
    ),
    "batch_norm": Operator(
        "norm",
        lambda x: x + 0.1 * probes.other(x),
        module="nn.BatchNorm{d}d({n}{more})",
        place=shape_rules.channels,
        ranks=MATRICES,
        weight=6,
    ),
    "group_norm": Operator(
        "norm", probes.standard, module="nn.GroupNorm({args})", place=shape_rules.groups, ranks=MATRICES, weight=8
    ),
    "instance_norm": Operator(
        "norm",
        probes.standard,
        module="nn.InstanceNorm{d}d({n}{more})",
        place=shape_rules.instances,
        ranks=IMAGES,
        weight=3,
    ),
    **{f"max_pool{rank}d": _pool("max", rank, np.max) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": _pool("avg", rank, np.mean) for rank in (1, 2, 3)},
    "global_avg_pool": _global_pool("avg", np.mean, 2),
    "global_max_pool": _global_pool("max", np.max, 1),
    "mse_loss": _loss("F.mse_loss(x, {y}{more})", "torch.mean((x - {y}) ** 2)", module="nn.MSELoss({args})"),
    "l1_loss": _loss("F.l1_loss(x, {y}{more})", "(x - {y}).abs().mean()", module="nn.L1Loss({args})"),
    "smooth_l1_loss": _loss("F.smooth_l1_loss(x, {y}{more})", module="nn.SmoothL1Loss({args})"),
    "huber_loss": _loss("F.huber_loss(x, {y}, delta={a}{more})", constants=each(1.0, 0.5), parameters=("threshold",)),
    "bce_loss": _loss("F.binary_cross_entropy_with_logits(x, {y}{more})", module="nn.BCEWithLogitsLoss({args})"),
    "hinge_loss": _loss(
        "torch.clamp(1 - x * {y}, min=0).mean()", "torch.mean(F.relu(1 - {y} * x))", place=shape_rules.loss("signs")
    ),
    "kl_loss": _loss(
        "F.kl_div(F.log_softmax(x, dim=-1), {y}, reduction='batchmean')",
        "F.kl_div(F.log_softmax(x, dim=1), {y}, reduction='sum')",
        place=shape_rules.loss("probabilities", per_row=True),
        ranks=(2,),
    ),
    "cross_entropy": _loss(
        "F.cross_entropy(x, {y}{more})",
        "F.cross_entropy(x, {y})",
        "F.nll_loss(F.log_softmax(x, dim=1), {y}{more})",
        module="nn.CrossEntropyLoss({args})",
        place=shape_rules.loss("classes", per_row=True),
        ranks=(2,),
        weight=3,
    ),
    "triplet_loss": _loss(
        "F.triplet_margin_loss(x, {y}, {z}, margin={a}{more})",
        module="nn.TripletMarginLoss(margin={a}{more})",
        applied="self.{name}(x, {y}, {z})",
        constants=each(1.0, 0.5, 2.0),
        parameters=("margin",),
        place=shape_rules.loss(per_row=True, inputs=2),
        ranks=(2,),
    ),
    "cosine_loss": _loss(
        "torch.mean(1 - F.cosine_similarity(x, {y}, dim=1))", place=shape_rules.loss(per_row=True), ranks=(2,), weight=1
    ),
    "linear": Operator(
        "linear", probes.layer, module="nn.Linear({args})", place=shape_rules.linear, ranks=(2, 2, 2, 2, 3)
    ),
    "matmul": _matmul("mk kn", (2,), "torch.matmul(x, {y})", "x @ {y}", "torch.mm(x, {y})", weight=5),
    "matmul_tn": _matmul("km kn", (2,), "torch.matmul(x.T, {y})", "x.t() @ {y}"),
    "matmul_nt": _matmul("mk nk", (2,), "torch.matmul(x, {y}.T)", "x @ {y}.t()", "torch.einsum('ik,jk->ij', x, {y})"),
    "matmul_tt": _matmul("km nk", (2,), "torch.matmul(x.T, {y}.T)", "x.t() @ {y}.t()"),
    "bmm": _matmul("bmk bkn", (3,), "torch.bmm(x, {y})", "torch.matmul(x, {y})"),
    "scores": _matmul("bmk bnk", (3, 4), "torch.matmul(x, {y}.transpose(-2, -1))"),
    "tensor_matmul": _matmul("bmk kn", (3, 4), "torch.matmul(x, {y})", "torch.einsum('{axes}k,kn->{axes}n', x, {y})"),
    "matvec": _matmul("mk k", (2,), "torch.mv(x, {y})", "torch.matmul(x, {y})", weight=1),
    "matmul_column": _matmul("mk k1", (2,), "torch.matmul(x, {y})", "x @ {y}", weight=1),
    "matmul_weight": _matmul("mk nk weight", (2,), "torch.matmul(x, {y}.T)", "F.linear(x, {y})"),
    **{f"conv{rank}d": _conv("Conv", rank, often) for rank, often in ((1, 2), (2, 6), (3, 4))},
    **{f"conv_transpose{rank}d": _conv("ConvTranspose", rank, often) for rank, often in ((1, 2), (2, 4), (3, 4))},
    **{f"depthwise_conv{rank}d": _conv("Conv", rank, rank, depthwise=True) for rank in (1, 2)},
}
