"""Traced PyTorch ops as lines of Triton. The lines keep the trace's names, so an answer reads like its prompt."""

import ast
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kernelloop.graph import Argument, ops

Work = Literal["point", "row", "reduce", "pool"]
Place = Literal["channel", "j", "row"]


@dataclass(frozen=True)
class Lowering:
    """How one form of an op is written.

    `signature` lists ATen's arguments, as `name` or `name=default`; a default that `code` never uses must hold.

    Each line of `code` is assigned to the result, {y}. A row has `n` elements, indexed by `j`, and `SUM[[...]]` and
    its kin fold it. `row` work gives a whole row back, `reduce` work one value. A tensor is broadcast, unless it is a
    weight or a target and `place` says how to index it.
    """

    signature: str
    code: str
    work: Work = "point"
    place: Place | None = None

    @cached_property
    def defaults(self) -> dict[str, Argument]:
        parts = (part.partition("=") for part in self.signature.split())
        return {key: ast.literal_eval(default) for key, _, default in parts if default}

    @cached_property
    def parameters(self) -> dict[str, Argument]:
        """Each with its default, or with None."""
        return dict.fromkeys(part.partition("=")[0] for part in self.signature.split()) | self.defaults

    def uses(self, key: str) -> bool:
        return key == "x" or f"{{{key}}}" in self.code


def _point(code: str, *signatures: str) -> list[Lowering]:
    return [Lowering(signature, code) for signature in signatures or ("x",)]


def _reduce(code: str, before: str = "", after: str = "") -> list[Lowering]:
    return [Lowering(f"x {before} dim {after} keepdim dtype=None", code, "reduce")]


def _norm(signature: str, code: str, work: Work, place: Place) -> list[Lowering]:
    """With a weight and a bias, with a weight alone, and with neither. `signature` has a field for the two."""
    return [
        Lowering(signature.format("weight bias"), code + " * {weight} + {bias}", work, place),
        Lowering(signature.format("weight bias=None"), code + " * {weight}", work, place),
        Lowering(signature.format("weight=None bias=None"), code, work, place),
    ]


def _spread(root: bool) -> list[Lowering]:
    """The variance, or with `root` the standard deviation, for each way to give the correction."""
    rules = []
    for after, divisor in {
        "unbiased=True": "(n - 1)",
        "unbiased=False": "n",
        "correction": "(n - {correction})",
    }.items():
        variance = "SUM[[({x} - {y}) * ({x} - {y})]] / " + divisor
        rules += _reduce("SUM[[{x}]] / n\n" + (f"tl.sqrt({variance})" if root else variance), after=after)
    return rules


def _rms(x: str) -> str:
    return f"{x} * tl.rsqrt(SUM[[{x} * {x}]] / n + {{eps}})"


def _distance(other: str) -> str:
    return f"tl.sqrt(SUM[[({{x}} - {other} + {{eps}}) * ({{x}} - {other} + {{eps}})]])"


def _loss(code: str, before: str = "", after: str = "") -> list[Lowering]:
    return _point(code, f"x target {before} reduction {after}")


