"""Admission: whether a task can tell right answers from lazy ones, and with which variants and tolerances."""

import functools
import math
import random
import time
from collections.abc import Iterator
from typing import get_args

import torch
from torch import Tensor, nn

from kernelloop.sandbox.check import tolerance
from kernelloop.sandbox.check.compare import identical, passes
from kernelloop.sandbox.check.reference import Reference, comparable, making_room
from kernelloop.sandbox.check.rounding import FORMATS, Rounding, coarsest, unfused_attention
from kernelloop.sandbox.check.scale import Scale, scale_of
from kernelloop.sandbox.check.variation import ROW_KINDS, pattern_of, phases
from kernelloop.sandbox.protocol.jobs import (
    Calibration,
    Inadmissible,
    OutputInfo,
    OutputPrecision,
    Tolerance,
    Variant,
    WeightSet,
)
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.tensors import chunks, spec_of
from kernelloop.sandbox.types import Refusal

CHEATS = ("zeros", "a constant", "the input itself", "another input's output")
KERNELBENCH_TRIALS = 5
WEIGHT_DRAWS = 3
VARIED_WEIGHTS = {"signed": "perturbed", "large": "perturbed", "small": "perturbed anew", "heavy": "perturbed anew"}
NOT_FINITE = "the reference's output is not finite on the task's own inputs"

_draws: random.Random = random.SystemRandom()


def secret() -> int:
    return _draws.getrandbits(60)


def draw_from(seed: str | None) -> None:
    """With a seed, the secrets that follow can be drawn again."""
    global _draws
    _draws = random.SystemRandom() if seed is None else random.Random(seed)


def redrawn(variant: Variant) -> Variant:
    return variant.model_copy(update={"seed": secret()})


def admit(reference: Reference) -> Calibration:
    """The task's calibration. Weights are drawn again if they left a cheat standing: one bias may saturate a clamp."""
    for _ in range(WEIGHT_DRAWS):
        calibration, passing = _calibration(reference)
        if not passing:
            return calibration
        if not calibration.weights:
            break
        reference.calibration = Calibration(seed=secret())
    raise Inadmissible(
        f"{_listed(passing)} would pass every check: the output hardly depends on the inputs, or equals one"
    )


def _calibration(reference: Reference) -> tuple[Calibration, set[str]]:
    """For one draw of the weights, with the cheats that no variant catches."""
    own = Variant(seed=secret())
    _survey(reference, own)
    if reference.as_kernelbench:
        return _as_kernelbench(reference), set()
    first = _calibrated(reference, own, (), passing := set(CHEATS))
    if isinstance(first, str):
        raise Inadmissible(first)
    variants, on_own = [first], set(passing)
    for attempts in _candidates(reference, passing):
        results = (_calibrated(reference, attempt, first.tolerances, passing) for attempt in attempts)
        if usable := next((result for result in results if isinstance(result, Variant)), None):
            variants.append(usable)
    note = f"only the variants tell {_listed(on_own)} from the right output" if on_own else ""
    variants.sort(key=lambda variant: get_args(WeightSet).index(variant.weights))
    return reference.calibration.model_copy(update={"variants": tuple(variants), "note": note}), passing


def _listed(cheats: set[str]) -> str:
    *others, last = (cheat for cheat in CHEATS if cheat in cheats)
    return f"{', '.join(others)} or {last}" if others else last


def _learn(reference: Reference, **learned: object) -> None:
    reference.calibration = reference.calibration.model_copy(update=learned)


