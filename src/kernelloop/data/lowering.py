"""Traced PyTorch ops as lines of Triton. The lines keep the trace's names, so an answer reads like its prompt."""

import re
from dataclasses import dataclass

from kernelloop.sandbox import TracedOp


class NoRule(Exception):
    """The writer cannot answer this task."""


@dataclass(frozen=True)
class Lowering:
    """`signature` lists ATen's arguments, as `name` or `name=default`; a default that `code` never uses must hold.

    The last line of `code` is the result. Along a row, `n` is its length, `j` the index, and `mask` hides the padding.
    """

    signature: str
    code: str
    row: bool = False


def _sum(value: str) -> str:
    return f"tl.sum(tl.where(mask, {value}, 0.0), 0)"


def _reduction(code: str, rest: str = "") -> Lowering:
    return Lowering(f"x dim keepdim=False {rest}", code, row=True)


MAX = 'tl.max(tl.where(mask, {x}, -float("inf")), 0)'
MIN = 'tl.min(tl.where(mask, {x}, float("inf")), 0)'
CLAMP = "tl.minimum(tl.maximum({x}, {min}), {max})"
RAMP = "tl.minimum(tl.maximum({x} + 3.0, 0.0), 6.0) / 6.0"
SOFTPLUS = "tl.where({x} > 20.0, {x}, libdevice.log1p(tl.exp({x})))"
SCALED = "tl.rsqrt(" + _sum("c * c") + " / n + {eps}) * tl.load(w_ptr + j, mask)"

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
    "sum": _reduction(_sum("{x}"), "dtype=None"),
    "mean": _reduction(_sum("{x}") + " / n", "dtype=None"),
    "amax": _reduction(MAX),
    "max": _reduction(MAX),
    "amin": _reduction(MIN),
    "min": _reduction(MIN),
    "logsumexp": _reduction(f"m = {MAX}\nm + tl.log({_sum('tl.exp({x} - m)')})"),
    "linalg_vector_norm": Lowering("x ord=2 dim keepdim=False dtype=None", f"tl.sqrt({_sum('{x} * {x}')})", row=True),
    "softmax": Lowering("x dim dtype=None", f"e = tl.exp({{x}} - {MAX})\ne / {_sum('e')}", row=True),
    "log_softmax": Lowering("x dim dtype=None", f"c = {{x}} - {MAX}\nc - tl.log({_sum('tl.exp(c)')})", row=True),
    "layer_norm": Lowering(
        "x normalized_shape weight bias eps=1e-05 cudnn_enable",
        f"c = {{x}} - {_sum('{x}')} / n\nc * {SCALED} + tl.load(b_ptr + j, mask)",
        row=True,
    ),
    "rms_norm": Lowering("x normalized_shape weight eps", f"c = {{x}}\nc * {SCALED}", row=True),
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
    *setup, result = LOWERINGS[op.name].code.format(**bind(op)).split("\n")
    return [*setup, f"{next(iter(op.results))} = {result}"]
