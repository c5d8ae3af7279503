"""The checks that every engine shares. What an answer should have given is computed only after it has run."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from kernelloop.sandbox.check import compare, fused, tolerance
from kernelloop.sandbox.check.admission import redrawn, secret
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.variation import describe
from kernelloop.sandbox.check.verify import verify
from kernelloop.sandbox.engines.base import Engine, Outcome, Tensors
from kernelloop.sandbox.engines.replay import Replay
from kernelloop.sandbox.protocol.jobs import Variant, WeightSet
from kernelloop.sandbox.protocol.products import Product, first_narrow
from kernelloop.sandbox.record.tape import storage_key
from kernelloop.sandbox.record.tensors import spec_of
from kernelloop.sandbox.types import Refusal, Status

Guard = Callable[[], AbstractContextManager[None]]


SPLIT_GAIN = 5
"""A split product must be this many times more accurate than one with float16 operands."""


class Trials:
    """Runs one answer on each of the task's variants."""

    def __init__(self, reference: Reference, engine: Engine, guard: Guard, narrow_products: bool = False) -> None:
        """`guard` is held while the answer runs: it bounds the time, and makes any error the answer's."""
        self.reference, self.engine, self.guard = reference, engine, guard
        self._narrow_products = narrow_products or reference.as_kernelbench
        self._loaded: WeightSet | None = None

    def run(self) -> None:
        """Every variant, then every other configuration. Calls follow each other on the same weights, as a user's do.

        The well-behaved variants are drawn anew for each answer, so there is nothing to remember of them.
        """
        own, *others = self.reference.calibration.variants
        signed = sorted((variant for variant in others if variant.signed), key=lambda v: v.weights != "rescaled")
        searching = next(iter(signed), [own, *others][-1])
        with self._naming_strides():
            self._trial(redrawn(own))
        self._trial(own, " on a second call")
        narrow = None if self._narrow_products else first_narrow(self.engine.products(), self.reference.info.trace)
        if narrow:
            self._check_split(narrow, searching)
        for variant in others:
            self._trial(redrawn(variant) if variant.inputs == "signed" else variant)
        for number, label in enumerate(self.engine.alternatives()):
            self.engine.choose(number)
            self._trial(searching, f" with the autotune configuration {label}")
            if narrow:
                self._check_split(narrow, searching)
        self.engine.choose(None)
        self.engine.finish()

    @contextlib.contextmanager
    def _naming_strides(self) -> Iterator[None]:
        """The prompt shows only shapes, so say when an input is not laid out as an answer might assume."""
        try:
            yield
        except Refusal as refusal:
            if refusal.status is Status.WRONG:
                for name, spec in self.reference.info.trace.inputs.items():
                    if not torch.empty_strided(spec.shape, spec.stride, device="meta").is_contiguous():
                        refusal.message += f" Input {name} is not contiguous: its strides are {list(spec.stride)}."
            raise

    def load(self, weights: WeightSet) -> None:
        values = self.reference.weights(weights)
        with self.guard():
            self.engine.load(values)
        self._loaded = weights

    def _check_split(self, product: Product, variant: Variant) -> None:
        """Refuse a narrow product, unless the results show that it is one term of a split that keeps the accuracy.

        The tolerance cannot tell, since float16 has as many bits of mantissa as TF32.
        """
        precisions = [info.precision for info in self.reference.calibration.outputs]
        if self.reference.info.trace.precision == "float32":  # Its bounds allow no TF32, so they do tell.
            return
        self.load(variant.weights)
        inputs = self.reference.inputs(variant)
        with self.guard(), tolerance.tf32(False):
            outcome = self.engine.run(inputs)
        got, expected = self.reference.results(*outcome), self.reference.run(variant)
        in_half = tolerance.with_operands(self.reference, variant, tolerance.rounded_to_half)
        accurate = []
        for place in (place for place, precision in enumerate(precisions) if precision == "tf32"):
            loose = tolerance.widest(variant.tolerances[place].scale, "tf32")
            ours, theirs = (compare.difference(side[place], expected[place], loose) for side in (got, in_half))
            if expected[place].is_floating_point():
                accurate.append(ours.beyond <= theirs.beyond and SPLIT_GAIN * ours.rms < theirs.rms)
        if not accurate or not all(accurate):
            precision = self.reference.info.trace.precision.replace("tf32", "float32")
            raise Refusal(
                Status.WRONG,
                f"line {product.line}: {product.name} multiplies {product.dtype} operands, which is narrower than "
                f"this {precision} task. Keep them in {precision}, or split each into parts that keep the accuracy",
            )

    def _trial(self, variant: Variant, detail: str = "") -> None:
        if self._loaded != variant.weights:
            self.load(variant.weights)
        inputs, key = self.reference.inputs(variant), secret()
        before = fused.fingerprints(inputs.values(), key) if self._may_reuse(inputs) else None
        with self.guard():
            outcome = self.engine.run(inputs)
        self._check_layout(outcome)
        unused = [self._intact_inputs(variant, outcome, before, key)]
        got = self.reference.results(*outcome)
        del outcome, inputs
        context = f"on {describe(variant)}{detail}"
        try:
            verify(self.reference, variant, context, got, lambda: self._expected(variant, unused))
        except Refusal as refusal:
            if refusal.status is not Status.WRONG:
                raise
            raise Refusal(Status.WRONG, f"{refusal.message} {self.engine.hint()}".strip()) from None

    def _may_reuse(self, inputs: Tensors) -> bool:
        """Whether the reference can take the very inputs that the answer had, which saves drawing gigabytes again.

        A live answer could go on writing to them.
        """
        held_apart = isinstance(self.engine, Replay) and not self.reference.calibration.mutated
        return held_apart and bool(inputs) and all(map(fused.takes, inputs.values()))

    def _intact_inputs(self, variant: Variant, outcome: Outcome, before: Tensor | None, key: int) -> Tensors:
        """Inputs for the reference. Refuse an answer that changed any which the reference leaves alone."""
        if before is not None:
            left = {name: outcome.inputs[name] for name in self.reference.info.trace.inputs}
            apart = {*map(storage_key, left.values())}.isdisjoint(map(storage_key, outcome.outputs))
            if apart and torch.equal(before, fused.fingerprints(left.values(), key)):
                return left
        inputs = self.reference.inputs(variant)
        for name in inputs.keys() - set(self.reference.calibration.mutated):
            if not compare.identical(outcome.inputs[name], inputs[name]):
                raise Refusal(
                    Status.WRONG, f"the answer changed its input {name}, which the reference leaves untouched"
                )
        return inputs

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
