"""GRPO's settings and its entry point."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from kernelloop.errors import UserError
from kernelloop.rewards import RewardConfig
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task
from kernelloop.training import output
from kernelloop.training.config import Scratch, TrainConfig, check_model

_CASTS = "continuous batching casts the weights that are being trained"


class GrpoConfig(TrainConfig):
    """Also takes every field of TRL's `GRPOConfig`."""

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


def train_grpo(
    config: GrpoConfig, model: str | Scratch, tasks: Sequence[Task], judge: Judge, folder: Path
) -> output.Summary:
    """Train `model` on `tasks`, on the judge's device, and save it in `folder`. Called again, it continues."""
    check_model(model, config.lora)
    if not tasks:
        raise UserError("GRPO has no tasks to train on")
    digest = hashlib.sha256("".join(task.digest for task in tasks).encode()).hexdigest()[:16]
    settings = config.model_dump(mode="json", exclude={"reward": {"max_unscored", "batch_seconds"}})
    with output.claim(folder, settings | {"model": output.identity(model, folder), "data": digest}):
        if finished := output.read_summary(folder):
            return finished
        from kernelloop.rl.trainer import run

        return run(config, model, tasks, judge, folder)
