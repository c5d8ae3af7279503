"""Comparing one tensor with what it should be, in chunks."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kernelloop.sandbox.check import fused
from kernelloop.sandbox.protocol.jobs import Tolerance
from kernelloop.sandbox.record.tensors import CHUNK, chunks

MAX_LISTED = 1 << 16


@dataclass(frozen=True)
class Difference:
    """How far one tensor is from another, by the errors that `errors` defines."""

    beyond: int
    """How many elements are outside the tolerance."""
    worst: float
    rms: float
    """This and `worst` are over the other elements."""

    def within(self, tolerance: Tolerance) -> bool:
        return not self.beyond and self.rms <= tolerance.rms


def errors(got: Tensor, expected: Tensor, scale: float) -> Tensor:
    """|got - expected| / (|expected| + scale), with infinity for a NaN. Integers are right or infinitely wrong."""
    if got.device != expected.device:  # One was moved to the host to make room.
        got, expected = got.cuda(), expected.cuda()
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.where(got == expected, 0.0, math.inf)
    if expected.element_size() < 4:
        expected = expected.float()
    got = got.to(torch.promote_types(got.dtype, expected.dtype))  # Admission tries any input here, a mask too.
    error = (got - expected).abs().div_(expected.abs().add_(scale)).nan_to_num_(math.inf, math.inf)
    return error.masked_fill_(got == expected, 0)  # An infinity must be met exactly.


def difference(got: Tensor, expected: Tensor, tolerance: Tolerance) -> Difference:
    if not expected.numel():
        return Difference(0, 0, 0)
    measure = fused.difference if fused.takes(got, expected) else chunked_difference
    beyond, worst, squares = measure(got, expected, tolerance.scale, tolerance.each)
    return Difference(beyond, worst, math.sqrt(squares / expected.numel()))


def chunked_difference(got: Tensor, expected: Tensor, scale: float, each: float) -> tuple[int, float, float]:
    """As `fused.difference`, for any types and layouts."""
    beyond, worst, squares = 0, 0.0, 0.0
    for ours, theirs in chunks(got, expected):
        error = errors(ours, theirs, scale)
        top, norm = torch.stack([error.max(), torch.linalg.vector_norm(error)]).tolist()
        if top > each:
            outside = error > each
            error.masked_fill_(outside, 0)
            beyond += int(outside.count_nonzero())
            top, norm = float(error.max()), float(torch.linalg.vector_norm(error))
        worst, squares = max(worst, top), squares + norm**2
    return beyond, worst, squares


def passes(got: Tensor, expected: Tensor, tolerance: Tolerance) -> bool:
    """Most that fail do so at the very start, which saves reading gigabytes."""
    ours, theirs = next(chunks(got, expected))
    start = difference(ours, theirs, tolerance)
    return not start.beyond and (start if expected.numel() <= CHUNK else difference(got, expected, tolerance)).within(
        tolerance
    )


def outside(got: Tensor, expected: Tensor, tolerance: Tolerance) -> Tensor:
    """The flat indices of the first elements that are outside the tolerance."""
    found, start = [], 0
    for ours, theirs in chunks(got, expected):
        found.append(
            (errors(ours, theirs, tolerance.scale) > tolerance.each).reshape(-1).nonzero()[:MAX_LISTED, 0] + start
        )
        start += ours.numel()
        if sum(map(len, found)) >= MAX_LISTED:
            break
    return torch.cat(found)[:MAX_LISTED]


def at(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.take(indices.to(tensor.device)).to(indices.device)


def first_difference(got: Tensor, expected: Tensor, index: Tensor) -> tuple[list[int], str, str]:
    """The position of a flat index, and both values there."""
    position = [int(part) for part in np.unravel_index(int(index), expected.shape)] if expected.dim() else []
    values = (at(tensor, index).item() for tensor in (got, expected))
    ours, theirs = (f"{value:.7g}" if isinstance(value, float) else str(value) for value in values)
    return position, ours, theirs


def identical(a: Tensor, b: Tensor) -> bool:
    if fused.takes(a, b) and not fused.difference(a, b, scale=1e-30, each=0)[0]:
        return True
    if a.element_size() == 1:
        a, b = a.view(torch.uint8), b.view(torch.uint8)
    return all(
        torch.equal(*parts) or bool(((parts[0] == parts[1]) | (parts[0].isnan() & parts[1].isnan())).all())
        for parts in chunks(a, b)
    )
