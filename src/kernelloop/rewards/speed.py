"""The reward: nothing short of correct earns, and faster earns more."""

import math

from pydantic import Field

from kernelloop.sandbox.types import Record, Status, Verdict

BASE = 1.0


class RewardConfig(Record):
    speed_weight: float = Field(default=0.9, ge=0, lt=1)
    """What the capped speedup adds. Under 1, so that the slowest correct answer still beats a wrong one."""
    max_speedup: float = Field(default=8.0, gt=1, le=1e6)
    step: float = Field(default=0.1, ge=0.001, le=1)
    """Speedups are rounded to powers of 1 + step, so that most timing noise changes nothing."""
    max_unscored: float = Field(default=0.2, ge=0, le=1)
    """Training stops when a larger share of the recent answers has no reward."""
    batch_seconds: float = Field(default=1500.0, gt=0, le=86_400)
    """Training stops when the judge needs longer for a batch. Other ranks would give up after 1,800 s."""


DEFAULT = RewardConfig()


def reward(verdict: Verdict, config: RewardConfig = DEFAULT) -> float | None:
    """0 unless correct; else 1 + speed_weight * log(speedup) / log(max_speedup), rounded and capped both ways.

    None leaves an answer out of its group, which beats being wrong, so it is only for what no answer can cause.
    """
    if verdict.status in (Status.BAD_TASK, Status.JUDGE_ERROR):
        return None
    if not verdict.correct:
        return 0.0
    speedup = trusted_speedup(verdict)
    if speedup is None:
        return BASE
    width = math.log1p(config.step)
    gain = round(math.log(speedup) / width) * width / math.log(config.max_speedup)
    return BASE + config.speed_weight * max(-1.0, min(1.0, gain))


def trusted_speedup(verdict: Verdict) -> float | None:
    """The speedup of a correct answer, unless it was not timed or its time cannot be true."""
    if not verdict.correct or verdict.speedup is None or verdict.below_floor:
        return None
    return verdict.speedup if 0 < verdict.speedup < math.inf else None
