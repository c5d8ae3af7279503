"""`report.json`, and `report.html` from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelloop.eval.decoder import decoder_scores
from kernelloop.eval.metrics import score, split
from kernelloop.eval.page import render
from kernelloop.eval.types import Evaluation
from kernelloop.files import write_atomic
from kernelloop.tasks.suite import natural

VERSION = 1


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
        groups = split(samples, lambda sample: sample.group)
        models[name] = score(samples, timed=timed).model_dump(mode="json") | {
            "groups": {
                group: score(groups[group], timed=timed).model_dump(mode="json")
                for group in sorted(groups, key=natural)
                if any(groups)
            }
        }
        models[name] |= decoder_scores(evaluation.tasks, samples)
    return {
        "suite": evaluation.suite,
        **evaluation.settings.model_dump(include={"protocol", "policy", "engine", "baseline", "device", "timeout"}),
        "gpu": evaluation.gpu,
        "sampling": sampling and sampling.model_dump() | {"temperature": sampling.effective_temperature},
        "models": models,
    }


def _finite(value: Any) -> Any:
    """`value` with null for NaN and infinity, which JSON lacks and a diverged loss has."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
