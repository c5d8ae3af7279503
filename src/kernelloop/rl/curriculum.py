"""A curriculum: easy tasks first, and harder ones once the model passes those."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pydantic import Field

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.core.record import Record
from kernelloop.rewards.groups import Rollout
from kernelloop.tasks import Task
from kernelloop.training.launch import is_main_rank


class Curriculum(Record):
    """The settings of `sampler: curriculum`. `docs/recipes.md` explains each key."""

    levels: int = Field(default=4, ge=2, le=100)
    groups: tuple[str, ...] = ()
    pass_rate: float = Field(default=0.6, gt=0, le=1)
    window: int = Field(default=32, ge=1, le=100_000)
    review: float = Field(default=0.25, gt=0, lt=1)
    patience: int | None = Field(default=None, ge=1)

    def levels_of(self, tasks: Sequence[Task], operators: Sequence[int]) -> list[int]:
        """Each task's level, from 0 and with no gaps. Tasks of as many operators share one."""
        if self.groups:
            present = {task.group for task in tasks}
            if absent := [group for group in self.groups if group not in present]:
                known = ", ".join(sorted(present)[:40])
                raise UserError(f"curriculum.groups: no task is in the group {absent[0]!r}; they are in {known}")
            ranks = [(*self.groups, task.group).index(task.group) for task in tasks]
        else:
            ordered = sorted(operators)
            first = {count: place for place, count in reversed([*enumerate(ordered)])}
            ranks = [first[count] * self.levels // len(ordered) for count in operators]
        levels = {rank: level for level, rank in enumerate(sorted(set(ranks)))}
        return [levels[rank] for rank in ranks]


class CurriculumSampler:
    """Draws tasks, as indices, from the current level and those before it. All ranks hold the same state."""

    def __init__(self, config: Curriculum, levels: Sequence[int], seed: int) -> None:
        self.config, self.levels, self.seed = config, levels, seed
        self.state: dict[str, Any] = {"level": 0, "groups": 0, "recent": []}
        """The current level, how many groups it has had, and the pass rates of the latest."""

    def draw(self, count: int, step: int) -> list[int]:
        """Distinct tasks. If the open levels have too few, the next ones fill the batch."""
        rng, now, sizes = random.Random(f"{self.seed} {step}"), self.state["level"], Counter(self.levels)
        earlier = sum(sizes[level] for level in range(now))

        def priority(task: int) -> tuple[int, float]:
            level = self.levels[task]
            weight = self.config.review / earlier if level < now else (1 - self.config.review) / sizes[level]
            return min(0, now - level), math.log1p(-rng.random()) / weight

        return heapq.nlargest(count, range(len(self.levels)), key=priority)

    def update(self, task: int, group: Sequence[Rollout]) -> None:
        level, config = self.state["level"], self.config
        passes = [rollout.verdict.correct for rollout in group if rollout.reward is not None]
        if self.levels[task] != level or not passes:
            return
        groups, recent = self.state["groups"] + 1, [*self.state["recent"], fmean(passes)][-config.window :]
        self.state = {"level": level, "groups": groups, "recent": recent}
        passed = len(recent) == config.window and fmean(recent) >= config.pass_rate
        if (passed or groups >= (config.patience or math.inf)) and level < (last := max(self.levels)):
            self.state = {"level": level + 1, "groups": 0, "recent": []}
            if is_main_rank():
                say(f"Curriculum: on to level {level + 2} of {last + 1}, at a pass rate of {fmean(recent):.0%}")
