"""The scores that only decoder tasks have."""

from statistics import fmean
from typing import Any

from kernelloop.eval.looping import looped_spec
from kernelloop.eval.metrics import looped_share, split
from kernelloop.eval.page import rank
from kernelloop.eval.types import Sample
from kernelloop.sandbox import Verdict
from kernelloop.tasks import Task
from kernelloop.tasks.decoder import DecoderTask, Spec


def decoder_scores(tasks: list[Task], samples: list[Sample]) -> dict[str, Any]:
    """The share of looped answers, and the figures of the best answer to each decoder task, if there are any."""
    by_task, best = split(samples, lambda sample: sample.task), {}
    for task in tasks:
        if isinstance(task, DecoderTask):
            sample = min(by_task[task.name], key=rank)
            figures = sample.verdict.model_dump(mode="json", include={"status", "launches", "time_ms", "speedup"})
            passed = fmean(each.verdict.correct for each in by_task[task.name])
            figures |= {"architecture": task.spec.config.name, "rung": task.spec.rung, "correct": passed}
            best[task.name] = figures | {"looped": sample.looped} | against_baselines(task.spec, sample.verdict)
    looped = looped_share([by_task[task.name] for task in tasks if looped_spec(task)])
    return {"looped": looped, "best": best} if best else {}


def against_baselines(spec: Spec, verdict: Verdict) -> dict[str, float | None]:
    """None for whatever was not measured."""
    others, time = verdict.baselines, verdict.time_ms
    if others is None or not time:
        return dict.fromkeys(["bandwidth_share", "over_eager", "over_graph", "over_compile"])
    return {
        "bandwidth_share": spec.traffic / (time / 1e3) / (others.copy_tb_s * 1e12),
        "over_eager": others.eager_ms / time,
        "over_graph": others.graph_ms / time,
        "over_compile": others.compile_ms and others.compile_ms / time,
    }
