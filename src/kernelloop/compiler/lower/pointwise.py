"""Rules for ops that work element by element. An op's `dtype` is its result's, to which every rule is converted."""

import math

from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.build import Operand, add, apply, clamp, convert, div, mul, sub, where
from kernelloop.compiler.ir.scalars import IN_LIBDEVICE, IN_TRITON
from kernelloop.compiler.ir.sizes import reciprocal
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.rules import require, rule
from kernelloop.graph import TensorSpec

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _unary(names: str, function: str) -> None:
    rule(names)(lambda x: apply(function, x))


def _rounding(names: str, function: str) -> None:
    rule(names)(lambda x: apply(function, x) if x.is_float else x)


def _binary(names: str, function: str) -> None:
    rule(names)(lambda x, other: apply(function, x, other))


def _logical(function: str) -> None:
    rule(f"logical_{function}")(lambda x, other: apply(function, convert(x, "bool"), convert(other, "bool")))
    _binary(f"bitwise_{function} __{function}__", function)


def _comparison(function: str) -> None:
    rule(function)(lambda x, other: apply(function, as_stored(x), as_stored(other, like=x)))


for _name in (*IN_TRITON, *IN_LIBDEVICE, "neg", "abs"):
    (_rounding if _name in ("floor", "ceil", "trunc") else _unary)(_name, _name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)
for _name in ("and", "or", "xor"):
    _logical(_name)
_unary("bitwise_not", "not")
_rounding("round.default", "rint")
_binary("maximum max.other", "maximum")
_binary("minimum min.other", "minimum")
_binary("atan2", "atan2")
rule("mul")(lambda x, other: mul(x, other))
rule("add")(lambda x, other, alpha=1: add(x, _scaled(other, alpha)))
rule("sub")(lambda x, other, alpha=1: sub(x, _scaled(other, alpha)))
rule("rsub")(lambda x, other, alpha=1: sub(other, _scaled(x, alpha)))
_binary("__lshift__ bitwise_left_shift", "shift_left")
_binary("__rshift__ bitwise_right_shift", "shift_right")
rule("round.decimals")(lambda x, decimals: apply("div", apply("rint", mul(x, 10.0**decimals)), 10.0**decimals))
rule("reciprocal")(lambda x: div(1.0, x))
rule("square")(lambda x: mul(x, x))
rule("logical_not")(lambda x: apply("not", convert(x, "bool")))
rule("isnan")(lambda x: apply("ne", x, x))
rule("isinf")(lambda x: apply("eq", apply("abs", x), math.inf))
rule("sign sgn")(lambda x: where(apply("gt", x, 0), 1, where(apply("lt", x, 0), -1, 0)))
rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")(lambda c, self, other: where(c, self, other))
rule("masked_fill")(lambda x, mask, value: where(mask, _like(x, value), x))
rule("clamp")(lambda x, min, max: clamp(x, min, max))
rule("clamp_min")(lambda x, min: clamp(x, min, None))
rule("clamp_max")(lambda x, max: clamp(x, None, max))
rule("hardtanh")(lambda x, min_val, max_val: clamp(x, _like(x, min_val), _like(x, max_val)))
rule("relu")(lambda x: clamp(x, 0, None))
rule("relu6")(lambda x: clamp(x, 0, 6))
rule("leaky_relu")(lambda x, negative_slope: where(apply("gt", x, 0), x, mul(x, negative_slope)))
rule("prelu")(lambda x, weight: where(apply("gt", x, 0), x, mul(x, _per_channel(weight, x))))
rule("threshold")(lambda x, threshold, value: where(apply("le", x, _like(x, threshold)), _like(x, value), x))
rule("silu")(lambda x: mul(x, apply("sigmoid", x)))
rule("hardsigmoid")(lambda x: div(clamp(add(x, 3), 0, 6), 6))
rule("hardswish")(lambda x: mul(x, div(clamp(add(x, 3), 0, 6), 6)))
rule("log_sigmoid")(lambda x: sub(clamp(x, None, 0), apply("log1p", apply("exp", apply("neg", apply("abs", x))))))
rule("lerp")(lambda x, end, weight: add(x, mul(sub(end, x), weight)))


