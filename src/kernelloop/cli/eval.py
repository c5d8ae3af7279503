"""`kernelloop eval`."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop.cli import common
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.eval import Answers, Sampling, evaluate, read_answers, summary_lines, write_report
from kernelloop.eval.answers import searched_answers, writers_answers
from kernelloop.eval.turns import check_turns
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy import Generator
from kernelloop.policy.prompt import Language
from kernelloop.sandbox import Judge
from kernelloop.sandbox.runtime import gpus
from kernelloop.search.writer import BUDGET, MAX_BUDGET
from kernelloop.tasks import Task
from kernelloop.tasks.decoder import Size
from kernelloop.tasks.suite import load_suite


@common.judging(*common.CHECKS, "protocol", "engine", "baseline", "workers_per_gpu", "outage_seconds")
def command(
    judge_options: dict[str, Any],
    suite: Annotated[
        str,
        typer.Option(
            help="'decoder', 'decoder-wide', 'decoder-train', 'kernelbench' or a checkout of it, a folder of tasks, "
            "a task, or rows."
        ),
    ],
    output: Annotated[Path, typer.Option(help="The folder for the reports. Give it again to continue.")],
    model: Annotated[
        list[str] | None, typer.Option(help="A model or adapter: a folder or a hub name. Repeat it to compare.")
    ] = None,
    answers: Annotated[
        list[str] | None,
        typer.Option(help="A folder of ready answers, 'reference', 'writer' or 'search'. Repeat it to compare."),
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_BUDGET, help="Verdicts for each task in search.", show_default=str(BUDGET)),
    ] = None,
    archive: Annotated[
        Path | None, typer.Option(help="Where search keeps its candidates.", show_default="archive/ in --output")
    ] = None,
    size: Annotated[
        Size | None, typer.Option(help="Of decoder tasks: tiny runs on a CPU.", show_default="full")
    ] = None,
    model_config: Annotated[Path | None, typer.Option(help="Make the decoder suite from this config.json.")] = None,
    draw_features: Annotated[
        bool, typer.Option("--draw-features", help="Give decoder-train's models features at random.")
    ] = False,
    leave_out: Annotated[
        list[str] | None, typer.Option(help="Keep this architecture, such as gemma-2, out of decoder-train.")
    ] = None,
    levels: Annotated[str, typer.Option(help="KernelBench levels, such as 1,2.", show_default="1,2,3")] = "",
    only: Annotated[
        list[str] | None, typer.Option(help="Take the tasks whose names match, such as '*gemma*'. May be repeated.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Take this many tasks, from each group in turn.")] = None,
    draw: Annotated[
        int | None, typer.Option(min=1, help="Take this many tasks of each group, at random but always the same.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="Replies for each task.", show_default="1")] = None,
    temperature: Annotated[float | None, typer.Option(show_default="0 for one sample, else 0.8")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest reply.", show_default="8192")] = None,
    seed: Annotated[int | None, typer.Option(show_default="0")] = None,
    turns: Annotated[
        int | None, typer.Option(help="Tries with the judge's feedback; the best counts.", show_default="1")
    ] = None,
    prompt_style: Annotated[
        PromptStyle | None, typer.Option(help="How tasks are shown.", show_default="as the model was trained")
    ] = None,
    model_url: common.UrlOption = None,
    vllm: common.VllmOption = False,
    language: Annotated[Language, typer.Option(help="What to ask for. cuda uses the live engine.")] = "triton",
    all_baselines: Annotated[
        bool | None,
        typer.Option(help="Also time eager, torch.compile and a copy.", show_default="for decoder and decoder-wide"),
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Score models, ready answers or both on a suite of tasks."""
    model, answers = model or [], answers or []
    if not model and not answers:
        raise UserError("give either --model or --answers, or both")
    if both := set(model) & set(answers):
        raise UserError(f"{min(both)} is given as --model and as --answers, and a report names each once")
    given = common.given(samples=samples, temperature=temperature, max_new_tokens=max_new_tokens, seed=seed)
    asking = common.given(turns=turns, prompt_style=prompt_style)
    if not model and (flags := given | asking | common.given(vllm=vllm or None, model_url=model_url)):
        raise UserError(f"--{next(iter(flags)).replace('_', '-')} is for --model: every ready answer is scored")
    if "search" not in answers and (flags := common.given(budget=budget, archive=archive)):
        raise UserError(f"--{next(iter(flags))} is for --answers search")
    check_turns(asking.get("turns", 1))
    device, engine = judge_options["device"], judge_options.pop("engine")
    if language == "cuda" and engine not in (None, "live"):
        raise UserError(f"--language cuda needs the live engine, not {engine}")
    if all_baselines is None and suite in ("decoder", "decoder-wide"):
        all_baselines = True
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file: --output takes a folder")
    sampling = validate(Sampling, given, "sampling")
    engine = "live" if language == "cuda" else engine
    settings = common.settings(**judge_options, engine=engine, all_baselines=all_baselines)
    memory = min((gpu.memory for gpu in gpus.find()), default=None) if model_config and device != "cpu" else None
    tasks = load_suite(
        suite,
        levels=common.parse_levels(levels),
        only=only or (),
        limit=limit,
        size=size,
        model_config=model_config,
        gpu_memory=memory,
        draw_features=draw_features,
        leave_out=leave_out or (),
    )
    if draw:
        tasks = _drawn(tasks, draw)
    sources: dict[str, Generator | Answers] = {name: common.opened(name, model_url, vllm, device) for name in model}
    sources |= {folder: read_answers(folder, tasks) for folder in answers if folder not in ("writer", "search")}

    with Judge(settings) as judge:
        if "writer" in answers:
            sources["writer"] = writers_answers(tasks, judge)
        if "search" in answers:
            sources["search"] = searched_answers(tasks, judge, budget or BUDGET, archive or output / "archive")
        # A report compares each with the one before it, so ready answers come first, as the models' baseline.
        ordered = {name: sources[name] for name in [*answers, *model]}
        evaluation = evaluate(
            tasks, ordered, judge, output, sampling=sampling, suite=suite, language=language, **asking
        )
    report = write_report(output, evaluation)
    if as_json:
        print(json.dumps(report))
    for line in summary_lines(report):
        (say if as_json else typer.echo)(line)
    say(f"Wrote {output / 'report.html'}, report.json and samples.jsonl")


def _drawn(tasks: Sequence[Task], count: int) -> list[Task]:
    """By a hash of their names, so that a larger draw holds a smaller one."""
    chosen = defaultdict[str, set[str]](set)
    for task in sorted(tasks, key=lambda task: hashlib.sha256(task.name.encode()).digest()):
        if len(chosen[task.group]) < count:
            chosen[task.group].add(task.name)
    return [task for task in tasks if task.name in chosen[task.group]]
