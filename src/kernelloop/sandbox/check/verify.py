"""Holding an answer's results to the reference's, and saying where they differ."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kernelloop.sandbox.check import compare, tolerance
from kernelloop.sandbox.check.reference import Reference, making_room
from kernelloop.sandbox.check.rounding import Rounding, coarsest, unfused_attention
from kernelloop.sandbox.check.ties import ORDERS, RANKINGS, NearTies
from kernelloop.sandbox.engines.arena import POISONS
from kernelloop.sandbox.protocol.jobs import OutputPrecision, Tolerance, Variant
from kernelloop.sandbox.record.tensors import CHUNK
from kernelloop.sandbox.types import Refusal, Status

APPEALS, REROUTINGS = 12, 32
LEEWAY = 1.5


def verify(
    reference: Reference, variant: Variant, context: str, got: list[Tensor], run: Callable[[], list[Tensor]]
) -> None:
    """Refuse `got` unless it is what `run` gives, with the reference's open ties broken in one valid way or another."""
    refusals = []
    for order in ORDERS if reference.calibration.open_ties else ORDERS[:1]:
        try:
            with reference.breaking_ties(got, order):
                return Verifier(reference, variant, context).verify(got, making_room(got, run))
        except Refusal as refusal:
            if refusal.status is not Status.WRONG:
                raise
            refusals.append(refusal.message)
    raise Refusal(Status.WRONG, refusals[0])


