"""The functions of `Map`, as Triton writes them."""

from typing import Literal, NamedTuple

ATOM, SIGN, PRODUCT, SUM, BITWISE, COMPARISON = range(6)
"""How loosely an expression binds, as in Python."""


class ScalarFunction(NamedTuple):
    """How one function is written, and the dtype that it gives."""

    triton: str
    result: Literal["float", "bool", "same"] = "float"
    binding: int = ATOM


_ARITHMETIC = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "and": ("&", BITWISE), "or": ("|", BITWISE)}
_ARITHMETIC |= {"xor": ("^", BITWISE), "shift_left": ("<<", BITWISE), "shift_right": (">>", BITWISE)}
_ARITHMETIC |= {"quotient": ("//", PRODUCT), "remainder": ("%", PRODUCT)}  # Of whole numbers, and towards zero.
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
IN_TRITON = ["exp", "exp2", "log", "log2", "sqrt", "rsqrt", "erf", "sigmoid", "floor", "ceil"]
IN_LIBDEVICE = ["sin", "cos", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"]
IN_LIBDEVICE += ["expm1", "log1p", "log10", "erfc", "erfinv", "lgamma", "trunc"]

FUNCTIONS = {
    **{name: ScalarFunction(f"{{0}} {sign} {{1}}", "same", binding) for name, (sign, binding) in _ARITHMETIC.items()},
    **{name: ScalarFunction(f"{{0}} {sign} {{1}}", "bool", COMPARISON) for name, sign in _COMPARISONS.items()},
    **{name: ScalarFunction(f"tl.{name}({{0}})") for name in IN_TRITON},
    **{name: ScalarFunction(f"libdevice.{name}({{0}})") for name in (*IN_LIBDEVICE, "rint")},
    **{name: ScalarFunction(f"libdevice.{name}({{0}}, {{1}})") for name in ("fmod", "pow", "atan2")},
    **{name: ScalarFunction(f"tl.{name}({{0}}, {{1}})", "same") for name in ("maximum", "minimum")},
    "div": ScalarFunction("{0} / {1}", "float", PRODUCT),
    "neg": ScalarFunction("-{0}", "same", SIGN),
    "not": ScalarFunction("~{0}", "same", SIGN),
    "abs": ScalarFunction("tl.abs({0})", "same"),
    "where": ScalarFunction("tl.where({0}, {1}, {2})", "same"),
}
"""There are also `convert` and `round`, which change the dtype. Between floats `convert` waits until the tensor is
stored, and costs nothing."""
