"""`kernelloop write` and `kernelloop export`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop import inference
from kernelloop.cli import common
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.policy import SHIPPED
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task
from kernelloop.training import export as exporting

DEFAULT = inference.Budget()


@common.judging(*common.CHECKS, "baseline", "extra_shapes")
def write(
    judge_options: dict[str, Any],
    task: Annotated[Path, typer.Argument(help="A file that defines Model, get_inputs and get_init_inputs.")],
    output: Annotated[Path, typer.Option(help="The file for the kernel.")],
    model: Annotated[
        str, typer.Option(help="A model or adapter: a folder, a hub name, or a name on --model-url.")
    ] = SHIPPED,
    model_url: common.UrlOption = None,
    vllm: common.VllmOption = False,
    samples: Annotated[int, typer.Option(help="Replies a round.")] = DEFAULT.samples,
    rounds: int = DEFAULT.rounds,
    refine: Annotated[int, typer.Option(help="How many of the best answers go back to the model.")] = DEFAULT.refine,
    seconds: Annotated[float | None, typer.Option(help="Start no round after this long.")] = None,
    temperature: float = DEFAULT.temperature,
    max_new_tokens: Annotated[int, typer.Option(help="The longest reply.")] = DEFAULT.max_new_tokens,
    seed: int = DEFAULT.seed,
    as_json: common.JsonOption = False,
) -> None:
    """Write the best kernel that the judge accepts. It always sanitizes. Exits 1 if there is none."""
    loaded = Task.load(task)
    if output.is_dir() or (output.exists() and output.samefile(task)):
        raise UserError(f"{output} is {'a folder' if output.is_dir() else 'the task'}: name a file for the kernel")
    limits = {"samples": samples, "rounds": rounds, "refine": refine, "seconds": seconds, "seed": seed}
    limits |= {"temperature": temperature, "max_new_tokens": max_new_tokens}
    budget = validate(inference.Budget, limits, "options")
    judge_options.update(profile=True, sanitize=True)
    settings = common.settings(**judge_options)
    generator = common.opened(model, model_url, vllm, settings.device)
    try:
        with Judge(settings) as judge:
            written = inference.write(loaded, model=generator, judge=judge, budget=budget)
    except inference.Unsolved as unsolved:
        reason = " ".join(str(unsolved).split())
        say(f"No kernel was written: {reason}")
        if as_json:
            print(json.dumps({"version": 1, "output": None, "reason": reason}))
        sys.exit(1)
    written.save(output)
    (say if as_json else typer.echo)(f"Wrote {output}. {written.summary}")
    if as_json:
        found = {"output": str(output), "confirmed": written.confirmed}
        print(json.dumps(written.verdict.model_dump(mode="json") | found))


def export(
    model: Annotated[str, typer.Argument(help="A trained model or adapter.")],
    output: Annotated[Path, typer.Option(help="A new folder.")],
    dtype: Annotated[exporting.Dtype, typer.Option(help="auto is as saved, or float32 for an adapter.")] = "auto",
    shard_megabytes: Annotated[int, typer.Option(min=1)] = 4000,
    licence: Annotated[str | None, typer.Option("--licence", "--license", help="For the card, such as mit.")] = None,
    report: Annotated[list[Path] | None, typer.Option(help="A report.json for the card; may be repeated.")] = None,
) -> None:
    """Merge an adapter into its base, and write a folder that is ready for the hub, with its card."""
    exporting.export(model, output, dtype=dtype, shard_megabytes=shard_megabytes, licence=licence, report=report)
    say(f"Wrote {output}")
