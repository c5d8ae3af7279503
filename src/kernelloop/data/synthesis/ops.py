"""The operators that synthesised tasks are made of. To add one, add a row here and its ATen ops to `lowering.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Kind = Literal["pointwise", "reduction", "softmax", "norm", "linear"]


@dataclass(frozen=True)
class Op:
    """One step of a task.

    `probe` is the step in NumPy, along the last axis. It only screens out degenerate programs, so it may approximate.
    In `calls` and `module`, {a} and {b} stand for constants, {dim} for the axis, {keep} for keepdim, {n} for the width.
    The first call is the plainest; an operator without calls is always a module.
    """

    kind: Kind
    probe: Callable[..., Any]
    calls: tuple[str, ...] = ()
    module: str = ""
    constants: tuple[tuple[float, ...], ...] = ((),)
    parameters: tuple[str, ...] = ()
    """What a constructor calls the constants."""
    attributes: tuple[str, ...] = ()
    """What a constructor calls the module, if not by the operator's name."""
    last_axis_only: bool = False


def _each(*values: float) -> tuple[tuple[float, ...], ...]:
    return tuple((value,) for value in values)


def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _gelu(x: Any) -> Any:
    return x * _sigmoid(1.702 * x)


def _elu(x: Any, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _mean(x: Any) -> Any:
    return x.mean(-1, keepdims=True)


def _log_softmax(x: Any) -> Any:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _rms(x: Any, eps: float) -> Any:
    return x / np.sqrt(_mean(x * x) + eps)


def _point(probe: Callable[..., Any], *calls: str, **rest: Any) -> Op:
    return Op("pointwise", probe, calls, **rest)


def _scalar(probe: Callable[..., Any], call: str, name: str, constants: tuple[tuple[float, ...], ...]) -> Op:
    return _point(probe, call, constants=constants, parameters=(name,))


def _reduce(probe: Callable[..., Any], *calls: str) -> Op:
    return Op("reduction", lambda x: probe(x, axis=-1, keepdims=True), calls)


SCALES = _each(2.0, 0.5, 1.5, 3.0, 4.0, 0.1, 10.0)
SHIFTS = _each(1.0, 0.5, 2.0, 1.5, 3.0, 0.1, 0.2)
BOUNDS = ((-1.0, 1.0), (-2.0, 2.0), (-0.5, 0.5), (0.0, 1.0), (0.0, 2.0), (-3.0, 3.0))
EPSILONS = _each(1e-05, 1e-06)

OPS: dict[str, Op] = {
    "relu": _point(lambda x: np.maximum(x, 0), "torch.relu(x)", "F.relu(x)", module="nn.ReLU()"),
    "sigmoid": _point(_sigmoid, "torch.sigmoid(x)", "x.sigmoid()", module="nn.Sigmoid()"),
    "tanh": _point(np.tanh, "torch.tanh(x)", "x.tanh()", module="nn.Tanh()"),
    "abs": _point(np.abs, "torch.abs(x)", "x.abs()"),
    "neg": _point(np.negative, "torch.neg(x)", "-x"),
    "square": _point(np.square, "x * x", "x ** 2"),
    "gelu": _point(_gelu, "F.gelu(x)", module="nn.GELU()"),
    "swish": _point(
        lambda x: x * _sigmoid(x), "F.silu(x)", "x * torch.sigmoid(x)", "torch.sigmoid(x) * x", module="nn.SiLU()"
    ),
    "mish": _point(lambda x: x * np.tanh(np.logaddexp(x, 0)), "F.mish(x)", module="nn.Mish()"),
    "softplus": _point(lambda x: np.logaddexp(x, 0), "F.softplus(x)", module="nn.Softplus()"),
    "softsign": _point(lambda x: x / (1 + np.abs(x)), "F.softsign(x)"),
    "selu": _point(lambda x: 1.05 * _elu(x, 1.67), "torch.selu(x)", "F.selu(x)", module="nn.SELU()"),
    "hardsigmoid": _point(lambda x: np.clip(x + 3, 0, 6) / 6, "F.hardsigmoid(x)", module="nn.Hardsigmoid()"),
    "hardswish": _point(lambda x: x * np.clip(x + 3, 0, 6) / 6, "F.hardswish(x)", module="nn.Hardswish()"),
    "elu": _point(
        _elu, "F.elu(x, alpha={a})", module="nn.ELU({a})", constants=_each(1.0, 0.5, 2.0), parameters=("alpha",)
    ),
    "leaky_relu": _point(
        lambda x, a: np.where(x > 0, x, a * x),
        "F.leaky_relu(x, {a})",
        "F.leaky_relu(x, negative_slope={a})",
        module="nn.LeakyReLU({a})",
        constants=_each(0.1, 0.2, 0.01),
        parameters=("negative_slope",),
    ),
    "hardtanh": _point(
        np.clip,
        "F.hardtanh(x, {a}, {b})",
        module="nn.Hardtanh({a}, {b})",
        constants=BOUNDS,
        parameters=("min_val", "max_val"),
    ),
    "clamp": _point(
        np.clip,
        "torch.clamp(x, {a}, {b})",
        "torch.clamp(x, min={a}, max={b})",
        constants=BOUNDS,
        parameters=("min_value", "max_value"),
    ),
    "add": _scalar(np.add, "x + {a}", "add_value", SHIFTS),
    "subtract": _scalar(np.subtract, "x - {a}", "subtract_value", SHIFTS),
    "multiply": _scalar(np.multiply, "x * {a}", "scaling_factor", SCALES),
    "divide": _scalar(np.divide, "x / {a}", "divisor", SCALES),
    "sum": _reduce(np.sum, "torch.sum(x, dim={dim}{keep})", "x.sum(dim={dim}{keep})"),
    "mean": _reduce(np.mean, "torch.mean(x, dim={dim}{keep})", "x.mean(dim={dim}{keep})"),
    "max": _reduce(np.max, "torch.amax(x, dim={dim}{keep})", "torch.max(x, dim={dim}{keep})[0]"),
    "min": _reduce(np.min, "torch.amin(x, dim={dim}{keep})", "torch.min(x, dim={dim}{keep})[0]"),
    "logsumexp": Op(
        "reduction",
        lambda x: x.max(-1, keepdims=True) - _log_softmax(x).max(-1, keepdims=True),
        ("torch.logsumexp(x, dim={dim}{keep})",),
    ),
    "softmax": Op(
        "softmax",
        lambda x: np.exp(_log_softmax(x)),
        ("torch.softmax(x, dim={dim})", "F.softmax(x, dim={dim})"),
        "nn.Softmax(dim={dim})",
    ),
    "log_softmax": Op(
        "softmax",
        _log_softmax,
        ("torch.log_softmax(x, dim={dim})", "F.log_softmax(x, dim={dim})"),
        "nn.LogSoftmax(dim={dim})",
    ),
    "layer_norm": Op(
        "norm",
        lambda x: _rms(x - _mean(x), 1e-5),
        module="nn.LayerNorm({n})",
        attributes=("norm", "ln", "layer_norm"),
        last_axis_only=True,
    ),
    "rms_norm": Op(
        "norm",
        _rms,
        module="nn.RMSNorm({n}, eps={a})",
        constants=EPSILONS,
        parameters=("eps",),
        attributes=("norm", "rms_norm"),
        last_axis_only=True,
    ),
    "rms_scale": Op(
        "norm",
        _rms,
        ("x / torch.sqrt(torch.mean(x ** 2, dim={dim}, keepdim=True) + {a})",),
        constants=EPSILONS,
        parameters=("eps",),
    ),
    "l1_norm": Op("norm", lambda x: x / _mean(np.abs(x)), ("x / torch.mean(torch.abs(x), dim={dim}, keepdim=True)",)),
    "l2_norm": Op(
        "norm",
        lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
        ("x / torch.norm(x, p=2, dim={dim}, keepdim=True)",),
    ),
    # A freshly initialised layer gives values of either sign, with about 0.6 of its input's size.
    "linear": Op(
        "linear",
        lambda x: 0.6 * x * np.resize(np.array([1, -1], x.dtype), x.shape[-1]),
        module="nn.Linear(in_features, {n})",
        attributes=("linear", "gemm", "matmul", "fc"),
        last_axis_only=True,
    ),
}
