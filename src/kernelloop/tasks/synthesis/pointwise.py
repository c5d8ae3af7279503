"""Operators that work element by element, or only rearrange."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelloop.tasks.synthesis import shape_rules
from kernelloop.tasks.synthesis.op import Constants, Operator, each
from kernelloop.tasks.synthesis.probes import elu, gelu, leaky, other, sigmoid

SCALES = each(2.0, 0.5, 1.5, 3.0, 4.0, 0.1, 10.0)
SHIFTS = each(1.0, 0.5, 2.0, 1.5, 3.0, 0.1, 0.2)
BOUNDS = ((-1.0, 1.0), (-2.0, 2.0), (-0.5, 0.5), (0.0, 1.0), (0.0, 2.0), (-3.0, 3.0))
LIMITS = each(0.0, -1.0, 0.5, 1.0, -0.5, 0.2)
MATRICES = (2, 3, 4, 5)


def _op(probe: Callable[..., Any], *calls: str, **rest: Any) -> Operator:
    return Operator("pointwise", probe, calls, **rest)


def _scalar(probe: Callable[..., Any], call: str, name: str, constants: Constants, *rare: str, **rest: Any) -> Operator:
    return _op(probe, call, constants=constants, parameters=(name,), rare_calls=rare, **rest)


def _limit(probe: Callable[..., Any], bound: str, function: str) -> Operator:
    wrapped = (f"torch.{function}(x, torch.tensor({{a}}{where}))" for where in ("", ", device=x.device"))
    return _scalar(
        probe, f"torch.clamp(x, {bound}={{a}})", f"{bound}_value", LIMITS, f"x.clamp_{bound}({{a}})", *wrapped
    )


def _learned(combine: Callable[..., Any], name: str, *calls: str, weight: int) -> Operator:
    return _op(lambda x: combine(x, other(x)), *calls, parameters=(name,), place=shape_rules.weight, weight=weight)


def _given(combine: Callable[..., Any], *calls: str, **rest: Any) -> Operator:
    return _op(lambda x: combine(x, other(x)), *calls, **{"place": shape_rules.another()} | rest)


def _idle(*calls: str, **rest: Any) -> Operator:
    return _op(lambda x, *_: x, *calls, idle=True, **rest)


POINTWISE: dict[str, Operator] = {
    "relu": _op(lambda x: np.maximum(x, 0), "torch.relu(x)", "F.relu(x)", module="nn.ReLU()", weight=8),
    "sigmoid": _op(sigmoid, "torch.sigmoid(x)", "x.sigmoid()", module="nn.Sigmoid()", weight=6),
    "tanh": _op(np.tanh, "torch.tanh(x)", "x.tanh()", module="nn.Tanh()", weight=6),
    "abs": _op(np.abs, "torch.abs(x)", "x.abs()"),
    "neg": _op(np.negative, "torch.neg(x)", "-x"),
    "square": _op(np.square, "x * x", "x ** 2", rare_calls=("torch.square(x)", "torch.pow(x, 2.0)")),
    "gelu": _op(gelu, "F.gelu(x)", module="nn.GELU()", weight=6),
    "swish": _op(
        lambda x: x * sigmoid(x),
        "F.silu(x)",
        "x * torch.sigmoid(x)",
        "torch.sigmoid(x) * x",
        module="nn.SiLU()",
        weight=6,
    ),
    "mish": _op(
        lambda x: x * np.tanh(np.logaddexp(x, 0)),
        "F.mish(x)",
        module="nn.Mish()",
        rare_calls=("x * torch.tanh(F.softplus(x))",),
        weight=4,
    ),
    "softplus": _op(lambda x: np.logaddexp(x, 0), "F.softplus(x)", module="nn.Softplus()"),
    "softsign": _op(lambda x: x / (1 + np.abs(x)), "F.softsign(x)", rare_calls=("x / (torch.abs(x) + 1.0)",)),
    "selu": _op(lambda x: 1.05 * elu(x, 1.67), "torch.selu(x)", "F.selu(x)", module="nn.SELU()"),
    "hardsigmoid": _op(lambda x: np.clip(x + 3, 0, 6) / 6, "F.hardsigmoid(x)", module="nn.Hardsigmoid()"),
    "hardswish": _op(
        lambda x: x * np.clip(x + 3, 0, 6) / 6,
        "F.hardswish(x)",
        module="nn.Hardswish()",
        rare_calls=("x * F.relu6(x + 3) / 6",),
        weight=4,
    ),
    "elu": _scalar(elu, "F.elu(x, alpha={a})", "alpha", each(1.0, 0.5, 2.0), module="nn.ELU({a})"),
    "leaky_relu": _op(
        leaky,
        "F.leaky_relu(x, {a})",
        "F.leaky_relu(x, negative_slope={a})",
        module="nn.LeakyReLU({a})",
        constants=each(0.1, 0.2, 0.01),
        parameters=("negative_slope",),
        weight=5,
    ),
    "hardtanh": _op(
        np.clip,
        "F.hardtanh(x, {a}, {b})",
        module="nn.Hardtanh({a}, {b})",
        constants=BOUNDS,
        parameters=("min_val", "max_val"),
        rare_calls=("F.hardtanh(x, min_val={a}, max_val={b})",),
    ),
    "clamp": _op(
        np.clip,
        "torch.clamp(x, {a}, {b})",
        "torch.clamp(x, min={a}, max={b})",
        constants=BOUNDS,
        parameters=("min_value", "max_value"),
        weight=5,
    ),
    "add": _scalar(np.add, "x + {a}", "add_value", SHIFTS, "torch.add(x, {a})", weight=5),
    "subtract": _scalar(np.subtract, "x - {a}", "subtract_value", SHIFTS, "x.sub({a})", weight=4),
    "multiply": _scalar(np.multiply, "x * {a}", "scaling_factor", SCALES, "{a} * x", weight=10),
    "divide": _scalar(np.divide, "x / {a}", "divisor", SCALES, "torch.div(x, {a})", weight=5),
    "subtract_from": _scalar(lambda x, a: a - x, "{a} - x", "add_value", SHIFTS, weight=1),
    "double": _op(lambda x: x + x, "x + x", weight=1),
    "cube": _op(lambda x: x * x * x, "x ** 3", "torch.pow(x, 3.0)", weight=1),
    "gelu_tanh": _op(
        gelu,
        "F.gelu(x, approximate='tanh')",
        "0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x ** 3)))",
        module="nn.GELU(approximate='tanh')",
    ),
    "unit_hardtanh": _op(lambda x: np.clip(x, -1, 1), "F.hardtanh(x)", module="nn.Hardtanh()"),
    "relu6": _op(lambda x: np.clip(x, 0, 6), "F.relu6(x)", module="nn.ReLU6()", weight=1),
    "celu": _scalar(
        lambda x, a: a * elu(x / a, 1), "F.celu(x, {a})", "alpha", each(1.0, 0.5, 2.0), module="nn.CELU({a})", weight=1
    ),
    "log_sigmoid": _op(lambda x: -np.logaddexp(-x, 0), "F.logsigmoid(x)", module="nn.LogSigmoid()", weight=1),
    "softshrink": _scalar(
        lambda x, a: x - np.clip(x, -a, a), "F.softshrink(x, {a})", "threshold", each(0.5, 0.1, 0.25), weight=1
    ),
    "clamp_min": _limit(np.maximum, "min", "max"),
    "clamp_max": _limit(np.minimum, "max", "min"),
    "where": _scalar(leaky, "torch.where(x > 0, x, x * {a})", "negative_slope", each(0.1, 0.3, 0.05), weight=1),
    "exp": _op(lambda x: np.exp(-np.abs(x)), "torch.exp(-torch.abs(x))", weight=1),
    "log": _scalar(lambda x, a: np.log(np.abs(x) + a), "torch.log(torch.abs(x) + {a})", "add_value", SHIFTS, weight=1),
    "sqrt": _scalar(lambda x, a: np.sqrt(x * x + a), "torch.sqrt(x * x + {a})", "add_value", SHIFTS, weight=1),
    "rsqrt": _scalar(lambda x, a: (x * x + a) ** -0.5, "torch.rsqrt(x * x + {a})", "add_value", SHIFTS, weight=1),
    "sin": _op(np.sin, "torch.sin(x)", "x.sin()", weight=1),
    "cos": _op(np.cos, "torch.cos(x)", "x.cos()", weight=1),
    "atan": _op(np.arctan, "torch.atan(x)", weight=1),
    "erf": _op(lambda x: np.tanh(1.2 * x), "torch.erf(x)", weight=1),
    # With a weight.
    "bias": _learned(np.add, "bias_weight", "x + {p}", "x + {p}", "{p} + x", weight=12),
    "scale": _learned(np.multiply, "scale_weight", "x * {p}", "x * {p}", "{p} * x", weight=8),
    "shift": _learned(np.subtract, "shift_weight", "x - {p}", weight=3),
    "ceiling": _learned(np.minimum, "limit_weight", "torch.min(x, {p})", "torch.minimum(x, {p})", weight=1),
    "floor": _learned(np.maximum, "limit_weight", "torch.max(x, {p})", "torch.maximum(x, {p})", weight=1),
    "prelu": _op(leaky, module="nn.PReLU({n})", place=shape_rules.channels, ranks=MATRICES, weight=1),
    # With a further input, or with a value from before.
    "add_input": _given(np.add, "x + {y}", "torch.add(x, {y})", weight=3),
    "subtract_input": _given(np.subtract, "x - {y}", weight=1),
    "multiply_input": _given(np.multiply, "x * {y}", "torch.mul(x, {y})"),
    "scale_rows": _given(np.multiply, "{y}.unsqueeze(-1) * x", place=shape_rules.per_row, ranks=MATRICES, weight=1),
    "scale_by_argument": _op(lambda x: 2 * x, "x * {y}", place=shape_rules.another("number"), weight=1),
    "mask": _given(
        lambda x, y: x * (y > 0), "x * {y}", "x.masked_fill({y}, 0.0)", place=shape_rules.another("mask"), weight=1
    ),
    "residual": _op(np.add, "x + {r}", "x + {r}", "{r} + x", place=shape_rules.earlier, weight=8),
    "gate": _op(np.multiply, "x * {r}", "{r} * x", place=shape_rules.earlier, weight=3),
    "difference": _op(lambda x, r: r - x, "{r} - x", place=shape_rules.earlier),
    # Rearranging.
    "triu": _given(lambda x, y: x * (y > 0), "torch.triu(x)", place=shape_rules.same, ranks=(2, 3), weight=1),
    "tril": _given(lambda x, y: x * (y > 0), "torch.tril(x)", place=shape_rules.same, ranks=(2, 3), weight=1),
    "glu": _op(
        lambda x: x * sigmoid(x[..., ::-1]),
        "x.chunk(2, dim=-1)[0] * torch.sigmoid(x.chunk(2, dim=-1)[1])",
        place=shape_rules.halves,
        weight=1,
    ),
    "dropout": _idle(
        "F.dropout(x, {a}, training=self.training)",
        module="nn.Dropout({a})",
        constants=each(0.1, 0.2, 0.5),
        parameters=("dropout",),
    ),
    "flatten": _idle("x.flatten(1)", "x.reshape(x.size(0), -1)", place=shape_rules.flatten, ranks=(3, 4, 5), weight=1),
    "transpose": _idle("x.transpose(-1, -2)", place=shape_rules.transpose, ranks=MATRICES, weight=1),
}
