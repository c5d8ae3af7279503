"""How hard each task is, by how long its answers reasoned and how many of them passed."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Literal, NamedTuple

from kernelloop.data.config import CurateConfig
from kernelloop.data.records import Judged, Origin
from kernelloop.policy.generation import estimate_tokens
from kernelloop.sandbox import Status

EASY, HARD = 4000, 8500
"""ConCuR's bounds on the mean length of reasoning, in tokens."""
_BEST_WITNESS: tuple[Origin, ...] = ("model-written", "imported", "rule-generated")


class SampleFacts(NamedTuple):
    """What the ratings, the funnel and the plots need of a judged sample."""

    task_id: str
    origin: Origin
    turn: int
    tokens: int
    status: Status
    speedup: float | None
    finish: str
    shared_gpu: bool
    picked: bool = False
    """It was taken from a run for its verdict."""

    @classmethod
    def of(cls, row: Judged) -> "SampleFacts":
        tokens = estimate_tokens(row.reasoning) if row.reasoning_tokens is None else row.reasoning_tokens
        facts = row.task_id, row.origin, row.turn, tokens, row.status, row.speedup, row.finish, row.shared_gpu
        return cls(*facts, picked=row.earlier_status is not None)

    @property
    def telling(self) -> bool:
        """A first attempt whose verdict says something about it."""
        judged = self.status is Status.CORRECT or self.status.answers_fault
        return judged and self.turn == 0 and self.finish != "prompt_too_long" and not self.picked


class Rating(NamedTuple):
    """How hard one task is. The defaults stand for a task with no attempts."""

    samples: int = 0
    pass_rate: float | None = None
    reasoning_tokens: float | None = None
    difficulty: Literal["easy", "medium", "hard"] | None = None
    rated_by: Origin | None = None

    def suits(self, config: CurateConfig) -> bool:
        """A task without a rating passes no filter."""
        pairs = (self.pass_rate, config.rl_pass_rate), (self.reasoning_tokens, config.rl_reasoning_tokens)
        return all(not bounds or (value is not None and bounds[0] <= value <= bounds[1]) for value, bounds in pairs)


def rate(outcomes: Iterable[SampleFacts]) -> dict[str, Rating]:
    """From a teacher's attempts if there are any: imported answers were picked for being right."""
    by_task: dict[str, list[SampleFacts]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.telling:
            by_task[outcome.task_id].append(outcome)
    ratings = {}
    for name, attempts in by_task.items():
        origin = min((attempt.origin for attempt in attempts), key=_BEST_WITNESS.index)
        attempts = [attempt for attempt in attempts if attempt.origin == origin]
        tokens, passed = fmean(a.tokens for a in attempts), fmean(a.status is Status.CORRECT for a in attempts)
        level: Literal["easy", "medium", "hard"] = "easy" if tokens < EASY else "hard" if tokens > HARD else "medium"
        ratings[name] = Rating(len(attempts), passed, round(tokens, 1), level, origin)
    return ratings