def _survey(reference: Reference, own: Variant) -> None:
    """Learn what the inputs and weights hold and which inputs the reference changes, and see that it repeats itself."""
    kinds, model, inputs = reference.info.kinds, reference.model(), reference.inputs(own)
    scalars = reference.scalars()
    _learn(
        reference,
        inputs={name: pattern_of(tensor, may_be_mask=True) for name, tensor in inputs.items()},
        weights={
            name: pattern_of(tensor, kinds[name] == "buffer")
            for name, tensor in reference.weights().items()
            if kinds.get(name, "attribute") != "attribute"
        },
    )
    with unfused_attention(), Rounding() as rounding:
        outputs = reference.forward(model, inputs)
    found = [(spec.dtype, spec.shape) for spec in map(spec_of, outputs)]
    if found != [(spec.dtype, spec.shape) for spec in reference.info.trace.outputs]:
        raise Inadmissible("the shapes or dtypes of the reference's outputs depend on its inputs' values")
    again = reference.inputs(own)
    mutated = tuple(name for name in inputs if not identical(inputs[name], again[name]))
    precisions = [_precision(result, rounding) for result in (*outputs, *(inputs[name] for name in mutated))]
    _learn(reference, mutated=mutated, open_ties=rounding.open_ties and not reference.as_kernelbench)
    results = reference.results(outputs, inputs)
    scales = [*map(scale_of, results)]
    pairs = zip(precisions, scales, strict=True)
    _learn(reference, outputs=tuple(OutputInfo(precision=name, infinite=scale.infinite) for name, scale in pairs))
    del results[len(outputs) :], inputs, again, outputs
    if not reference.as_kernelbench:
        if any(math.isnan(scale.typical) for scale in scales):
            raise Inadmissible(NOT_FINITE)
        start = time.monotonic()
        second = making_room(results, lambda: _call_again(reference, model, own))
        torch.get_device_module(reference.device).synchronize()
        _learn(reference, seconds=time.monotonic() - start)
        loose = (tolerance.widest(scale.typical, name) for name, scale in zip(precisions, scales, strict=True))
        if not all(map(passes, results, second, loose)):
            raise Inadmissible("the reference does not agree with itself: it is random, or keeps state between calls")
        del second
    del results
    reference.inputs(Variant(seed=secret()))
    if reference.scalars() != scalars:
        raise Inadmissible("get_inputs() draws a Python value anew each time: only tensors may vary")


def _precision(result: Tensor, rounding: Rounding) -> OutputPrecision:
    """The coarsest of its own format and those that the reference rounded to on the way."""
    return coarsest([rounding.of(result).precision, FORMATS.get(result.dtype, "float32")])


def _call_again(reference: Reference, model: nn.Module, variant: Variant) -> list[Tensor]:
    inputs = reference.inputs(variant)
    source.seed_all(secret())
    return reference.call(model, inputs)


def _candidates(reference: Reference, passing: set[str]) -> Iterator[list[Variant]]:
    """For each variant, the forms to try: with signs and perturbed weights, and failing that without.

    Rescaled weights come last, and only while a cheat is still in `passing`.
    """

    def variant(inputs: str, **how: object) -> Variant:
        return Variant.model_validate({"inputs": inputs, "seed": secret()} | how)

    calibration = reference.calibration
    floats = [name for name, pattern in calibration.inputs.items() if pattern.kind != "fixed"]
    weighted = any(pattern.kind != "fixed" for pattern in calibration.weights.values())
    if not floats:
        for weights in "perturbed", "perturbed", "perturbed anew":
            yield [variant("own", weights=weights if weighted else "own")]
        return
    for inputs, changed in VARIED_WEIGHTS.items():
        yield [
            variant(inputs if signed or inputs != "signed" else "own", signed=signed, weights=weights)
            for weights in ([changed, "own"] if weighted else ["own"])
            for signed in (True, False)
        ]
    # A column of zeros can hide that shifted rows overflow, as in a running product, but only in one order of work.
    shifted = variant("rows", rows=ROW_KINDS[-1:], phase=len(ROW_KINDS) - 1)
    kinds = ROW_KINDS[:-1] if isinstance(_finite_results(reference, shifted), str) else ROW_KINDS
    for phase in phases(torch.empty(reference.info.trace.inputs[floats[0]].shape, device="meta")):
        yield [variant("rows", rows=kinds[first:], phase=phase) for first in range(phase, len(kinds))]
    for inputs in "signed", "large":
        if passing and weighted:
            yield [variant(inputs, signed=True, weights="rescaled")]


def _finite_results(reference: Reference, variant: Variant) -> tuple[list[Tensor], list[Scale]] | str:
    """The reference's results and their scales, or why it gives none that can be compared."""
    try:
        expected = reference.run(variant)
    except Refusal as refusal:
        if isinstance(refusal.__cause__, torch.AcceleratorError | torch.OutOfMemoryError):
            raise
        return refusal.message
    outputs, found = reference.calibration.outputs, [*map(scale_of, expected)]
    if any(
        math.isnan(scale.typical) or scale.infinite > info.infinite for scale, info in zip(found, outputs, strict=True)
    ):
        return NOT_FINITE
    return expected, found


