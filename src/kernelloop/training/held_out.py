"""Choosing what a run validates on. A curation's test tasks never serve: they would then have picked the best model."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_jsonl
from kernelloop.core.progress import say
from kernelloop.data.records import TASKS, VALIDATION
from kernelloop.tasks import Task
from kernelloop.training.config import TrainConfig
from kernelloop.training.launch import is_main_rank

SHARE, USUAL_TASKS = 0.05, 32


def judged_names(names: Iterable[str], config: TrainConfig) -> list[str]:
    """Those of the held-out tasks that each validation answers. A hash orders them, so that every stage agrees."""
    ranked = sorted(set(names), key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())
    return ranked[: config.eval_tasks or (None if config.eval_data else USUAL_TASKS)]


def set_aside(names: Iterable[str], config: TrainConfig) -> set[str]:
    """The training tasks to hold out where no others are given: `eval_tasks`, or a twentieth and at least one."""
    distinct = set(names)
    chosen = judged_names(distinct, config)[: config.eval_tasks or max(1, round(SHARE * len(distinct)))]
    if len(chosen) == len(distinct):
        raise UserError(
            f"holding out {len(chosen):,} of {len(distinct):,} tasks for validation would leave none to train on: "
            "give eval_data"
        )
    return set(chosen)


def warn_of_overlap(count: int) -> None:
    if count and is_main_rank():
        say(f"warning: {count:,} of the validation tasks are trained on too, so their scores flatter the model")


def curated_pairs(folder: Path) -> Path | None:
    """The file of pairs that a curation held out, if it held out any."""
    return folder / VALIDATION if (folder / VALIDATION).is_file() and (folder / VALIDATION).stat().st_size else None


def curated_tasks(folder: Path) -> list[Task]:
    """The tasks of those pairs."""
    pairs = curated_pairs(folder)
    return (
        list(named_tasks(folder, {str(row.get("task_id")) for _, row in read_jsonl(pairs)}).values()) if pairs else []
    )


def named_tasks(folder: Path, names: set[str]) -> dict[str, Task]:
    """Those of `names` that the curation in `folder` knows."""
    rows = (row for _, row in read_jsonl(folder / TASKS)) if (folder / TASKS).is_file() else ()
    return {
        name: Task(name, str(row["source"]), str(row.get("group", "")))
        for row in rows
        if (name := str(row.get("name"))) in names and "source" in row
    }
