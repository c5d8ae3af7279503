"""The size of an output's values, which errors near zero are measured against."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from kernelloop.sandbox.record.tensors import chunks

STEPS = 16
"""Magnitudes are counted in this many bins to each power of two."""
BINS = 256 * STEPS
SMALLEST_MASK = 64.0
GAP = 3 * STEPS
"""Mask values stand at least 8 times above all the others."""
MOST_MASK_BINS = 8
FEWEST_OTHERS = 8


class Scale(NamedTuple):
    """What one output holds."""

    typical: float
    """The root mean square of all but the mask values. NaN if it holds a NaN, or nothing finite."""
    infinite: bool


def root_mean_square(tensor: Tensor) -> float:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    total = sum(torch.linalg.vector_norm(part.to(wide)) ** 2 for (part,) in chunks(tensor))
    return math.sqrt(float(total) / max(tensor.numel(), 1))


def scale_of(tensor: Tensor) -> Scale:
    """Leave out infinities and mask values: one -1e9 would otherwise hide the errors of every other element."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return Scale(1.0, infinite=False)
    if tensor.is_complex() or not tensor.numel():
        return Scale(rms if math.isfinite(rms := root_mean_square(tensor)) else math.nan, infinite=False)
    peak = float(torch.stack(tensor.aminmax()).abs().max())
    if math.isnan(peak):
        return Scale(math.nan, infinite=False)
    cut = math.inf if peak < SMALLEST_MASK else _mask_floor(tensor)
    if peak < cut:
        return Scale(root_mean_square(tensor), infinite=False)
    squares, count = 0.0, 0
    for (part,) in chunks(tensor):
        kept = part.abs().double() < cut
        squares += float(torch.linalg.vector_norm(part.where(kept, 0).double())) ** 2
        count += int(kept.count_nonzero())
    typical = (math.sqrt(squares / count) or 1.0) if count else math.nan
    return Scale(typical, infinite=math.isinf(peak))


def _mask_floor(tensor: Tensor) -> float:
    """The magnitude from which on values are masks: a few distinct values, far above a population of others."""
    counts = sum(
        (torch.bincount(_bins(part), minlength=BINS) for (part,) in chunks(tensor)),
        torch.zeros(BINS, dtype=torch.int64, device=tensor.device),
    ).tolist()[: 255 * STEPS]  # The rest are infinite.
    used, floor = [place for place, count in enumerate(counts) if count], math.inf
    for below, place in reversed(list(itertools.pairwise(used))[-MOST_MASK_BINS:]):
        magnitude = 2.0 ** (place // STEPS - 127)
        populated = below == 0 or sum(counts[1:place]) >= FEWEST_OTHERS
        if magnitude >= SMALLEST_MASK and place - below >= GAP and populated:
            floor = magnitude
    return floor


def _bins(part: Tensor) -> Tensor:
    """A float32's exponent and its first four bits of mantissa."""
    return part.float().abs().reshape(-1).view(torch.int32) >> 19
