"""Choosing tasks on which the model's answers are likely to differ. A group of equal rewards teaches nothing."""

import heapq
import math
import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Protocol

from kernelloop.rewards.groups import Rollout, teaches

FLOOR = 0.05
"""No task is dropped: one that is too hard now may not stay so."""
MEMORY = 0.5
"""What remains of a running mean when a new group comes."""


class TaskSampler(Protocol):
    """Chooses each batch's tasks from how the earlier ones went. `state` is JSON, and goes into each checkpoint."""

    state: Any

    def draw(self, count: int, step: int) -> list[int]: ...

    def update(self, task: int, group: Sequence[Rollout]) -> None: ...


class PassRateSampler:
    """Draws tasks, as indices, by their pass rates. All ranks hold the same state, and so draw alike."""

    def __init__(self, tasks: int, group_size: int, seed: int) -> None:
        self.group_size, self.seed = group_size, seed
        self.state: list[list[float] | None] = [None] * tasks
        """For each task that has been tried: its running pass rate, and the running share of its groups that taught."""

    def weights(self) -> list[float]:
        """For each task, the chance that a group holds both a pass and a failure; more if its passes differ in speed.

        One group of equal rewards says little, so no task falls below what tasks about as hard teach on average.
        """
        tried, n = [seen for seen in self.state if seen], self.group_size
        usual = [fmean([taught for rate, taught in tried if _band(rate) == band] or [0]) for band in range(3)]

        def weight(rate: float, taught: float) -> float:
            return max(1 - rate**n - (1 - rate) ** n, taught, usual[_band(rate)], FLOOR)

        return [weight(*seen) if seen else 1.0 for seen in self.state]

    def draw(self, count: int, step: int) -> list[int]:
        """Distinct tasks, in proportion to their weights. The same state and step give the same ones."""
        rng, weights = random.Random(f"{self.seed} {step}"), self.weights()
        return heapq.nlargest(count, range(len(self.state)), key=lambda t: math.log1p(-rng.random()) / weights[t])

    def update(self, task: int, group: Sequence[Rollout]) -> None:
        now = [sum(r.verdict.correct for r in group) / len(group), float(teaches(group))]
        self.state[task] = [
            MEMORY * old + (1 - MEMORY) * new for old, new in zip(self.state[task] or now, now, strict=True)
        ]


def _band(rate: float) -> int:
    return (rate >= 0.2) + (rate > 0.8)
