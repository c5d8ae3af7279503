"""The search behind `write`: who proposes, its budget, when it ends, and what it says if nothing passed."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from pydantic import Field

from kernelloop.compiler import NoRule
from kernelloop.compiler.chains.writer import Writer
from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.progress import say
from kernelloop.policy import SHIPPED, Completion, Generator, Messages, ModelSpec, open_model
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
    whole: bool = True
    """Whether a model is asked for the whole of a task that has several fragments. The writer always is."""
    first_correct: bool = False
    """The first round with a correct answer is a task's or a fragment's last, as it always is without a GPU."""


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
    """Some tasks' candidates, from each author in turn. A model's later rounds follow up the best, whoever wrote it.

    A model is asked about all of the tasks at once, since a batch of replies takes a GPU little longer than one does.
    """

    def __init__(self, tasks: Sequence[Task], judge: Judge, budget: Budget, deadline: float | None = None) -> None:
        self._tasks, self._judge, self._budget = tasks, judge, budget
        self.deadline = deadline or time.monotonic() + (budget.seconds or math.inf)
        self._archive, self._failures = MemoryArchive(judge), defaultdict[Task, list[str]](list)

    def ask(self, authors: Authors, tracer: Judge) -> None:
        """`tracer` is the judge that already knows the tasks."""
        for task in self._tasks if authors.writer else ():
            if self._judge.settings.extra_shapes:
                self.ask_chain_writer(task)
            if not self._correct(task):
                self.ask_writer(task)
        for name, model in authors.models.items():
            if waiting := [task for task in self._tasks if not (self._correct(task) and self._done(task))]:
                style = style_of(model)
                prompts = {task: prompt_for(task, tracer.trace(task), tracer, style=style) for task in waiting}
                self.ask_model(name, model, prompts)

    def ask_writer(self, task: Task) -> None:
        (graph,) = graphs_or_reasons([task], self._judge)
        writer = WriterProposer({} if isinstance(graph, str) else {task: graph}, self._judge, self._budget.verdicts)
        if reason := graph if isinstance(graph, str) else writer.declined.get(task):
            say(f"The writer declines {task.name}: {reason}")
            self._failures[task].append(f"the writer declines it: {reason}")
            return
        search([writer], self._archive, writer.rounds, done=lambda: self._done(task))
        self._note(task, "the writer's", "answers", writer.author)

    def ask_chain_writer(self, task: Task) -> None:
        """The writer for chains knows fewer ops than the compiler, but its kernels read their sizes at run time."""
        (graph,) = graphs_or_reasons([task], self._judge)
        try:
            if isinstance(graph, str):
                raise NoRule(graph)
            with declining():
                writer = Writer(graph, task.source, library=self._judge.settings.policy != "strict")
                answers = [*map(writer.answer, writer.schedules()[: self._budget.verdicts if self._judge.gpu else 1])]
        except NoRule as error:
            reason = f"the writer has kernels only for exact sizes, since it is no simple chain: {error}"
            self._failures[task].append(reason)
            return
        self._archive.add([Candidate(task, CHAINS, number, 0, "", code) for number, code in enumerate(answers)])
        self._archive.judge()
        self._note(task, "the writer's", "answers for any size", CHAINS)

    def ask_model(self, name: str, model: Generator, prompts: Mapping[Task, Messages]) -> None:
        def replies(task: Task) -> list[Completion]:
            own = (each for each in self._archive.candidates if (each.author, each.task) == (name, task))
            return [each.reply for each in own if each.reply]

        def too_long(task: Task) -> bool:
            return all(reply.finish == "prompt_too_long" for reply in replies(task))

        def all_done() -> bool:
            """The next round leaves out the tasks that are."""
            proposer.prompts = {
                task: prompt for task, prompt in proposer.prompts.items() if not (too_long(task) or self._done(task))
            }
            return not proposer.prompts

        proposer = ModelProposer(model, name, prompts, self._budget, refine_best(self._budget.refine))
        search([proposer], self._archive, self._budget.rounds, done=all_done)
        for task in prompts:
            if too_long(task):
                tokens = max((reply.prompt_tokens for reply in replies(task)), default=0)
                self._failures[task].append(f"the prompt's {tokens:,} tokens leave no room in the model's context")
            else:
                self._note(task, "the model's", "replies", name)

    def answers(self, task: Task) -> list[Scored]:
        """The correct ones, fastest first. Raises `Unsolved` if there is none."""
        if correct := self._correct(task):
            return correct
        verdicts = [verdict for _, verdict in ranked(self._scored(task))]
        if verdicts and all(verdict.status is Status.JUDGE_ERROR for verdict in verdicts):
            raise JudgeOutage(f"the judge failed on every answer: {verdicts[0].message[:300]}")
        nearest = [f"the nearest was {verdict.status}: {verdict.message[:300]}" for verdict in verdicts[:1]]
        raise Unsolved("; ".join(self._failures[task] + nearest))

    def _scored(self, task: Task) -> list[Scored]:
        return [(candidate, verdict) for candidate, verdict in self._archive.scored() if candidate.task == task]

    def _correct(self, task: Task) -> list[Scored]:
        return [(candidate, verdict) for candidate, verdict in ranked(self._scored(task)) if verdict.correct]

    def _done(self, task: Task) -> bool:
        """Without times, no answer can be shown to be better than the first correct one."""
        settled = any(self._budget.first_correct or verdict.speedup is None for _, verdict in self._correct(task))
        return settled or time.monotonic() > self.deadline

    def _note(self, task: Task, whose: str, what: str, author: str) -> None:
        verdicts = [verdict for candidate, verdict in self._scored(task) if candidate.author == author]
        statuses = Counter(verdict.status for verdict in verdicts)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        best = max((verdict.speedup or 0 for verdict in verdicts), default=0)
        which = f" for {task.name}" if len(self._tasks) > 1 else ""
        say(f"Of {whose} {what}{which}: {counts}" + (f"; the best is {best:.2f}x" if best else ""))
        self._failures[task].append(f"none of {whose} {len(verdicts)} {what} passed the judge ({counts})")


def origin_of(candidate: Candidate) -> str:
    """`writer`, or the model's name."""
    return candidate.author if candidate.reply else WRITER
