"""The generate stage: answers from imports, and from a teacher or the rule-based writer."""

from kernelloop.core.journal import Journal
from kernelloop.core.progress import say, track
from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.folder import Folder
from kernelloop.data.imported import imported_samples
from kernelloop.data.records import SampleKey, SampleRow, TaskRow
from kernelloop.data.synthesis import NoRule, write_samples
from kernelloop.data.teaching import teach
from kernelloop.sandbox import Judge, Status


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
            _write(config, [t for t in tasks.values() if t.split == "train" and t.name not in answered], done, journal)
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
        credit = {"provenance": task.provenance, "licence": task.licence}
        journal.append(*(row.model_dump() | credit for row in samples if row.key not in done))
    if skipped:
        say(f"The writer left {len(skipped):,} tasks unanswered, such as {skipped[0]}")
