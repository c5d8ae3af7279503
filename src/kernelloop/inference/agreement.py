"""How far two runs on the user's own values are apart. The judge has checked a kernel on drawn ones, more strictly."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelloop.graph.trace import Precision
from kernelloop.inference.calls import same_draws
from kernelloop.sandbox.check.tolerance import RULES
from kernelloop.sandbox.record.tensors import chunks, leaves

HUGE = 1e30
"""A mask's fill would hide every other value in a mean, so such values must agree among themselves."""
FLOOR = 0.01
"""A gradient that is zero but for rounding is measured against this share of the largest."""


def part_limit(precision: Precision) -> float:
    """The widest `gap` for one fragment or layer."""
    return 4 * RULES[precision].rms


def whole_limit(precision: Precision) -> float:
    """The widest `gap` for a model, whose layers' errors add up."""
    return RULES[precision].limit


def gap(got: Sequence[Tensor], expected: Sequence[Tensor], floor: float = 0) -> float:
    """The largest root-mean-square error of a tensor, as a share of its own root mean square.

    `floor` times the largest tensor's counts as the least. Integers, infinities and NaNs must be equal.
    """
    if [(each.dtype, each.shape) for each in got] != [(each.dtype, each.shape) for each in expected]:
        return math.inf
    measured = [_error_and_size(ours.detach(), theirs.detach()) for ours, theirs in zip(got, expected, strict=True)]
    least = floor * max((size for _, size in measured), default=0)
    return max((error / max(size, least, 1e-30) for error, size in measured), default=0)


def _error_and_size(got: Tensor, expected: Tensor) -> tuple[float, float]:
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return 0 if torch.equal(got, expected) else math.inf, 0
    errors = squares = 0.0
    for parts in chunks(got, expected):
        ours, theirs = (each.to(torch.complex128 if each.is_complex() else torch.float64) for each in parts)
        usual = theirs.abs() < HUGE
        if not torch.allclose(ours[~usual], theirs[~usual], 1e-2, equal_nan=True):
            return math.inf, 0
        errors += (ours - theirs).where(usual, 0).abs().square().sum().nan_to_num(math.inf, math.inf).item()
        squares += theirs.where(usual, 0).abs().square().sum().item()
    return math.sqrt(errors / expected.numel()), math.sqrt(squares / expected.numel())


def gradients(outputs: Any, sources: Sequence[Any]) -> list[Tensor]:
    """Of each source that needs one, for output gradients that are random but always the same."""
    results = [each for each in leaves(outputs) if each.requires_grad]
    wanted = [each for each in sources if isinstance(each, Tensor) and each.requires_grad]
    if not results or not wanted:
        return []
    draws = torch.Generator(results[0].device).manual_seed(0)
    weights = [torch.randn(each.shape, generator=draws, device=draws.device).to(each) for each in results]
    return list(torch.autograd.grad(results, wanted, weights, materialize_grads=True))


def outcome(function: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """What a call returns and leaves in its arguments, and its gradients. It draws what the next call will."""
    with same_draws():
        results = function(*args)
    changeable = [each for each in leaves(args) if not isinstance(each, torch.nn.Parameter)]
    return [each.detach() for each in (*leaves(results), *changeable)], gradients(results, args)


def outcome_gap(got: tuple[list[Tensor], list[Tensor]], expected: tuple[list[Tensor], list[Tensor]]) -> float:
    return max(gap(got[0], expected[0]), gap(got[1], expected[1], FLOOR))
