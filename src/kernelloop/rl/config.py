"""GRPO's settings."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from kernelloop.core.errors import UserError
from kernelloop.core.resume import Keys
from kernelloop.policy.prompt import Language
from kernelloop.policy.vllm import require_vllm
from kernelloop.rewards import RewardConfig
from kernelloop.rewards.presets import try_out
from kernelloop.rl.curriculum import Curriculum
from kernelloop.sandbox import Settings
from kernelloop.sandbox.types import Device
from kernelloop.training import launch
from kernelloop.training.config import TrainConfig

_CASTS = "continuous batching casts the weights that are being trained"
LIMITS: Keys = {"reward": {"max_unscored": True, "batch_seconds": True, "patience": True}} | dict.fromkeys(
    ["ddp_timeout", "vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout"], True
)
"""These say only where things are and when to give up, so they may change while a run lasts."""


class GrpoConfig(TrainConfig):
    """These keys and every field of TRL's `GRPOConfig`. Its batch sizes count trajectories, not turns."""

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
    sampler: Literal["uniform", "pass_rate", "curriculum"] = "uniform"
    curriculum: Curriculum = Curriculum()
    language: Language = "triton"
    compile_ahead: bool = False
    """The judge compiles each reply as it ends, while the rest of the batch is generated."""

    @property
    def own_rollouts(self) -> bool:
        return self.turns > 1 or self.sampler != "uniform" or self.compile_ahead

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        options = self.options
        if self.curriculum != Curriculum() and self.sampler != "curriculum":
            raise ValueError("the section curriculum needs sampler: curriculum")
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
        try_out(self.reward)

    def judge_settings(self, settings: Settings) -> Settings:
        """`settings` with what the language and the reward need, on GPUs that the trainer leaves free."""
        if self.language == "cuda":
            if settings.engine not in (None, "live"):
                raise UserError(f"language: cuda needs the live engine, and judge.engine is {settings.engine}")
            settings = settings.model_copy(update={"engine": "live"})
        if self.reward.preset == "cuda_agent":
            settings = settings.model_copy(update={"all_baselines": True})
        return launch.spare_gpus(settings)
