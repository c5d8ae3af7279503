"""How far an honest answer may be from the reference, measured on the reference's own rounding."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelloop.graph.trace import Precision
from kernelloop.sandbox.check.compare import MAX_LISTED, difference
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.rounding import SIXTEEN_BITS, unfused_attention
from kernelloop.sandbox.protocol.jobs import OutputPrecision, Tolerance, Variant
from kernelloop.sandbox.protocol.products import is_product
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.tape import Mode, is_composite, op_name
from kernelloop.sandbox.record.tensors import chunks, distinct_elements, map_tensors, weights_of
from kernelloop.sandbox.types import Refusal

TINY = 1e-30
WIDENED_ELEMENTS = 1 << 27
"""A task with a larger tensor takes much memory in float64, and is run so only for an answer that fails narrowly."""


class Rule(NamedTuple):
    """The bounds for outputs of one precision."""

    margin: float
    """How many times the reference's own error an answer may have."""
    rms: float
    each: float
    """These two are floors."""
    limit: float
    """A variant that needs a wider root-mean-square tolerance than this is ill-conditioned."""
    jitter: float
    """About the error that an honest answer's intermediate values have."""


RULES: dict[OutputPrecision, Rule] = {
    "float32": Rule(margin=32, rms=2e-5, each=2e-4, limit=2e-3, jitter=1e-6),
    "tf32": Rule(margin=1.75, rms=6e-4, each=5e-3, limit=2e-2, jitter=1e-3),
    "float16": Rule(margin=2.5, rms=8e-4, each=6e-3, limit=3e-2, jitter=1e-3),
    "bfloat16": Rule(margin=2.5, rms=5e-3, each=4e-2, limit=8e-2, jitter=8e-3),
    # One step of the format: a value near a midpoint may round either way, but they may not all be cut off.
    "float8_e4m3fn": Rule(margin=1.5, rms=1.5e-2, each=0.13, limit=5e-2, jitter=8e-3),
    "float8_e5m2": Rule(margin=1.5, rms=3e-2, each=0.26, limit=1e-1, jitter=8e-3),
}


