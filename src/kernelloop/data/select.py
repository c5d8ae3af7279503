"""Which judged samples are worth training on."""

import random
from collections.abc import Sequence

from kernelloop.data.config import Rule
from kernelloop.data.records import Judged
from kernelloop.sandbox import Status

HIGH_SPEEDUP = 5.0
MIN_NOISE = 0.02


def select(samples: Sequence[Judged], rule: Rule, *, single_operator: bool = False, seed: int = 0) -> list[Judged]:
    """What `rule` keeps of one task's samples. Without times, `concur` and `fastest` keep the shortest correct one."""
    correct = [sample for sample in samples if sample.status is Status.CORRECT]
    if not correct or rule == "all":
        return correct
    if rule == "random":
        return [random.Random(f"{seed} {correct[0].task_id}").choice(correct)]
    timed = [sample for sample in correct if sample.speedup]
    if rule == "shortest" or not timed:
        return [min(correct, key=lambda sample: (_length(sample), -_speed(sample)))]

    top = max(timed, key=_speed)
    best = min((sample for sample in timed if _ties(sample, top)), key=_length)
    if rule == "fastest":
        return [best]
    # ConCuR: the shortest reasoning led to the fastest kernel, or the speedup is high, or the task is one operator.
    rivals = [sample for sample in samples if sample.status.answers_fault] + timed
    keep_best = single_operator or _length(best) <= min(map(_length, rivals))
    return [sample for sample in timed if (keep_best and sample is best) or _speed(sample) > HIGH_SPEEDUP]


def _length(sample: Judged) -> int:
    return len(sample.reasoning.split())


def _speed(sample: Judged) -> float:
    return sample.speedup or 0.0


def _ties(sample: Judged, top: Judged) -> bool:
    noise = max(MIN_NOISE, sample.spread or 0.0, top.spread or 0.0)
    return _speed(sample) * (1 + noise) >= _speed(top)
