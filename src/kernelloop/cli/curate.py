"""`kernelloop curate`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

import typer

from kernelloop.cli.common import DeviceOption, JsonOption, NoJailOption, TimeoutOption, settings
from kernelloop.config import override, read_yaml, validate
from kernelloop.data import stages
from kernelloop.data.config import CurateConfig
from kernelloop.files import read_text
from kernelloop.sandbox import Judge


def curate(
    output: Annotated[Path, typer.Option(help="The folder for every stage's files.")],
    stage: Annotated[stages.Stage | None, typer.Argument(help="Run only this stage.", show_default="all")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of settings.", show_default="those that the folder began with")
    ] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE, over the file.")] = None,
    device: DeviceOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
    unsafe_no_jail: NoJailOption = None,
) -> None:
    """Make tasks, answer and judge them, and export the pairs worth training on. Run again, it continues."""
    if config is None and (output / stages.CONFIG).is_file():
        config = output / stages.CONFIG
    values = override(read_yaml(config) if config else {}, overrides or ())
    recipe = validate(CurateConfig, values, "settings" if overrides else str(config))
    chosen = (stage,) if stage else stages.STAGES
    stages.check_folder(recipe, output, chosen)
    options = settings(device=device, timeout=timeout, unsafe_no_jail=unsafe_no_jail)
    with Judge(options) if set(chosen) & set(stages.NEED_A_JUDGE) else contextlib.nullcontext() as judge:
        stages.curate(recipe, judge, output, chosen)
    if as_json and "export" in chosen:
        print(json.dumps(json.loads(read_text(output / "funnel.json"))))
