"""What the judge and its processes say to each other."""

from typing import Annotated, Literal

from pydantic import Field

from kernelloop.core.record import Record
from kernelloop.graph.trace import Trace
from kernelloop.sandbox.protocol.plan import Plan
from kernelloop.sandbox.types import Baselines, Refusal, Settings, Status, StepProfile

Text = Annotated[str, Field(max_length=20_000)]
MIN_TASK_SECONDS = 60
"""A short limit for answers does not make tasks bad."""
SILENT = "the answer's process stopped answering"


class Target(Record):
    """The GPU that kernels are compiled for. Without one, that is an H100."""

    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    shared_memory: int = 232_448
    memory: int = 85_017_493_504
    l2_size: int = 52_428_800
    bandwidth: float = 3.352e12
    """The peak, in bytes a second."""


class TaskInfo(Record):
    """A trace, and what else the judge needs to know of a task before it has any data."""

    trace: Trace
    kinds: dict[str, Literal["parameter", "buffer", "attribute"]]
    """For each of the trace's weights. An attribute is any tensor that `state_dict` leaves out."""
    differentiates: bool = False
    """The reference takes gradients, so it must run with autograd on."""


class Failure(Record):
    status: Status
    message: Text

    @classmethod
    def of(cls, refusal: Refusal) -> "Failure":
        return cls(status=refusal.status, message=refusal.message[:20_000].encode(errors="replace").decode())

    def refusal(self, trusted: bool = True) -> Refusal:
        """An answer's own process may only ever blame the answer."""
        if trusted or self.status.answers_fault:
            return Refusal(self.status, self.message)
        return Refusal(Status.RUNTIME_ERROR, "the answer tampered with the judge's messages")


class Assignment(Record):
    """For the process that runs an answer's Python."""

    task: str
    info: TaskInfo
    answer: str
    settings: Settings
    by_order: bool = False
    """Match weights by order alone, ignoring their names."""


class Matching(Record):
    note: Text = ""
    """Both sides' weights, if their names alone did not pair them all."""
    ambiguous: bool = False
    """Their order would pair them otherwise than their names do."""


class Recording(Record):
    plan: Plan
    matching: Matching


class Tolerance(Record):
    """Bounds on |answer - reference| / (|reference| + scale): for each element, and for their root mean square."""

    scale: float
    each: float
    rms: float


class Variant(Record):
    """One way to draw inputs and weights."""

    inputs: Literal["own", "signed", "large", "small", "heavy"] = "own"
    signed: bool = False
    seed: int
    weights: int = 0
    """0 for the task's own; any other number for a perturbed set, which is rescaled too if it is negative."""
    tolerances: tuple[Tolerance, ...] = ()


class Pattern(Record):
    """What a float tensor holds, which decides how it may be varied."""

    kind: Literal["fixed", "constant", "positive", "general"]
    rms: float = 0


class Calibration(Record):
    """What admission learned about a task."""

    seed: int
    inputs: dict[str, Pattern] = Field(default_factory=dict)
    weights: dict[str, Pattern] = Field(default_factory=dict)
    mutated: tuple[str, ...] = ()
    """The inputs that the reference changes."""
    variants: tuple[Variant, ...] = ()
    note: str = ""
    seconds: float = 0
    """About how long one call of the reference takes."""


class Job(Record):
    """For a worker: admit a task, or with a calibration, check an answer (a plan, or else a live process)."""

    task: str
    info: TaskInfo
    timed: bool = False
    wants_baseline: bool = False
    all_baselines: bool = False
    """Time those, and check no answer."""
    calibration: Calibration | None = None
    plan: Plan | None = None


class BaselineTime(Record):
    milliseconds: float
    graphed: bool
    """False if the baseline waits for the host, and so cannot be a CUDA graph."""


class Measurement(Record):
    launches: int
    baseline: BaselineTime | None = None
    time_ms: float | None = None
    spread: float | None = None
    kernel_share: float | None = None
    below_floor: bool = False
    profile: tuple[StepProfile, ...] = ()


class Reply(Record):
    result: TaskInfo | Recording | Calibration | Measurement | Baselines | Failure
    spent: bool = False
    """The worker is ending, and must be replaced."""
    stages: dict[str, float] = Field(default_factory=dict)


class WorkerConfig(Record):
    """What a worker is told as it starts."""

    settings: Settings
    target: Target
    seed: str | None = None
    """Makes every draw repeatable. It is no setting, since an answer's process is sent those."""


def too_slow(settings: Settings) -> str:
    return f"compiling and calling the answer did not finish within {settings.timeout:g} s"
