"""Admission: whether a task can tell right answers from lazy ones, and with which variants and tolerances."""

import math
import random
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from kernelloop.sandbox.check import tolerance
from kernelloop.sandbox.check.compare import identical, passes
from kernelloop.sandbox.check.reference import Reference, making_room, pattern_of, root_mean_square
from kernelloop.sandbox.protocol.jobs import Calibration, Tolerance, Variant
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.tensors import chunks, spec_of
from kernelloop.sandbox.types import Refusal, Status

CHEATS = ("zeros", "a constant", "the input itself", "another input's output")
KERNELBENCH_TRIALS = 5

_draws: random.Random = random.SystemRandom()


def secret() -> int:
    return _draws.getrandbits(60)


def draw_from(seed: str | None) -> None:
    """With a seed, the secrets that follow can be drawn again."""
    global _draws
    _draws = random.SystemRandom() if seed is None else random.Random(seed)


def redrawn(variant: Variant) -> Variant:
    return variant.model_copy(update={"seed": secret()})


def refuse(reason: str) -> Refusal:
    return Refusal(Status.BAD_TASK, reason)


def admit(reference: Reference) -> Calibration:
    own = Variant(seed=secret())
    _survey(reference, own)
    if reference.as_kernelbench:
        return _as_kernelbench(reference)
    first = _calibrated(reference, own, (), passing := set(CHEATS))
    if isinstance(first, str):
        raise refuse(first)
    variants, on_own = [first], [cheat for cheat in CHEATS if cheat in passing]
    for attempts in _candidates(reference, passing):
        results = (_calibrated(reference, attempt, first.tolerances, passing) for attempt in attempts)
        variants += (
            [usable] if (usable := next((result for result in results if isinstance(result, Variant)), None)) else []
        )
    if passing:
        raise refuse(
            f"{_listed(passing)} would pass every check: the output hardly depends on the inputs, or equals one"
        )
    note = f"only the variants tell {_listed(set(on_own))} from the right output" if on_own else ""
    variants.sort(key=lambda variant: (variant.weights < 0, variant.weights))
    return reference.calibration.model_copy(update={"variants": tuple(variants), "note": note})


def _listed(cheats: set[str]) -> str:
    *others, last = (cheat for cheat in CHEATS if cheat in cheats)
    return f"{', '.join(others)} or {last}" if others else last


def _survey(reference: Reference, own: Variant) -> None:
    """Learn what the inputs and weights hold and which inputs the reference changes, and see that it repeats itself."""
    kinds, model, inputs = reference.info.kinds, reference.model(0), reference.inputs(own)
    scalars = reference.scalars()
    learned: dict[str, object] = {
        "inputs": {name: pattern_of(tensor, may_be_mask=True) for name, tensor in inputs.items()},
        "weights": {
            name: pattern_of(tensor, kinds[name] == "buffer")
            for name, tensor in reference.weights(0).items()
            if kinds.get(name, "attribute") != "attribute"
        },
    }
    outputs = reference.call(model, inputs)
    found = [(spec.dtype, spec.shape) for spec in map(spec_of, outputs)]
    if found != [(spec.dtype, spec.shape) for spec in reference.info.trace.outputs]:
        raise refuse("the shapes or dtypes of the reference's outputs depend on its inputs' values")
    again = reference.inputs(own)
    mutated = tuple(name for name in inputs if not identical(inputs[name], again[name]))
    del inputs, again
    if not reference.as_kernelbench:
        if not all(map(math.isfinite, scales := [*map(_scale, outputs)])):
            raise refuse("the reference's output is not finite on the task's own inputs")
        start = time.monotonic()
        second = making_room(outputs, lambda: _call_again(reference, model, own))
        torch.get_device_module(reference.device).synchronize()
        learned["seconds"] = time.monotonic() - start
        for a, b, scale in zip(outputs, second, scales, strict=True):
            loose = tolerance.widest(scale, reference.info.trace.precision)
            if not passes(a, b, loose):
                raise refuse("the reference does not agree with itself: it is random, or keeps state between calls")
        del a, b, second
    del outputs
    reference.calibration = reference.calibration.model_copy(update=learned | {"mutated": mutated})
    reference.inputs(Variant(seed=secret()))
    if reference.scalars() != scalars:
        raise refuse("get_inputs() draws a Python value anew each time: only tensors may vary")


def _call_again(reference: Reference, model: nn.Module, variant: Variant) -> list[Tensor]:
    inputs = reference.inputs(variant)
    source.seed_all(secret())
    return reference.call(model, inputs)


