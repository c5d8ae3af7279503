"""What an evaluation yields."""

from dataclasses import dataclass
from typing import Literal

from kernelloop.core.record import Record
from kernelloop.policy import Completion, Messages, Sampling
from kernelloop.sandbox.types import Settings, Verdict
from kernelloop.tasks import Task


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
    verdict: Verdict
    looped: bool | None = None
    """Whether it is correct at a second depth too, with no more launches for more layers. None if that is not known."""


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
