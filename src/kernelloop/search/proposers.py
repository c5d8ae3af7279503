"""A model as a proposer, and the two ways of choosing what it is asked next."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kernelloop.core.progress import Progress, say
from kernelloop.policy import Completion, Generator, Messages, RemoteModel, Sampling
from kernelloop.policy.feedback import follow_up
from kernelloop.policy.remote import Unanswered
from kernelloop.policy.reply import split_reply
from kernelloop.sandbox import Status
from kernelloop.search.archive import ranked
from kernelloop.search.types import Archive, Candidate, CandidateKey, Scored
from kernelloop.tasks import Task


class Question(NamedTuple):
    """One reply to ask for. `history` follows the task's prompt."""

    task: Task
    sample: int
    history: Messages
    parent: CandidateKey | None = None


Refinement = Callable[["ModelProposer", int, Iterable[Scored]], Iterable[Question]]
"""Chooses the questions of a round after the first, from the verdicts so far."""


@dataclass
class ModelProposer:
    """A `Proposer` that asks a model: first `sampling.samples` times for each task, and then as `refine` says."""

    model: Generator
    author: str
    prompts: Mapping[Task, Messages]
    sampling: Sampling
    refine: Refinement
    token_budget: float = math.inf
    """What is left to spend, prompts included. It is passed by at most one request, or one local batch."""

    def propose(self, round: int, archive: Archive) -> Iterator[list[Candidate]]:
        questions, known = self.refine(self, round, archive.scored()) if round else self._first(), archive.keys
        waiting = {
            f"{question.task.name} {question.sample} {round}": question
            for question in questions
            if (question.task.name, self.author, question.sample, round) not in known
        }
        with Progress(f"Asking {self.author}" + (f", round {round + 1}" if round else ""), len(waiting)) as progress:
            try:
                for batch in self._generate(waiting):
                    yield [self._candidate(waiting[key], round, reply) for key, reply in batch.items()]
                    progress.advance(len(batch), archive.note)
            except Unanswered as error:
                if not any(author == self.author for _, author, _, _ in archive.keys):
                    raise
                say(f"warning: {error}; run again to ask once more")
        if self.token_budget <= 0 and progress.done < len(waiting):
            say(f"token_budget ran out with {len(waiting) - progress.done:,} replies to go; raise it for more")

    def _first(self) -> Iterator[Question]:
        """A task's samples are asked for together, so that a server's prefix cache serves them."""
        return (Question(task, sample, []) for task in self.prompts for sample in range(self.sampling.samples))

    def _generate(self, questions: Mapping[str, Question]) -> Iterator[dict[str, Completion]]:
        if not questions or self.token_budget <= 0:
            return
        prompts = {key: self.prompts[question.task] + question.history for key, question in questions.items()}
        if isinstance(self.model, RemoteModel):  # It stops by itself, and waits for the requests that are paid for.
            self.model.budget = self.token_budget
            try:
                yield from self.model.generate(prompts, self.sampling)
            finally:
                self.token_budget = self.model.budget
            return
        for batch in self.model.generate(prompts, self.sampling):
            self.token_budget -= sum(reply.cost for reply in batch.values())
            yield batch
            if self.token_budget <= 0:
                return

    def _candidate(self, question: Question, round: int, reply: Completion) -> Candidate:
        reasoning, code = split_reply(reply.text, thinking=reply.thinking)
        task, sample, history, parent = question
        return Candidate(task, self.author, sample, round, reasoning, code, history, reply, parent=parent)


def mend_each(tasks: Collection[Task]) -> Refinement:
    """Each of the last round's failed answers to `tasks` goes back, with its whole conversation."""

    def questions(proposer: ModelProposer, round: int, scored: Iterable[Scored]) -> Iterator[Question]:
        for last, verdict in scored:
            own = (last.author, last.round) == (proposer.author, round - 1)
            if own and last.task in tasks and verdict.status.answers_fault:
                yield Question(last.task, last.sample, last.history + follow_up(last.code, verdict), last.key)

    return questions


def refine_best(count: int) -> Refinement:
    """Half of a round follows up a task's `count` best answers, whoever wrote them, and half starts afresh.

    A small model may not follow feedback, nor have the context for it.
    """

    def questions(proposer: ModelProposer, _: int, scored: Iterable[Scored]) -> Iterator[Question]:
        by_task: dict[Task, list[Scored]] = {task: [] for task in proposer.prompts}
        for candidate, verdict in scored:
            if candidate.task in by_task and verdict.status is not Status.JUDGE_ERROR:
                by_task[candidate.task].append((candidate, verdict))
        for task, answers in by_task.items():
            best = [(follow_up(each.code, verdict), each.key) for each, verdict in ranked(answers)[:count]]
            for sample in range(proposer.sampling.samples):
                history, parent = best[sample // 2 % len(best)] if best and sample % 2 == 0 else ([], None)
                yield Question(task, sample, history, parent)

    return questions
