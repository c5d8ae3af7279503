"""The vocabulary of search: candidates, what proposes them, and where they are kept."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kernelloop.compiler import Schedule
from kernelloop.policy import Completion, Messages
from kernelloop.sandbox import Verdict
from kernelloop.tasks import Task

CandidateKey = tuple[str, str, int, int]
"""A task's name, the author, the sample's number and the round."""


@dataclass(frozen=True)
class Candidate:
    """One proposed answer to a task."""

    task: Task
    author: str
    sample: int
    round: int
    reasoning: str
    code: str
    """Empty if the reply held no finished answer."""
    history: Messages = field(default_factory=list)
    """The earlier answers that its author saw, each with the feedback on it."""
    reply: Completion | None = None
    """What a model wrote, as it came."""
    schedule: Schedule = field(default_factory=dict)
    """The writer's choice for each unit."""
    parent: CandidateKey | None = None
    """The candidate that it varies or mends."""

    @property
    def key(self) -> CandidateKey:
        return self.task.name, self.author, self.sample, self.round


Scored = tuple[Candidate, Verdict]


class Archive(Protocol):
    """Keeps a search's candidates, and has the judge rule on them."""

    @property
    def keys(self) -> Collection[CandidateKey]:
        """Of every candidate so far, those of earlier runs included."""

    @property
    def note(self) -> str:
        """For a proposer's progress line: how the verdicts go, if they come in while it works."""

    def add(self, candidates: Sequence[Candidate]) -> None:
        """Keep them. It may start to judge them, but does not wait."""

    def judge(self) -> None:
        """Wait for the verdicts that are missing."""

    def scored(self) -> Iterable[Scored]:
        """Each candidate that has a verdict. A prompt that left no room for a reply made no candidate to score."""


class Proposer(Protocol):
    """A source of candidates."""

    def propose(self, round: int, archive: Archive) -> Iterator[Sequence[Candidate]]:
        """This round's candidates that `archive` lacks, in batches. It leaves the GPU free when it ends."""
