"""The generate stage: answers from imports, and from a teacher or the rule-based writer."""

from collections import Counter
from collections.abc import Iterator, Mapping

from kernelloop.core.journal import Journal
from kernelloop.core.progress import say, track
from kernelloop.data import records
from kernelloop.data.config import CurateConfig
from kernelloop.data.folder import Folder
from kernelloop.data.importers import read_import
from kernelloop.data.records import SampleKey, SampleRow, TaskRow
from kernelloop.data.synthesis import NoRule, write_samples
from kernelloop.data.teaching import teach
from kernelloop.policy import Messages, exchange
from kernelloop.sandbox import Judge


def generate(config: CurateConfig, judge: Judge | None, folder: Folder) -> None:
    tasks = folder.tasks()
    with Journal(folder / records.SAMPLES) as journal:
        done = {row.key for row in folder.rows(records.SAMPLES, SampleRow)}
        answered = set()
        for sample in _imported(config, tasks, folder):
            answered.add(sample.task_id)
            if sample.key not in done:
                journal.append(sample.model_dump())
        if config.teacher is None:
            _write(config, [t for t in tasks.values() if t.split == "train" and t.name not in answered], done, journal)
        else:
            assert judge
            teach(config, config.teacher, judge, folder, journal)


def _imported(config: CurateConfig, tasks: Mapping[str, TaskRow], folder: Folder) -> Iterator[SampleRow]:
    counts, orphans = Counter[tuple[str, str]](), 0
    for task, answers, dataset in (row for s in config.imports if s.answers for row in read_import(s, folder.rejects)):
        if task.name not in tasks or tasks[task.name].split != "train":
            orphans += len(answers)
            continue
        history: Messages = []
        for turn, answer in enumerate(answers):
            if turn:
                history = [*history, *exchange(answers[turn - 1].code, answer.said_before)]
            yield SampleRow(
                task_id=task.name,
                sample=counts[task.name, dataset],
                turn=turn,
                reasoning=answer.reasoning,
                answer=answer.code,
                origin="imported",
                author=dataset,
                history=history,
                provenance=task.provenance,
                licence=task.licence,
            )
        counts[task.name, dataset] += 1
    if orphans:
        say(f"Left out {orphans:,} imported answers whose tasks were dropped or held out")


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
