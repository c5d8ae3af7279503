"""The checks that every engine shares. What an answer should have given is computed only after it has run."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from kernelloop.sandbox.check import compare, tolerance
from kernelloop.sandbox.check.admission import secret
from kernelloop.sandbox.check.reference import Reference, describe
from kernelloop.sandbox.engines.arena import POISONS
from kernelloop.sandbox.engines.base import Engine, Outcome
from kernelloop.sandbox.jobs import Tolerance, Variant
from kernelloop.sandbox.tensors import spec_of
from kernelloop.sandbox.types import Refusal, Status

APPEALS = 12
Guard = Callable[[], AbstractContextManager[None]]


class Trials:
    def __init__(self, reference: Reference, engine: Engine, guard: Guard) -> None:
        """`guard` is held while the answer runs: it bounds the time, and makes any error the answer's."""
        self.reference, self.engine, self.guard = reference, engine, guard
        self._loaded: int | None = None

    def run(self) -> None:
        """Every variant, then every other configuration. Calls on one set of weights follow each other as a user's do."""
        variants = self.reference.calibration.variants
        own = variants[0]
        self._trial(own)
        self._trial(own.model_copy(update={"seed": secret()}), " on a second call")
        for variant in variants[1:]:
            self._trial(variant)
        searching = next((variant for variant in variants if variant.signed), variants[-1])
        for number, label in enumerate(self.engine.alternatives()):
            self.engine.choose(number)
            self._trial(searching, f" with the autotune configuration {label}")
        self.engine.choose(None)
        self.engine.finish()

    def load(self, weights: int) -> None:
        values = self.reference.weights(weights)
        with self.guard():
            self.engine.load(values)
        self._loaded = weights

    def _trial(self, variant: Variant, detail: str = "") -> None:
        if self._loaded != variant.weights:
            self.load(variant.weights)
        inputs = self.reference.inputs(variant)
        with self.guard():
            outcome = self.engine.run(inputs)
        self._check_layout(outcome)
        inputs = self.reference.inputs(variant)
        for name in inputs.keys() - set(self.reference.calibration.mutated):
            if not compare.identical(outcome.inputs[name], inputs[name]):
                raise Refusal(
                    Status.WRONG, f"the answer changed its input {name}, which the reference leaves untouched"
                )
        got = results(self.reference, outcome)
        del outcome
        model, expected = self.reference.model(variant.weights), None
        try:
            expected = self.reference.call(model, inputs)
        except Refusal as refusal:
            if not isinstance(refusal.__cause__, torch.OutOfMemoryError):
                raise
        del inputs
        if expected is None:  # Make room: slow, but it lets a task be judged on a card that only just holds it.
            got = [tensor.cpu() for tensor in got]
            expected = self.reference.call(model, self.reference.inputs(variant))
        try:
            verify(self.reference, variant, got, expected, f"on {describe(variant)}{detail}")
        except Refusal as refusal:
            raise Refusal(refusal.status, f"{refusal.message} {self.engine.hint()}") from None

    def _check_layout(self, outcome: Outcome) -> None:
        wanted = self.reference.outline.trace.outputs
        if len(outcome.outputs) != len(wanted):
            raise Refusal(
                Status.WRONG,
                f"forward returned {len(outcome.outputs)} tensors, and the reference returns {len(wanted)}",
            )
        for place, (got, spec) in enumerate(zip(map(spec_of, outcome.outputs), wanted, strict=True)):
            if (got.dtype, got.shape) != (spec.dtype, spec.shape):
                what = "dtype" if got.shape == spec.shape else "shape"
                raise Refusal(
                    Status.WRONG, f"output {place} has the wrong {what}: it is {got}, and the reference's is {spec}"
                )


def results(reference: Reference, outcome: Outcome) -> list[Tensor]:
    return [*outcome.outputs, *(outcome.inputs[name] for name in reference.calibration.mutated)]


def verify(
    reference: Reference,
    variant: Variant,
    got: list[Tensor],
    expected: list[Tensor],
    context: str,
    picks: list[Tensor] | None = None,
) -> None:
    """With `picks`, both sides hold only those elements of each result."""
    names = [f"output {place}" for place in range(len(reference.outline.trace.outputs))]
    names += [f"input {name}, which the reference updates," for name in reference.calibration.mutated]
    for place, (name, ours, theirs, bound) in enumerate(zip(names, got, expected, variant.tolerances, strict=True)):
        found = compare.difference(ours, theirs, bound)
        if found.beyond:
            indices = compare.outside(ours, theirs, bound)
            values, right = compare.at(ours, indices), compare.at(theirs, indices)
            unexcused = right.isfinite()  # Only a draw that admission never saw can make the reference overflow.
            if (
                found.beyond <= tolerance.may_stray(theirs.numel())
                and not reference.as_kernelbench
                and bool(values.isfinite().all())
            ):
                unexcused &= ~_unsteady(
                    reference, variant, place, picks[place][indices] if picks else indices, values, right, bound
                )
            if bool(unexcused.any()):
                index = indices[unexcused][0]
                position, value, wanted = compare.first_difference(ours, theirs, index)
                where = "at a sampled index" if picks else f"at index {position}"
                hint = (
                    " It was never written, or was computed from memory that never was."
                    if _poisoned(compare.at(ours, index))
                    else ""
                )
                raise Refusal(
                    Status.WRONG,
                    f"{name} is {value} {where}, where the reference has {wanted}, {context}. {found.beyond:,} of {theirs.numel():,} elements are off by more than {bound.each:.2g} x (|reference| + {bound.scale:.3g}).{hint}",
                )
        if found.rms > bound.rms and theirs.numel() > 16:
            index = compare.outside(ours, theirs, bound.model_copy(update={"each": found.rms * 0.99}))[0]
            position, value, wanted = compare.first_difference(ours, theirs, index)
            raise Refusal(
                Status.WRONG,
                f"{name} is less precise than a {reference.outline.trace.precision} task allows, {context}: its relative error is {found.rms:.2g} and may be {bound.rms:.2g}. At index {position} it is {value}, where the reference has {wanted}.",
            )


def _unsteady(
    reference: Reference, variant: Variant, place: int, indices: Tensor, got: Tensor, right: Tensor, bound: Tolerance
) -> Tensor:
    """Which of these elements the reference itself moves as far when its inputs are shaken by rounding's worth.

    That excuses a near-tie in an argmax, or a value on the edge of a threshold, and nothing that is steady.
    """
    size = tolerance.RULES[reference.outline.trace.precision].jitter
    excused = torch.zeros_like(right, dtype=torch.bool)
    error = compare.errors(got, right, bound.scale)
    for attempt in range(APPEALS):
        with contextlib.suppress(Refusal):
            shaken = compare.at(
                tolerance.jittered(reference, variant, size * (1 + attempt // 4), attempt)[place], indices
            )
            moved = compare.errors(shaken, right, bound.scale)
            excused |= (shaken == got) | (moved.isfinite() & (error <= bound.each + 1.5 * moved))
        if bool(excused.all()):
            break
    return excused


def _poisoned(value: Tensor) -> bool:
    return set(value.reshape(1).cpu().view(torch.uint8).tolist()) in [{poison} for poison in POISONS]
