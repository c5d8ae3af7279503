"""`report.json`, and `report.html` from it."""

import json
from collections.abc import Mapping
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

from kernelloop.core.files import write_atomic
from kernelloop.eval.decoder import decoder_scores
from kernelloop.eval.facets import FACETS
from kernelloop.eval.gains import gain
from kernelloop.eval.metrics import score, split
from kernelloop.eval.page import render
from kernelloop.eval.types import Evaluation, Sample
from kernelloop.tasks.suite import natural

VERSION = 1
BY_TURN = {"correct", "pass_at", "fast", "speedup"}


def write_report(
    output: str | Path,
    evaluation: Evaluation,
    *further: Evaluation,
    training: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """Write both reports into `output`, and return what `report.json` holds.

    `further` are evaluations on other suites. `training` maps a stage to its summary: single values are listed, and
    a list of numbers or of (step, value) pairs is drawn as a curve.
    """
    report = {
        "version": VERSION,
        **_summarise(evaluation),
        "further": [_summarise(other) for other in further],
        "training": _finite(dict(training or {})),
    }
    page = render(report, [evaluation, *further])
    write_atomic(Path(output) / "report.json", json.dumps(report, indent=2, allow_nan=False) + "\n")
    write_atomic(Path(output) / "report.html", page)
    return report


def _summarise(evaluation: Evaluation) -> dict[str, Any]:
    sampling = evaluation.sampling
    return {
        "suite": evaluation.suite,
        **evaluation.settings.model_dump(include={"protocol", "policy", "engine", "baseline", "device", "timeout"}),
        "gpu": evaluation.gpu,
        "sampling": sampling and sampling.model_dump() | {"temperature": sampling.effective_temperature},
        "turns": evaluation.turns,
        "models": {name: _scores(samples, evaluation) for name, samples in evaluation.samples.items()},
        "seeded": list(evaluation.seeded),
        "gains": _gains(evaluation.samples),
    }


def _scores(samples: list[Sample], evaluation: Evaluation) -> dict[str, Any]:
    """One model's entry in the report."""

    def scored(part: list[Sample], include: set[str] | None = None) -> dict[str, Any]:
        return score(part, timed=evaluation.gpu is not None).model_dump(mode="json", include=include)

    found = scored(samples)
    for key, field in FACETS.items():
        parts = split(samples, attrgetter(field))
        found[key] = {name: scored(parts[name]) for name in sorted(parts, key=natural)} if any(parts) else {}
    if any(sample.turns for sample in samples):
        counts = range(1, evaluation.turns + 1)
        found["by_turn"] = [scored([sample.after(count) for sample in samples], BY_TURN) for count in counts]
        failed = [sample for sample in samples if sample.turns and sample.turns[0].verdict.status.answers_fault]
        found["mended"] = {"failed": len(failed), "mended": sum(sample.after(2).verdict.correct for sample in failed)}
    if declined := {sample.task: sample.declined for sample in samples if sample.declined}:
        found["declined"] = declined
    return found | decoder_scores(evaluation.tasks, samples)


def _gains(samples: Mapping[str, list[Sample]]) -> list[dict[str, Any]]:
    """Each model over the one before it, and then over the first, as a whole and by group."""
    first, *others = samples
    groups = {name: split(each, attrgetter("group")) for name, each in samples.items()}
    return [
        {"model": new, "over": old}
        | gain(samples[old], samples[new])
        | {"groups": {group: gain(groups[old][group], part) for group, part in groups[new].items() if group}}
        for old, new in [*pairwise(samples), *((first, name) for name in others[1:])]
    ]


def _finite(value: Any) -> Any:
    """`value` with null for NaN and infinity, which JSON lacks and a diverged loss has."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
