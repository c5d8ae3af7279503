"""Curation as five stages, each of which reads the files before it and continues where it stopped."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from kernelloop.config import load_config
from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.export import export
from kernelloop.data.judging import judge_samples
from kernelloop.data.records import Judged, Sample, TaskRow, read_judged, read_rows, write_rows
from kernelloop.data.select import select
from kernelloop.data.synthesis.lowering import NoRule
from kernelloop.data.synthesis.synth import synthesise
from kernelloop.data.synthesis.writer import Writer
from kernelloop.errors import UserError
from kernelloop.files import write_atomic
from kernelloop.journal import Journal
from kernelloop.progress import say, track
from kernelloop.sandbox import Judge

Stage = Literal["tasks", "generate", "judge", "select", "export"]
STAGES: tuple[Stage, ...] = get_args(Stage)
NEED_A_JUDGE: tuple[Stage, ...] = ("tasks", "judge")

CONFIG = "curate.yaml"
MAY_CHANGE = {"judge_seconds", "select"}
_WRITES = {"tasks": records.TASKS, "generate": records.SAMPLES, "judge": records.JUDGED, "select": records.SELECTED}


def curate(config: CurateConfig, judge: Judge | None, output_dir: str | Path, stages: Sequence[Stage] = STAGES) -> None:
    """Write `sft.jsonl`, `rl_tasks.jsonl`, `test_tasks.jsonl` and `funnel.json`. Only two stages use `judge`."""
    folder = Path(output_dir)
    check_folder(config, folder, stages)
    write_atomic(folder / CONFIG, "".join(f"{key}: {json.dumps(value)}\n" for key, value in config))
    for stage in stages:
        if stage == "generate":
            _generate(config, folder)
        elif stage == "select":
            _select(config, folder)
        elif stage == "export":
            export(config, folder)
        elif judge is None:
            raise ValueError(f"the stage '{stage}' needs a judge")
        elif stage == "tasks":
            _tasks(config, judge, folder)
        else:
            judge_samples(config, judge, folder)


def check_folder(config: CurateConfig, folder: Path, stages: Sequence[Stage]) -> None:
    """Refuse to mix two runs in one folder, or to run a stage before the one that it reads."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    if (folder / records.TASKS).exists():
        if not (folder / CONFIG).exists():
            raise UserError(f"{folder} holds a {records.TASKS} but no {CONFIG}: choose another output")
        for key, before in load_config(CurateConfig, folder / CONFIG):
            if key not in MAY_CHANGE and before != getattr(config, key):
                raise UserError(
                    f"{folder} was curated with {key}: {json.dumps(before)}; keep that, or choose another output"
                )
    for earlier in STAGES[: STAGES.index(stages[0])]:
        if not (folder / _WRITES[earlier]).exists():
            raise UserError(f"{folder} has no {_WRITES[earlier]}: run the stage '{earlier}' first")


def _tasks(config: CurateConfig, judge: Judge, folder: Path) -> None:
    total = config.tasks + config.test_tasks + (config.rl_tasks or 0)
    done = {row.name for row in read_rows(folder / records.TASKS, TaskRow)}
    if len(done) >= total:
        return
    todo = [row for row in track(synthesise(config), "Synthesising", total) if row.name not in done]
    with Journal(folder / records.TASKS) as journal:
        traces = track(judge.trace_many([row.task for row in todo]), "Tracing", total, total - len(todo))
        for row, trace in zip(todo, traces, strict=True):
            journal.append(row.model_copy(update={"trace": trace}).model_dump(mode="json"))


def _generate(config: CurateConfig, folder: Path) -> None:
    tasks = [row for row in read_rows(folder / records.TASKS, TaskRow) if row.split == "train"]
    skipped = []
    with Journal(folder / records.SAMPLES) as journal:
        done = {(row.task_id, row.sample) for row in read_rows(journal.path, Sample)}
        for task in track(tasks, "Writing", len(tasks)):
            try:
                samples = _write(config, task)
            except NoRule as error:
                skipped.append(f"{task.name}: {error}")
                continue
            journal.append(*(row.model_dump() for row in samples if (row.task_id, row.sample) not in done))
    if skipped:
        say(f"The writer left {len(skipped):,} tasks unanswered, such as {skipped[0]}")


def _write(config: CurateConfig, task: TaskRow) -> list[Sample]:
    if task.trace is None:
        raise NoRule("it could not be traced")
    writer, rng = Writer(task.trace), random.Random(f"{config.seed} {task.name}")
    return [
        Sample(
            task_id=task.name,
            sample=number,
            reasoning=writer.reasoning(schedule),
            answer=writer.answer(schedule),
            origin="rule-generated",
            schedule=str(schedule),
        )
        for number, schedule in enumerate(writer.draw(rng, rng.randint(*config.schedules), config.split_share))
    ]


def _select(config: CurateConfig, folder: Path) -> None:
    single = {row.name for row in read_rows(folder / records.TASKS, TaskRow) if row.operators == 1}
    by_task: dict[str, list[Judged]] = defaultdict(list)
    for (name, _), row in sorted(read_judged(folder).items()):
        by_task[name].append(row)
    kept = [
        row
        for name, rows in by_task.items()
        for row in select(rows, config.select, single_operator=name in single, seed=config.seed)
    ]
    if kept and config.select in ("concur", "fastest") and not any(row.speedup for row in kept):
        say("No GPU times: keeping each task's shortest correct sample")
    write_rows(folder / records.SELECTED, kept)
