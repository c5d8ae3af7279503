"""The judge's vocabulary: what a caller sets, and what comes back."""

import ipaddress
from enum import StrEnum
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from kernelloop.core.record import Record

MAX_MESSAGE = 2000

Device = Literal["cpu", "cuda"]
Engine = Literal["replay", "interpret", "live"]
Policy = Literal["strict", "library", "mixed"]
Protocol = Literal["kernelloop", "kernelbench"]
Baseline = Literal["eager", "compile", "max-autotune"]


class Settings(Record):
    """How a judge works. `docs/judge.md` explains each field."""

    device: Device | None = None
    engine: Engine | None = None
    policy: Policy | None = None
    protocol: Protocol = "kernelloop"
    baseline: Baseline = "eager"
    timeout: float = Field(default=60.0, gt=0, le=86_400)
    extra_shapes: int = Field(default=0, ge=0, le=8)
    sanitize: bool = False
    """On a GPU too, interpret the kernels to find races, stray reads and false hints."""
    narrow_products: bool = False
    """Allow products whose operands are narrower than the task's precision."""
    all_baselines: bool = False
    profile: bool = False
    jobs: int | None = Field(default=None, ge=1, le=512)
    gpus: tuple[int, ...] | None = None
    gpu_model: str | None = Field(default=None, pattern=r"\w", max_length=100)
    """Use only GPUs whose name has these words, such as `H100`."""
    workers_per_gpu: int = Field(default=6, ge=1, le=16)
    gpu_memory_gb: float | None = Field(default=None, gt=0)
    cache_mb: int = Field(default=2048, ge=0)
    """The size of the cache of tasks on disk. 0 keeps nothing there."""
    unsafe_no_jail: bool = False
    url: str | None = None
    """A judge elsewhere: `http(s)://` for `kernelloop serve`, `tcp://` or `tls://` for a Dask scheduler."""
    outage_seconds: float = Field(default=300.0, ge=0, le=86_400)
    """How long a judge elsewhere may stay away before `JudgeOutage` is raised."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url := url.strip().rstrip("/"))
        on_dask = parts.scheme in ("tcp", "tls")
        if not (on_dask or parts.scheme in ("http", "https")) or not parts.hostname or parts.port == 0:
            raise ValueError("expected http://HOST:PORT for `kernelloop serve`, or tcp:// or tls:// for Dask")
        if "@" in parts.netloc:
            raise ValueError("a token belongs in KERNELLOOP_TOKEN, since reports and logs keep the address")
        if parts.query or parts.fragment or (on_dask and (parts.path or not parts.port)):
            raise ValueError(f"expected {parts.scheme}://HOST:PORT")
        if parts.scheme == "tcp" and not is_loopback(parts.hostname):
            raise ValueError("Dask runs any code that it is sent, so a scheduler on another machine needs tls://")
        return parts.geturl()


def is_loopback(host: str) -> bool:
    """By its spelling alone: what another name resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Status(StrEnum):
    """A verdict in one word. `docs/judge.md` explains each."""

    CORRECT = "correct"
    NO_CODE = "no_code"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    WRONG = "wrong"
    FALLBACK = "fallback"
    UNSUPPORTED = "unsupported"
    UNCHECKED = "unchecked"
    BAD_TASK = "bad_task"
    JUDGE_ERROR = "judge_error"

    @property
    def answers_fault(self) -> bool:
        return self not in (Status.CORRECT, Status.UNCHECKED, Status.BAD_TASK, Status.JUDGE_ERROR)

    @property
    def compiled(self) -> bool:
        """As other harnesses report it: the answer got as far as running."""
        return self in _NEAREST_FIRST


_NEAREST_FIRST = (Status.CORRECT, Status.UNCHECKED, Status.WRONG, Status.FALLBACK, Status.RUNTIME_ERROR)


class Baselines(Record):
    """What else a task's answers can be held against, all measured in one go."""

    eager_ms: float
    """Outside a CUDA graph, so with its launch overhead."""
    graph_ms: float
    compile_ms: float | None
    """`torch.compile` in a CUDA graph; None if it fails on this task."""
    copy_tb_s: float
    """Bytes read and written by a large copy."""


class StepProfile(Record):
    """One launch or PyTorch op of an answer, timed alone on a cold L2."""

    name: str
    line: int
    time_ms: float
    nbytes: int
    """Of the tensors that it is given and makes, each once."""
    registers: int | None = None
    spilled_bytes: int | None = None
    """Both are for each thread, and None for PyTorch's own kernels."""


class Verdict(Record):
    """What the judge found. Times are null unless they were measured on a GPU."""

    version: Literal[1] = 1
    status: Status
    message: str = Field(default="", max_length=MAX_MESSAGE)
    engine: Engine
    protocol: Protocol = "kernelloop"
    launches: int = 0
    library_calls: int = Field(default=0, exclude=True)
    """PyTorch's ops in one call of the plan. It is never written out, since version 1 has no such key."""
    time_ms: float | None = None
    baseline_ms: float | None = None
    speedup: float | None = None
    spread: float | None = None
    """The interquartile range of the timed calls, as a share of their median."""
    kernel_share: float | None = None
    """The share of the device time that the answer's own kernels took."""
    below_floor: bool = False
    """Twice measured faster than the inputs and outputs can cross the memory bus."""
    baselines: Baselines | None = None
    profile: tuple[StepProfile, ...] = ()
    """The slowest steps first, if the settings ask for them."""
    gpu: str | None = None
    stages: dict[str, float] = Field(default_factory=dict)
    """Seconds that the judge spent in each stage."""

    @property
    def correct(self) -> bool:
        return self.status is Status.CORRECT

    @property
    def rank(self) -> tuple[int, float, int]:
        """Sorts the fastest correct answer first, and the others by how far they got."""
        distance = _NEAREST_FIRST.index(self.status) if self.status.compiled else len(_NEAREST_FIRST)
        return distance, -(self.speedup or 0), self.launches


class Admission(Record):
    """Whether a task can tell right answers from lazy ones."""

    name: str
    admitted: bool
    reason: str = ""
    judge_failed: bool = Field(default=False, exclude_if=lambda failed: not failed)
    """The judge failed, which says nothing of the task: ask again."""


class Refusal(Exception):
    """Ends the judging of an answer with a status other than `correct`."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
