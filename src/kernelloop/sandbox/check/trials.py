"""The checks that every engine shares. What an answer should have given is computed only after it has run."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from kernelloop.sandbox.check import compare
from kernelloop.sandbox.check.admission import redrawn
from kernelloop.sandbox.check.reference import Reference, describe, making_room
from kernelloop.sandbox.check.verify import Verifier
from kernelloop.sandbox.engines.base import Engine, Outcome, Tensors
from kernelloop.sandbox.protocol.jobs import Variant
from kernelloop.sandbox.record.tensors import spec_of
from kernelloop.sandbox.types import Refusal, Status

Guard = Callable[[], AbstractContextManager[None]]


class Trials:
    def __init__(self, reference: Reference, engine: Engine, guard: Guard) -> None:
        """`guard` is held while the answer runs: it bounds the time, and makes any error the answer's."""
        self.reference, self.engine, self.guard = reference, engine, guard
        self._loaded: int | None = None

    def run(self) -> None:
        """Every variant, then every other configuration. Calls follow each other on the same weights, as a user's do.

        The well-behaved variants are drawn anew for each answer, so there is nothing to remember of them.
        """
        own, *others = self.reference.calibration.variants
        self._trial(own)
        self._trial(redrawn(own), " on a second call")
        for variant in others:
            self._trial(redrawn(variant) if variant.inputs == "signed" else variant)
        signed = sorted((variant for variant in others if variant.signed), key=lambda variant: variant.weights >= 0)
        searching = next(iter(signed), [own, *others][-1])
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
        unused = [inputs]
        del inputs
        expected = making_room(got, lambda: self._expected(variant, unused))
        try:
            Verifier(self.reference, variant, f"on {describe(variant)}{detail}").verify(got, expected)
        except Refusal as refusal:
            raise Refusal(refusal.status, f"{refusal.message} {self.engine.hint()}") from None

    def _expected(self, variant: Variant, unused: list[Tensors]) -> list[Tensor]:
        model = self.reference.model(variant.weights)
        return self.reference.call(model, unused.pop() if unused else self.reference.inputs(variant))

    def _check_layout(self, outcome: Outcome) -> None:
        wanted = self.reference.info.trace.outputs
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
