"""The rows of each stage's file."""

import base64
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.files import read_jsonl, write_atomic
from kernelloop.graph import Graph, Trace
from kernelloop.graph.canonical import PromptStyle
from kernelloop.graph.packing import pack, unpack
from kernelloop.policy.prompt import Language, Messages, build_prompt, graph_prompt
from kernelloop.sandbox import Status
from kernelloop.sandbox.types import Engine, Policy
from kernelloop.tasks import Task
from kernelloop.tasks.synthesis.splits import Split

TASKS, DROPPED, ADMISSIONS = "tasks.jsonl", "dropped.jsonl", "admissions.jsonl"
SAMPLES, JUDGED, SELECTED = "samples.jsonl", "judged.jsonl", "selected.jsonl"
EVALUATION, SINGLE_OPERATORS = "evaluation.jsonl", "single_operators.jsonl"
SFT_SAMPLES, VALIDATION, RL_TASKS, TEST_TASKS = "sft.jsonl", "validation.jsonl", "rl_tasks.jsonl", "test_tasks.jsonl"
RUN_TASKS, LOCK = "run_tasks.jsonl", ".running"

Origin = Literal["rule-generated", "model-written", "imported"]
Why = Literal["not a task", "refused", "judge failed", "matches evaluation", "duplicate"]
SampleKey = tuple[str, str, int, int]


class StageRow(BaseModel):
    """A row of any stage's file. Unknown keys are passed over, so that users can add columns of their own."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)
    version: int = Field(default=1, ge=1, le=1)


class Credited(StageRow):
    """A row that says where its content is from."""

    provenance: str = "kernelloop"
    licence: str = "Apache-2.0"


class TaskText(Credited):
    """A task, as the files for training and evaluation hold it."""

    name: str
    source: str
    group: str = ""

    @property
    def task(self) -> Task:
        return Task(self.name, self.source, self.group)


class TaskRow(TaskText):
    """A task that curation keeps, with what it has found out about it."""

    split: Split
    program: str
    """What the synthesiser drew. Empty for an imported task."""
    operators: int
    trace: Trace | None = None
    graph: str = ""
    """Packed, in Base64. Empty if the task has none, and in rows of the first release."""
    matches: str = ""
    """The evaluation task that this single operator equals."""
    from_run: bool = False
    """A model has tried it, so it is never held out, and its sizes make it another task than its graph's."""

    def with_graph(self, graph: Graph) -> Self:
        return self.model_copy(update={"graph": base64.b64encode(pack(graph)).decode()})

    def stored_graph(self) -> Graph | None:
        """None if the row holds none that can be read."""
        try:
            found = unpack(base64.b64decode(self.graph))
        except ValueError:
            return None
        return found if isinstance(found, Graph) else None

    def prompt(self, style: PromptStyle, policy: Policy, target: str, language: Language) -> Messages:
        """As `prompt_for` makes it, with no judge."""
        if style == "graph" and (graph := self.stored_graph()):
            return graph_prompt(graph, policy=policy, target=target, language=language)
        assert self.trace
        return build_prompt(self.task, self.trace, policy=policy, target=target, language=language)


class Dropped(Credited):
    """A task that curation leaves out, and why."""

    name: str
    why: Why
    detail: str


class Evaluated(StageRow):
    """An evaluation task, by its digest and its `GraphKeys.matching`. One without a graph has only the digest."""

    suite: str
    name: str
    graphs: tuple[str, ...]


class AdmissionRow(StageRow):
    """Whether the judge admits a task."""

    name: str
    admitted: bool
    reason: str = ""


class SampleRow(Credited):
    """One answer to a task, before it is judged."""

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
    earlier_status: Status | None = None
    earlier_speedup: float | None = None
    """Both are from the run that it was imported from. The speedup only ranks answers that are not timed again."""

    @property
    def key(self) -> SampleKey:
        return self.task_id, self.author, self.sample, self.turn


class Judged(SampleRow):
    """An answer with its verdict."""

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


def write_run_tasks(folder: Path, tasks: Iterable[Task]) -> None:
    """Keep a run's tasks beside its answers, which only name them, so that curation can import the folder."""
    rows = ({"version": 1, "name": task.name, "source": task.source, "group": task.group} for task in tasks)
    write_atomic(folder / RUN_TASKS, (json.dumps(row) + "\n" for row in rows))
