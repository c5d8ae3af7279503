"""Timing the answer."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernelloop.graph.trace import Trace
from kernelloop.sandbox.check import compare, trials
from kernelloop.sandbox.check.admission import redrawn
from kernelloop.sandbox.check.gpu_lock import GpuLock
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.verify import Verifier, verify
from kernelloop.sandbox.engines import clock
from kernelloop.sandbox.protocol.jobs import Measurement, Target, Variant
from kernelloop.sandbox.record.tensors import spec_bytes

MOST_CALLS, FEWEST_CALLS, ENOUGH_MS = 9, 3, 20
KERNELBENCH_CALLS = 100
SAMPLE = 1 << 16
KEPT_WHOLE = 32 << 20
PROFILED_STEPS = 8
TIMED = "in a timed call on new values"


def repeat(call: Callable[[], float], as_kernelbench: bool) -> list[float]:
    """An odd number of times, so that the median is one of them. The first call only warms up."""
    call()
    times = [call()]
    if as_kernelbench:
        return times + [call() for _ in range(min(KERNELBENCH_CALLS, max(FEWEST_CALLS, int(1000 / times[0]))) - 1)]
    while len(times) < FEWEST_CALLS or (len(times) < MOST_CALLS and sum(times) < ENOUGH_MS):
        times += [call(), call()]
    return times


def typical(times: list[float], as_kernelbench: bool) -> float:
    return statistics.fmean(times) if as_kernelbench else statistics.median(times)


class TimedResult(NamedTuple):
    """What one timed call gave: all its results, or with `picks`, their elements at those flat indices."""

    milliseconds: float
    variant: Variant
    results: list[Tensor]
    picks: list[Tensor] | None


def time_answer(checks: trials.Trials, gpu_lock: GpuLock, target: Target, profile: bool = False) -> Measurement:
    """Each call gets new values. The one whose time is reported, and the fastest, are checked.

    Large results are checked only at secret places, since they cannot all be kept.
    """
    reference, own = checks.reference, checks.reference.calibration.variants[0]
    trace = reference.info.trace
    clock.trim_memory()
    checks.load(own.weights)
    inputs = reference.inputs(own)
    with checks.guard():
        timer = [checks.engine.timer(inputs)]
    calls: list[TimedResult] = []

    def call() -> float:
        variant = redrawn(own)
        fresh = reference.inputs(variant)
        with checks.guard():
            elapsed, outcome = timer[0](fresh)
            results = reference.results(*outcome)
            small = sum(result.nbytes for result in results) <= KEPT_WHOLE and not reference.as_kernelbench
            picks = None if small else [*map(_pick, results)]
            kept = map(compare.at, results, picks) if picks else map(torch.clone, results)
            calls.append(TimedResult(elapsed, variant, [*kept], picks))
        if picks and reference.calibration.open_ties:  # A sample does not show how the answer broke them.
            _verify(reference, TimedResult(elapsed, variant, results, None))
        return elapsed

    floor = traffic_floor(trace, target)
    with gpu_lock.alone():
        times = repeat(call, reference.as_kernelbench)
        if statistics.median(times) < floor:
            times = repeat(call, reference.as_kernelbench)
        with checks.guard():
            share = checks.engine.kernel_share()
            steps = checks.engine.profile() if profile else []
    timer.clear()  # Its buffers make room for the reference.
    checks.engine.close()
    clock.trim_memory()
    ranked = sorted(calls[-len(times) :], key=lambda timed: timed.milliseconds)
    for timed in ranked[len(ranked) // 2], ranked[0]:
        _verify(reference, timed)
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Measurement(
        launches=checks.engine.launches,
        time_ms=typical(times, reference.as_kernelbench),
        spread=(high - low) / median,
        kernel_share=share,
        below_floor=median < floor,
        profile=tuple(sorted(steps, key=lambda step: -step.time_ms)[:PROFILED_STEPS]),
    )


def _verify(reference: Reference, timed: TimedResult) -> None:
    if timed.picks is None:
        verify(reference, timed.variant, TIMED, timed.results, lambda: reference.run(timed.variant))
    elif not reference.calibration.open_ties:
        expected = [*map(compare.at, reference.run(timed.variant), timed.picks)]
        Verifier(reference, timed.variant, TIMED, timed.picks).verify(timed.results, expected)


def _pick(result: Tensor) -> Tensor:
    size = result.numel()
    return (
        torch.randint(size, (SAMPLE,), device=result.device)
        if size > SAMPLE
        else torch.arange(size, device=result.device)
    )


def traffic_floor(trace: Trace, target: Target) -> float:
    """Milliseconds to read each input and write each output once, less what may still sit in L2 at the end."""
    size = sum(spec_bytes(spec) for spec in (*trace.inputs.values(), *trace.outputs))
    return 1000 * (size - target.l2_size) / target.bandwidth
