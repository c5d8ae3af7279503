"""The generate stage: answers from imports, and from a teacher or the rule-based writer."""

import math
import time
from itertools import takewhile

from kernelloop.core.journal import Journal
from kernelloop.core.progress import say, track
from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.folder import Folder
from kernelloop.data.imported import imported_samples
from kernelloop.data.records import SampleKey, SampleRow, TaskRow
from kernelloop.data.synthesis import NoRule, write_samples
from kernelloop.data.synthesis.samples import described
from kernelloop.data.teaching import teach
from kernelloop.sandbox import Judge, Status
from kernelloop.search import tune
from kernelloop.tasks.synthesis import decoding

SEARCH, ARCHIVE = "search", "archive"


def generate(config: CurateConfig, judge: Judge | None, folder: Folder) -> None:
    tasks = folder.tasks()
    with Journal(folder / records.SAMPLES) as journal:
        done = {row.key for row in folder.rows(records.SAMPLES, SampleRow)}
        answered = set()
        for sample in imported_samples(config, tasks, folder):
            if sample.earlier_status in (None, Status.CORRECT):
                answered.add(sample.task_id)
            if sample.key not in done:
                journal.append(sample.model_dump())
        if config.teacher is None:
            waiting = [task for task in tasks.values() if task.split == "train" and task.name not in answered]
            if config.writer == "search":
                assert judge
                searched = [task for task in waiting if not decoding.is_decoders(task.program)]
                _search(config, searched, done, journal, judge)
                waiting = [task for task in waiting if decoding.is_decoders(task.program)]
            _write(config, waiting, done, journal)
        else:
            assert judge
            teach(config, config.teacher, judge, folder, journal)


def _write(config: CurateConfig, tasks: list[TaskRow], done: set[SampleKey], journal: Journal) -> None:
    skipped, numbers = [], range(config.schedules[1])
    tasks = [task for task in tasks if any((task.name, "", number, 0) not in done for number in numbers)]
    if not tasks:
        return
    for task in track(tasks, "Writing", len(tasks)):
        try:
            samples = write_samples(config, task)
        except NoRule as error:
            skipped.append(f"{task.name}: {error}")
            continue
        _save([row for row in samples if row.key not in done], task, journal)
    _report(skipped)


def _search(config: CurateConfig, tasks: list[TaskRow], done: set[SampleKey], journal: Journal, judge: Judge) -> None:
    """One sample a task: the fastest that passed. The judge stage times it anew, free of the luck of being picked."""
    skipped, tasks = [], [task for task in tasks if (task.name, SEARCH, 0, 0) not in done]
    if not tasks:
        return
    archive = journal.path.parent / ARCHIVE
    deadline, searched = time.monotonic() + (config.judge_seconds or math.inf), 0
    in_time = takewhile(lambda _: not searched or time.monotonic() < deadline, (task.task for task in tasks))
    found = tune(in_time, judge, config.search_budget, archive, style=config.prompt_style)
    for tuned, task in zip(track(found, "Searching", len(tasks)), tasks, strict=False):
        searched += 1
        if (best := tuned.candidate) is None:
            skipped.append(f"{task.name}: {tuned.declined}")
        elif tuned.verdict and tuned.verdict.status is Status.JUDGE_ERROR:
            skipped.append(f"{task.name}: the judge failed; run the command again")
        else:
            row = SampleRow(
                task_id=task.name,
                sample=0,
                reasoning=best.reasoning,
                answer=best.code,
                origin="rule-generated",
                author=SEARCH,
                schedule=described(best.schedule),
            )
            _save([row], task, journal)
    if searched < len(tasks):
        say(f"judge_seconds ran out: search stops after {searched:,} of {len(tasks):,} tasks; run it again for more")
    _report(skipped)


def _save(samples: list[SampleRow], task: TaskRow, journal: Journal) -> None:
    journal.append(*(row.model_dump() | {"provenance": task.provenance, "licence": task.licence} for row in samples))


def _report(skipped: list[str]) -> None:
    if skipped:
        say(f"The writer left {len(skipped):,} tasks unanswered, such as {skipped[0]}")
