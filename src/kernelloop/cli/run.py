"""`kernelloop run`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from kernelloop import pipeline
from kernelloop.cli.common import (
    DeviceOption,
    JsonOption,
    JudgeOption,
    NoJailOption,
    OutageOption,
    TimeoutOption,
    settings,
)
from kernelloop.eval import summary_lines


def run(
    recipe: Annotated[str, typer.Argument(help=f"A YAML file, or one of: {', '.join(pipeline.built_in())}.")],
    output: Annotated[Path, typer.Option(help="The folder for the data, the models and the report.")],
    until: Annotated[pipeline.Stage, typer.Option(help="Stop after this stage.")] = "evaluate",
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE over the recipe, such as sft.max_steps=100.")
    ] = None,
    device: DeviceOption = None,
    timeout: TimeoutOption = None,
    url: JudgeOption = None,
    outage_seconds: OutageOption = None,
    as_json: JsonOption = False,
    unsafe_no_jail: NoJailOption = None,
) -> None:
    """Curate, fine-tune, train with GRPO, and score each model on unseen tasks. Run again, it continues."""
    loaded = pipeline.load_recipe(recipe, overrides or ())
    judge = settings(
        loaded.judge,
        device=device,
        timeout=timeout,
        url=url,
        outage_seconds=outage_seconds,
        unsafe_no_jail=unsafe_no_jail,
    )
    with redirect_stdout(sys.stderr):  # Whatever a library prints.
        report = pipeline.run(loaded.model_copy(update={"judge": judge}), output, until)
    if as_json:
        print(json.dumps(report or {"version": 1, "until": until}))
    elif report is None:
        print(f"Stopped after {until}. Run it again without --until to go on.")
    else:
        print(*summary_lines(report), f"The report is {output / 'report.html'}", sep="\n")
