"""Scores. Every task weighs the same, and none ever leaves a denominator."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, geometric_mean

from kernelloop.core.record import Record
from kernelloop.eval.types import Sample
from kernelloop.sandbox import Status

USUAL_K = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256, 512)
USUAL_P = (0, 0.5, 0.8, 1, 1.2, 1.5, 2, 3)

GAPS = {
    "missing": "had no answer",
    "prompt_too_long": "did not fit the model's context",
    "bad_task": "were refused by the judge",
    "unchecked": "had answers that this machine cannot run",
    "judge_error": "met an error of the judge",
}
"""Why tasks counted as failed although no answer was found at fault, each as it reads after "3 tasks"."""


class Score(Record):
    """One model's results on some tasks. `docs/evaluation.md` defines each field."""

    tasks: int
    samples: int
    correct: float
    correct_interval: tuple[float, float]
    pass_at: dict[str, float]
    fast: dict[str, float] | None
    speedup: float | None
    statuses: dict[str, int]
    cut_off: int
    gaps: dict[str, list[str]]


def score(samples: Sequence[Sample], *, timed: bool) -> Score:
    """`timed` says whether the judge had a GPU."""
    tasks = list(split(samples, lambda sample: sample.task).values())
    counts = [(len(task), sum(sample.verdict.correct for sample in task)) for task in tasks]
    # A task with no answer fails at any k. The others bound k, since pass@k has no unbiased estimate from fewer.
    fewest = min((len(task) for task in tasks if gap(task[0]) != "missing"), default=1)
    pass_at = {
        str(k): fmean(pass_at_k(n, c, k) if c else 0.0 for n, c in counts)
        for k in sorted({fewest, *(k for k in USUAL_K if k < fewest)})
    }
    speedups = [s.verdict.speedup for s in samples if s.verdict.correct and s.verdict.speedup]
    statuses = Counter(sample.verdict.status for sample in samples)
    gaps = split(samples, gap)
    return Score(
        tasks=len(tasks),
        samples=len(samples),
        correct=pass_at["1"],
        correct_interval=wilson(pass_at["1"], len(tasks)),
        pass_at=pass_at,
        fast={f"{p:g}": fast_p(tasks, p) for p in USUAL_P} if timed else None,
        speedup=geometric_mean(speedups) if speedups else None,
        statuses={status.value: statuses[status] for status in Status if statuses[status]},
        cut_off=sum(sample.reply is not None and sample.reply.finish == "length" for sample in samples),
        gaps={why: list(dict.fromkeys(sample.task for sample in gaps[why])) for why in GAPS if why in gaps},
    )


def pass_at_k(n: int, c: int, k: int) -> float:
    """The chance that k samples, drawn without replacement from n of which c are correct, hold a correct one."""
    if not (0 <= c <= n and 1 <= k <= n):
        raise ValueError(f"pass@{k} is not defined for {c} correct of {n} samples")
    return (math.comb(n, k) - math.comb(n - c, k)) / math.comb(n, k)


def fast_p(tasks: Iterable[Sequence[Sample]], p: float) -> float:
    """The chance that one sample of a task is correct and more than p times as fast as the baseline."""
    return fmean(
        sum(s.verdict.correct and (p == 0 or (s.verdict.speedup or 0) > p) for s in task) / len(task) for task in tasks
    )


def looped_share(tasks: Sequence[Sequence[Sample]]) -> float | None:
    """The chance that one sample of a task is looped. None if the test could say nothing of any."""
    if all(sample.looped is None for task in tasks for sample in task):
        return None
    return fmean(fmean(bool(sample.looped) for sample in task) for task in tasks)


def wilson(share: float, n: int, z: float = 1.959964) -> tuple[float, float]:
    """Wilson's 95% interval. With n as the number of tasks, it errs on the wide side for several samples a task."""
    centre = share + z * z / (2 * n)
    margin = z * math.sqrt(share * (1 - share) / n + z * z / (4 * n * n))
    low, high = (centre - margin) / (1 + z * z / n), (centre + margin) / (1 + z * z / n)
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def gap(sample: Sample) -> str:
    """The key in `GAPS` that a sample falls under, or ""."""
    if sample.verdict.status.value in GAPS:
        return sample.verdict.status.value
    if sample.answer is None:
        return "missing" if sample.reply is None else "prompt_too_long"
    return ""


def split(samples: Iterable[Sample], key: Callable[[Sample], str]) -> dict[str, list[Sample]]:
    parts = defaultdict(list)
    for sample in samples:
        parts[key(sample)].append(sample)
    return dict(parts)
