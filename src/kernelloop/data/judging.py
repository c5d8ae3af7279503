"""The judge stage: admits the tasks that get no answers, then judges samples until they or the time run out."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.records import AdmissionRow, Judged, Sample, TaskRow, read_judged, read_rows
from kernelloop.errors import UserError
from kernelloop.journal import Journal
from kernelloop.progress import Progress, say, track
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.tasks import Task

IN_FLIGHT_PER_JOB = 6


def judge_samples(config: CurateConfig, judge: Judge, folder: Path) -> None:
    rows = read_rows(folder / records.TASKS, TaskRow)
    tasks = {row.name: row.task for row in rows}
    samples = read_rows(folder / records.SAMPLES, Sample)
    if stray := next((sample.task_id for sample in samples if sample.task_id not in tasks), None):
        raise UserError(f"{folder / records.SAMPLES} has an answer to {stray!r}, which is not in {records.TASKS}")
    _admit([row.task for row in rows if row.split != "train" and row.trace], judge, folder)

    with Journal(folder / records.JUDGED) as journal:
        judged = read_judged(folder)
        # These statuses say nothing about the answer, so another run may do better.
        retry = {Status.JUDGE_ERROR, Status.UNCHECKED} if judge.gpu else {Status.JUDGE_ERROR}
        done = {key for key, row in judged.items() if row.status not in retry}
        todo = [sample for sample in samples if (sample.task_id, sample.sample) not in done]
        correct = sum(row.status is Status.CORRECT for row in judged.values())
        start = time.monotonic() - max((row.elapsed for row in judged.values()), default=0.0)
        deadline = start + (config.judge_seconds or float("inf"))
        with Progress("Judging", len(samples), len(samples) - len(todo)) as progress:
            for sample, verdict in _verdicts(todo, tasks, judge, deadline):
                row = Judged(
                    **sample.model_dump(),
                    **verdict.model_dump(include={"status", "message", "speedup", "time_ms", "spread", "gpu"}),
                    policy=judge.settings.policy or "library",
                    target=judge.target,
                    elapsed=time.monotonic() - start,
                )
                journal.append(row.model_dump(mode="json"))
                correct += verdict.correct
                progress.advance(note=f"{correct:,} correct")
    if progress.done < len(samples):
        say(f"judge_seconds ran out: going on with {progress.done:,} of {len(samples):,} samples; raise it for more")


def _admit(tasks: list[Task], judge: Judge, folder: Path) -> None:
    with Journal(folder / records.ADMISSIONS) as journal:
        # A refusal may have been the judge's own failure, so only an admission is final.
        done = {row.name for row in read_rows(journal.path, AdmissionRow) if row.admitted}
        todo = [task for task in tasks if task.name not in done]
        for admission in track(judge.admit_many(todo), "Admitting", len(tasks), len(tasks) - len(todo)):
            journal.append(AdmissionRow(**admission.model_dump()).model_dump())


def _verdicts(
    samples: list[Sample], tasks: dict[str, Task], judge: Judge, deadline: float
) -> Iterator[tuple[Sample, Verdict]]:
    """Verdicts as they come. Only a few are asked for ahead, so that little is left to finish at the deadline."""
    window = IN_FLIGHT_PER_JOB * (judge.settings.jobs or 1)
    waiting = iter(samples)
    running: dict[Future[Verdict], Sample] = {}
    while True:
        if time.monotonic() < deadline:
            for sample in itertools.islice(waiting, window - len(running)):
                running[judge.submit(tasks[sample.task_id], sample.answer)] = sample
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            yield running.pop(future), future.result()
