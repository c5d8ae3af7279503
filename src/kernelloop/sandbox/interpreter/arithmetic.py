"""Ops without effects. A value is an array whose first axis runs over programs; any axis may be 1, to be broadcast."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kernelloop.sandbox.interpreter.parse import Beyond, Op, Type

Array = np.ndarray[Any, Any]
DTYPES = {
    "i1": "?",
    "i8": "i1",
    "i16": "i2",
    "i32": "i4",
    "i64": "i8",
    "f16": "f2",
    "bf16": "f4",
    "f32": "f4",
    "f64": "f8",
    "f8E4M3FN": "f4",
    "f8E5M2": "f4",
}
FP8 = {"f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2}


def dtype_of(element: str) -> np.dtype[Any]:
    if element not in DTYPES:
        raise Beyond(f"the type {element}")
    return np.dtype(DTYPES[element])


def cast(value: Array, element: str) -> Array:
    """bfloat16 and fp8 are held as float32, rounded to their precision. fp8 saturates, as it does on the GPU."""
    value = value.astype(dtype_of(element), copy=False)
    if element in FP8:
        largest = torch.finfo(FP8[element]).max
        return from_bits(to_bits(value.clip(-largest, largest), element), element)
    if element != "bf16":
        return value
    bits = value.view(np.uint32)
    return np.where(np.isnan(value), value, ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32))


def to_bits(value: Array, element: str) -> Array:
    """As it lies in memory."""
    if element in FP8:
        return torch.from_numpy(value.copy()).to(FP8[element]).view(torch.uint8).numpy()
    return (value.view(np.uint32) >> 16).astype(np.uint16) if element == "bf16" else value


def from_bits(bits: Array, element: str) -> Array:
    if element in FP8:
        return torch.from_numpy(bits.copy()).view(FP8[element]).float().numpy()
    return (
        (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if element == "bf16"
        else bits.view(dtype_of(element))
    )


def full(value: Array, shape: tuple[int, ...], programs: int | None = None) -> Array:
    return np.broadcast_to(value, (programs or len(value), *shape))


def unsigned(value: Array) -> Array:
    return value.view(f"u{value.itemsize}")


def _unsigned(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *values: function(*map(unsigned, values)).astype(values[0].dtype)


def _torch(name: str) -> Callable[..., Array]:
    function = getattr(torch.special, name, None) or getattr(torch, name)
    return lambda *values: function(*(torch.tensor(value, dtype=torch.float64) for value in values)).numpy()


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _high_half(a: Array, b: Array) -> Array:
    wide = np.uint64 if a.itemsize < 8 else object
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


AS_IN_NUMPY = """
    exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc cbrt hypot copysign isnan isinf
    signbit