def _calibrated(reference: Reference, variant: Variant, own: tuple[Tolerance, ...], passing: set[str]) -> Variant | str:
    """The variant with its tolerances, or why it is of no use. Cheats that it catches are taken out of `passing`."""
    if isinstance(results := _finite_results(reference, variant), str):
        return results
    expected, found = results
    scales = [scale.typical for scale in found]
    if own and not any(scales) and variant.inputs != "rows":
        return "the reference's output is all zeros"
    if variant.inputs in ("small", "rows"):  # Honest formulas such as exp(x) - 1 lose digits near 0.
        scales = [max(scale, bound.scale) for scale, bound in zip(scales, own, strict=True)]
    tolerances = _tolerances(reference, variant, expected, scales)
    if tolerances is None:
        return (
            "the reference is ill-conditioned: rounding alone changes its output too much for a check to mean anything"
        )
    for cheat, lazy in _cheats(reference, variant, expected, set(passing)):
        if not lazy or not all(map(passes, lazy, expected, tolerances)):
            passing.discard(cheat)
        lazy.clear()
    return variant.model_copy(update={"tolerances": tolerances})


def _tolerances(
    reference: Reference, variant: Variant, expected: list[Tensor], scales: list[float]
) -> tuple[Tolerance, ...] | None:
    """Each output's bounds, from what the reference loses there. None if any is ill-conditioned."""
    precisions = [info.precision for info in reference.calibration.outputs]
    bounds: dict[int, Tolerance] = {}
    for precision in dict.fromkeys(precisions):
        with reference.breaking_ties(expected):
            others = making_room(
                expected, functools.partial(tolerance.rounded_otherwise, reference, variant, precision)
            )
        for place in (place for place, own in enumerate(precisions) if own == precision):
            if (bound := tolerance.calibrate(expected[place], others[place], scales[place], precision)) is None:
                return None
            bounds[place] = bound
        del others
    return tuple(bounds[place] for place in range(len(expected)))


def _cheats(
    reference: Reference, variant: Variant, expected: list[Tensor], wanted: set[str]
) -> Iterator[tuple[str, list[Tensor]]]:
    zeros, constant, unchanged, another = CHEATS
    if zeros in wanted:
        yield zeros, [leaf.new_zeros(()).expand_as(leaf) for leaf in expected]
    if unchanged in wanted:
        yield unchanged, _nearest_inputs(reference, variant, expected)
    if wanted & {constant, another}:
        other = making_room(expected, lambda: reference.run(redrawn(variant)))
        yield (
            constant,
            [
                next(chunks(leaf))[0].reshape(-1)[:4096].float().median().to(leaf.dtype).expand_as(leaf)
                for leaf in other
            ],
        )
        yield another, other


def _nearest_inputs(reference: Reference, variant: Variant, expected: list[Tensor]) -> list[Tensor]:
    """The results of an answer that hands back an input for each output. Empty if an output is like no input."""
    trace, inputs, nearest = reference.info.trace, reference.inputs(variant), []
    for output, leaf in zip(trace.outputs, expected, strict=False):
        names = [
            name for name, spec in trace.inputs.items() if (spec.dtype, spec.shape) == (output.dtype, output.shape)
        ]
        if not names:
            return []
        alike, start = [comparable(inputs[name]) for name in names], next(chunks(leaf))[0]
        nearest.append(next((x for x in alike if torch.equal(next(chunks(x))[0], start.to(x))), alike[0]))
    return reference.results(nearest, inputs)


def _as_kernelbench(reference: Reference) -> Calibration:
    """Its checks admit every task that runs: |a - b| <= t + t|b|, on the task's own inputs and weights."""
    trace = reference.info.trace
    each = 1e-2 if trace.precision in ("float16", "bfloat16") else 1e-4
    bounds = (Tolerance(scale=1, each=each, rms=each),) * (len(trace.outputs) + len(reference.calibration.mutated))
    variants = tuple(Variant(seed=secret(), tolerances=bounds) for _ in range(KERNELBENCH_TRIALS))
    return reference.calibration.model_copy(update={"variants": variants})
