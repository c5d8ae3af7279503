"""Varying a task's inputs and weights, so that they reach the cases that its own draws never do."""

import math

import torch
from torch import Tensor

from kernelloop.sandbox.check import fused
from kernelloop.sandbox.check.scale import root_mean_square
from kernelloop.sandbox.protocol.jobs import Pattern, RowKind, Variant
from kernelloop.sandbox.record.tensors import chunks

SCALES = {"large": 30.0, "small": 0.05}
HEAVIEST = 200.0
CHAOS = 7919
PERTURBATION = 0.3
ROW_KINDS: tuple[RowKind, ...] = ("zero", "tiny", "shifted")
ROW_PERIOD = 4
"""Of this many rows, one is of each kind, and one stays as it is."""
ROW_FACTORS = {"zero": 0.0, "tiny": 2.0**-8}
SHIFT = 4.0
"""The mean that a shifted row gains, in units of the tensor's root mean square."""
ROW_WORDS = {"zero": "rows of zeros", "tiny": "tiny rows", "shifted": "rows with a large mean"}


def pattern_of(tensor: Tensor, may_be_mask: bool) -> Pattern:
    """Masks and labels stay as they are, even if they are stored as floats."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return Pattern(kind="fixed")
    (low, high), rms = map(float, tensor.aminmax()), root_mean_square(tensor)
    sample = next(chunks(tensor))[0]
    if not math.isfinite(rms) or (may_be_mask and low < high and bool((sample == sample.round()).all())):
        return Pattern(kind="fixed")
    symmetric = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2] > 1 and torch.equal(tensor, tensor.mT)
    return Pattern(
        kind="positive" if low > 0 else "constant" if low == high else "general", rms=rms, symmetric=symmetric
    )


def perturb(tensor: Tensor, pattern: Pattern) -> None:
    """Add noise. A weight that is all positive stays so: it may be a variance."""
    if pattern.kind == "fixed":
        return
    for (part,) in chunks(tensor.detach()):
        noise = torch.randn_like(part)
        if pattern.kind == "positive":
            part.mul_(noise.mul_(PERTURBATION).exp_())
        else:
            part.add_(noise, alpha=PERTURBATION * (pattern.rms or 1))


def rescale(tensor: Tensor, pattern: Pattern) -> None:
    """Give a perturbed matrix He's scale. At PyTorch's default, a deep net gives out little but its biases."""
    if tensor.ndim > 1 and pattern.kind == "general" and (fan_in := tensor[0].numel()) > 1:
        tensor.detach().mul_(math.sqrt(2 / fan_in / (1 + PERTURBATION**2)) / pattern.rms)


def vary(tensor: Tensor, pattern: Pattern, variant: Variant) -> None:
    """Change an input in place, as `variant` says."""
    if pattern.kind == "fixed":
        return
    if pattern.kind == "constant":
        perturb(tensor, pattern)
    if variant.inputs == "rows":
        if pattern.kind == "constant" or not pattern.symmetric:  # An answer may rely on a symmetry.
            _vary_rows(tensor, pattern, variant)
        return
    frequency, factor = CHAOS / (pattern.rms or 1), SCALES.get(variant.inputs, 1.0)
    heaviest = HEAVIEST if variant.inputs == "heavy" else 0.0
    if fused.takes(tensor):
        fused.scramble(tensor, frequency, factor, heaviest, variant.signed)
    else:
        scramble(tensor, frequency, factor, heaviest, variant.signed)


def scramble(tensor: Tensor, frequency: float, factor: float, heaviest: float, signed: bool) -> None:
    """Scale by `factor`, and by a Cauchy factor of up to `heaviest`, or else give random signs.

    The randomness is a chaotic function of each value, so zeros and symmetries survive.
    """
    for (part,) in chunks(tensor):
        if heaviest or signed:
            cauchy = part.float().mul(frequency).tan_()
            if heaviest:
                part.mul_((cauchy if signed else cauchy.abs_()).clamp_(-heaviest, heaviest))
            else:
                part.copysign_(cauchy)
        if factor != 1:
            part.mul_(factor)


def _rows(tensor: Tensor) -> Tensor:
    """A view whose first dimension is the outermost that has several rows. A vector is one row."""
    squeezed = tensor.squeeze()
    return squeezed if squeezed.ndim > 1 else squeezed[None]


def phases(tensor: Tensor) -> range:
    """The values of `Variant.phase` that it takes for this tensor to meet every kind of row."""
    return range(0, len(ROW_KINDS), max(len(_rows(tensor)), 1))


def _vary_rows(tensor: Tensor, pattern: Pattern, variant: Variant) -> None:
    """Whole items of the batch change, and two columns, so that it does not matter which way a norm runs."""
    rows = _rows(tensor)
    for kind in reversed(variant.rows):
        place = ROW_KINDS.index(kind)
        chosen = rows[(place - variant.phase) % ROW_PERIOD :: ROW_PERIOD]
        if kind == "shifted":
            for (part,) in chunks(chosen):
                part.add_(part != 0, alpha=SHIFT * pattern.rms)  # A triangle stays one.
            continue
        chosen.mul_(ROW_FACTORS[kind])
        if tensor.squeeze().ndim > 1 and rows.shape[-1] >= 2 * ROW_PERIOD:
            rows[..., place + 1].mul_(ROW_FACTORS[kind])


def describe(variant: Variant) -> str:
    signs = "signed " if variant.signed else ""
    match variant.inputs:
        case "own":
            inputs = "the task's own inputs"
        case "signed":
            inputs = "signed inputs"
        case "heavy":
            inputs = f"{signs}heavy-tailed inputs"
        case "rows":
            *others, last = (ROW_WORDS[kind] for kind in variant.rows)
            inputs = f"inputs with {', '.join(others)} and {last}" if others else f"inputs with {last}"
        case _:
            inputs = f"{signs}inputs scaled by {SCALES[variant.inputs]:g}"
    if variant.weights == "own":
        return inputs
    return f"{inputs} and {'rescaled' if variant.weights == 'rescaled' else 'perturbed'} weights"
