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
    timed, sampling = evaluation.gpu is not None, evaluation.sampling
    models = {}
    for name, samples in evaluation.samples.items():
        models[name] = score(samples, timed=timed).model_dump(mode="json")
        for key, field in FACETS.items():
            parts = split(samples, attrgetter(field))
            models[name][key] = {
                part: score(parts[part], timed=timed).model_dump(mode="json")
                for part in sorted(parts, key=natural)
                if any(parts)
            }
        if any(sample.turns for sample in samples):
            models[name]["by_turn"] = [
                score([sample.after(count) for sample in samples], timed=timed).model_dump(include=BY_TURN)
                for count in range(1, evaluation.turns + 1)
            ]
            failed = [sample for sample in samples if sample.turns and sample.turns[0].verdict.status.answers_fault]
            mended = sum(sample.after(2).verdict.correct for sample in failed)
            models[name]["mended"] = {"failed": len(failed), "mended": mended}
        if declined := {sample.task: sample.declined for sample in samples if sample.declined}:
            models[name]["declined"] = declined
        models[name] |= decoder_scores(evaluation.tasks, samples)
    return {
        "suite": evaluation.suite,
        **evaluation.settings.model_dump(include={"protocol", "policy", "engine", "baseline", "device", "timeout"}),
        "gpu": evaluation.gpu,
        "sampling": sampling and sampling.model_dump() | {"temperature": sampling.effective_temperature},
        "turns": evaluation.turns,
        "models": models,
        "seeded": list(evaluation.seeded),
        "gains": _gains(evaluation.samples),
    }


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
