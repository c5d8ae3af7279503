"""What an evaluation yields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from kernelloop.core.record import Record
from kernelloop.policy import Completion, Messages, Sampling
from kernelloop.sandbox.types import Settings, Verdict
from kernelloop.tasks import Task


class Turn(Record):
    """One reply within a conversation of several."""

    history: Messages
    """The earlier answers and the feedback on them, which followed the task's prompt."""
    reply: Completion
    answer: str
    verdict: Verdict


def deciding_turn(turns: Sequence[Turn]) -> int:
    """The turn that a conversation is scored by: its fastest correct one, or else its last."""
    correct = [index for index, turn in enumerate(turns) if turn.verdict.correct]
    return min(correct, key=lambda index: turns[index].verdict.rank, default=len(turns) - 1)


class Sample(Record):
    """One try at one task: a row of `samples.jsonl`. Every task has at least one for each model."""

    version: Literal[1] = 1
    model: str
    task: str
    group: str
    family: str = ""
    difficulty: str = ""
    sample: int
    prompt: Messages | None = None
    reply: Completion | None = None
    file: str | None = None
    """Where a ready answer came from."""
    answer: str | None = None
    """None if there was nothing to judge: no file, or a prompt that could not be put to the model."""
    declined: str = Field(default="", exclude_if=lambda reason: not reason)
    """Why the writer has no answer."""
    verdict: Verdict
    looped: bool | None = None
    """Whether it is correct at a second depth too, with no more launches for more layers. None if that is not known."""
    turn: int | None = Field(default=None, exclude_if=lambda turn: turn is None)
    turns: tuple[Turn, ...] = Field(default=(), exclude_if=lambda turns: not turns)
    """In an evaluation of several turns: all of them, and the index of the one that the other fields show."""

    def after(self, count: int) -> "Sample":
        """With the verdict that it would have had with only this many turns."""
        if not (turns := self.turns[:count]):
            return self
        return self.model_copy(update={"verdict": turns[deciding_turn(turns)].verdict})


@dataclass(frozen=True)
class Evaluation:
    """Every model's samples on one suite, and how they were made and judged."""

    suite: str
    tasks: list[Task]
    samples: dict[str, list[Sample]]
    """By model, in the order of the tasks."""
    settings: Settings
    gpu: str | None
    sampling: Sampling | None
    """None if all answers were ready ones."""
    turns: int = 1
    """The most replies that a sample may have."""
    seeded: tuple[str, ...] = ()
    """The models whose answers were given the reference's seeded weights."""
