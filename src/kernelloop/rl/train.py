"""GRPO's settings and its entry point."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.policy.prompt import Language
from kernelloop.policy.vllm import require_vllm
from kernelloop.rewards import Attempt, RewardConfig, Scorer, reward
from kernelloop.sandbox import Judge, Settings, Status, Verdict
from kernelloop.sandbox.types import Device
from kernelloop.tasks import Task
from kernelloop.training import launch, output
from kernelloop.training.config import Scratch, TrainConfig, check_model

_CASTS = "continuous batching casts the weights that are being trained"
LIMITS: Any = {"reward": {"max_unscored", "batch_seconds"}} | dict.fromkeys(
    ["ddp_timeout", "vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout"], True
)
"""These say only where things are and when to give up, so they may change while a run lasts."""


class GrpoConfig(TrainConfig):
    """Also takes every field of TRL's `GRPOConfig`. Its batch sizes count trajectories, not turns."""

    trainer: ClassVar[str] = "grpo"
    refused: ClassVar[dict[str, str]] = TrainConfig.refused | {
        "reward_weights": "there is one reward function",
        "remove_unused_columns": "the reward needs the column that names the task",
        "multi_objective_aggregation": "there is one reward function",
        "use_transformers_continuous_batching": _CASTS,
        "use_transformers_paged": _CASTS,
    }

    reward: RewardConfig = RewardConfig()
    max_prompt_length: int | None = Field(default=None, ge=1)
    """A task with a longer prompt is left out. By default: the model's context less `max_completion_length`."""
    turns: int = Field(default=1, ge=1, le=16)
    discount: float = Field(default=0.4, ge=0, le=1)
    """What a turn's return counts for in the turn before it."""
    sampler: Literal["uniform", "pass_rate"] = "uniform"
    language: Language = "triton"
    compile_ahead: bool = False
    """The judge compiles each reply as it ends, while the rest of the batch is generated."""

    @property
    def own_rollouts(self) -> bool:
        return self.turns > 1 or self.sampler != "uniform" or self.compile_ahead

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        options = self.options
        if options.get("max_completion_length", 1) is None:
            raise ValueError("max_completion_length must be a number")
        if self.turns > 1 and options.get("scale_rewards", "none") not in ("none", False):
            raise ValueError("scale_rewards must be none with several turns, whose advantages are leave-one-out")
        if self.own_rollouts and options.get("log_completions"):
            raise ValueError("log_completions would show the wrong prompts here: report_to logs a table of samples")
        filtered = options.get("top_p", 1) != 1 or options.get("top_k") or options.get("min_p")
        if options.get("use_vllm") and filtered:
            raise ValueError("with vLLM, top_p, top_k and min_p bias the correction of its log-probabilities")
        if launch.ranks() > 1 and self.reward.batch_seconds >= (limit := options.get("ddp_timeout", 1800)):
            raise ValueError(
                f"the other ranks wait {limit} s for the judge: raise ddp_timeout over reward.batch_seconds"
            )
        return self

    def check(self, device: Device | None) -> None:
        super().check(device)
        if self.options.get("use_vllm"):
            require_vllm(device)
        task = Task("example", "")
        for status in (Status.CORRECT, Status.WRONG, Status.NO_CODE):  # A function of the user's own fails now.
            timed = {"time_ms": 1.0, "baseline_ms": 2.0, "speedup": 2.0} if status is Status.CORRECT else {}
            reward(Attempt(Verdict.model_validate({"status": status, "engine": "replay"} | timed), task), self.reward)

    def judge_settings(self, settings: Settings) -> Settings:
        """`settings` with what the language and the reward need, on GPUs that the trainer leaves free."""
        if self.language == "cuda":
            if settings.engine not in (None, "live"):
                raise UserError(f"language: cuda needs the live engine, and judge.engine is {settings.engine}")
            settings = settings.model_copy(update={"engine": "live"})
        if self.reward.preset == "cuda_agent":
            settings = settings.model_copy(update={"all_baselines": True})
        return launch.spare_gpus(settings)


def train_grpo(
    config: GrpoConfig,
    model: str | Scratch,
    tasks: Sequence[Task],
    judge: Judge | None,
    folder: Path,
    device: Device | None = None,
) -> output.Summary:
    """Train `model` on `tasks`, and save it in `folder`. Called again, it continues.

    Of several ranks, only the first has a judge. With one, `device` is the judge's by default.
    """
    device = device or (judge.model_device if judge and launch.ranks() == 1 else None)
    check_model(model, config.lora)
    config.check(device)
    if not tasks:
        raise UserError("GRPO has no tasks to train on")
    digest = hashlib.sha256("".join(task.digest for task in tasks).encode()).hexdigest()[:16]
    settings = config.model_dump(mode="json", exclude=LIMITS)
    with output.claim(folder, settings | {"model": output.identity(model, folder), "data": digest}):
        if finished := output.read_summary(folder):
            return finished
        scorer = judge and _scorer(config, judge)
        from kernelloop.rl.trainer import run

        return run(config, model, tasks, scorer, folder, device)


def _scorer(config: GrpoConfig, judge: Judge) -> Scorer:
    settings = judge.settings
    if shared := launch.shared_gpus(settings):
        say(
            f"warning: the judge shares GPU {', '.join(map(str, shared))} with the trainer, which spoils times and can "
            "leave it short of memory: set judge.gpus to others, or use --judge URL"
        )
    if config.language == "cuda" and settings.engine != "live":
        raise UserError(f"language: cuda needs the live engine, and the judge's is {settings.engine}")
    if config.language == "cuda" and judge.gpu is None:
        say("warning: the judge has no GPU, so CUDA kernels compile, stay unchecked, and earn nothing")
    if config.reward.preset == "cuda_agent" and (settings.baseline != "eager" or not settings.all_baselines):
        raise UserError("the reward cuda_agent needs a judge with the eager baseline and all_baselines")
    return Scorer(judge, config.reward, config.language)
