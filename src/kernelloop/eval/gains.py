"""What one model gains over another. Pairing by task takes the tasks' own spread out of the interval."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from kernelloop.eval.metrics import split
from kernelloop.eval.types import Sample

RESAMPLES = 2000
FEWEST_TASKS = 10
"""A bootstrap over fewer would claim far too much."""


def gain(old: Sequence[Sample], new: Sequence[Sample]) -> dict[str, Any]:
    """The difference in pass@1, and the ratio of speedups over the tasks on which both have a timed answer."""
    before, after = (split(samples, lambda sample: sample.task) for samples in (old, new))
    passes = [_passed(after[task]) - _passed(before[task]) for task in after]
    logs = ((_log_speedups(before[task]), _log_speedups(after[task])) for task in after)
    ratios = [fmean(now) - fmean(was) for was, now in logs if was and now]
    interval = _interval(ratios)
    return {
        "correct": fmean(passes),
        "correct_interval": _interval(passes),
        "speedup": math.exp(fmean(ratios)) if ratios else None,
        "speedup_interval": interval and [math.exp(end) for end in interval],
        "timed_tasks": len(ratios),
    }


def _passed(samples: Sequence[Sample]) -> float:
    return fmean(sample.verdict.correct for sample in samples)


def _log_speedups(samples: Sequence[Sample]) -> list[float]:
    return [math.log(s.verdict.speedup) for s in samples if s.verdict.correct and s.verdict.speedup]


def _interval(values: Sequence[float]) -> list[float] | None:
    """The middle 95% of the mean, over seeded resamples of the tasks."""
    if len(values) < FEWEST_TASKS:
        return None
    rng, array = np.random.default_rng(0), np.array(values)
    means = [rng.choice(array, len(array)).mean() for _ in range(RESAMPLES)]
    return [float(end) for end in np.quantile(means, [0.025, 0.975])]
