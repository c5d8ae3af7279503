"""A run's health as text and as a page. Both show the same tables, and all that a model wrote stays text."""

import math
from collections.abc import Iterator, Sequence
from importlib.resources import files
from statistics import fmean
from typing import Any, NamedTuple

import jinja2
from rich import box, table
from rich.console import Console
from rich.text import Text

from kernelloop.core.progress import duration, printable
from kernelloop.eval.page import percent, times
from kernelloop.pipeline.inspection.answers import LISTED
from kernelloop.pipeline.inspection.types import AnswerStats, RunHealth, SavedReply, StageHealth

CURVES = """
    loss mean_token_accuracy reward judge/correct judge/speedup judge/equal_groups judge/cut_off entropy kl
    completions/mean_length grad_norm learning_rate eval_loss eval_reward eval_judge/correct eval_judge/speedup
""".split()  # noqa: SIM905
BARS, TEXT_POINTS, PAGE_POINTS = "▁▂▃▄▅▆▇█", 32, 300


class HealthTable(NamedTuple):
    """Rows of text. On the page, each row may open to show the reply of that index in `examples`."""

    title: str
    head: Sequence[str]
    rows: list[Sequence[str]]
    examples: Sequence[SavedReply] = ()


class Curve(NamedTuple):
    """A metric's points, averaged down to few and scaled to the unit square, and the ranges that they span."""

    name: str
    points: list[tuple[float, float]]
    steps: tuple[int, int]
    first: str
    last: str
    low: str
    high: str


