"""Holding an answer's results to the reference's, and saying where they differ."""

import contextlib
import functools

import torch
from torch import Tensor

from kernelloop.sandbox.check import compare, tolerance
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.engines.arena import POISONS
from kernelloop.sandbox.protocol.jobs import Tolerance, Variant
from kernelloop.sandbox.types import Refusal, Status

APPEALS = 12
LEEWAY = 1.5


class Verifier:
    """For one draw of inputs. With `picks`, results hold only the elements at those flat indices."""

    def __init__(self, reference: Reference, variant: Variant, context: str, picks: list[Tensor] | None = None) -> None:
        self.reference, self.variant, self.context, self.picks = reference, variant, context, picks
        self.precision = reference.info.trace.precision

    def verify(self, got: list[Tensor], expected: list[Tensor]) -> None:
        calibration = self.reference.calibration
        names = [f"output {place}" for place in range(len(self.reference.info.trace.outputs))]
        names += [f"input {name}, which the reference updates," for name in calibration.mutated]
        for place, (ours, theirs, bound) in enumerate(zip(got, expected, self.variant.tolerances, strict=True)):
            found = compare.difference(ours, theirs, bound)
            if found.within(bound):
                continue
            if not self.reference.as_kernelbench and (wider := self._widened(place, ours, theirs, bound)) != bound:
                bound, found = wider, compare.difference(ours, theirs, wider)
            broadly = found.rms > bound.rms or found.beyond > tolerance.may_stray(theirs.numel())
            if broadly and self._is_luck(place, ours, theirs, bound):
                continue
            if found.beyond and (index := self._first_unexcused(place, ours, theirs, bound, found.beyond)) is not None:
                unwritten = " It was never written, or comes from memory that never was." * _poisoned(ours, index)
                raise Refusal(
                    Status.WRONG,
                    f"{names[place]} {self._contrast(ours, theirs, index)}, {self.context}. {found.beyond:,} of "
                    f"{theirs.numel():,} elements are off by more than {bound.each:.2g} x (|reference| + "
                    f"{bound.scale:.3g}).{unwritten}",
                )
            if found.rms > bound.rms and theirs.numel() > 16:
                index = compare.outside(ours, theirs, bound.model_copy(update={"each": 0.99 * found.rms}))[0]
                raise Refusal(
                    Status.WRONG,
                    f"{names[place]} is less precise than a {self.precision} task allows, {self.context}: its relative "
                    f"error is {found.rms:.2g} and may be {bound.rms:.2g}. It {self._contrast(ours, theirs, index)}.",
                )

    def _contrast(self, got: Tensor, expected: Tensor, index: Tensor) -> str:
        position, value, wanted = compare.first_difference(got, expected, index)
        where = "a sampled index" if self.picks else f"index {position}"
        return f"is {value} at {where}, where the reference has {wanted}"

    def _picked(self, results: list[Tensor], place: int) -> Tensor:
        return compare.at(results[place], self.picks[place]) if self.picks else results[place]

    def _widened(self, place: int, got: Tensor, expected: Tensor, bound: Tolerance) -> Tolerance:
        """A new draw may be worse conditioned than admission's, and admission saw no large task in float64."""
        large, loose = tolerance.is_large(self.reference), tolerance.widest(bound.scale, self.precision)
        narrowly = large and compare.passes(got, expected, loose)
        if not narrowly and self.variant.seed in [known.seed for known in self.reference.calibration.variants]:
            return bound
        other = self._picked(tolerance.rounded_otherwise(self.reference, self.variant, narrowly), place)
        own = tolerance.calibrate(expected, other, bound.scale, self.precision) or loose
        return Tolerance(scale=bound.scale, each=max(bound.each, own.each), rms=max(bound.rms, own.rms))

    def _is_luck(self, place: int, got: Tensor, expected: Tensor, bound: Tolerance) -> bool:
        """Where one rounding moves a whole row, as before a sharp softmax, calibration's one sample says little.

        The reference is shaken in its last bits several times, and the bounds grow by how far those runs' errors are
        apart. On a steady draw they are all alike, so the bounds stay.
        """
        loose = tolerance.widest(bound.scale, self.precision)
        if self.reference.as_kernelbench or not compare.passes(got, expected, loose):
            return False
        found, size = compare.difference(got, expected, loose), tolerance.RULES[self.precision].jitter / 4
        runs: list[compare.Difference] = []
        for seed in range(APPEALS):
            with contextlib.suppress(Refusal):
                shaken = self._picked(tolerance.jittered(self.reference, self.variant, size, seed), place)
                runs.append(compare.difference(shaken, expected, loose))
                rms, worst = [run.rms for run in runs], [run.worst for run in runs]
                if found.rms <= bound.rms + LEEWAY * (max(rms) - min(rms)) and (
                    found.worst <= bound.each + LEEWAY * (max(worst) - min(worst))
                ):
                    return True
        return False

    def _first_unexcused(
        self, place: int, got: Tensor, expected: Tensor, bound: Tolerance, count: int
    ) -> Tensor | None:
        """A few elements may stray, if the reference itself moves as far there when it is rounded otherwise.

        That excuses a near-tie in an argmax, or a value on the edge of a threshold, and nothing that is steady.
        """
        indices = compare.outside(got, expected, bound)
        values, right = compare.at(got, indices), compare.at(expected, indices)
        excused = ~right.isfinite()  # Only a draw that admission never saw can make the reference overflow.
        few = count <= tolerance.may_stray(expected.numel()) and not self.reference.as_kernelbench
        if few and bool(values.isfinite().all()):
            error, size = compare.errors(values, right, bound.scale), tolerance.RULES[self.precision].jitter
            others = [functools.partial(tolerance.jittered, size=size * (1 + n // 4), seed=n) for n in range(APPEALS)]
            for other in [functools.partial(tolerance.rounded_otherwise), *others]:
                with contextlib.suppress(Refusal):
                    shaken = compare.at(self._picked(other(self.reference, self.variant), place), indices).to(
                        right.dtype
                    )
                    moved = compare.errors(shaken, right, bound.scale)
                    excused |= (shaken == values) | (moved.isfinite() & (error <= bound.each + LEEWAY * moved))
                if bool(excused.all()):
                    break
        return None if bool(excused.all()) else indices[~excused][0]


def _poisoned(tensor: Tensor, index: Tensor) -> bool:
    return set(compare.at(tensor, index).reshape(1).cpu().view(torch.uint8).tolist()) in [{byte} for byte in POISONS]