"""
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["addf", "add"], np.add),
    **dict.fromkeys(["subf", "sub"], np.subtract),
    **dict.fromkeys(["mulf", "muli", "mul"], np.multiply),
    **dict.fromkeys(["divf", "precise_divf", "div", "fdivide"], np.divide),
    **dict.fromkeys(["remf", "remsi", "fmod"], np.fmod),
    **dict.fromkeys(["maxnumf", "maxsi", "fmax"], np.fmax),
    **dict.fromkeys(["minnumf", "minsi", "fmin"], np.fmin),
    **dict.fromkeys(["absf", "absi", "fabs", "abs"], np.abs),
    **dict.fromkeys(["sqrt", "precise_sqrt"], np.sqrt),
    **dict.fromkeys(["pow", "powf", "powi"], np.power),
    **dict.fromkeys(["rint", "nearbyint", "llrint", "float2int"], np.rint),
    **{name: getattr(np, name) for name in AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _torch(name) for name in ("erf", "erfc", "erfcx", "erfinv", "lgamma")},
    "normcdf": _torch("ndtr"),
    "finite": np.isfinite,
    "round": lambda a: np.trunc(a + np.copysign(0.5, a)),
    "exp10": lambda a: np.power(10, a),
    "saturate": lambda a: np.clip(a, 0, 1),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": lambda a: 1 / a,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "negf": np.negative,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "addi": lambda a, b: a ^ b if a.dtype == bool else a + b,
    "subi": lambda a, b: a ^ b if a.dtype == bool else a - b,
    "divsi": _divide,
    "ceildivsi": lambda a, b: -(-a // b),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": _unsigned(np.right_shift),
    "divui": _unsigned(np.floor_divide),
    "remui": _unsigned(np.fmod),
    "maxui": _unsigned(np.maximum),
    "minui": _unsigned(np.minimum),
    "mulhiui": _unsigned(_high_half),
    **dict.fromkeys(["extf", "truncf", "fptosi"], lambda a: a),
    **dict.fromkeys(["extsi", "sitofp"], lambda a: -a.astype(np.int8) if a.dtype == bool else a),
    **dict.fromkeys(["extui", "uitofp"], unsigned),
    "fptoui": lambda a: a.astype(np.uint64),
}
COMPARISONS: dict[str, Callable[..., Array]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _constant(op: Op) -> Array:
    text = re.sub(r"^dense<(.*)>$", r"\1", op.text.split(" : ")[0].strip())
    kind = op.types[-1] if op.types else Type((), "i1", False)
    if text in ("true", "false"):
        value = np.array([text == "true"])
    elif text.startswith("0x"):
        value = from_bits(np.array([int(text, 16)], f"u{item_size(kind.element)}"), kind.element)
    elif text.startswith(("[", '"')):
        raise Beyond("a table of constants")
    else:
        value = np.array([int(text) if kind.element[0] == "i" else float(text)])
    return cast(value, kind.element).reshape((1,) * (1 + len(kind.shape)))


def _compare(op: Op, a: Array, b: Array) -> Array:
    if op.name == "arith.cmpi":
        return COMPARISONS[op.word[-2:]](*((unsigned(a), unsigned(b)) if op.word[0] == "u" else (a, b)))
    unordered = np.isnan(a) | np.isnan(b)
    if op.word in ("ord", "uno"):
        return unordered ^ (op.word == "ord")
    holds = COMPARISONS[op.word[1:]](a, b)
    return holds | unordered if op.word[0] == "u" else holds & ~unordered


def _select(op: Op, condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def _dot(op: Op, a: Array, b: Array, total: Array) -> Array:
    left, right, result = op.types
    a, b = full(a, left.shape), full(b, right.shape)
    if left.element == "f32" and op.attribute("inputPrecision") == "tf32":
        a, b = ((part.view(np.uint32) & 0xFFFFE000).view(np.float32) for part in (a, b))
    wide = np.float64 if result.element in ("f64", "i32") else np.float32
    return cast(total + np.ascontiguousarray(a, wide) @ np.ascontiguousarray(b, wide), result.element)


def _library(op: Op, *values: Array) -> Array:
    """A libdevice function, whose names differ from ours by a prefix and suffixes for type and rounding."""
    name = re.sub(r"^__nv_(fast_)?|_rn$", "", op.attribute("symbol"))
    for candidate in re.sub("[fd]$", "", name), name, re.sub("^[fd]", "", name):  # MLIR's own `truncf` is a cast.
        if candidate in ELEMENTWISE:
            return cast(ELEMENTWISE[candidate](*values), op.types[-1].element)
    raise Beyond(f"libdevice's {name}")


def _bitcast(op: Op, value: Array) -> Array:
    source, target = op.types
    return value if source.pointer else from_bits(to_bits(value, source.element), target.element)


def _narrow(op: Op, value: Array) -> Array:
    if op.attribute("rounding", "rtne") != "rtne":
        raise Beyond("rounding towards zero")
    return cast(value, op.types[-1].element)


def _pair(op: Op, a: Array, b: Array) -> list[Array]:
    return [full(part, op.types[0].shape, max(len(a), len(b))) for part in (a, b)]


def _gather(op: Op, source: Array, index: Array) -> Array:
    programs = max(len(source), len(index))
    source, index = full(source, op.types[0].shape, programs), full(index, op.types[1].shape, programs)
    return np.take_along_axis(source, index, int(op.attribute("axis")) + 1)


def _histogram(op: Op, values: Array, mask: Array = np.ones((1, 1), bool)) -> Array:  # noqa: B008
    hits = (full(values, op.types[0].shape)[..., None] == np.arange(op.types[-1].shape[0])) & mask[..., None]
    return hits.sum(1, dtype=np.int32)


def item_size(element: str) -> int:
    if element in FP8:
        return 1
    return 2 if element == "bf16" else dtype_of(element).itemsize


PURE: dict[str, Callable[..., Any]] = {
    "arith.constant": _constant,
    "ub.poison": lambda op: np.zeros(
        (1,) * (1 + len(op.types[0].shape)), np.int64 if op.types[0].pointer else dtype_of(op.types[0].element)
    ),
    "arith.cmpi": _compare,
    "arith.cmpf": _compare,
    "arith.select": _select,
    "arith.trunci": lambda op, a: cast(a & 1 if op.types[-1].element == "i1" else a, op.types[-1].element),
    "arith.bitcast": _bitcast,
    "tt.bitcast": _bitcast,
    "tt.fp_to_fp": _narrow,
    "tt.clampf": lambda op, a, low, high: (
        np.clip(a, low, high) if op.attribute("propagateNan") == "all" else np.fmin(np.fmax(a, low), high)
    ),
    "tt.extern_elementwise": _library,
    "tt.make_range": lambda op: np.arange(int(op.attribute("start")), int(op.attribute("end")), dtype=np.int32)[None],
    "tt.splat": lambda op, a: a.reshape((-1,) + (1,) * len(op.types[-1].shape)),
    "tt.unsplat": lambda op, a: a.reshape(-1),
    "tt.expand_dims": lambda op, a: np.expand_dims(a, int(op.attribute("axis")) + 1),
    **dict.fromkeys(["tt.broadcast", "tt.ptr_to_int", "tt.int_to_ptr"], lambda op, a: a),
    "tt.reshape": lambda op, a: full(a, op.types[0].shape).reshape(-1, *op.types[-1].shape),
    "tt.trans": lambda op, a: a.transpose(
        0, *(int(axis) + 1 for axis in op.text.split("i32:")[1].split(">")[0].split(","))
    ),
    "tt.join": lambda op, a, b: np.stack(_pair(op, a, b), -1),
    "tt.cat": lambda op, a, b: np.concatenate(_pair(op, a, b), 1),
    "tt.split": lambda op, a: [a[..., 0], a[..., -1]],
    "tt.addptr": lambda op, pointer, offset: pointer + offset.astype(np.int64) * item_size(op.types[0].element),
    "tt.dot": _dot,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.print": lambda *_: [],
}


def evaluate(op: Op, values: list[Array]) -> list[Array]:
    if op.name in PURE:
        result = PURE[op.name](op, *values)
        return result if isinstance(result, list) else [result]
    function = ELEMENTWISE.get(op.name.partition(".")[2])
    if function is None:
        raise Beyond(f"the op {op.name}")
    return [cast(function(*values), op.types[-1].element)]
