"""Samples answers, judges them, and sends the best back to the model with what the judge found."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import Field

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say, track
from kernelloop.core.record import Record
from kernelloop.policy import Completion, Generator, Messages, Sampling, exchange, extract, feedback
from kernelloop.policy.remote import Unanswered
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.tasks import Task


class Unsolved(UserError):
    """No answer passed. Commands exit 1 for it."""


class Budget(Record):
    samples: int = Field(default=8, ge=1, le=1024)
    """Replies a round."""
    rounds: int = Field(default=3, ge=1, le=100)
    refine: int = Field(default=2, ge=0, le=1024)
    """How many of the best answers go back to the model in a later round."""
    seconds: float | None = Field(default=None, gt=0)
    """No round starts after this long."""
    temperature: float = Field(default=0.7, ge=0, le=10)
    max_new_tokens: int = Field(default=8192, ge=1, le=1_000_000)
    seed: int = 0


class Candidate(NamedTuple):
    code: str
    verdict: Verdict


def search(task: Task, prompt: Messages, model: Generator, judge: Judge, budget: Budget) -> list[Candidate]:
    """The correct answers, fastest first. Raises `Unsolved` if there is none."""
    verdicts: dict[str, Verdict] = {}
    statuses, start = Counter[str](), time.monotonic()
    for number in range(budget.rounds):
        prompts = _prompts(prompt, _ranked(verdicts)[: budget.refine], budget.samples, number)
        replies = _replies(model, prompts, budget, f"Round {number + 1}")
        if not number and all(reply.finish == "prompt_too_long" for reply in replies):
            raise Unsolved(f"the prompt's {replies[0].prompt_tokens:,} tokens leave no room in the model's context")
        codes = [extract(r.text, thinking=r.thinking).code for r in replies if r.finish != "prompt_too_long"]
        new = [code for code in dict.fromkeys(codes) if code and code not in verdicts]
        verdicts |= zip(new, judge.judge_many((task, code) for code in new), strict=True)
        statuses.update(verdicts[code].status.value if code else "no_code" for code in codes)
        best = next((verdict for _, verdict in _ranked(verdicts) if verdict.correct), None)
        say(f"So far: {_counts(statuses)}" + (f"; the best is {best.speedup:.2f}x" if best and best.speedup else ""))
        untimed = best is not None and best.speedup is None  # Then no answer can be shown to be better.
        if untimed or time.monotonic() - start > (budget.seconds or float("inf")):
            break
    ranked = _ranked(verdicts)
    if correct := [candidate for candidate in ranked if candidate.verdict.correct]:
        return correct
    nearest = f"; the nearest was {ranked[0].verdict.status}: {ranked[0].verdict.message[:300]}" if ranked else ""
    if ranked and all(verdict.status is Status.JUDGE_ERROR for _, verdict in ranked):
        raise UserError(f"the judge failed on every answer: {ranked[0].verdict.message[:300]}")
    raise Unsolved(f"none of the model's {statuses.total()} replies passed the judge ({_counts(statuses)}){nearest}")


def _prompts(prompt: Messages, best: list[Candidate], samples: int, number: int) -> dict[str, Messages]:
    """Half of a later round starts afresh: a small model may not follow feedback, nor have the context for it."""
    follow = [prompt + exchange(code, feedback(verdict)) for code, verdict in best]
    chosen = (follow[n // 2 % len(follow)] if follow and n % 2 == 0 else prompt for n in range(samples))
    return {f"{number} {n}": messages for n, messages in enumerate(chosen)}


def _replies(model: Generator, prompts: dict[str, Messages], budget: Budget, title: str) -> list[Completion]:
    sampling = Sampling(**budget.model_dump(include={"temperature", "max_new_tokens", "seed"}))
    found: dict[str, Completion] = {}
    arrivals: Iterable[tuple[str, Completion]] = (x for b in model.generate(prompts, sampling) for x in b.items())
    try:
        for key, reply in track(arrivals, title, len(prompts)):
            found[key] = reply
    except Unanswered as error:
        if not found:
            raise
        say(f"warning: {error}")
    return [found[key] for key in prompts if key in found]


def _ranked(verdicts: dict[str, Verdict]) -> list[Candidate]:
    return sorted(map(Candidate._make, verdicts.items()), key=lambda candidate: candidate.verdict.rank)


def _counts(statuses: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in statuses.most_common())
