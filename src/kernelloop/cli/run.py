"""`kernelloop run`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop import pipeline
from kernelloop.cli import common
from kernelloop.eval import summary_lines


@common.judging("outage_seconds")
def run(
    judge_options: dict[str, Any],
    recipe: Annotated[str, typer.Argument(help=f"A YAML file, or one of: {', '.join(pipeline.built_in())}.")],
    output: Annotated[Path, typer.Option(help="The folder for the data, the models and the report.")],
    until: Annotated[pipeline.Stage, typer.Option(help="Stop after this stage.")] = "evaluate",
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE over the recipe, such as sft.max_steps=100.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Curate, fine-tune, train with GRPO, and score each model on unseen tasks. Run again, it continues."""
    loaded = pipeline.load_recipe(recipe, overrides or ())
    judge = common.settings(loaded.judge, **judge_options)
    with redirect_stdout(sys.stderr):  # Whatever a library prints.
        report = pipeline.run(loaded.model_copy(update={"judge": judge}), output, until)
    if as_json:
        print(json.dumps(report or {"version": 1, "until": until}))
    elif report is None:
        print(f"Stopped after {until}. Run it again without --until to go on.")
    else:
        print(*summary_lines(report), f"The report is {output / 'report.html'}", sep="\n")
