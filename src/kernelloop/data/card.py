"""The data set's card, from which `datasets` also learns its files and columns."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

import yaml

from kernelloop.core.files import replacing, write_atomic
from kernelloop.core.markdown import plain, table
from kernelloop.core.progress import say
from kernelloop.data.config import CurateConfig
from kernelloop.data.difficulty import SampleFacts
from kernelloop.sandbox import Status

CARD = "README.md"
MAX_LISTED = 200
MAX_POINTS = 5000

# Declared, since a column that is null in all of one file's rows has no type of its own.
_CREDIT = {"version": "int64", "group": "string", "provenance": "string", "licence": "string", "difficulty": "string"}
PAIR_COLUMNS = _CREDIT | dict.fromkeys(("task_id", "origin", "author", "schedule", "gpu"), "string")
PAIR_COLUMNS |= {"turn": "int64", "speedup": "float64"}
_TASK_COLUMNS = _CREDIT | dict.fromkeys(("name", "source", "rated_by"), "string")
_TASK_COLUMNS |= {"samples": "int64", "pass_rate": "float64", "reasoning_tokens": "float64"}
_SPLITS = {"pairs": {"train": "sft", "validation": "validation"}, "tasks": {"train": "rl_tasks", "test": "test_tasks"}}
_WRITERS = {
    "rule-generated": "templates; this reasoning is no model's and no person's",
    "model-written": "a teacher, or the model of an imported run",
    "imported": "as published, judged again",
}


def write(
    folder: Path, config: CurateConfig, funnel: Mapping[str, Any], files: Mapping[str, str], outcomes: list[SampleFacts]
) -> None:
    statuses = ", ".join(f"{count:,} {status}" for status, count in funnel["statuses"].items()) or "none"
    suites = ", ".join(f"{plain(Path(name).name)} ({count:,} tasks)" for name, count in funnel["suites"].items())
    times = f"Speedups were measured on {plain(', '.join(funnel['gpus']))}."
    if not funnel["timed"]:
        fallback = ", so each task's shortest correct sample was kept" if config.select in ("concur", "fastest") else ""
        times = f"There are no GPU times{fallback}."
    elif funnel["shared_gpu"]:
        times += f" {funnel['shared_gpu']:,} samples were timed while a teacher may have used the same GPU."
    parts = [
        f"---\n{_header(files)}---",
        "# Judged GPU kernels",
        "PyTorch modules with reasoning and kernels, curated by kernelloop. Every answer passed its judge, and no task"
        f" is in two splits. The rule of selection was `{config.select}`. {times}",
        "## Sources and licences",
        _table(("source", "licence", "tasks", "pairs"), (row.values() for row in funnel["sources"])),
        _table(
            ("origin", "reasoning and code", "author", "pairs"),
            ((row["origin"], _WRITERS[row["origin"]], row["author"], row["pairs"]) for row in funnel["authors"]),
        ),
        "## Funnel",
        _table(("step", "count"), _steps(funnel)),
        f"Verdicts: {statuses}.",
        "## Overlap with evaluation",
        f"Checked by operator graph against {suites}." if suites else "Not checked against any published suite.",
    ]
    if singles := funnel["single_operators"]:
        shown = ((name, match.rpartition(": ")[2]) for name, match in singles.items())
        parts += ["These single operators stayed:", _table(("task", "equals"), shown)]
    if config.plots and (plots := _plots(folder, outcomes)):
        parts += ["## Reasoning length", *(f"![{title}]({name})" for name, title in plots.items())]
    write_atomic(folder / CARD, "\n\n".join(parts) + "\n")


def _header(files: Mapping[str, str]) -> str:
    chat = [{"name": "role", "dtype": "string"}, {"name": "content", "dtype": "string"}]
    configs, infos = list[dict[str, Any]](), []
    for name, splits in _SPLITS.items():
        if present := [{"split": split, "path": files[stem]} for split, stem in splits.items() if stem in files]:
            columns = PAIR_COLUMNS if name == "pairs" else _TASK_COLUMNS
            features: list[dict[str, Any]] = [{"name": column, "dtype": kind} for column, kind in columns.items()]
            if name == "pairs":
                features[:0] = [{"name": column, "list": [*map(dict, chat)]} for column in ("prompt", "completion")]
            configs.append({"config_name": name, "data_files": present} | ({} if configs else {"default": True}))
            infos.append({"config_name": name, "features": features})
    return yaml.safe_dump({"task_categories": ["text-generation"], "configs": configs, "dataset_info": infos})


def _steps(funnel: Mapping[str, Any]) -> Iterable[tuple[str, int]]:
    yield "tasks gathered", funnel["gathered"]
    yield from ((f"dropped: {why}", count) for why, count in funnel["dropped"].items())
    if funnel["refused"]:
        yield "refused at a later stage", funnel["refused"]
    yield "tasks admitted", funnel["admitted"]
    yield "samples", funnel["samples"]
    yield "judged", funnel["judged"]
    yield "correct", funnel["statuses"].get("correct", 0)
    yield "pairs kept", funnel["pairs"]
    if funnel["repair_pairs"]:
        yield "of those, repairs of a model's mistakes", funnel["repair_pairs"]
    yield "of those, for validation", funnel["validation_pairs"]
    yield "RL tasks", funnel["rl_tasks"]
    yield "test tasks", funnel["test_tasks"]


def _table(head: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = list(rows)
    more = f"\n\n{len(lines) - MAX_LISTED:,} more are in `funnel.json`." if len(lines) > MAX_LISTED else ""
    return table(head, lines[:MAX_LISTED]) + more


def _plots(folder: Path, outcomes: list[SampleFacts]) -> dict[str, str]:
    if not (telling := sorted((outcome for outcome in outcomes if outcome.telling), key=lambda o: o.tokens)):
        return {}
    try:
        from matplotlib.figure import Figure
    except ImportError:
        say("The card has no plots: they need matplotlib (pip install 'kernelloop[train]')")
        return {}
    titles = {"correctness.png": "Correctness by reasoning length", "speedup.png": "Speedup by reasoning length"}
    figures = [Figure(figsize=(6.4, 3.6), layout="constrained") for _ in titles]
    passed, speed = (figure.subplots() for figure in figures)
    for number, origin in enumerate(_WRITERS):
        style: dict[str, Any] = {"color": f"C{number}"}
        if bins := _bins([outcome for outcome in telling if outcome.origin == origin]):
            shares = [100 * fmean(outcome.status is Status.CORRECT for outcome in part) for part in bins]
            label = f"{origin} ({sum(map(len, bins)):,} first attempts)"
            passed.plot([median(o.tokens for o in part) for part in bins], shares, "o-", label=label, **style)
        if timed := [(o.tokens, o.speedup) for o in telling if o.origin == origin and o.speedup]:
            lengths, speedups = zip(*timed[:: -(-len(timed) // MAX_POINTS)], strict=True)
            speed.scatter(lengths, speedups, s=10, alpha=0.4, label=f"{origin} ({len(timed):,})", **style)
    passed.set(ylabel="correct (%)", ylim=(-4, 104))
    passed.legend()
    if speed.collections:
        speed.set(ylabel="speedup over the baseline", yscale="log")
        speed.axhline(1, color="grey", linewidth=0.8)
        speed.legend()
    else:
        speed.text(0.5, 0.5, "No sample was timed on a GPU", ha="center", transform=speed.transAxes)
        speed.set(xticks=[], yticks=[])
    for figure, (name, title) in zip(figures, titles.items(), strict=True):
        figure.axes[0].set(title=title, xlabel="tokens of reasoning")
        with replacing(folder / name) as draft:
            figure.savefig(draft, format="png", dpi=120)
    return titles


def _bins(ordered: list[SampleFacts]) -> list[list[SampleFacts]]:
    """Up to ten groups of like size. Equal lengths stay together."""
    size, bins = max(5, len(ordered) // 10), list[list[SampleFacts]]()
    for outcome in ordered:
        if not bins or (len(bins[-1]) >= size and outcome.tokens > bins[-1][-1].tokens):
            bins.append([])
        bins[-1].append(outcome)
    return bins