def print_health(health: RunHealth, console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    line(f"{health.run}: {health.state}", "bold")
    for stage in health.stages:
        line("")
        line(_heading(stage), "bold")
        for fact in _facts(stage):
            line(f"  {fact}")
        for warning in stage.warnings:
            line(f"  warning: {warning}", "yellow")
        drawn = BARS if console.encoding.startswith("utf") else "_.-=+*#@"
        rows: list[Sequence[str]] = [
            (curve.name, "".join(drawn[round(7 * y)] for _, y in curve.points), curve.first, curve.last)
            for curve in _curves(stage, TEXT_POINTS)
        ]
        for shown in [HealthTable("Curves", ("metric", "", "first", "last"), rows), *_tables(stage)]:
            if shown.rows:
                line("")
                line(f"  {shown.title}", "bold")
                grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim")
                for name in shown.head:
                    grid.add_column(name, overflow="fold")
                for row in shown.rows:
                    grid.add_row(*(Text(printable(cell)) for cell in row))
                console.print(grid)


def as_page(health: RunHealth) -> str:
    """One file, with no scripts and nothing to fetch."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("health.html.j2").read_text("utf-8"))
    stages = [
        {
            "heading": _heading(stage),
            "facts": list(_facts(stage)),
            "warnings": stage.warnings,
            "curves": _curves(stage, PAGE_POINTS),
            "tables": [shown for shown in _tables(stage) if shown.rows],
        }
        for stage in health.stages
    ]
    return template.render(health=health, stages=stages).encode(errors="replace").decode()


def _heading(stage: StageHealth) -> str:
    return f"{stage.kind if stage.name in ('.', stage.kind) else f'{stage.name} ({stage.kind})'}: {stage.state}"


def _facts(stage: StageHealth) -> Iterator[str]:
    if stage.steps is not None:
        text = f"step {stage.steps:,}{f' of {stage.max_steps:,}' if stage.max_steps else ''}"
        text += f" after {duration(stage.seconds or 0)}"
        if stage.state != "finished" and stage.max_steps and stage.steps and stage.seconds:
            whole = min(stage.seconds * stage.max_steps / stage.steps, stage.max_seconds or math.inf)
            text += f", with about {duration(max(0.0, whole - stage.seconds))} to go"
        yield text if stage.saved_step is None else f"{text}; saved up to step {stage.saved_step:,}"
    if stage.counts:
        yield ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in stage.counts.items())
    if stage.best:
        yield f"best/ is step {stage.best.step:,}, with {stage.best.metric} {stage.best.value:.4g}"
    if stage.kept:
        yield f"kept: {', '.join(stage.kept[-LISTED:])}{' and earlier ones' if len(stage.kept) > LISTED else ''}"


def _curves(stage: StageHealth, most: int) -> list[Curve]:
    found = []
    for name in CURVES:
        if not (points := stage.curves.get(name)) or (name, stage.kind) == ("loss", "grpo"):  # It says nothing there.
            continue
        size = -(-len(points) // most)
        means = [tuple(map(fmean, zip(*points[i : i + size], strict=True))) for i in range(0, len(points), size)]
        (left, right), (low, high) = ((min(values), max(values)) for values in zip(*means, strict=True))
        scaled = [((x - left) / (right - left or 1), (y - low) / (high - low) if high > low else 0.5) for x, y in means]
        figures = (f"{value:.4g}" for value in (points[0][1], points[-1][1], low, high))
        found.append(Curve(name, scaled, (points[0][0], points[-1][0]), *figures))
    return found


def _tables(stage: StageHealth) -> Iterator[HealthTable]:
    yield HealthTable("Where the time goes", ("part", "time", "share"), _shares(stage.time))
    for name, stats in stage.answers.items():
        for shown in _answer_tables(stats):
            yield shown._replace(title=f"{shown.title} ({name})")
    head = ("started", "from step", "commit", "judge", "versions")
    yield HealthTable("Starts", head, [_start(start) for start in stage.starts if start["started"]][-LISTED:])


def _shares(seconds: dict[str, float]) -> list[Sequence[str]]:
    whole = sum(seconds.values())
    return [(name, duration(part), percent(part / whole)) for name, part in seconds.items() if part > 0]


def _answer_tables(stats: AnswerStats) -> Iterator[HealthTable]:
    yield HealthTable(
        f"{stats.answers:,} answers to {stats.tasks:,} tasks",
        ("status", "answers", "share"),
        [(status, f"{count:,}", percent(count / stats.answers)) for status, count in stats.statuses.items()],
    )
    yield HealthTable(
        "By family",
        ("family", "tasks", "answers", "correct", "speedup"),
        [
            (n, f"{f.tasks:,}", f"{f.answers:,}", percent(f.correct), times(f.speedup))
            for n, f in stats.families.items()
        ],
    )
    yield HealthTable(
        "The commonest errors",
        ("count", "status", "message", "example"),
        [(f"{e.count:,}", e.status, " ".join(e.message.split())[:240], _where(e.example)) for e in stats.errors],
        [error.example for error in stats.errors],
    )
    unsolved = list(stats.never_solved.items())
    rows: list[Sequence[str]] = [(task, f"{count:,}") for task, count in unsolved[:LISTED]]
    yield HealthTable(f"Tasks never solved: {len(unsolved):,}", ("task", "answers"), rows)
    suspects = stats.suspect_speedups[:LISTED]
    yield HealthTable(
        f"Speedups too good to trust: {len(stats.suspect_speedups):,}",
        ("speedup", "why", "answer"),
        [(times(suspect.speedup), suspect.why, _where(suspect.example)) for suspect in suspects],
        [suspect.example for suspect in suspects],
    )
    yield HealthTable("The judge's work", ("stage", "time", "share"), _shares(stats.judge_seconds))


def _where(example: SavedReply) -> str:
    return f"{example.task[:80]}, {example.file}:{example.line}"


def _start(start: dict[str, Any]) -> Sequence[str]:
    made_by, judge = start["made_by"], start["made_by"]["judge"]
    rules = f"{judge.get('protocol')}, {judge.get('policy')}, {judge.get('gpu') or 'no GPU'}" if judge else "-"
    versions = ", ".join(f"{name} {made_by['versions'].get(name)}" for name in ("torch", "triton", "trl"))
    return start["started"], str(start["from_step"]), made_by["commit"] or "-", rules, versions
