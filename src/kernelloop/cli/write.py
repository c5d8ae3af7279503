"""`kernelloop write`, `kernelloop optimize` and `kernelloop export`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kernelloop import inference
from kernelloop.cli import common
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.progress import printable, say
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.solving import Authors
from kernelloop.policy import SHIPPED
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task
from kernelloop.training import export as exporting

DEFAULT, OPTIMIZING = inference.Budget(), OptimizeOptions()


@common.judging(*common.CHECKS, "baseline", "extra_shapes")
def write(
    judge_options: dict[str, Any],
    task: Annotated[Path, typer.Argument(help="A file that defines Model, get_inputs and get_init_inputs.")],
    output: Annotated[Path, typer.Option(help="The file for the kernel.")],
    model: Annotated[
        str | None, typer.Option(help="A model or adapter: a folder, a hub name, or a name on --model-url.")
    ] = None,
    proposer: Annotated[
        list[str] | None,
        typer.Option(
            help="Who else is asked: writer, shipped or a model; may be repeated.",
            show_default="writer and shipped, without --model",
        ),
    ] = None,
    model_url: common.UrlOption = None,
    vllm: common.VllmOption = False,
    samples: Annotated[int, typer.Option(help="Replies a round.")] = DEFAULT.samples,
    rounds: int = DEFAULT.rounds,
    refine: Annotated[int, typer.Option(help="How many of the best answers go back to the model.")] = DEFAULT.refine,
    verdicts: Annotated[int, typer.Option(help="How many schedules the writer may try.")] = DEFAULT.verdicts,
    seconds: Annotated[float | None, typer.Option(help="Start no further round after this long.")] = None,
    whole: Annotated[bool, typer.Option(help="Ask a model for a whole network, before its fragments.")] = True,
    first_correct: Annotated[
        bool, typer.Option("--first-correct", help="Start no further round once an answer is correct.")
    ] = False,
    temperature: float = DEFAULT.temperature,
    max_new_tokens: Annotated[int, typer.Option(help="The longest reply.")] = DEFAULT.max_new_tokens,
    seed: int = DEFAULT.seed,
    as_json: common.JsonOption = False,
) -> None:
    """Write the best kernel that the judge accepts. It always sanitizes. Exits 1 if there is none."""
    loaded = Task.load(task)
    folder = next((each for each in output.absolute().parents if os.access(each, os.F_OK)), output)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"cannot write {output}: {folder} is not a folder that you may write to")
    if output.is_dir() or (output.exists() and output.samefile(task)):
        raise UserError(f"{output} is {'a folder' if output.is_dir() else 'the task'}: name a file for the kernel")
    limits = {"samples": samples, "rounds": rounds, "refine": refine, "seconds": seconds, "seed": seed}
    limits |= {"temperature": temperature, "max_new_tokens": max_new_tokens, "verdicts": verdicts}
    budget = validate(inference.Budget, limits | {"whole": whole, "first_correct": first_correct}, "options")
    judge_options.update(profile=True, sanitize=True)
    settings = common.settings(**judge_options)
    named = model or (SHIPPED if model_url or vllm else None)
    spec = common.model_spec(named, model_url, vllm) if named else None
    Authors.of(spec, proposer, settings.device)  # A model that does not exist is refused before the judge starts.
    try:
        with Judge(settings) as judge:
            written = inference.write(loaded, model=spec, proposers=proposer, judge=judge, budget=budget)
    except inference.Unsolved as unsolved:
        reason = " ".join(str(unsolved).split())
        say(f"No kernel was written: {reason}")
        if as_json:
            print(json.dumps({"version": 1, "output": None, "reason": reason}))
        sys.exit(1)
    written.save(output)
    (say if as_json else typer.echo)(printable(f"Wrote {output}, by {written.origin}. {written.summary}"))
    if as_json:
        found = {"output": str(output), "confirmed": written.confirmed, "origin": written.origin}
        found |= {"fragments": written.fragments, "speedup_over_compile": written.speedup_over_compile}
        print(json.dumps(written.verdict.model_dump(mode="json") | found))


def optimize(
    model: Annotated[str, typer.Argument(help="A Hugging Face model for text or images: a folder or a hub name.")],
    batch: Annotated[int, typer.Option(min=1, max=1 << 16)] = 1,
    tokens: Annotated[int, typer.Option(min=1, max=1 << 20, help="The length of each text.")] = 128,
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto",
    device: common.DeviceOption = None,
    output: Annotated[Path | None, typer.Option(help="The folder for the kernels.", show_default="the cache")] = None,
    seconds: Annotated[float, typer.Option(help="Start no fragment's search after this long.")] = OPTIMIZING.seconds,
    verdicts: Annotated[int, typer.Option(help="Schedules to try for each fragment.")] = OPTIMIZING.verdicts,
    cuda_graphs: Annotated[bool, typer.Option("--cuda-graphs", help="Leave the host's time out.")] = False,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only the configuration.")] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Find and save kernels for one forward pass of a model, and print what became of each fragment."""
    given = {"folder": output, "seconds": seconds, "verdicts": verdicts, "cuda_graphs": cuda_graphs, "quiet": True}
    options = validate(OptimizeOptions, given, "options")
    if output and output.exists() and not output.is_dir():
        raise UserError(f"{output} is not a folder")

    from kernelloop.inference.optimizing.pretrained import optimize_pretrained

    report = optimize_pretrained(model, batch, tokens, dtype, device, random_weights, options)
    print(json.dumps(report.as_json()) if as_json else report)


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
