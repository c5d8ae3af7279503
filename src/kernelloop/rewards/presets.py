"""What an answer earns: our reward, four published ones, and the user's own."""

import importlib
import math
import runpy
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, model_validator

from kernelloop.core.config import read_yaml, validate
from kernelloop.core.errors import UserError
from kernelloop.core.record import Record
from kernelloop.policy.generation import estimate_tokens
from kernelloop.policy.reply import format_reply
from kernelloop.sandbox.types import Settings, Status, Verdict
from kernelloop.tasks import Task
from kernelloop.tasks.decoder import DecoderTask

Parts = dict[str, float]
MARGIN = 1.05
"""How much faster an answer must be to beat a baseline, in CUDA-Agent's tiers."""


class RewardConfig(Record):
    """Which reward to use, its weights, and when training gives up on the judge."""

    preset: str = "ours"
    """One of `PRESETS`, or a function of an `Attempt`, as `file.py:name` or `module:name`."""
    speed_weight: float = Field(default=0.9, ge=0, lt=1)
    """What the capped speedup adds. Under 1, so that the slowest correct answer still beats a wrong one."""
    max_speedup: float = Field(default=8.0, gt=1, le=1e6)
    step: float = Field(default=0.1, ge=0.001, le=1)
    """Speedups are rounded to powers of 1 + step, so that most timing noise changes nothing."""
    bandwidth_weight: float = Field(default=0.5, ge=0, le=100)
    bandwidth_tb_s: float = Field(default=3.0, gt=0, le=1000)
    """The rate at which the judge's GPU copies memory, for verdicts that lack it. An H100's by default."""
    tie: float = Field(default=0.02, ge=0, le=1)
    tie_us: float = Field(default=0.4, ge=0, le=1e6)
    """Answers to a task in one batch count as equally fast within the share `tie` of their time plus this."""
    max_unscored: float = Field(default=0.2, ge=0, le=1)
    """Training stops when a larger share of the recent answers has no reward."""
    patience: float = Field(default=0.25, gt=0, le=1)
    """The share of the judge's timeout that a batch waits for its last few verdicts. 1 waits for them all."""
    batch_seconds: float = Field(default=1500.0, gt=0, le=86_400)
    """Training stops when the judge needs longer for a batch. Other ranks would give up after 1,800 s."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return read_yaml(value) if value.endswith((".yaml", ".yml")) else {"preset": value}

    @model_validator(mode="after")
    def _known(self) -> "RewardConfig":
        if self.preset not in PRESETS and ":" not in self.preset:
            raise ValueError(f"no preset '{self.preset}': give {', '.join(PRESETS)}, or FILE.py:FUNCTION")
        return self


class Attempt(NamedTuple):
    """All that a reward may depend on."""

    verdict: Verdict
    task: Task | None = None
    code: str = ""
    reply: str = ""
    """All that the model wrote, its reasoning included."""
    tokens: int = 0
    """The reply's length. It is estimated from the text where a trainer does not pass it on."""
    turn: int = 0
    """How many answers the model had already given in this conversation."""
    cut_off: bool = False
    """Whether the reply reached the token limit."""

    @property
    def speedup(self) -> float:
        """1 where no time was measured, or none that can be true."""
        return trusted_speedup(self.verdict) or 1.0


def ours(attempt: Attempt, config: RewardConfig) -> Parts:
    """correct x (1 + speed_weight x log(speedup) / log(max_speedup) + bandwidth_weight x share of bandwidth)."""
    verdict, task, width = attempt.verdict, attempt.task, math.log1p(config.step)
    gain = round(math.log(attempt.speedup) / width) * width
    parts = {"correct": 1.0, "speed": config.speed_weight * max(-1.0, min(1.0, gain / math.log(config.max_speedup)))}
    if isinstance(task, DecoderTask) and trusted_speedup(verdict) and verdict.baseline_ms:
        seconds = verdict.baseline_ms / math.exp(gain) / 1000  # Rounded as the speedup is, so both step together.
        copy_rate = 1e12 * (verdict.baselines.copy_tb_s if verdict.baselines else config.bandwidth_tb_s)
        parts["bandwidth"] = config.bandwidth_weight * min(1.0, task.spec.traffic / seconds / copy_rate)
    return parts if verdict.correct else {"correct": 0.0}


def autotriton(attempt: Attempt, _: RewardConfig) -> Parts:
    """1 if correct."""
    return {"correct": float(attempt.verdict.correct)}


