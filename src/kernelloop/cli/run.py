"""`kernelloop run`."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop import pipeline
from kernelloop.cli import common
from kernelloop.core.progress import say
from kernelloop.eval import summary_lines
from kernelloop.pipeline import packing
from kernelloop.training import stopping


@common.judging("outage_seconds")
def run(
    judge_options: dict[str, Any],
    recipe: Annotated[str, typer.Argument(help=f"A YAML file, or one of: {', '.join(pipeline.built_in())}.")],
    output: Annotated[Path, typer.Option(help="The folder for the data, the models and the report.")],
    until: Annotated[pipeline.Stage, typer.Option(help="Stop after this stage.")] = "evaluate",
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE over the recipe, such as sft.max_steps=100.")
    ] = None,
    stop_after: Annotated[
        float | None, typer.Option(min=0.001, max=1e8, metavar="SECONDS", help="Save and exit 75 after this long.")
    ] = None,
    pack: Annotated[
        Path | None, typer.Option(help="On ending, write a small copy of the run there, to move to another machine.")
    ] = None,
    unpack: Annotated[Path | None, typer.Option(help="Continue from such a copy, unless --output holds a run.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Curate, fine-tune, train with GRPO, and score each model on unseen tasks. Run again, it continues."""
    loaded = pipeline.load_recipe(recipe, overrides or ())
    loaded = loaded.model_copy(update={"judge": common.settings(loaded.judge, **judge_options)})
    if pack:
        packing.check_target(pack, output)
    if unpack and not packing.unpack(unpack, output):
        say(f"{output} holds a run, which continues: {unpack} is not used")
    report = stop = None
    # Whatever a library prints goes to standard error.
    with redirect_stdout(sys.stderr), packing.packed_afterwards(loaded, output, pack) if pack else nullcontext():
        try:
            with stopping.limited(stop_after):
                report = pipeline.run(loaded, output, until)
        except stopping.Stopped as stopped:
            stop = str(stopped)
    if stop:
        print(json.dumps({"version": 1, "stopped": stop}) if as_json else stop)
        sys.exit(stopping.EXIT_STATUS)
    if as_json:
        print(json.dumps(report or {"version": 1, "until": until}))
    elif report is None:
        print(f"Stopped after {until}. Run it again without --until to go on.")
    else:
        print(*summary_lines(report), f"The report is {output / 'report.html'}", sep="\n")
