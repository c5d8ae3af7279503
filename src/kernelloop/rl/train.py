"""GRPO's entry point."""

from collections.abc import Sequence
from pathlib import Path

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.data.records import RL_TASKS, write_run_tasks
from kernelloop.rewards import Scorer
from kernelloop.rewards.presets import check_judge
from kernelloop.rl.config import LIMITS, GrpoConfig
from kernelloop.sandbox import Judge
from kernelloop.sandbox.types import Device
from kernelloop.tasks import Task
from kernelloop.tasks.suite import load_suite
from kernelloop.training import launch, output, ownership
from kernelloop.training.config import Scratch, check_model, weights_to_load
from kernelloop.training.held_out import curated_tasks, judged_names, set_aside, warn_of_overlap
from kernelloop.training.provenance import Provenance


def train_grpo(
    config: GrpoConfig,
    model: str | Scratch,
    tasks: Sequence[Task],
    judge: Judge | None,
    folder: Path,
    device: Device | None = None,
    held_out: Sequence[Task] = (),
) -> output.Summary:
    """Train `model` on `tasks`, and save it in `folder`. Called again, it continues.

    Of several ranks, only the first has a judge. With one, `device` is the judge's by default. Validation uses
    `config.eval_data`, or else `held_out`, or else a few of `tasks`.
    """
    device = device or (judge.model_device if judge and launch.ranks() == 1 else None)
    check_model(weights_to_load(model, folder), config.lora)
    config.check(device)
    if not tasks:
        raise UserError("GRPO has no tasks to train on")
    trained, checked = _split(tasks, held_out, config) if config.validates else (tasks, [])
    data, made_by = "".join(task.digest for task in tasks), Provenance.now(judge, config.reward)
    with ownership.claim(folder, config, model, data, LIMITS, held_out=len(tasks) - len(trained), made_by=made_by):
        if finished := ownership.finished(folder, config):
            return finished
        if launch.is_main_rank():
            write_run_tasks(folder, trained)
            if checked:
                write_run_tasks(folder / output.VALIDATED, checked)
        scorer = judge and _scorer(config, judge)
        from kernelloop.rl.trainer import run

        return run(config, weights_to_load(model, folder), trained, scorer, folder, device, checked)


def _split(tasks: Sequence[Task], given: Sequence[Task], config: GrpoConfig) -> tuple[Sequence[Task], list[Task]]:
    """The tasks to train on, and those to validate on."""
    if config.eval_data:
        given = curated_tasks(Path(config.eval_data))
        if not given and Path(config.eval_data, RL_TASKS).exists():
            raise UserError(f"eval_data: {config.eval_data} has no validation pairs: give a file of tasks")
        given = given or load_suite(config.eval_data)
    names = {task.name for task in given or tasks}
    chosen = set(judged_names(names, config)) if given else set_aside(names, config)
    checked = {task.digest: task for task in given or tasks if task.name in chosen}
    if given:
        warn_of_overlap(len(checked.keys() & {task.digest for task in tasks}))
        return tasks, list(checked.values())
    return [task for task in tasks if task.digest not in checked], list(checked.values())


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
