"""Imported answers, as samples of the tasks that the `tasks` stage kept."""

from collections import Counter
from collections.abc import Iterator, Mapping

from kernelloop.core.progress import say
from kernelloop.data.config import CurateConfig
from kernelloop.data.folder import Folder
from kernelloop.data.importers import Imported, imported_run, read_import
from kernelloop.data.importers.runs import run_style
from kernelloop.data.records import SampleKey, SampleRow, TaskRow
from kernelloop.policy import Messages, exchange
from kernelloop.rewards.presets import trusted_speedup
from kernelloop.tasks import Task


def with_run_defaults(config: CurateConfig) -> CurateConfig:
    """`config`, in which the keys that are not set suit the runs among its imports, if there are any."""
    unset = {"select", "repairs", "prompt_style"} - config.model_fields_set
    if not unset or not (runs := [run for spec in config.imports if (run := imported_run(spec))]):
        return config
    graphs_alone = "prompt_style" in unset and len(runs) == len(config.imports) and {*map(run_style, runs)} == {"graph"}
    defaults = {"select": "fastest", "repairs": 2, "prompt_style": "graph" if graphs_alone else "source"}
    return config.model_copy(update={key: defaults[key] for key in unset})


def imported_samples(config: CurateConfig, tasks: Mapping[str, TaskRow], folder: Folder) -> Iterator[SampleRow]:
    """An answer belongs to the kept task that has its task's text, whichever import that came from."""
    by_text = {row.task.digest: row for row in tasks.values()}
    counts, seen = Counter[tuple[str, str]](), set[SampleKey]()
    orphans = other_style = 0
    for found in (row for spec in config.imports if spec.answers for row in read_import(spec, folder.rejects)):
        task = tasks.get(found.task.name) or by_text.get(found.task.task.digest)
        if task is None or task.split != "train":
            orphans += len(found.answers) + len(found.attempts)
            continue
        if config.prompt_style == "graph":  # Other answers use names and arguments that such a prompt does not show.
            usable = [attempt for attempt in found.attempts if attempt.style == "graph"]
            other_style += len(found.answers) + len(found.attempts) - len(usable)
            found = found._replace(answers=[], attempts=usable)
        for sample in _attempts(found, task, config.repairs):
            if sample.key not in seen:
                seen.add(sample.key)
                yield sample
        yield from _conversation(found, task, counts[task.name, found.dataset])
        counts[task.name, found.dataset] += 1
    if orphans:
        say(f"Left out {orphans:,} imported answers whose tasks were dropped or held out")
    if other_style:
        say(f"Left out {other_style:,} imported answers that rely on the source, which this prompt_style hides")


def _attempts(found: Imported, task: TaskRow, repairs: int) -> Iterator[SampleRow]:
    """An answer's number follows from its text, so that a run which has grown adds only what is new."""
    wrong = [attempt for attempt in found.attempts if not attempt.verdict.correct][:repairs]
    for attempt in [*(attempt for attempt in found.attempts if attempt.verdict.correct), *wrong]:
        yield SampleRow(
            task_id=task.name,
            sample=int(Task("", attempt.code).digest[:12], 16),
            turn=len(attempt.history) // 2,
            reasoning=attempt.reasoning,
            answer=attempt.code,
            origin=attempt.origin,
            author=attempt.author,
            history=attempt.history,
            earlier_status=attempt.verdict.status,
            earlier_speedup=trusted_speedup(attempt.verdict),
            provenance=found.task.provenance,
            licence=found.task.licence,
        )


def _conversation(found: Imported, task: TaskRow, number: int) -> Iterator[SampleRow]:
    history: Messages = []
    for turn, answer in enumerate(found.answers):
        if turn:
            history = [*history, *exchange(found.answers[turn - 1].code, answer.said_before)]
        yield SampleRow(
            task_id=task.name,
            sample=number,
            turn=turn,
            reasoning=answer.reasoning,
            answer=answer.code,
            origin="imported",
            author=found.dataset,
            history=history,
            provenance=found.task.provenance,
            licence=found.task.licence,
        )