class Verifier:
    """Compares the results of one draw. With `picks`, they hold only the elements at those flat indices."""

    def __init__(self, reference: Reference, variant: Variant, context: str, picks: list[Tensor] | None = None) -> None:
        self.reference, self.variant, self.context, self.picks = reference, variant, context, picks
        self.outputs = reference.calibration.outputs

    def verify(self, got: list[Tensor], expected: list[Tensor]) -> None:
        calibration = self.reference.calibration
        names = [f"output {place}" for place in range(len(self.reference.info.trace.outputs))]
        names += [f"input {name}, which the reference updates," for name in calibration.mutated]
        for place, (ours, theirs, bound) in enumerate(zip(got, expected, self.variant.tolerances, strict=True)):
            found = compare.difference(ours, theirs, bound)
            if found.within(bound):
                continue
            if not self.reference.as_kernelbench and (wider := self._recalibrate(place, ours, theirs, bound)) != bound:
                bound, found = wider, compare.difference(ours, theirs, wider)
            if (rerouted := self._rerouted(place, ours, theirs, bound)) is not None:
                theirs, found = rerouted, compare.difference(ours, rerouted, bound)
            broadly = found.rms > bound.rms or found.beyond > tolerance.may_stray(theirs.numel())
            if broadly and self._is_luck(place, ours, theirs, bound):
                continue
            if found.beyond and (index := self._first_unexcused(place, ours, theirs, bound, found.beyond)) is not None:
                extent = self._extent(place, theirs, bound, found.beyond)
                message = f"{names[place]} {self._contrast(ours, theirs, index)}, {self.context}. {extent}"
                if _poisoned(ours, index):
                    message += " It was never written, or comes from memory that never was."
                raise Refusal(Status.WRONG, message)
            if found.rms > bound.rms and theirs.numel() > 16:
                index = compare.outside(ours, theirs, bound.model_copy(update={"each": 0.99 * found.rms}))[0]
                raise Refusal(
                    Status.WRONG,
                    f"{names[place]} is less precise than a {self.outputs[place].precision} task allows, "
                    f"{self.context}: its relative error is {found.rms:.2g} and may be {bound.rms:.2g}. "
                    f"It {self._contrast(ours, theirs, index)}.",
                )

    def _extent(self, place: int, expected: Tensor, bound: Tolerance, count: int) -> str:
        how_many = f"{count:,} of {expected.numel():,} elements"
        if expected.is_floating_point() or expected.is_complex():
            return (
                f"{how_many} are off by more than {bound.each:.2g} x (|reference| + {bound.scale:.3g}), "
                f"the bound for a {self.outputs[place].precision} result."
            )
        if count <= tolerance.may_stray(expected.numel()) and self._exact[place]:
            return f"{how_many} differ. The reference loses nothing on the way, so halves must round as they do there."
        return f"{how_many} differ."

    @functools.cached_property
    def _watched(self) -> tuple[list[bool], set[OutputPrecision]]:
        model, inputs = self.reference.model(self.variant.weights), self.reference.inputs(self.variant)
        with unfused_attention(), Rounding() as rounding:
            results = self.reference.call(model, inputs)
        return [rounding.of(result).exact for result in results], rounding.ranked

    @property
    def _exact(self) -> list[bool]:
        """For each result, whether the reference makes it without any rounding, on this draw."""
        return self._watched[0]

    def _contrast(self, got: Tensor, expected: Tensor, index: Tensor) -> str:
        position, value, wanted = compare.first_difference(got, expected, index)
        where = "a sampled index" if self.picks else f"index {position}"
        return f"is {value} at {where}, where the reference has {wanted}"

    def _picked(self, results: list[Tensor], place: int) -> Tensor:
        return compare.at(results[place], self.picks[place]) if self.picks else results[place]

    def _recalibrate(self, place: int, got: Tensor, expected: Tensor, bound: Tolerance) -> Tolerance:
        """Return a tolerance measured on these inputs, never tighter than `bound`.

        Admission measured it on other inputs, and skips float64 for large tasks.
        """
        precision = self.outputs[place].precision
        loose = tolerance.widest(bound.scale, precision)
        narrowly = tolerance.is_large(self.reference) and compare.passes(got, expected, loose)
        if not narrowly and self.variant.seed in [known.seed for known in self.reference.calibration.variants]:
            return bound
        other = self._picked(tolerance.rounded_otherwise(self.reference, self.variant, precision, narrowly), place)
        own = tolerance.calibrate(expected, other, bound.scale, precision) or loose
        return Tolerance(scale=bound.scale, each=max(bound.each, own.each), rms=max(bound.rms, own.rms))

    def _rerouted(self, place: int, got: Tensor, expected: Tensor, bound: Tolerance) -> Tensor | None:
        """`expected`, with each row that jumps to `got`'s when a `topk` or a sort decides a near-tie the other way.

        A router's scores are rounded, and a whole row of results follows from its choice of experts.
        """
        ranks = any(op.name in RANKINGS for op in self.reference.info.trace.ops) and not self.reference.as_kernelbench
        rows = expected.is_floating_point() and expected.ndim and expected.numel() <= CHUNK and not self.picks
        if not (ranks and rows) or self._exact[place] or not (ranked := self._watched[1]):
            return None

        def apart(a: Tensor, b: Tensor) -> Tensor:
            error = compare.errors(a, b, bound.scale)
            return (error.amax(-1, True) > bound.each) | (error.square().mean(-1, True) > bound.rms**2)

        near = min(tolerance.RULES[each].limit for each in (coarsest(ranked), self.outputs[place].precision))
        model = self.reference.model(self.variant.weights)
        for seed in range(REROUTINGS):
            if not bool((left := apart(got, expected)).any()):
                break
            inputs = self.reference.inputs(self.variant)
            with NearTies(near / (1 + seed % 2), seed):
                other = self.reference.call(model, inputs)[place]
            expected = torch.where(left & apart(other, expected) & ~apart(got, other), other, expected)
        return expected

    def _is_luck(self, place: int, got: Tensor, expected: Tensor, bound: Tolerance) -> bool:
        """Where one rounding moves a whole row, as before a sharp softmax, calibration's one sample says little.

        The reference is shaken in its last bits several times, and the bounds grow by how far those runs' errors are
        apart. On a steady draw they are all alike, so the bounds stay.
        """
        precision = self.outputs[place].precision
        loose = tolerance.widest(bound.scale, precision)
        if self.reference.as_kernelbench or not compare.passes(got, expected, loose) or self._exact[place]:
            return False
        found = compare.difference(got, expected, loose)
        runs: list[compare.Difference] = []
        for seed in range(APPEALS):
            with contextlib.suppress(Refusal):
                shaken = self._picked(tolerance.jittered(self.reference, self.variant, precision, 1 / 4, seed), place)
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
        precision, masks = self.outputs[place].precision, self.outputs[place].infinite
        # Only a draw that admission never saw can make the reference overflow.
        excused = right.isnan() if masks else ~right.isfinite()
        few = count <= tolerance.may_stray(expected.numel()) and not self.reference.as_kernelbench
        numbers = ~values.isnan() if masks else values.isfinite()
        if few and bool(numbers.all()) and not self._exact[place]:
            error = compare.errors(values, right, bound.scale)
            others = [functools.partial(tolerance.jittered, times=1 + n // 4, seed=n) for n in range(APPEALS)]
            for other in [functools.partial(tolerance.rounded_otherwise), *others]:
                with contextlib.suppress(Refusal):
                    result = self._picked(other(self.reference, self.variant, precision), place)
                    shaken = compare.at(result, indices).to(right.dtype)
                    moved = compare.errors(shaken, right, bound.scale)
                    excused |= (shaken == values) | (moved.isfinite() & (error <= bound.each + LEEWAY * moved))
                if bool(excused.all()):
                    break
        return None if bool(excused.all()) else indices[~excused][0]


def _poisoned(tensor: Tensor, index: Tensor) -> bool:
    return set(compare.at(tensor, index).reshape(1).cpu().view(torch.uint8).tolist()) in [{byte} for byte in POISONS]
