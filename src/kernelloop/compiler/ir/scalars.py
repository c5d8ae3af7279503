"""The functions of `Map`, as Triton and PyTorch write them."""

from typing import Literal, NamedTuple

ATOM, SIGN, PRODUCT, SUM, AND, XOR, OR, COMPARISON = range(8)
"""How loosely an expression binds, as in Python."""


class Function(NamedTuple):
    """How one function is written, and the dtype that it gives."""

    triton: str
    torch: str
    result: Literal["float", "bool", "same"] = "float"
    binding: int = ATOM


def _infix(symbol: str, name: str, result: Literal["float", "bool", "same"], binding: int) -> Function:
    return Function(f"{{0}} {symbol} {{1}}", f"torch.{name}({{0}}, {{1}})", result, binding)


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
IN_TRITON = ["exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf", "sigmoid", "floor", "ceil"]
IN_LIBDEVICE = ["sin", "cos", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"]
IN_LIBDEVICE += ["expm1", "log1p", "log10", "erfc", "trunc"]

FUNCTIONS = {
    "add": _infix("+", "add", "same", SUM),
    "sub": _infix("-", "sub", "same", SUM),
    "mul": _infix("*", "mul", "same", PRODUCT),
    "div": _infix("/", "div", "float", PRODUCT),
    "and": _infix("&", "bitwise_and", "same", AND),
    "or": _infix("|", "bitwise_or", "same", OR),
    "xor": _infix("^", "bitwise_xor", "same", XOR),
    **{name: _infix(symbol, name, "bool", COMPARISON) for name, symbol in _COMPARISONS.items()},
    **{name: Function(f"tl.{name}({{0}})", f"torch.{name}({{0}})") for name in IN_TRITON},
    **{name: Function(f"libdevice.{name}({{0}})", f"torch.{name}({{0}})") for name in IN_LIBDEVICE},
    # Of whole numbers, and towards zero.
    "quotient": Function("{0} // {1}", "torch.div({0}, {1}, rounding_mode='trunc')", "same", PRODUCT),
    "remainder": _infix("%", "fmod", "same", PRODUCT),
    "fmod": Function("libdevice.fmod({0}, {1})", "torch.fmod({0}, {1})"),
    "neg": Function("-{0}", "torch.neg({0})", "same", SIGN),
    "not": Function("~{0}", "torch.bitwise_not({0})", "same", SIGN),
    "abs": Function("tl.abs({0})", "torch.abs({0})", "same"),
    "rint": Function("libdevice.rint({0})", "torch.round({0})"),
    "pow": Function("libdevice.pow({0}, {1})", "torch.pow({0}, {1})"),
    "atan2": Function("libdevice.atan2({0}, {1})", "torch.atan2({0}, {1})"),
    "maximum": Function("tl.maximum({0}, {1})", "torch.maximum({0}, {1})", "same"),
    "minimum": Function("tl.minimum({0}, {1})", "torch.minimum({0}, {1})", "same"),
    "where": Function("tl.where({0}, {1}, {2})", "torch.where({0}, {1}, {2})", "same"),
    # Both change the dtype. Between floats only `round` costs anything: `convert` waits until the tensor is stored.
    "convert": Function("", "{0}.to(torch.{dtype})"),
    "round": Function("", "{0}.to(torch.{dtype})"),
}
