"""The search behind `write`: who proposes, its budget, when it ends, and what it says if nothing passed."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from pydantic import Field

from kernelloop.compiler import NoRule
from kernelloop.compiler.chains.writer import Writer
from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.policy import SHIPPED, Generator, Messages, ModelSpec, open_model
from kernelloop.policy.generation import SampleCount, Sampling, Temperature
from kernelloop.policy.prompt import prompt_for, style_of
from kernelloop.sandbox import Judge, Status
from kernelloop.sandbox.types import Device
from kernelloop.search import MemoryArchive, ModelProposer, WriterProposer, ranked, refine_best, search
from kernelloop.search.types import Candidate, Scored
from kernelloop.search.writer import BUDGET, MAX_BUDGET, declining, graphs_or_reasons
from kernelloop.tasks import Task

WRITER, CHAINS = "writer", "writer for chains"
Model = str | Path | ModelSpec | Generator


class Unsolved(UserError):
    """No answer passed. Commands exit 1 for it."""


class Budget(Sampling):
    """How much `write` may try. `samples` counts a model's replies in one round."""

    _same_prompt: ClassVar[bool] = False

    samples: SampleCount = 8
    temperature: Temperature = 0.7
    rounds: int = Field(default=3, ge=1, le=100)
    refine: int = Field(default=2, ge=0, le=1024)
    """How many of the best answers go back to the model in a later round."""
    seconds: float | None = Field(default=None, gt=0)
    """After this long, only a task or a fragment that has no correct answer gets a round, one from each author."""
    verdicts: int = Field(default=BUDGET, ge=1, le=MAX_BUDGET)
    """How many schedules the writer may try."""


class Authors(NamedTuple):
    """Who may answer: the rule-based writer, and models by name."""

    writer: bool
    models: Mapping[str, Generator]

    @classmethod
    def of(cls, model: Model | None, proposers: Sequence[Model] | None, device: Device | None = None) -> Self:
        """All that are named. If none is, the writer and the shipped model."""
        named = [proposers] if isinstance(proposers, str | Path) else list(proposers or ())
        named += [] if model is None else [model]
        if not named and proposers is not None:
            raise UserError(f"proposers is empty: name {WRITER}, {SHIPPED} or a model")
        models: dict[str, Generator] = {}
        for each in (each for each in named or [SHIPPED] if each != WRITER):
            name = str(each) if isinstance(each, str | Path) else each.model if isinstance(each, ModelSpec) else "model"
            models[f"{name} {len(models) + 1}" if name in models else name] = open_model(each, device)
        return cls(WRITER in named or not named, models)


class Search:
    """One task's candidates, from each author in turn. A model's later rounds follow up the best, whoever wrote it."""

    def __init__(self, task: Task, judge: Judge, budget: Budget, deadline: float | None = None) -> None:
        self._task, self._judge, self._budget = task, judge, budget
        self.deadline = deadline or time.monotonic() + (budget.seconds or math.inf)
        self._archive, self._failures = MemoryArchive(judge), list[str]()

    def ask(self, authors: Authors, tracer: Judge) -> None:
        """`tracer` is the judge that already knows the task."""
        if authors.writer and self._judge.settings.extra_shapes:
            self.ask_chain_writer()
        if authors.writer and not self._correct():
            self.ask_writer()
        for name, model in authors.models.items():
            if not (self._correct() and self._done()):
                self.ask_model(
                    name, model, prompt_for(self._task, tracer.trace(self._task), tracer, style=style_of(model))
                )

    def ask_writer(self) -> None:
        (graph,) = graphs_or_reasons([self._task], self._judge)
        writer = WriterProposer(
            {} if isinstance(graph, str) else {self._task: graph}, self._judge, self._budget.verdicts
        )
        if reason := graph if isinstance(graph, str) else writer.declined.get(self._task):
            say(f"The writer declines {self._task.name}: {reason}")
            self._failures.append(f"the writer declines it: {reason}")
            return
        search([writer], self._archive, writer.rounds, done=self._done)
        self._note("the writer's", "answers", writer.author)

    def ask_chain_writer(self) -> None:
        """The writer for chains knows fewer ops than the compiler, but its kernels read their sizes at run time."""
        (graph,) = graphs_or_reasons([self._task], self._judge)
        try:
            if isinstance(graph, str):
                raise NoRule(graph)
            with declining():
                writer = Writer(graph, self._task.source, library=self._judge.settings.policy != "strict")
                answers = [*map(writer.answer, writer.schedules()[: self._budget.verdicts if self._judge.gpu else 1])]
        except NoRule as error:
            self._failures.append(f"the writer has kernels only for exact sizes, since it is no simple chain: {error}")
            return
        self._archive.add([Candidate(self._task, CHAINS, number, 0, "", code) for number, code in enumerate(answers)])
        self._archive.judge()
        self._note("the writer's", "answers for any size", CHAINS)

    def ask_model(self, name: str, model: Generator, prompt: Messages) -> None:
        def own() -> list[Candidate]:
            return [each for each in self._archive.candidates if each.author == name]

        def too_long() -> bool:
            return all(each.reply and each.reply.finish == "prompt_too_long" for each in own())

        proposer = ModelProposer(model, name, {self._task: prompt}, self._budget, refine_best(self._budget.refine))
        search([proposer], self._archive, self._budget.rounds, done=lambda: too_long() or self._done())
        if too_long():
            tokens = max((each.reply.prompt_tokens for each in own() if each.reply), default=0)
            self._failures.append(f"the prompt's {tokens:,} tokens leave no room in the model's context")
        else:
            self._note("the model's", "replies", name)

    def answers(self) -> list[Scored]:
        """The correct ones, fastest first. Raises `Unsolved` if there is none."""
        if correct := self._correct():
            return correct
        verdicts = [verdict for _, verdict in ranked(self._archive.scored())]
        if verdicts and all(verdict.status is Status.JUDGE_ERROR for verdict in verdicts):
            raise UserError(f"the judge failed on every answer: {verdicts[0].message[:300]}")
        nearest = [f"the nearest was {verdict.status}: {verdict.message[:300]}" for verdict in verdicts[:1]]
        raise Unsolved("; ".join(self._failures + nearest))

    def _correct(self) -> list[Scored]:
        return [(candidate, verdict) for candidate, verdict in ranked(self._archive.scored()) if verdict.correct]

    def _done(self) -> bool:
        """Without times, no answer can be shown to be better than the first correct one."""
        return any(verdict.speedup is None for _, verdict in self._correct()) or time.monotonic() > self.deadline

    def _note(self, whose: str, what: str, author: str) -> None:
        verdicts = [verdict for candidate, verdict in self._archive.scored() if candidate.author == author]
        statuses = Counter(verdict.status for verdict in verdicts)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        best = max((verdict.speedup or 0 for verdict in verdicts), default=0)
        say(f"Of {whose} {what}: {counts}" + (f"; the best is {best:.2f}x" if best else ""))
        self._failures.append(f"none of {whose} {len(verdicts)} {what} passed the judge ({counts})")


def origin_of(candidate: Candidate) -> str:
    """`writer`, or the model's name."""
    return candidate.author if candidate.reply else WRITER
