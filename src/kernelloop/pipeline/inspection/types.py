"""What `kernelloop inspect` finds. With `--json` it prints a `RunHealth`."""

from typing import Any, Literal

from pydantic import Field

from kernelloop.core.record import Record
from kernelloop.training.output import BestScore

RunState = Literal["running", "stopped", "finished"]


class SavedReply(Record):
    """One reply, and where it is on disk."""

    task: str
    file: str
    line: int
    reply: str
    """Its end, if it is long."""


class CommonError(Record):
    """Failures whose messages differ only in their numbers and quoted names."""

    status: str
    count: int
    message: str
    example: SavedReply


class SuspectSpeedup(Record):
    """A correct answer whose time deserves a second look. The fastest stands for its task."""

    speedup: float
    why: str
    example: SavedReply


class FamilyResult(Record):
    """How the tasks of one group went. `correct` is a share of the scored answers."""

    tasks: int
    answers: int
    correct: float | None
    speedup: float | None


class AnswerStats(Record):
    """A set of judged answers: a run's rollouts, its latest validation, or a model's in evaluation or curation."""

    answers: int
    tasks: int
    statuses: dict[str, int]
    cut_off: int
    errors: list[CommonError]
    never_solved: dict[str, int]
    """Each task with no correct answer, and how many of its answers were scored."""
    families: dict[str, FamilyResult]
    suspect_speedups: list[SuspectSpeedup]
    judge_seconds: dict[str, float]
    """By the judge's stage, summed over the distinct verdicts. Many are judged at once."""
    unreadable: int = 0


class StageHealth(Record):
    """One folder of a run: a curation, a training or an evaluation."""

    name: str
    kind: Literal["curate", "pretrain", "sft", "grpo", "evaluate"]
    state: RunState
    steps: int | None = None
    max_steps: int | None = None
    max_seconds: float | None = None
    saved_step: int | None = None
    """The step that a run which has not finished would continue from."""
    seconds: float | None = None
    time: dict[str, float] = Field(default_factory=dict)
    """The parts of `seconds`."""
    best: BestScore | None = None
    kept: list[str] = Field(default_factory=list)
    counts: dict[str, int] = Field(default_factory=dict)
    curves: dict[str, list[tuple[int, float]]] = Field(default_factory=dict)
    """Every logged metric, by step."""
    answers: dict[str, AnswerStats] = Field(default_factory=dict)
    starts: list[dict[str, Any]] = Field(default_factory=list)
    """What made the run, each time that it was started with something changed."""
    warnings: list[str] = Field(default_factory=list)


class RunHealth(Record):
    """Every stage under one folder, in the order in which they run."""

    version: Literal[1] = 1
    run: str
    state: RunState
    stages: list[StageHealth]