def kevin(attempt: Attempt, _: RewardConfig) -> Parts:
    """correct x (0.3 + speedup)."""
    return {"correct": 0.3, "speed": attempt.speedup} if attempt.verdict.correct else {"correct": 0.0}


def drkernel(attempt: Attempt, _: RewardConfig) -> Parts:
    """correct x (1 + min(speedup, 3) + the share of the GPU time that the answer's own kernels took)."""
    parts = {"correct": 1.0, "speed": min(attempt.speedup, 3.0), "coverage": attempt.verdict.kernel_share or 0.0}
    return parts if attempt.verdict.correct else {"correct": 0.0}


def cuda_agent(attempt: Attempt, _: RewardConfig) -> Parts:
    """-1 unless correct; 1; 2 if it beats eager by 5%; 3 if it beats `torch.compile` by 5% too."""
    verdict, beats_eager = attempt.verdict, attempt.speedup > MARGIN
    compile_ms = verdict.baselines and verdict.baselines.compile_ms
    beats_both = beats_eager and (compile_ms or 0.0) > MARGIN * (verdict.time_ms or math.inf)
    return {"correct": 1.0, "speed": float(beats_eager + beats_both)} if verdict.correct else {"correct": -1.0}


PRESETS = {preset.__name__: preset for preset in (ours, autotriton, kevin, drkernel, cuda_agent)}
DEFAULT = RewardConfig()


def reward(attempt: Attempt | Verdict, config: RewardConfig = DEFAULT) -> float | None:
    """The sum of the parts."""
    found = parts(attempt if isinstance(attempt, Attempt) else Attempt(attempt), config)
    return None if found is None else sum(found.values())


def parts(attempt: Attempt, config: RewardConfig = DEFAULT) -> Parts | None:
    """None leaves an answer out of its group, which beats being wrong, so it is only for what no answer can cause."""
    if attempt.verdict.status in (Status.BAD_TASK, Status.JUDGE_ERROR):
        return None
    if config.preset in PRESETS:
        return PRESETS[config.preset](attempt, config)
    function, where = _load(config.preset), f"the reward {config.preset}, given a verdict of {attempt.verdict.status},"
    try:
        result = function(attempt)
    except Exception as error:
        raise UserError(f"{where} raised {type(error).__name__}: {error}") from None
    found = result if isinstance(result, Mapping) else {"total": result}
    if not all(isinstance(value, Real) and math.isfinite(value) for value in found.values()):
        raise UserError(f"{where} returned {repr(result)[:80]}: expected a finite number, or a dict of such parts")
    return {str(name): float(value) for name, value in found.items()}


@cache
def named(name: str, source: str = "reward") -> RewardConfig:
    """The reward that a preset's name, a YAML file or FILE.py:FUNCTION stands for."""
    return validate(RewardConfig, name, source)  # type: ignore[arg-type]


def try_out(config: RewardConfig) -> None:
    """Reward three made-up attempts, so that a faulty function of the user's own fails before a model loads."""
    code, timed = "class ModelNew: ...\n", {"time_ms": 1.0, "baseline_ms": 2.0, "speedup": 2.0, "kernel_share": 1.0}
    for verdict, answer in (
        (Verdict.model_validate({"status": Status.CORRECT, "engine": "replay", "launches": 1} | timed), code),
        (Verdict(status=Status.WRONG, engine="replay", launches=1), code),
        (Verdict(status=Status.NO_CODE, engine="replay"), ""),
    ):
        reply = format_reply("One kernel does it.", answer)
        parts(Attempt(verdict, Task("example", ""), answer, reply, estimate_tokens(reply)), config)


def check_judge(config: RewardConfig, settings: Settings) -> None:
    """Refuse a judge whose verdicts lack what the reward reads."""
    if config.preset == "cuda_agent" and (settings.baseline != "eager" or not settings.all_baselines):
        raise UserError("the reward cuda_agent needs a judge with the eager baseline and all_baselines")


def trusted_speedup(verdict: Verdict) -> float | None:
    """The speedup of a correct answer, unless it was not timed or its time cannot be true."""
    if not verdict.correct or verdict.speedup is None or verdict.below_floor:
        return None
    return verdict.speedup if 0 < verdict.speedup < math.inf else None


@cache
def _load(name: str) -> Callable[[Attempt], Any]:
    place, _, function = name.rpartition(":")
    try:
        names = runpy.run_path(str(Path(place))) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:
        raise UserError(f"cannot load the reward {name}: {type(error).__name__}: {error}") from None
    if not callable(names.get(function)):
        raise UserError(f"cannot load the reward {name}: {place} has no function '{function}'")
    return names[function]
