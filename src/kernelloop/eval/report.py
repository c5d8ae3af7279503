"""`report.json`, and `report.html` from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelloop.eval.looping import looped_spec
from kernelloop.eval.metrics import looped_share, score, split
from kernelloop.eval.page import rank, render
from kernelloop.eval.types import Evaluation, Sample
from kernelloop.files import write_atomic
from kernelloop.tasks import Task
from kernelloop.tasks.decoder import DecoderTask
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
        models[name] |= _decoder_scores(evaluation.tasks, samples)
    return {
        "suite": evaluation.suite,
        **evaluation.settings.model_dump(include={"protocol", "policy", "engine", "baseline", "device", "timeout"}),
        "gpu": evaluation.gpu,
        "sampling": sampling and sampling.model_dump() | {"temperature": sampling.effective_temperature},
        "models": models,
    }


def _decoder_scores(tasks: list[Task], samples: list[Sample]) -> dict[str, Any]:
    """The share of looped answers, and the figures of the best answer to each decoder task, if there are any."""
    by_task, best = split(samples, lambda sample: sample.task), {}
    for task in tasks:
        if isinstance(task, DecoderTask):
            sample = min(by_task[task.name], key=rank)
            figures = sample.verdict.model_dump(mode="json", include={"status", "launches", "time_ms", "speedup"})
            best[task.name] = figures | {"looped": sample.looped}
    looped = looped_share([by_task[task.name] for task in tasks if looped_spec(task)])
    return {"looped": looped, "best": best} if best else {}


def _finite(value: Any) -> Any:
    """`value` with null for NaN and infinity, which JSON lacks and a diverged loss has."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
