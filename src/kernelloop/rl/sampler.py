"""Choosing tasks on which the model's answers are likely to differ. A group of equal rewards teaches nothing."""

import heapq
import math
import random
from collections.abc import Sequence

from kernelloop.rewards.groups import Rollout, teaches

FLOOR = 0.05
"""No task is dropped: one that is too hard now may not stay so."""
MEMORY = 0.5
"""What remains of a running mean when a new group comes."""


class PassRateSampler:
    """Tasks are indices. All ranks hold the same state, and so draw the same tasks."""

    def __init__(self, tasks: int, group_size: int, seed: int) -> None:
        self.group_size, self.seed = group_size, seed
        self.state: list[list[float] | None] = [None] * tasks
        """For each task that has been tried: its running pass rate, and the running share of its groups that taught."""

    def weight(self, task: int) -> float:
        """The chance that a group holds both a pass and a failure; or more, if its passes have differed in speed."""
        if (seen := self.state[task]) is None:
            return 1.0
        rate, taught = seen
        return max(1 - rate**self.group_size - (1 - rate) ** self.group_size, taught, FLOOR)

    def draw(self, count: int, step: int) -> list[int]:
        """Distinct tasks, in proportion to their weights. The same state and step give the same ones."""
        rng = random.Random(f"{self.seed} {step}")
        return heapq.nlargest(count, range(len(self.state)), key=lambda t: math.log1p(-rng.random()) / self.weight(t))

    def update(self, task: int, group: Sequence[Rollout]) -> None:
        now = [sum(r.verdict.correct for r in group) / len(group), float(teaches(group))]
        self.state[task] = [
            MEMORY * old + (1 - MEMORY) * new for old, new in zip(self.state[task] or now, now, strict=True)
        ]
