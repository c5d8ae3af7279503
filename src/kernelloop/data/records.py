"""The rows of each stage's file."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.files import read_jsonl
from kernelloop.policy import Messages
from kernelloop.sandbox import Status, Trace
from kernelloop.sandbox.types import Engine, Policy
from kernelloop.tasks import Task

TASKS, DROPPED, ADMISSIONS = "tasks.jsonl", "dropped.jsonl", "admissions.jsonl"
SAMPLES, JUDGED, SELECTED = "samples.jsonl", "judged.jsonl", "selected.jsonl"
EVALUATION, SINGLE_OPERATORS = "evaluation.jsonl", "single_operators.jsonl"

Split = Literal["train", "rl", "test"]
Origin = Literal["rule-generated", "model-written", "imported"]
Why = Literal["not a task", "refused", "matches evaluation", "duplicate"]
SampleKey = tuple[str, str, int, int]


class StageRow(BaseModel):
    """Unknown keys are passed over, so that users can add columns of their own."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)
    version: int = Field(default=1, ge=1, le=1)


class Credited(StageRow):
    provenance: str = "kernelloop"
    licence: str = "Apache-2.0"


class TaskText(Credited):
    name: str
    source: str
    group: str = ""

    @property
    def task(self) -> Task:
        return Task(self.name, self.source, self.group)


class TaskRow(TaskText):
    split: Split
    program: str
    """What the synthesiser drew. Empty for an imported task."""
    operators: int
    trace: Trace | None = None
    matches: str = ""
    """The evaluation task that this single operator equals."""


class Dropped(Credited):
    name: str
    why: Why
    detail: str


class Evaluated(StageRow):
    """An evaluation task, by its keys in `graph.Graph.matching`. One that could not be traced has none."""

    suite: str
    name: str
    graphs: tuple[str, ...]


class AdmissionRow(StageRow):
    name: str
    admitted: bool
    reason: str = ""


class SampleRow(Credited):
    task_id: str
    sample: int
    turn: int = 0
    reasoning: str
    answer: str
    origin: Origin
    author: str = ""
    """The teacher, or the imported data set."""
    schedule: str = ""
    history: Messages = Field(default_factory=list)
    """The earlier answers and what was said of them, between the prompt and this reply."""
    finish: str = "stop"
    unfinished: str = ""
    """A reply that held no answer, as it came."""
    reasoning_tokens: int | None = None
    cost: int = 0

    @property
    def key(self) -> SampleKey:
        return self.task_id, self.author, self.sample, self.turn


class Judged(SampleRow):
    operators: int | None = None
    status: Status
    message: str = ""
    engine: Engine = "replay"
    launches: int = 0
    speedup: float | None = None
    time_ms: float | None = None
    spread: float | None = None
    kernel_share: float | None = None
    gpu: str | None = None
    shared_gpu: bool = False
    """Timed while a teacher may have been running on the same GPU."""
    policy: Policy
    target: str
    elapsed: float
    """Seconds that the judge had been busy with samples by then, over all runs."""


def read_tasks(path: str | Path) -> list[Task]:
    """The tasks in a JSON Lines file of `name`, `source` and `group`."""
    tasks = []
    for number, values in read_jsonl(path):
        task = validate(TaskText, values, f"{path}, line {number}").task
        if problem := task.problem():
            raise UserError(f"{path}, line {number}: {problem}")
        tasks.append(task)
    if not tasks:
        raise UserError(f"{path} holds no tasks")
    return tasks
