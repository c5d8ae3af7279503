"""The small Triton functions that an answer defines if its kernels use them."""

HELPERS = {
    "max_or_nan": "tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "min_or_nan": "tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "product_of": "a * b",
}
"""Triton's own maximum and minimum pass over a NaN, where PyTorch's give it."""


def helpers_for(kernels: list[str]) -> list[str]:
    used = (name for name in HELPERS if any(f"{name}(" in text or f", {name}" in text for text in kernels))
    return [f"@triton.jit\ndef {name}(a, b):\n    return {HELPERS[name]}\n" for name in used]
