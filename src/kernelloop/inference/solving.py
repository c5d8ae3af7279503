"""The search behind `write`: its budget, when it ends, and what it says if nothing passed."""

import math
import time
from collections import Counter
from typing import ClassVar

from pydantic import Field

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.policy import Generator, Messages
from kernelloop.policy.generation import SampleCount, Sampling, Temperature
from kernelloop.sandbox import Judge, Status
from kernelloop.search import MemoryArchive, ModelProposer, ranked, refine_best, search
from kernelloop.search.types import Scored
from kernelloop.tasks import Task


class Unsolved(UserError):
    """No answer passed. Commands exit 1 for it."""


class Budget(Sampling):
    """How much `write` may try. `samples` counts the replies of one round."""

    _same_prompt: ClassVar[bool] = False

    samples: SampleCount = 8
    temperature: Temperature = 0.7
    rounds: int = Field(default=3, ge=1, le=100)
    refine: int = Field(default=2, ge=0, le=1024)
    """How many of the best answers go back to the model in a later round."""
    seconds: float | None = Field(default=None, gt=0)
    """No round starts after this long."""


def solve(task: Task, prompt: Messages, model: Generator, judge: Judge, budget: Budget) -> list[Scored]:
    """The correct answers, fastest first. Raises `Unsolved` if there is none."""
    archive, deadline = MemoryArchive(judge), time.monotonic() + (budget.seconds or math.inf)

    def done() -> bool:
        if not (scored := list(archive.scored())):
            tokens = max((each.reply.prompt_tokens for each in archive.candidates if each.reply), default=0)
            raise Unsolved(f"the prompt's {tokens:,} tokens leave no room in the model's context")
        best = next((verdict for _, verdict in ranked(scored) if verdict.correct), None)
        say(f"So far: {_counts(scored)}" + (f"; the best is {best.speedup:.2f}x" if best and best.speedup else ""))
        untimed = best is not None and best.speedup is None  # Then no answer can be shown to be better.
        return untimed or time.monotonic() > deadline

    proposer = ModelProposer(model, "the model", {task: prompt}, budget, refine_best(budget.refine))
    search([proposer], archive, budget.rounds, done=done)
    answers = ranked(scored := list(archive.scored()))
    if correct := [(candidate, verdict) for candidate, verdict in answers if verdict.correct]:
        return correct
    verdicts = [verdict for _, verdict in answers]
    if verdicts and all(verdict.status is Status.JUDGE_ERROR for verdict in verdicts):
        raise UserError(f"the judge failed on every answer: {verdicts[0].message[:300]}")
    nearest = f"; the nearest was {verdicts[0].status}: {verdicts[0].message[:300]}" if verdicts else ""
    raise Unsolved(f"none of the model's {len(scored)} replies passed the judge ({_counts(scored)}){nearest}")


def _counts(scored: list[Scored]) -> str:
    statuses = Counter(verdict.status for _, verdict in scored)
    return ", ".join(f"{count} {status}" for status, count in statuses.most_common())
