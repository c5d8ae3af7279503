"""What the judge and its processes say to each other."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kernelloop.core.record import Record
from kernelloop.graph.trace import Trace
from kernelloop.sandbox.protocol.plan import Plan
from kernelloop.sandbox.types import Baselines, Refusal, Settings, Status, StepProfile

Text = Annotated[str, Field(max_length=20_000)]
MIN_TASK_SECONDS = 60
"""A short limit for answers does not make tasks bad."""
SILENT = "the answer's process stopped answering"
NOT_STARTED = "the process for the answer did not start"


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


class Inadmissible(Refusal):
    """The task runs, but cannot tell right answers from wrong. Unlike a failure, that holds on any machine."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.BAD_TASK, reason)


class Failure(Record):
    """A `Refusal` on its way out of a jailed process."""

    status: Status
    message: Text
    inadmissible: bool = False

    @classmethod
    def of(cls, refusal: Refusal) -> "Failure":
        message = refusal.message[:20_000].encode(errors="replace").decode()
        return cls(status=refusal.status, message=message, inadmissible=isinstance(refusal, Inadmissible))

    def refusal(self, trusted: bool = True) -> Refusal:
        """An answer's own process may only ever blame the answer."""
        if trusted and self.inadmissible:
            return Inadmissible(self.message)
        if trusted or self.status.answers_fault:
            return Refusal(self.status, self.message)
        return Refusal(Status.RUNTIME_ERROR, "the answer tampered with the judge's messages")


class OutOfMemory(Record):
    """A job ran out of GPU memory. Only the judge can tell whose fault that is, by trying it again alone."""

    words: Text


class Assignment(Record):
    """For the process that runs an answer's Python."""

    task: str
    info: TaskInfo
    answer: str
    settings: Settings
    by_order: bool = False
    """Match weights by order alone, ignoring their names."""


class Matching(Record):
    """How the answer's weights were paired with the reference's."""

    note: Text = ""
    """Both sides' weights, if their names alone did not pair them all."""
    ambiguous: bool = False
    """Their order would pair them otherwise than their names do."""


class Recording(Record):
    """What a recorder made of an answer."""

    plan: Plan
    matching: Matching


OutputPrecision = Literal["float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
"""From the finest to the coarsest."""
WeightSet = Literal["own", "perturbed", "perturbed anew", "rescaled"]
RowKind = Literal["zero", "tiny", "shifted"]


class Tolerance(Record):
    """Bounds on |answer - reference| / (|reference| + scale): for each element, and for their root mean square."""

    scale: float
    each: float
    rms: float


class Variant(Record):
    """One way to draw inputs and weights."""

    inputs: Literal["own", "signed", "large", "small", "heavy", "rows"] = "own"
    signed: bool = False
    rows: tuple[RowKind, ...] = ()
    phase: int = 0
    """Which kind the first row is. A tensor of one or two rows meets the kinds in turn."""
    seed: int
    weights: WeightSet = "own"
    tolerances: tuple[Tolerance, ...] = ()


class OutputInfo(Record):
    """What admission learned about one output, or about an input that the reference changes."""

    precision: OutputPrecision
    infinite: bool = False
    """It holds infinities on the task's own inputs, so they are masks and not overflow."""


class Pattern(Record):
    """What a float tensor holds, which decides how it may be varied."""

    kind: Literal["fixed", "constant", "positive", "general"]
    rms: float = 0
    symmetric: bool = False


class Calibration(Record):
    """What admission learned about a task."""

    seed: int
    inputs: dict[str, Pattern] = Field(default_factory=dict)
    weights: dict[str, Pattern] = Field(default_factory=dict)
    mutated: tuple[str, ...] = ()
    """The inputs that the reference changes."""
    outputs: tuple[OutputInfo, ...] = ()
    open_ties: bool = False
    """The reference calls an op that may break ties either way."""
    variants: tuple[Variant, ...] = ()
    note: str = ""
    seconds: float = 0
    """About how long one call of the reference takes."""
    peak_bytes: int = 0
    """The most GPU memory that admission held."""


class TaskJob(Record):
    """What every job of a worker holds."""

    task: str
    info: TaskInfo
    alone: bool = False
    """Wait until no other worker uses the GPU, however small the job seems."""


class AdmitTask(TaskJob):
    """Find a task's variants and tolerances."""

    kind: Literal["admit"] = "admit"


class CheckAnswer(TaskJob):
    """Check a plan, or without one, the live process whose channel comes with the job."""

    kind: Literal["check"] = "check"
    calibration: Calibration
    plan: Plan | None
    timed: bool


class TimeBaseline(TaskJob):
    """Time what speedups are over. The bytes that come with it, and with its reply, are Inductor's compiled code."""

    kind: Literal["baseline"] = "baseline"
    calibration: Calibration


class TimeBaselines(TaskJob):
    """Time the reference in every way. Its bytes are as for `TimeBaseline`."""

    kind: Literal["baselines"] = "baselines"
    calibration: Calibration


Job = AdmitTask | CheckAnswer | TimeBaseline | TimeBaselines
JOBS: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="kind")])


class BaselineTime(Record):
    """How long the reference takes."""

    milliseconds: float
    graphed: bool
    """False if the baseline waits for the host, and so cannot be a CUDA graph."""


class Measurement(Record):
    """What a worker found of an answer that passed."""

    launches: int
    time_ms: float | None = None
    spread: float | None = None
    kernel_share: float | None = None
    below_floor: bool = False
    profile: tuple[StepProfile, ...] = ()


class JobReply(Record):
    """How a jailed process answers its job."""

    result: TaskInfo | Recording | Calibration | Measurement | BaselineTime | Baselines | OutOfMemory | Failure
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
