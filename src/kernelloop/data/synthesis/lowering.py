"""Traced PyTorch ops as lines of Triton. The lines keep the trace's names, so an answer reads like its prompt."""

import re
from dataclasses import dataclass

from kernelloop.sandbox import TracedOp


class NoRule(Exception):
    """The writer cannot answer this task."""


@dataclass(frozen=True)
class Lowering:
    """`signature` lists ATen's arguments, as `name` or `name=default`; a default that `code` never uses must hold.

    Each line of `code` is assigned to the result, {y}. A row has `n` elements, indexed by `j` and padded beyond `mask`.
    """

    signature: str
    code: str
    row: bool = False


def _sum(value: str) -> str:
    return f"tl.sum(tl.where(mask, {value}, 0.0), 0)"


def _row(signature: str, code: str) -> Lowering:
    return Lowering(signature, code, row=True)


def _reduction(code: str) -> Lowering:
    return _row("x dim keepdim=False dtype=None", code)


MAX = 'tl.max(tl.where(mask, {x}, -float("inf")), 0)'
MIN = 'tl.min(tl.where(mask, {x}, float("inf")), 0)'
CLAMP = "tl.minimum(tl.maximum({x}, {min}), {max})"
RAMP = "tl.minimum(tl.maximum({x} + 3.0, 0.0), 6.0) / 6.0"
SOFTPLUS = "tl.where({x} > 20.0, {x}, libdevice.log1p(tl.exp({x})))"
RMS = "{x} * tl.rsqrt(" + _sum("{x} * {x}") + " / n + {eps}) * tl.load(w_ptr + j, mask)"

LOWERINGS: dict[str, Lowering] = {
    "relu": Lowering("x", "tl.maximum({x}, 0.0)"),
    "sigmoid": Lowering("x", "tl.sigmoid({x})"),
    "tanh": Lowering("x", "libdevice.tanh({x})"),
    "abs": Lowering("x", "tl.abs({x})"),
    "neg": Lowering("x", "-{x}"),
    "sqrt": Lowering("x", "tl.sqrt({x})"),
    "pow": Lowering("x exponent=2", "{x} * {x}"),
    "gelu": Lowering("x approximate='none'", "0.5 * {x} * (1.0 + tl.erf({x} * 0.70710678))"),
    "silu": Lowering("x", "{x} * tl.sigmoid({x})"),
    "mish": Lowering("x", "{x} * libdevice.tanh(" + SOFTPLUS + ")"),
    "softplus": Lowering("x beta=1 threshold=20", SOFTPLUS),
    "selu": Lowering("x", "1.05070099 * tl.where({x} > 0.0, {x}, 1.67326324 * libdevice.expm1({x}))"),
    "elu": Lowering("x alpha=1.0 scale=1 input_scale=1", "tl.where({x} > 0.0, {x}, libdevice.expm1({x}) * {alpha})"),
    "hardsigmoid": Lowering("x", RAMP),
    "hardswish": Lowering("x", "{x} * " + RAMP),
    "leaky_relu": Lowering("x negative_slope=0.01", "tl.where({x} > 0.0, {x}, {x} * {negative_slope})"),
    "hardtanh": Lowering("x min_val=-1.0 max_val=1.0", CLAMP.format(x="{x}", min="{min_val}", max="{max_val}")),
    "clamp": Lowering("x min max", CLAMP),
    "add": Lowering("x other alpha=1", "{x} + {other}"),
    "sub": Lowering("x other alpha=1", "{x} - {other}"),
    "mul": Lowering("x other", "{x} * {other}"),
    "div": Lowering("x other", "{x} / {other}"),
    "sum": _reduction(_sum("{x}")),
    "mean": _reduction(_sum("{x}") + " / n"),
    "amax": _reduction(MAX),
    "max": _reduction(MAX),
    "amin": _reduction(MIN),
    "min": _reduction(MIN),
    "logsumexp": _reduction(MAX + "\n{y} + tl.log(" + _sum("tl.exp({x} - {y})") + ")"),
    "linalg_vector_norm": _row("x ord=2 dim keepdim=False dtype=None", "tl.sqrt(" + _sum("{x} * {x}") + ")"),
    "softmax": _row("x dim dtype=None", "tl.exp({x} - " + MAX + ")\n{y} / " + _sum("{y}")),
    "log_softmax": _row("x dim dtype=None", "{x} - " + MAX + "\n{y} - tl.log(" + _sum("tl.exp({y})") + ")"),
    "layer_norm": _row(
        "x normalized_shape weight bias eps=1e-05 cudnn_enable",
        "{x} - " + _sum("{x}") + " / n\n" + RMS.replace("{x}", "{y}") + " + tl.load(b_ptr + j, mask)",
    ),
    "rms_norm": _row("x normalized_shape weight eps", RMS),
}


def bind(op: TracedOp) -> dict[str, str]:
    """The op's arguments by name, as the trace spells them."""
    if op.name not in LOWERINGS:
        raise NoRule(f"no rule for {op.name}")
    rule = LOWERINGS[op.name]
    defaults = {name: default for name, _, default in (part.partition("=") for part in rule.signature.split())}
    given = {}
    for index, argument in enumerate(op.args):
        name, _, value = argument.rpartition("=")
        if name not in defaults and (name or index >= len(defaults)):
            raise NoRule(f"no rule for {op.name} with {argument}")
        given[name or list(defaults)[index]] = value
    for name, default in defaults.items():
        value = given.setdefault(name, default)
        if f"{{{name}}}" in rule.code:
            known = bool(re.fullmatch(r"[xt]\d+|-?[\d.]+(e[-+]\d+)?", value))
        else:
            known = not default or name == "keepdim" or value in (default, f"{default}.0")
        if not known:
            raise NoRule(f"no rule for {op.name} with {name}={value or None}")
    return given


def lower(op: TracedOp) -> list[str]:
    result = next(iter(op.results))
    return [f"{result} = {line}" for line in LOWERINGS[op.name].code.format(y=result, **bind(op)).split("\n")]
