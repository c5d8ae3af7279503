"""`kernelloop eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop.cli import common
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.eval import Answers, Sampling, evaluate, read_answers, summary_lines, write_report
from kernelloop.eval.answers import writers_answers
from kernelloop.policy import Generator
from kernelloop.policy.prompt import Language
from kernelloop.sandbox import Judge
from kernelloop.sandbox.runtime import gpus
from kernelloop.tasks.decoder import Size
from kernelloop.tasks.suite import load_suite


@common.judging(*common.CHECKS, "protocol", "engine", "baseline", "outage_seconds")
def command(
    judge_options: dict[str, Any],
    suite: Annotated[
        str,
        typer.Option(
            help="'decoder', 'decoder-train', 'kernelbench' or a checkout of it, a folder of tasks, a task, or rows."
        ),
    ],
    output: Annotated[Path, typer.Option(help="The folder for the reports. Give it again to continue.")],
    model: Annotated[
        list[str] | None, typer.Option(help="A model or adapter: a folder or a hub name. Repeat it to compare.")
    ] = None,
    answers: Annotated[
        list[str] | None, typer.Option(help="A folder of ready answers, 'reference' or 'writer'. Repeat it to compare.")
    ] = None,
    size: Annotated[
        Size | None, typer.Option(help="Of decoder tasks: tiny runs on a CPU.", show_default="full")
    ] = None,
    model_config: Annotated[
        Path | None, typer.Option(help="Make the decoder suite from this Llama-like config.json.")
    ] = None,
    levels: Annotated[str, typer.Option(help="KernelBench levels, such as 1,2.", show_default="1,2,3")] = "",
    limit: Annotated[int | None, typer.Option(help="Take this many tasks, from each group in turn.")] = None,
    samples: Annotated[int | None, typer.Option(help="Replies for each task.", show_default="1")] = None,
    temperature: Annotated[float | None, typer.Option(show_default="0 for one sample, else 0.8")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest reply.", show_default="8192")] = None,
    seed: Annotated[int | None, typer.Option(show_default="0")] = None,
    model_url: common.UrlOption = None,
    vllm: common.VllmOption = False,
    language: Annotated[Language, typer.Option(help="What to ask for. cuda uses the live engine.")] = "triton",
    all_baselines: Annotated[
        bool | None,
        typer.Option(help="Also time eager, torch.compile and a copy.", show_default="for --suite decoder"),
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Score a model or ready answers on a suite of tasks."""
    if bool(model) == bool(answers):
        raise UserError("give either --model or --answers")
    given = common.given(samples=samples, temperature=temperature, max_new_tokens=max_new_tokens, seed=seed)
    if answers and (given or vllm or model_url):
        flag = next(iter(given), "vllm" if vllm else "model_url").replace("_", "-")
        raise UserError(f"--{flag} is for --model: every ready answer is scored")
    device, engine = judge_options["device"], judge_options.pop("engine")
    if language == "cuda" and engine not in (None, "live"):
        raise UserError(f"--language cuda needs the live engine, not {engine}")
    if all_baselines is None and suite == "decoder":
        all_baselines = True
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file: --output takes a folder")
    sampling = validate(Sampling, given, "sampling")
    engine = "live" if language == "cuda" else engine
    settings = common.settings(**judge_options, engine=engine, all_baselines=all_baselines)
    memory = min((gpu.memory for gpu in gpus.find()), default=None) if model_config and device != "cpu" else None
    tasks = load_suite(
        suite, levels=_levels(levels), limit=limit, size=size, model_config=model_config, gpu_memory=memory
    )
    sources: dict[str, Generator | Answers] = {
        name: common.opened(name, model_url, vllm, device) for name in model or ()
    }
    sources |= {folder: read_answers(folder, tasks) for folder in answers or () if folder != "writer"}

    with Judge(settings) as judge:
        if "writer" in (answers or ()):
            sources["writer"] = writers_answers(tasks, judge)
        evaluation = evaluate(tasks, sources, judge, output, sampling=sampling, suite=suite, language=language)
    report = write_report(output, evaluation)
    if as_json:
        print(json.dumps(report))
    for line in summary_lines(report):
        (say if as_json else typer.echo)(line)
    say(f"Wrote {output / 'report.html'}, report.json and samples.jsonl")


def _levels(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--levels takes numbers such as 1,2, not '{text}'") from None
