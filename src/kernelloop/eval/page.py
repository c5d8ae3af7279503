"""The report as one page, with no scripts and nothing to fetch."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from kernelloop.eval.facets import FACETS
from kernelloop.eval.metrics import GAPS, fast_p, split
from kernelloop.eval.types import Evaluation, Sample

MAX_TASKS = 500
MAX_TEXT = 12_000
MAX_REASONS = 8
MAX_POINTS = 400
CURVE_END = 4


def render(report: Mapping[str, Any], evaluations: Sequence[Evaluation]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "times": times, "clip": _clip, "plain": _plain}
    environment.filters["points"] = lambda share: f"{100 * share:+.1f}"
    template = environment.from_string(files(__package__).joinpath("report.html.j2").read_text("utf-8"))
    names = list(dict.fromkeys(name for evaluation in evaluations for name in evaluation.samples))
    suites = [_suite(*pair) for pair in zip([report, *report["further"]], evaluations, strict=True)]
    page = template.render(
        suites=suites,
        training={stage: _stage(summary) for stage, summary in report["training"].items()},
        colours={name: f"m{index % 6}" for index, name in enumerate(names)},
        gaps=GAPS,
        facet_names=FACETS,
        curve_end=CURVE_END,
    )
    return page.encode(errors="replace").decode()


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def times(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def _suite(summary: Mapping[str, Any], evaluation: Evaluation) -> dict[str, Any]:
    by_task = {name: split(samples, lambda sample: sample.task) for name, samples in evaluation.samples.items()}
    tasks = [
        {
            "task": task,
            "best": min((sample for model in by_task.values() for sample in model[task.name]), key=rank),
            "tallies": {name: _tally(model[task.name]) for name, model in by_task.items()},
        }
        for task in evaluation.tasks[:MAX_TASKS]
    ]
    curves = {}
    if evaluation.gpu is not None:
        steps = [CURVE_END * step / 80 for step in range(81)]
        curves = {name: [(p, fast_p(model.values(), p)) for p in steps] for name, model in by_task.items()}
    return {
        **summary,
        "ks": sorted({k for model in summary["models"].values() for k in model["pass_at"]} - {"1"}, key=int),
        "decoder": any("looped" in model for model in summary["models"].values()),
        "facets": {key: list(next(iter(summary["models"].values()))[key]) for key in FACETS},
        "reasons": {name: _reasons(samples) for name, samples in evaluation.samples.items()},
        "curves": curves,
        "tasks": tasks,
        "total": len(evaluation.tasks),
    }


def rank(sample: Sample) -> tuple[bool, int, float, int]:
    return not sample.answer, *sample.verdict.rank


def _tally(samples: Sequence[Sample]) -> dict[str, int]:
    return {"correct": sum(sample.verdict.correct for sample in samples), "samples": len(samples)}


def _reasons(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """The commonest failures. Messages that differ only in their numbers count as one."""
    failed = [sample for sample in samples if not sample.verdict.correct]
    alike = split(failed, lambda s: s.verdict.status + re.sub(r"-?\d[\d.,e+-]*", "0", _reason(s))[:80])
    return [
        {"count": len(same), "status": same[0].verdict.status, "message": _reason(same[0]), "task": same[0].task}
        for same in sorted(alike.values(), key=len, reverse=True)[:MAX_REASONS]
    ]


def _reason(sample: Sample) -> str:
    return " ".join(sample.verdict.message.split())[:240]


def _stage(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A training summary, as single values and as curves."""
    values: dict[str, Any] = {}
    curves: dict[str, Any] = {}
    for key, value in summary.items():
        if isinstance(value, dict):
            inner = _stage({f"{key} {name}": item for name, item in value.items()})
            values |= inner["values"]
            curves |= inner["curves"]
        elif curve := _curve(value):
            curves[key] = curve
        else:
            values[key] = value
    return {"values": values, "curves": curves}


def _curve(value: Any) -> dict[str, Any] | None:
    """Points scaled to the unit square, with the ranges that they span."""
    if not isinstance(value, list):
        return None
    pairs = [item if isinstance(item, list) else [step, item] for step, item in enumerate(value, 1)]
    pairs = [pair for pair in pairs if len(pair) == 2 and all(isinstance(number, int | float) for number in pair)]
    if len(pairs) < 2:
        return None
    (left, right), (low, high) = ((min(numbers), max(numbers)) for numbers in zip(*pairs, strict=True))
    shown = [*pairs[: -1 : 1 + len(pairs) // MAX_POINTS], pairs[-1]]
    points = [((x - left) / (right - left or 1), (y - low) / (high - low) if high > low else 0.5) for x, y in shown]
    return {"points": points, "left": left, "right": right, "low": low, "high": high, "last": pairs[-1][1]}


def _clip(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\n... {len(text) - MAX_TEXT:,} more characters"


def _plain(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"
    if isinstance(value, list):
        return ", ".join(map(_plain, value))[:200]
    return f"{value:,}" if type(value) is int else "-" if value is None else str(value)[:200]
