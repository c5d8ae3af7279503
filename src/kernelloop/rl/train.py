"""GRPO's entry point."""

from collections.abc import Sequence
from pathlib import Path

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.data.records import write_run_tasks
from kernelloop.rewards import Scorer
from kernelloop.rewards.presets import check_judge
from kernelloop.rl.config import LIMITS, GrpoConfig
from kernelloop.sandbox import Judge
from kernelloop.sandbox.types import Device
from kernelloop.tasks import Task
from kernelloop.training import launch, output
from kernelloop.training.config import Scratch, check_model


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
    with output.claim(folder, config, model, "".join(task.digest for task in tasks), LIMITS):
        if finished := output.read_summary(folder):
            return finished
        if launch.is_main_rank():
            write_run_tasks(folder, tasks)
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
    check_judge(config.reward, settings)
    return Scorer(judge, config.reward, config.language)
