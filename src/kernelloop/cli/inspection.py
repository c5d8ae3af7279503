"""`kernelloop inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from kernelloop.cli import common
from kernelloop.core.files import write_atomic
from kernelloop.core.progress import say
from kernelloop.pipeline.inspection import as_page, inspect_run, print_health

LOG_WIDTH = 160


def command(
    run: Annotated[Path, typer.Argument(help="The output folder of `kernelloop run`, sft/train.py or rl/grpo.py.")],
    html: Annotated[Path | None, typer.Option(help="Also write it as a page, with the examples' replies.")] = None,
    last: Annotated[int | None, typer.Option(min=1, help="Read only this many of GRPO's latest batches.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Show the health of a run, finished or not: its curves, errors, unsolved tasks, and where the time goes."""
    health = inspect_run(run, last)
    if html:
        write_atomic(html, as_page(health))
    if as_json:
        print(json.dumps(health.model_dump()))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = LOG_WIDTH
        print_health(health, console)
    if html:
        say(f"The page is in {html}")
