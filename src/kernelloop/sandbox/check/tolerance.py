"""How far an honest answer may be from the reference, measured on the reference's own rounding."""

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelloop.graph.trace import Precision
from kernelloop.sandbox.check.compare import MAX_LISTED, difference
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.protocol import ops
from kernelloop.sandbox.protocol.jobs import Tolerance, Variant
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.tape import Mode, is_composite, op_name
from kernelloop.sandbox.record.tensors import chunks, distinct_elements, map_tensors, weights_of
from kernelloop.sandbox.types import Refusal

TINY = 1e-30
WIDENED_ELEMENTS = 1 << 27
"""A task with a larger tensor takes much memory in float64, and is run so only for an answer that fails narrowly."""


class Rule(NamedTuple):
    margin: float
    """How many times the reference's own error an answer may have."""
    rms: float
    each: float
    """These two are floors."""
    limit: float
    """A variant that needs a wider root-mean-square tolerance than this is ill-conditioned."""
    jitter: float
    """About the error that an honest answer's intermediate values have."""


RULES: dict[Precision, Rule] = {
    "float32": Rule(margin=32, rms=2e-5, each=2e-4, limit=2e-3, jitter=1e-6),
    "tf32": Rule(margin=1.75, rms=6e-4, each=5e-3, limit=2e-2, jitter=1e-3),
    "float16": Rule(margin=2.5, rms=8e-4, each=6e-3, limit=3e-2, jitter=1e-3),
    "bfloat16": Rule(margin=2.5, rms=5e-3, each=4e-2, limit=8e-2, jitter=8e-3),
}


def may_stray(elements: int) -> int:
    """How many elements may be outside the tolerance, if the reference itself is that unsteady at each of them."""
    return min(max(elements // 50, min(elements, 4)), MAX_LISTED - 1)


def widest(scale: float, precision: Precision) -> Tolerance:
    limit = RULES[precision].limit
    return Tolerance(scale=max(scale, TINY), each=10 * limit, rms=limit)


def calibrate(expected: Tensor, other: Tensor, scale: float, precision: Precision) -> Tolerance | None:
    """`other` is the reference rounded another way. None if the two are too far apart for a check to mean anything."""
    rule = RULES[precision]
    loose = widest(scale, precision)
    found = difference(expected, other, loose)
    if found.beyond > expected.numel() // 200 or rule.margin * found.rms > rule.limit:
        return None
    each = min(max(rule.each, 2 * rule.margin * found.worst), loose.each)
    # The fewer the elements, the more their root mean square is luck.
    rms = max(rule.rms, rule.margin * found.rms) * (1 + 4 / math.sqrt(max(expected.numel(), 1)))
    return Tolerance(scale=loose.scale, each=each, rms=rms)


def is_large(reference: Reference) -> bool:
    return reference.info.trace.largest() > WIDENED_ELEMENTS


def rounded_otherwise(reference: Reference, variant: Variant, even_if_large: bool = False) -> list[Tensor]:
    """The reference's results with TF32 products; else in float64; else with its last bits shaken."""
    trace = reference.info.trace
    if trace.precision == "tf32":
        model, inputs = reference.model(variant.weights), reference.inputs(variant)
        with tf32(True), _TruncatedProducts():
            return reference.call(model, inputs)
    if even_if_large or not is_large(reference):
        with contextlib.suppress(Refusal, torch.OutOfMemoryError):  # A task may name its dtype, and fail in another.
            return _in_float64(reference, variant)
        gc.collect()  # A traceback holds tensors in a cycle.
    return jittered(reference, variant, RULES[trace.precision].jitter / 8, 0)


def _in_float64(reference: Reference, variant: Variant) -> list[Tensor]:
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in reference.inputs(variant).items()}
    return reference.call(reference.model(variant.weights).double(), inputs)


def jittered(reference: Reference, variant: Variant, size: float, seed: int) -> list[Tensor]:
    """The reference's results when each float input and weight is off by a random share of about `size`."""
    model, inputs = reference.model(variant.weights), reference.inputs(variant)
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


class _TruncatedProducts(Mode):
    """`tl.dot` drops 13 bits of each float32 operand, where the libraries round them off."""

    def __enter__(self) -> Any:
        torch.backends.mha.set_fastpath_enabled(False)
        return super().__enter__()

    def __exit__(self, *details: Any) -> Any:
        torch.backends.mha.set_fastpath_enabled(True)
        return super().__exit__(*details)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs or {})
        if (ops.kind_of(op_name(func)) in ops.LIBRARY or func._opname in ops.RECURRENT) and not func._schema.is_mutable:
            args = map_tensors(_truncated, args)
        return func(*args, **kwargs or {})


def _truncated(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    bits, huge = tensor.view(torch.int32), tensor.numel() > 2 * WIDENED_ELEMENTS and tensor.is_contiguous()
    return (bits.bitwise_and_(-0x2000) if huge else bits & -0x2000).view(torch.float32)
