"""What the judge and a sanitizing process say to each other."""

from typing import Annotated, Literal

from pydantic import Field

from kernelloop.core.record import Record
from kernelloop.sandbox.protocol.jobs import TaskInfo, Text
from kernelloop.sandbox.protocol.plan import Plan


class Suspect(Record):
    """A finding of the sanitizer's, and where it arose."""

    message: Text
    kernel: str
    lines: frozenset[int]
    race: bool
    label: str = ""
    """Of the autotune configuration."""


class SanitizePlan(Record):
    """Interpret one call of a plan in each of its configurations."""

    kind: Literal["sanitize"] = "sanitize"
    task: str
    info: TaskInfo
    plan: Plan
    training: bool
    shrunk: bool

    @property
    def configurations(self) -> int:
        return max((len(step.configs) for step in self.plan.launches), default=1)


class ConfirmSuspect(Record):
    """Look for a finding on a shrunk task again, in a few programs of the plan for the real one."""

    kind: Literal["confirm"] = "confirm"
    plan: Plan
    suspect: Suspect


SanitizerJob = Annotated[SanitizePlan | ConfirmSuspect, Field(discriminator="kind")]


class SanitizerReport(Record):
    """How far the pass got, and what it found."""

    suspect: Suspect | None = None
    certain: bool = False
    """The finding is not owed to a size that the answer was never meant for."""
    done: int = 0
    """The configurations that ran to their end without a finding."""
    problem: Text = ""
    """Why it stopped short."""
