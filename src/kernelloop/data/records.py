"""The rows of each stage's file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from kernelloop.config import validate
from kernelloop.errors import UserError
from kernelloop.files import read_jsonl, write_atomic
from kernelloop.journal import read_journal
from kernelloop.sandbox import Status, Trace
from kernelloop.sandbox.types import Policy
from kernelloop.tasks import Task

TASKS, SAMPLES, ADMISSIONS, JUDGED = "tasks.jsonl", "samples.jsonl", "admissions.jsonl", "judged.jsonl"
SELECTED = "selected.jsonl"

Split = Literal["train", "rl", "test"]


class Row(BaseModel):
    """Unknown keys are passed over, so that users can add columns of their own."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)
    version: int = Field(default=1, ge=1, le=1)


R = TypeVar("R", bound=Row)


class TaskText(Row):
    name: str
    source: str
    group: str = ""

    @property
    def task(self) -> Task:
        return Task(self.name, self.source, self.group)


class TaskRow(TaskText):
    split: Split
    program: str
    operators: int
    trace: Trace | None = None


class AdmissionRow(Row):
    name: str
    admitted: bool
    reason: str = ""


class Sample(Row):
    task_id: str
    sample: int
    reasoning: str
    answer: str
    origin: str
    schedule: str = ""


class Judged(Sample):
    status: Status
    message: str = ""
    speedup: float | None = None
    time_ms: float | None = None
    spread: float | None = None
    gpu: str | None = None
    policy: Policy
    target: str
    elapsed: float
    """Seconds that the judge stage had used by then, over all of its runs."""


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


def read_rows(path: Path, kind: type[R]) -> list[R]:
    """A stage's whole rows so far."""
    return [validate(kind, values, f"{path}, row {number}") for number, values in enumerate(read_journal(path), 1)]


def read_judged(folder: Path) -> dict[tuple[str, int], Judged]:
    """The last verdict on each sample."""
    return {(row.task_id, row.sample): row for row in read_rows(folder / JUDGED, Judged)}


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_atomic(path, (row.model_dump_json() + "\n" for row in rows))