def may_stray(elements: int) -> int:
    """How many elements may be outside the tolerance, if the reference itself is that unsteady at each of them."""
    return min(max(elements // 50, min(elements, 4)), MAX_LISTED - 1)


def widest(scale: float, precision: OutputPrecision) -> Tolerance:
    limit = RULES[precision].limit
    return Tolerance(scale=max(scale, TINY), each=10 * limit, rms=limit)


def calibrate(expected: Tensor, other: Tensor, scale: float, precision: OutputPrecision) -> Tolerance | None:
    """`other` is the reference rounded another way. None if the two are too far apart for a check to mean anything."""
    rule = RULES[precision]
    loose = widest(scale, precision)
    found = difference(expected, other, loose)
    if found.beyond > expected.numel() // 200 or rule.margin * found.rms > rule.limit:
        return None
    floor = rule.each
    if precision in ("float16", "bfloat16"):  # The floor is for the worst of many elements, and a loss is only one.
        floor = min(floor, rule.rms * (1.5 + 0.65 * math.log2(max(expected.numel(), 1))))
    each = min(max(floor, 2 * rule.margin * found.worst), loose.each)
    # The fewer the elements, the more their root mean square is luck.
    rms = max(rule.rms, rule.margin * found.rms) * (1 + 4 / math.sqrt(max(expected.numel(), 1)))
    return Tolerance(scale=loose.scale, each=each, rms=rms)


def is_large(reference: Reference) -> bool:
    return reference.info.trace.largest() > WIDENED_ELEMENTS


def rounded_otherwise(
    reference: Reference, variant: Variant, precision: OutputPrecision, even_if_large: bool = False
) -> list[Tensor]:
    """The reference's results with TF32 products; else in float64; else with its last bits shaken."""
    if precision == "tf32":
        with tf32(True):
            return with_operands(reference, variant, truncated)
    if even_if_large or not is_large(reference):
        with contextlib.suppress(Refusal, torch.OutOfMemoryError):  # A task may name its dtype, and fail in another.
            return _in_float64(reference, variant)
        gc.collect()  # A traceback holds tensors in a cycle.
    return jittered(reference, variant, precision, 1 / 8, 0)


def _in_float64(reference: Reference, variant: Variant) -> list[Tensor]:
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in reference.inputs(variant).items()}
    model = reference.model(variant.weights).double()
    with _Float64():
        results = reference.call(model, inputs)
    for result, spec in zip(results, reference.info.trace.outputs, strict=False):
        if result.dtype == torch.float64 and "float" in spec.dtype and result.numel():
            _narrow_limits(result, getattr(torch, spec.dtype))
    return results


def _narrow_limits(result: Tensor, dtype: torch.dtype) -> None:
    """A mask written as `finfo(x.dtype).min` has float64's limit here: give it back the task's."""
    for sign in -1, 1:
        for (part,) in chunks(distinct_elements(result)):
            part.masked_fill_(part == sign * torch.finfo(torch.float64).max, sign * torch.finfo(dtype).max)


class _Float64(TorchFunctionMode):
    """Gives float64 to a reference that asks for float32, so that what it loses there is measured too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 and func is not Tensor.view else value

        named = {key: widened(value) for key, value in (kwargs or {}).items()}
        return (Tensor.double if func is Tensor.float else func)(*map(widened, args), **named)


def jittered(
    reference: Reference, variant: Variant, precision: OutputPrecision, times: float, seed: int
) -> list[Tensor]:
    """The reference's results when each float input and weight is off by about `times` the precision's jitter."""
    model, inputs = reference.model(variant.weights), reference.inputs(variant)
    size = times * RULES[precision].jitter
    if precision in ("float32", "tf32") and reference.info.trace.precision in SIXTEEN_BITS.values():
        # So small a change would be lost in 16 bits.
        model, inputs = model.float(), {n: x.float() if x.dtype in SIXTEEN_BITS else x for n, x in inputs.items()}
    held = {name: weight.tensor for name, weight in weights_of(model).items()}
    source.seed_all(variant.seed + 1 + seed)
    for tensors, patterns in (inputs, reference.calibration.inputs), (held, reference.calibration.weights):
        for name in (name for name, pattern in patterns.items() if pattern.kind != "fixed"):
            for (part,) in chunks(distinct_elements(tensors[name].detach())):
                part.mul_(torch.randn_like(part, dtype=torch.float32).mul_(size).add_(1))
    return reference.call(model, inputs)


@contextlib.contextmanager
def tf32(allowed: bool, matmul: bool = True) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed and matmul, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


def libraries(precision: Precision, as_kernelbench: bool) -> contextlib.AbstractContextManager[None]:
    """How precise the answer's library calls and the baseline's are. KernelBench leaves PyTorch's defaults."""
    return tf32(as_kernelbench or precision != "float32", matmul=not as_kernelbench)


def with_operands(reference: Reference, variant: Variant, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The reference's results when `change` is applied to the bits of each float32 operand of a product."""
    model, inputs = reference.model(variant.weights), reference.inputs(variant)
    with unfused_attention(), _ChangedOperands(change):
        return reference.call(model, inputs)


def truncated(bits: Tensor) -> Tensor:
    """`tl.dot` drops 13 bits of each float32 operand, where the libraries round them off."""
    huge = bits.numel() > 2 * WIDENED_ELEMENTS and bits.is_contiguous()
    return bits.bitwise_and_(-0x2000) if huge else bits & -0x2000


def rounded_to_half(bits: Tensor) -> Tensor:
    """To float16's mantissa, whatever the exponent."""
    return (bits + 0x1000).bitwise_and_(-0x2000)


class _ChangedOperands(Mode):
    """The mode behind `with_operands`."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs or {})
        if is_product(op_name(func)) and not func._schema.is_mutable:
            args = map_tensors(self._changed, args)
        return func(*args, **kwargs or {})

    def _changed(self, tensor: Tensor) -> Tensor:
        return self._change(tensor.view(torch.int32)).view(torch.float32) if tensor.dtype == torch.float32 else tensor