def _candidates(reference: Reference, passing: set[str]) -> Iterator[list[Variant]]:
    """For each variant, the forms to try: with signs and perturbed weights, and failing that without.

    Rescaled weights come last, and only while a cheat is still in `passing`.
    """
    calibration = reference.calibration
    floats, weighted = (
        any(pattern.kind != "fixed" for pattern in patterns.values())
        for patterns in (calibration.inputs, calibration.weights)
    )
    if not floats:
        yield from ([Variant(seed=secret(), weights=number * weighted)] for number in (1, 1, 2))
        return
    for inputs, number in ("signed", 1), ("large", 1), ("small", 2), ("heavy", 2):
        yield [
            Variant.model_validate(
                {
                    "inputs": inputs if signed or inputs != "signed" else "own",
                    "signed": signed,
                    "seed": secret(),
                    "weights": weights,
                }
            )
            for weights in ([number, 0] if weighted else [0])
            for signed in (True, False)
        ]
    for inputs in ("signed", "large"):
        if passing and weighted:
            yield [Variant.model_validate({"inputs": inputs, "signed": True, "seed": secret(), "weights": -1})]


def _scale(tensor: Tensor) -> float:
    return root_mean_square(tensor) if tensor.is_floating_point() or tensor.is_complex() else 1.0


def _calibrated(reference: Reference, variant: Variant, own: tuple[Tolerance, ...], passing: set[str]) -> Variant | str:
    """The variant with its tolerances, or why it is of no use. Cheats that it catches are taken out of `passing`."""
    try:
        expected = reference.run(variant)
    except Refusal as refusal:
        if isinstance(refusal.__cause__, torch.AcceleratorError | torch.OutOfMemoryError):
            raise
        return refusal.message
    scales = [_scale(leaf) for leaf in expected]
    if not all(map(math.isfinite, scales)) or (own and not any(scales)):
        return "the reference's output is not finite on the task's own inputs"
    if variant.inputs == "small":  # Honest formulas such as exp(x) - 1 lose digits near 0.
        scales = [max(scale, bound.scale) for scale, bound in zip(scales, own, strict=True)]
    precision = reference.info.trace.precision
    others = making_room(expected, lambda: tolerance.rounded_otherwise(reference, variant))
    bounds = [tolerance.calibrate(*parts, precision) for parts in zip(expected, others, scales, strict=True)]
    tolerances = tuple(bound for bound in bounds if bound)
    del others
    if len(tolerances) < len(bounds):
        return (
            "the reference is ill-conditioned: rounding alone changes its output too much for a check to mean anything"
        )
    for cheat, outputs in _cheats(reference, variant, expected, set(passing)):
        if not outputs or not all(
            passes(got, leaf, bound) for got, leaf, bound in zip(outputs, expected, tolerances, strict=True)
        ):
            passing.discard(cheat)
        outputs.clear()
    return variant.model_copy(update={"tolerances": tolerances})


def _cheats(
    reference: Reference, variant: Variant, expected: list[Tensor], wanted: set[str]
) -> Iterator[tuple[str, list[Tensor]]]:
    zeros, constant, unchanged, another = CHEATS
    if zeros in wanted:
        yield zeros, [leaf.new_zeros(()).expand_as(leaf) for leaf in expected]
    if unchanged in wanted:
        inputs, count = reference.inputs(variant), len(reference.info.trace.outputs)
        alike = [[x for x in inputs.values() if x.shape == leaf.shape] for leaf in expected[:count]]
        nearest = [
            next((x for x in xs if torch.equal(next(chunks(x))[0], next(chunks(leaf))[0].to(x))), xs[0])
            for xs, leaf in zip(alike, expected, strict=False)
            if xs
        ]
        same = [*nearest, *(inputs[name] for name in reference.calibration.mutated)] if len(nearest) == count else []
        del inputs, alike, nearest
        yield unchanged, same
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


def _as_kernelbench(reference: Reference) -> Calibration:
    """Its checks admit every task that runs: |a - b| <= t + t|b|, on the task's own inputs and weights."""
    trace = reference.info.trace
    each = 1e-2 if trace.precision in ("float16", "bfloat16") else 1e-4
    bounds = (Tolerance(scale=1, each=each, rms=each),) * (len(trace.outputs) + len(reference.calibration.mutated))
    variants = tuple(Variant(seed=secret(), tolerances=bounds) for _ in range(KERNELBENCH_TRIALS))
    return reference.calibration.model_copy(update={"variants": variants})
