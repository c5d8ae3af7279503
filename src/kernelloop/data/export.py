"""The export stage: the files that training and evaluation read, and the funnel that led to them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.records import AdmissionRow, Judged, Sample, TaskRow, TaskText, read_judged, read_rows, write_rows
from kernelloop.errors import UserError
from kernelloop.files import write_atomic
from kernelloop.policy import build_prompt, format_reply
from kernelloop.progress import say
from kernelloop.sandbox import Status


def export(config: CurateConfig, folder: Path) -> None:
    tasks = {row.name: row for row in read_rows(folder / records.TASKS, TaskRow)}
    judged = list(read_judged(folder).values())
    selected = read_rows(folder / records.SELECTED, Judged)
    admissions = read_rows(folder / records.ADMISSIONS, AdmissionRow)
    admitted = {row.name for row in admissions if row.admitted}
    solved = {row.task_id for row in judged if row.status is Status.CORRECT}
    test = [row for row in tasks.values() if row.split == "test" and row.name in admitted]
    rl = [row for row in tasks.values() if row.split == "rl" and row.name in admitted]
    if config.rl_tasks is None:
        rl = [row for row in tasks.values() if row.name in solved]

    statuses = dict(Counter(row.status.value for row in judged).most_common())
    funnel = {
        "version": 1,
        "tasks": dict(Counter(row.split for row in tasks.values())),
        "untraced": sum(row.trace is None for row in tasks.values()),
        "refused": len({row.name for row in admissions} - admitted),
        "samples": len(read_rows(folder / records.SAMPLES, Sample)),
        "judged": len(judged),
        "statuses": statuses,
        "timed": any(row.speedup for row in judged),
        "pairs": len(selected),
        "rl_tasks": len(rl),
        "test_tasks": len(test),
    }
    write_atomic(folder / "funnel.json", json.dumps(funnel, indent=2) + "\n")
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items()) or "none"
    if not selected:
        hint = "; tasks of this size need a GPU" if Status.UNCHECKED in statuses else ""
        raise UserError(f"no pair is left to train on (verdicts: {counts}){hint}")
    if not test or not rl:
        raise UserError(f"the judge admitted no {'RL' if test else 'test'} task: see {folder / records.ADMISSIONS}")

    for name, rows in {"rl_tasks.jsonl": rl, "test_tasks.jsonl": test}.items():
        write_rows(folder / name, (TaskText(name=row.name, source=row.source, group=row.group) for row in rows))
    write_atomic(folder / "sft.jsonl", (json.dumps(_pair(row, tasks.get(row.task_id))) + "\n" for row in selected))
    say(f"Kept {len(selected):,} pairs (verdicts: {counts}), {len(rl):,} RL tasks and {len(test):,} test tasks")


def _pair(sample: Judged, task: TaskRow | None) -> dict[str, Any]:
    if task is None or task.trace is None or task.split != "train":
        raise UserError(f"{records.SELECTED} has an answer to {sample.task_id!r}, which is no traced training task")
    return {
        "version": 1,
        "prompt": build_prompt(task.task, task.trace, policy=sample.policy, target=sample.target),
        "completion": [{"role": "assistant", "content": format_reply(sample.reasoning, sample.answer)}],
        "group": task.group,
        **sample.model_dump(include={"task_id", "origin", "schedule", "speedup", "gpu"}),
    }
