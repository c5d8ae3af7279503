"""`kernelloop curate`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop.cli import common
from kernelloop.core.config import override, read_yaml, validate
from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.data import stages
from kernelloop.data.config import STANDALONE, CurateConfig, Rule
from kernelloop.data.select import select_file
from kernelloop.data.tables import Rejects
from kernelloop.sandbox import Judge


@common.judging(*common.CHECKS, "engine")
def curate(
    judge_options: dict[str, Any],
    output: Annotated[Path, typer.Option(help="The folder for every stage's files; for `select FILE`, a file.")],
    stage: Annotated[
        stages.CurationStage | None, typer.Argument(help="Run only this stage.", show_default="all")
    ] = None,
    files: Annotated[
        list[str] | None, typer.Argument(help="For `select`, a file of judged samples. For `tasks`, what to import.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of settings.", show_default="those that the folder began with")
    ] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE, over the file.")] = None,
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", help="Modules, a data set, or a GRPO or evaluation folder: a path or a hub name."),
    ] = None,
    run_tasks: Annotated[str | None, typer.Option(help="The suite of an imported run that lacks its tasks.")] = None,
    licence: Annotated[str | None, typer.Option("--licence", "--license", help="That of each --import.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="A suite whose tasks must not be trained on.")] = None,
    teacher: Annotated[str | None, typer.Option(help="The model that answers.", show_default="rule-based")] = None,
    teacher_url: Annotated[str | None, typer.Option(help="Its OpenAI-compatible server.", show_default="local")] = None,
    rule: Annotated[Rule | None, typer.Option(help="What to keep.", show_default="concur; for runs, fastest")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Gather tasks, answer and judge them, and export the pairs worth training on. Run again, it continues."""
    if files and not (stage == "tasks" or (stage == "select" and len(files) == 1)):
        raise UserError("only `select` takes a file, and `tasks` what to import; other stages read the --output folder")
    if config is None and (output / stages.CONFIG).is_file():
        config = output / stages.CONFIG
    paths = [*(imports or ()), *(files if files and stage == "tasks" else ())]
    if (licence or run_tasks) and not paths:
        raise UserError(f"{'--licence' if licence else '--run-tasks'} is for --import")
    values = STANDALONE | (read_yaml(config) if config else {})
    entries = [{"path": path, "licence": licence, "tasks": run_tasks} for path in paths]
    values |= common.given(imports=entries or None, exclude=exclude or None, select=rule)
    if teacher or teacher_url:
        before = values.get("teacher")
        values["teacher"] = (before if isinstance(before, dict) else {}) | common.given(model=teacher, url=teacher_url)
    source = str(config) if config and not (overrides or teacher or teacher_url) else "settings"
    recipe = validate(CurateConfig, override(values, overrides or ()), source)

    if files and stage == "select":
        counts = _select(Path(files[0]), output, recipe)
    else:
        chosen = (stage,) if stage else stages.STAGES
        stages.check_folder(recipe, output, chosen)
        settings = common.settings(**judge_options)
        with Judge(settings) if stages.needs_a_judge(recipe, chosen) else contextlib.nullcontext() as judge:
            stages.curate(recipe, judge, output, chosen)
        counts = json.loads(read_text(output / "funnel.json")) if "export" in chosen else {}
    if as_json and counts:
        print(json.dumps(counts))


def _select(source: Path, output: Path, recipe: CurateConfig) -> dict[str, Any]:
    if output.exists() and not output.is_file():
        raise UserError(f"{output} is not a file: name one, such as kept.jsonl")
    rejects = Rejects(output.with_name(f"{output.stem}.rejected.jsonl"))
    counts = select_file(source, output, recipe.select, rejects, noise=recipe.noise, seed=recipe.seed)
    rejects.save(append=False)
    return counts | {"set_aside": len(rejects)}
