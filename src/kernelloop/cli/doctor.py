"""`kernelloop doctor`."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop import pipeline
from kernelloop.cli import common
from kernelloop.core.config import read_yaml
from kernelloop.core.progress import printable
from kernelloop.pipeline.doctor import Finding, Training, examine
from kernelloop.pipeline.stages import training_stages
from kernelloop.rl import GrpoConfig
from kernelloop.sandbox import Settings
from kernelloop.sft import SftConfig
from kernelloop.training.options import trainer_options

TRAIN = ("trl", "accelerate", "datasets", "peft")


@common.judging()
def doctor(
    judge_options: dict[str, Any],
    recipe: Annotated[
        str | None, typer.Argument(help="A recipe of `kernelloop run`, or a YAML file of sft/train.py or rl/grpo.py.")
    ] = None,
    measure: Annotated[
        bool | None,
        typer.Option(help="Time a few steps of the recipe on random weights.", show_default="if that is quick"),
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Say what works on this machine, and how to mend what does not. Exits 1 if a check fails."""
    missing = [name for name in TRAIN if find_spec(name) is None] if recipe else []
    base, trainings = _load(recipe) if recipe and not missing else (Settings(), [])
    settings = common.settings(base, **judge_options)
    for training in trainings:
        if isinstance(training.config, GrpoConfig):
            settings = training.config.judge_settings(settings)
    output, statuses = sys.stdout, set()

    def show(finding: Finding) -> None:
        statuses.add(finding.status)
        text = f"{finding.status:<8}{finding.check:<23} {printable(finding.detail)}"
        if finding.mend:
            text += f"\n{'':32}to mend: {printable(finding.mend)}"
        print(finding.model_dump_json() if as_json else text, file=output, flush=True)

    with redirect_stdout(sys.stderr):  # Whatever a library prints.
        for finding in examine(settings, trainings, measure):
            show(finding)
    if missing:
        detail = f"not checked, since training needs {', '.join(missing)}"
        show(Finding(check="recipe", status="fail", detail=detail, mend="pip install 'kernelloop[train]'"))
    if "fail" in statuses:
        raise typer.Exit(1)


def _load(name: str) -> tuple[Settings, list[Training]]:
    from kernelloop.cli.train import load

    keys = read_yaml(name).keys() if name not in pipeline.built_in() and Path(name).exists() else {"sft"}
    if keys & {"sft", "grpo", "curate", "evaluate"}:
        recipe = pipeline.load_recipe(name)
        configs: dict[str, Any] = {each.stage: each.config for each in training_stages(recipe, Path())}
        stages = []
        for stage, config in configs.items():
            lora = None if stage in recipe.streams else recipe.sft.lora
            stages.append(Training(config, recipe.model, lora=lora, name="round sft" if stage == "rounds" else stage))
        return recipe.judge, stages
    sft, grpo = ({*kind.model_fields, *trainer_options(kind.trainer).model_fields} for kind in (SftConfig, GrpoConfig))
    job, config = load(GrpoConfig, name) if keys & (grpo - sft) else load(SftConfig, name)
    return job.judge, [Training(config, job.model, Path(job.data) if isinstance(job.data, str) else None)]
