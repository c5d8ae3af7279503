"""Verdicts as KernelBench's `eval_results.json`, which its analysis scripts read."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelloop.core.files import write_atomic
from kernelloop.eval.types import Sample
from kernelloop.tasks import Task, kernelbench

RESULTS = "eval_results.json"


def write_results(output: Path, tasks: Sequence[Task], samples: Mapping[str, Sequence[Sample]]) -> None:
    """That file holds one model on one level, so several get a folder each."""
    problems = {task.name: problem for task in tasks if (problem := kernelbench.problem_of(task))}
    files: dict[Path, dict[int, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for number, (model, rows) in enumerate(samples.items(), 1):
        label = re.sub(r"[^\w.-]", "_", Path(model).name)[:60]
        for sample in (row for row in rows if row.task in problems):
            level, problem_id = problems[sample.task]
            files[Path("kernelbench", f"{number}_{label}_level{level}")][problem_id].append(_entry(sample))
    # `output` may be a run folder of KernelBench's, with results of its own.
    foreign = (output / RESULTS).exists() and b'"kernelloop"' not in (output / RESULTS).read_bytes()
    alone = len(files) == 1 and not foreign
    for folder, results in files.items():
        text = json.dumps(dict(sorted(results.items())), indent=2)
        write_atomic((output if alone else output / folder) / RESULTS, text + "\n")
    if not alone and not foreign:
        (output / RESULTS).unlink(missing_ok=True)


def _entry(sample: Sample) -> dict[str, Any]:
    verdict, named = sample.verdict, kernelbench.sample_id(Path(sample.file or "").name)
    return {
        "sample_id": sample.sample if named is None else named,
        "compiled": verdict.status.compiled,
        "correctness": verdict.correct,
        "metadata": {"hardware": verdict.gpu, "kernelloop": verdict.model_dump(mode="json", exclude={"stages"})},
        "runtime": verdict.time_ms or -1.0,
        "runtime_stats": {"mean": verdict.time_ms, "hardware": verdict.gpu} if verdict.time_ms else {},
    }