def as_stored(x: Operand, like: Tensor | None = None) -> Tensor | ops.Number:
    """Rounded to its 16 bits, or a number to those of `like`, for an op whose result jumps with its operand."""
    dtype = x.dtype if isinstance(x, Tensor) else like.dtype if like else ""
    if dtype not in ("float16", "bfloat16"):
        return x
    return _rounded(x if isinstance(x, Tensor) else build.fill(x, "float32"), dtype)


@rule("to _to_copy type_as")
def _to(x: Tensor, out: TensorSpec, dtype: str | None = None, other: Tensor | None = None) -> Tensor:
    narrows = out.dtype in ("float16", "bfloat16") and out.dtype != x.dtype
    return _rounded(x, out.dtype) if narrows else x


@rule("div")
def _divide(x: Operand, other: Operand, out: TensorSpec, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return div(x, other)
    rest = _remainder(x, other, out) if rounding_mode == "floor" else _fmod(x, other, out)
    if "float" in out.dtype:
        return apply("rint", apply("div", sub(x, rest), other))
    return apply("quotient", sub(x, rest), other)


rule("floor_divide")(lambda x, other, out: _divide(x, other, out, "floor"))


@rule("fmod")
def _fmod(x: Operand, other: Operand, out: TensorSpec) -> Tensor:
    return apply("fmod" if "float" in out.dtype else "remainder", x, other)


@rule("remainder")
def _remainder(x: Operand, other: Operand, out: TensorSpec) -> Tensor:
    rest = _fmod(x, other, out)
    opposed = apply("and", apply("ne", rest, 0), apply("xor", apply("lt", rest, 0), apply("lt", other, 0)))
    return where(opposed, add(rest, other), rest)


@rule("pow")
def power(x: Operand, exponent: Operand) -> Tensor:
    if isinstance(x, Tensor) and not isinstance(exponent, Tensor):
        if exponent in (0.5, -0.5):
            return apply("sqrt" if exponent > 0 else "rsqrt", x)
        if exponent in (1, 2, 3, 4, -1, -2):
            product = x
            for _ in range(int(abs(exponent)) - 1):
                product = mul(product, x)
            return product if exponent > 0 else div(1.0, product)
    floats = (each.is_float if isinstance(each, Tensor) else isinstance(each, float) for each in (x, exponent))
    require(any(floats), "this power of whole numbers")
    return apply("pow", x, exponent)


@rule("gelu")
def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return mul(mul(x, 0.5), add(apply("erf", mul(x, math.sqrt(0.5))), 1))
    inner = add(x, mul(power(x, 3), 0.044715))
    return mul(x, apply("sigmoid", mul(inner, 2 * math.sqrt(2 / math.pi))))  # (1 + tanh(u)) / 2 is sigmoid(2u).


@rule("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return mul(where(apply("gt", x, 0), x, mul(apply("expm1", mul(x, input_scale)), alpha)), scale)


rule("selu")(lambda x: _elu(x, SELU_ALPHA, SELU_SCALE, 1))
rule("celu")(lambda x, alpha: _elu(x, alpha, 1, reciprocal(alpha)))


@rule("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = mul(x, beta)
    return where(apply("gt", scaled, threshold), x, div(apply("log1p", apply("exp", scaled)), beta))


@rule("mish")
def _mish(x: Tensor) -> Tensor:
    """`tanh(log(1 + e))` is `n / (n + 2)` with `n = e * (e + 2)`: one exponential in the place of three functions."""
    e = apply("exp", clamp(x, None, 20))
    n = mul(e, add(e, 2))
    return mul(x, div(n, add(n, 2)))


@rule("rrelu")
def _rrelu(x: Tensor, lower: float, upper: float, training: bool, generator: None) -> Tensor:
    require(not training, "random slopes in training")
    return where(apply("gt", x, 0), x, mul(x, (lower + upper) / 2))


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    require(not (train and p), "dropout in training")
    return x


def _like(x: Tensor, value: Operand) -> Operand:
    """For an op that keeps the dtype of `x`. A float would send whole numbers through float32, which loses digits."""
    return value if x.is_float else convert(value, x.dtype)


def _scaled(x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else mul(x, alpha)


def _rounded(x: Tensor, dtype: str) -> Tensor:
    return x if isinstance(x.op, ops.Source) and x.dtype == dtype else Tensor(ops.Map("round"), (x,), x.shape, dtype)


def _per_channel(weight: Tensor, x: Tensor) -> Tensor:
    return build.along(weight, 1, x.rank) if weight.numel > 1 else build.reshape(weight, ())