CLAMP = "tl.minimum(tl.maximum({x}, {min}), {max})"
RAMP = "tl.minimum(tl.maximum({x} + 3.0, 0.0), 6.0) / 6.0"
SOFTPLUS = "tl.where({x} > 20.0, {x}, libdevice.log1p(tl.exp({x})))"
LOG_SUM_EXP = "MAX[[{x}]]\n{y} + tl.log(SUM[[tl.exp({x} - {y})]])"
STANDARD = "{x} - SUM[[{x}]] / n\n" + _rms("{y}")
PICKED = "SUM[[tl.where(j == {target}, {x}, 0.0)]]"
CLASSES = "x target weight=None reduction ignore_index=-100 label_smoothing=0.0"
FUNCTIONS = {name: f"tl.{name}" for name in ("sigmoid", "abs", "sqrt", "rsqrt", "exp", "log", "erf", "floor")}
FUNCTIONS |= {name: f"libdevice.{name}" for name in ("tanh", "sin", "cos", "atan", "asinh", "log1p", "expm1")}
OPERATORS = {"mul": "*", "div": "/", "gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "=="}

LOWERINGS: dict[str, list[Lowering]] = {
    **{name: _point(function + "({x})") for name, function in FUNCTIONS.items()},
    **{name: _point(f"{{x}} {sign} {{other}}", "x other") for name, sign in OPERATORS.items()},
    "clone": _point("{x}", "x memory_format"),
    "detach": _point("{x}"),
    "expand_as": _point("{x}", "x other"),
    "dropout": _point("{x}", "x p train=False"),
    "add": _point("{x} + {other}", "x other alpha=1"),
    "sub": _point("{x} - {other}", "x other alpha=1"),
    "rsub": _point("{other} - {x}", "x other alpha=1"),
    "neg": _point("-{x}"),
    "reciprocal": _point("1.0 / {x}"),
    "square": _point("{x} * {x}"),
    "pow": [
        *_point("{x} * {x}", "x exponent=2"),
        *_point("{x} * {x} * {x}", "x exponent=3"),
        *_point("tl.sqrt({x})", "x exponent=0.5"),
    ],
    "maximum": _point("tl.maximum({x}, {other})", "x other"),
    "minimum": _point("tl.minimum({x}, {other})", "x other"),
    "clamp": [
        *_point(CLAMP, "x min max"),
        *_point("tl.maximum({x}, {min})", "x min max=None"),
        *_point("tl.minimum({x}, {max})", "x min=None max"),
    ],
    "clamp_min": _point("tl.maximum({x}, {min})", "x min"),
    "clamp_max": _point("tl.minimum({x}, {max})", "x max"),
    "where": _point("tl.where({condition}, {x}, {other})", "condition x other"),
    "masked_fill": _point("tl.where({condition}, {value}, {x})", "x condition value"),
    "triu": _point("tl.where({across} - {down} >= {diagonal}, {x}, 0.0)", "x diagonal=0"),
    "tril": _point("tl.where({across} - {down} <= {diagonal}, {x}, 0.0)", "x diagonal=0"),
    "flip": _point("{mirrored}", "x dim"),
    # Activations.
    "relu": _point("tl.maximum({x}, 0.0)"),
    "relu6": _point(CLAMP.format(x="{x}", min=0.0, max=6.0)),
    "gelu": [
        *_point("0.5 * {x} * (1.0 + tl.erf({x} * 0.70710678))", "x approximate='none'"),
        *_point("{x} * tl.sigmoid(1.59576912 * ({x} + 0.044715 * {x} * {x} * {x}))", "x approximate='tanh'"),
    ],
    "silu": _point("{x} * tl.sigmoid({x})"),
    "mish": _point("{x} * libdevice.tanh(" + SOFTPLUS + ")"),
    "softplus": _point(SOFTPLUS, "x beta=1 threshold=20"),
    "log_sigmoid": _point("tl.minimum({x}, 0.0) - libdevice.log1p(tl.exp(-tl.abs({x})))"),
    "selu": _point("1.05070099 * tl.where({x} > 0.0, {x}, 1.67326324 * libdevice.expm1({x}))"),
    "elu": _point("tl.where({x} > 0.0, {x}, libdevice.expm1({x}) * {alpha})", "x alpha=1.0 scale=1 input_scale=1"),
    "celu": _point("tl.where({x} > 0.0, {x}, libdevice.expm1({x} / {alpha}) * {alpha})", "x alpha=1.0"),
    "hardsigmoid": _point(RAMP),
    "hardswish": _point("{x} * " + RAMP),
    "leaky_relu": _point("tl.where({x} > 0.0, {x}, {x} * {negative_slope})", "x negative_slope=0.01"),
    "prelu": [Lowering("x weight", "tl.where({x} > 0.0, {x}, {x} * {weight})", place="channel")],
    "hardtanh": _point(CLAMP.format(x="{x}", min="{min_val}", max="{max_val}"), "x min_val=-1.0 max_val=1.0"),
    "softshrink": _point("{x} - " + CLAMP.format(x="{x}", min="-{lambd}", max="{lambd}"), "x lambd=0.5"),
    # Reductions and scans.
    "sum": _reduce("SUM[[{x}]]"),
    "mean": _reduce("SUM[[{x}]] / n"),
    "amax": _reduce("MAX[[{x}]]"),
    "amin": _reduce("MIN[[{x}]]"),
    "argmax": _reduce("MAX[[{x}]]\nMIN[[tl.where({x} == {y}, j, n)]]"),
    "argmin": _reduce("MIN[[{x}]]\nMIN[[tl.where({x} == {y}, j, n)]]"),
    "logsumexp": _reduce(LOG_SUM_EXP),
    "var": _spread(root=False),
    "std": _spread(root=True),
    "linalg_vector_norm": _reduce("tl.sqrt(SUM[[{x} * {x}]])", "ord=2") + _reduce("SUM[[tl.abs({x})]]", "ord=1"),
    "matvec": [Lowering("x weight", "SUM[[{x} * {weight}]]", "reduce", "j")],
    "cumsum": [Lowering("x dim dtype=None", "CUMSUM[[{x}]]", "row")],
    "cumprod": [Lowering("x dim dtype=None", "CUMPROD[[{x}]]", "row")],
    # Norms.
    "softmax": [Lowering("x dim dtype=None", "tl.exp({x} - MAX[[{x}]])\n{y} / SUM[[{y}]]", "row")],
    "log_softmax": [Lowering("x dim dtype=None", "{x} - MAX[[{x}]]\n{y} - tl.log(SUM[[tl.exp({y})]])", "row")],
    "layer_norm": _norm("x normalized_shape {} eps=1e-05", STANDARD, "row", "j"),
    "rms_norm": _norm("x normalized_shape {} eps=1.1920929e-07", _rms("{x}"), "row", "j"),
    "group_norm": _norm("x groups {} eps=1e-05", STANDARD, "row", "channel"),
    "instance_norm": _norm(
        "x {} running_mean running_var use_input_stats=True momentum eps", STANDARD, "row", "channel"
    ),
    "batch_norm": _norm(
        "x {} running_mean running_var training=False momentum eps",
        "({x} - {running_mean}) * tl.rsqrt({running_var} + {eps})",
        "point",
        "channel",
    ),
    # Pooling; the names lose their "1d", "2d" or "3d".
    "max_pool": [Lowering("x size stride padding dilation ceil_mode=False", "MAX[[{x}]]", "pool")],
    "avg_pool": [
        Lowering("x size stride padding ceil_mode=False count_include_pad=True", "SUM[[{x}]] / TAPS", "pool"),
        Lowering(
            "x size stride padding ceil_mode=False count_include_pad=False", "SUM[[{x}]]\n{y} / SUM[[1.0]]", "pool"
        ),
    ],
    "adaptive_avg_pool": [Lowering("x output_size", "SUM[[{x}]] / n", "reduce")],
    "adaptive_max_pool": [Lowering("x output_size", "MAX[[{x}]]", "reduce")],
    # Losses, before their `reduction`.
    "mse_loss": _loss("({x} - {target}) * ({x} - {target})"),
    "l1_loss": _loss("tl.abs({x} - {target})"),
    "smooth_l1_loss": _loss(
        "tl.abs({x} - {target})\ntl.where({y} < {beta}, 0.5 * {y} * {y} / {beta}, {y} - 0.5 * {beta})", after="beta=1.0"
    ),
    "huber_loss": _loss(
        "tl.abs({x} - {target})\ntl.where({y} < {delta}, 0.5 * {y} * {y}, {delta} * ({y} - 0.5 * {delta}))",
        after="delta=1.0",
    ),
    "kl_div": _loss(
        "tl.where({target} == 0.0, 0.0, {target} * tl.log({target})) - {target} * {x}", after="log_target=False"
    ),
    "binary_cross_entropy_with_logits": _loss(
        "tl.maximum({x}, 0.0) - {x} * {target} + libdevice.log1p(tl.exp(-tl.abs({x})))", "weight=None pos_weight=None"
    ),
    "cross_entropy_loss": [Lowering(CLASSES, f"{LOG_SUM_EXP}\n{{y}} - {PICKED}", "reduce", "row")],
    "nll_loss_nd": [Lowering(CLASSES, f"-{PICKED}", "reduce", "row")],
    "pairwise_distance": [Lowering("x other p=2 eps=1e-06 keepdim", _distance("{other}"), "reduce")],
    "triplet_margin_loss": [
        Lowering(
            "x other negative margin=1.0 p=2 eps=1e-06 swap=False reduction",
            _distance("{other}") + "\ntl.maximum({y} - " + _distance("{negative}") + " + {margin}, 0.0)",
            "reduce",
        )
    ],
    "cosine_similarity": [
        Lowering(
            "x other dim eps=1e-08",
            "SUM[[{x} * {other}]]\n{y} / tl.maximum(tl.sqrt(SUM[[{x} * {x}]]), {eps})\n"
            "{y} / tl.maximum(tl.sqrt(SUM[[{other} * {other}]]), {eps})",
            "reduce",
        )
    ],
}
ALIASES = ops.SYNONYMS | {"max": "amax", "min": "amin", "contiguous": "clone", "feature_dropout": "dropout"}
"""Ops that have another's rules."""
