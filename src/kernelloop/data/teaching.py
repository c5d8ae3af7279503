"""The generate stage: answers from imports, and from a teacher or the rule-based writer."""

import ipaddress
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from typing import NamedTuple
from urllib.parse import urlsplit

from kernelloop.core.journal import Journal
from kernelloop.core.progress import Progress, say, track
from kernelloop.data import records
from kernelloop.data.config import CurateConfig, Teacher
from kernelloop.data.folder import Folder
from kernelloop.data.importers import read_import
from kernelloop.data.importers.formats import split_reply
from kernelloop.data.judging import Verdicts, admit, admitted
from kernelloop.data.records import Judged, SampleKey, SampleRow, TaskRow
from kernelloop.data.synthesis import NoRule, write_samples
from kernelloop.policy import Completion, LocalModel, Messages, RemoteModel, Server, build_prompt, exchange, feedback
from kernelloop.policy.remote import Unanswered
from kernelloop.sandbox import Judge, Verdict

_TOLD = {"status", "message", "engine", "launches", "time_ms", "speedup", "kernel_share"}


class Question(NamedTuple):
    task: TaskRow
    sample: int
    turn: int
    history: Messages


def generate(config: CurateConfig, judge: Judge | None, folder: Folder) -> None:
    tasks = {row.name: row for row in folder.rows(records.TASKS, TaskRow)}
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
            _teach(config, config.teacher, judge, folder, tasks, journal)


def teacher_of(teacher: Teacher, judge: Judge | None = None) -> RemoteModel | LocalModel:
    """Cheap, and refuses a model that does not exist or a key that is not set."""
    if teacher.url:
        return RemoteModel(Server(**teacher.model_dump(include=set(Server.model_fields))))
    return LocalModel(teacher.model, teacher.device or (judge.model_device if judge else None))


def shares_the_gpu(teacher: Teacher, judge: Judge) -> bool:
    """Whether the teacher may run on the machine whose GPU times the answers."""
    if not judge.gpu or (teacher.device == "cpu" and not teacher.url):
        return False
    return _host(teacher.url) == _host(judge.settings.url)


def _host(url: str | None) -> str:
    host = urlsplit(url or "").hostname or "localhost"
    try:
        address = ipaddress.ip_address(host)
        return "localhost" if address.is_loopback or address.is_unspecified else host
    except ValueError:
        return "localhost" if host.partition(".")[0] == socket.gethostname().lower().partition(".")[0] else host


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
    for task in track(tasks, "Writing", len(tasks)) if tasks else ():
        try:
            samples = write_samples(config, task)
        except NoRule as error:
            skipped.append(f"{task.name}: {error}")
            continue
        credit = {"provenance": task.provenance, "licence": task.licence}
        journal.append(*(row.model_dump() | credit for row in samples if row.key not in done))
    if skipped:
        say(f"The writer left {len(skipped):,} tasks unanswered, such as {skipped[0]}")


def _teach(
    config: CurateConfig, teacher: Teacher, judge: Judge, folder: Folder, tasks: dict[str, TaskRow], journal: Journal
) -> None:
    """One round a turn. Each reply is saved before anything else is done with it."""
    rows = [row for row in tasks.values() if row.split == "train" or (row.split == "rl" and config.filters_rl)]
    admit(rows, judge, folder)
    sound, policy = admitted(folder), judge.settings.policy or "library"
    prompts = {
        row.name: build_prompt(row.task, row.trace, policy=policy, target=judge.target)
        for row in rows
        if row.name in sound and row.trace
    }
    shared = shares_the_gpu(teacher, judge)
    overlap = not shared if teacher.overlap is None else teacher.overlap
    if shared and overlap:
        say("warning: the teacher may share the judge's GPU, which spoils the times; such verdicts say shared_gpu")
    elif shared:
        say("The teacher may share the judge's GPU, so they take turns; teacher.overlap=true if it has its own")

    model, costs = teacher_of(teacher, judge), {row.key: row.cost for row in folder.rows(records.SAMPLES, SampleRow)}
    left = (teacher.token_budget or float("inf")) - sum(costs.values())
    with Verdicts(config, judge, folder, tasks) if overlap or teacher.turns > 1 else nullcontext() as verdicts:
        for turn in range(teacher.turns):
            questions = {
                f"{q.task.name} {q.sample} {turn}": q
                for q in _questions(teacher, turn, [tasks[name] for name in prompts], folder)
                if (q.task.name, teacher.model, q.sample, turn) not in costs
            }
            asked = {key: prompts[q.task.name] + q.history for key, q in questions.items()}
            with Progress(f"Asking {teacher.model}" + (f", turn {turn + 1}" if turn else ""), len(asked)) as progress:
                try:
                    for batch in _replies(model, asked, teacher, config.seed, left):
                        samples = [_sample(questions[key], reply, teacher) for key, reply in batch.items()]
                        journal.append(*(sample.model_dump() for sample in samples))
                        costs |= {sample.key: sample.cost for sample in samples}
                        left -= sum(sample.cost for sample in samples)
                        if verdicts and overlap:
                            verdicts.offer(samples, shared)
                        progress.advance(len(batch), verdicts.note if verdicts and overlap else None)
                except Unanswered as error:
                    if not any(key[1] == teacher.model for key in costs):
                        raise
                    say(f"warning: {error}; run again to ask once more")
            if left <= 0 and progress.done < len(asked):
                say(f"token_budget ran out with {len(asked) - progress.done:,} replies to go; raise it for more")
            if verdicts and (overlap or turn + 1 < teacher.turns):
                verdicts.catch_up()


def _replies(
    model: RemoteModel | LocalModel, asked: dict[str, Messages], teacher: Teacher, seed: int, budget: float
) -> Iterator[dict[str, Completion]]:
    if not asked or budget <= 0:
        return
    if isinstance(model, RemoteModel):
        model.budget = budget
        yield from model.generate(asked, teacher.sampling(seed))
        return
    with closing(model.generate(asked, teacher.sampling(seed))) as batches:  # type: ignore[type-var]
        for batch in batches:
            yield batch
            if (budget := budget - sum(reply.cost for reply in batch.values())) <= 0:
                return


def _questions(teacher: Teacher, turn: int, tasks: list[TaskRow], folder: Folder) -> Iterator[Question]:
    """A task's samples are asked for together, so that a server's prefix cache serves them."""
    if not turn:
        yield from (Question(task, sample, 0, []) for task in tasks for sample in range(teacher.samples))
        return
    by_name = {task.name: task for task in tasks if task.split == "train"}
    for row in folder.rows(records.JUDGED, Judged):
        failed = row.status.answers_fault and row.finish != "prompt_too_long"
        if failed and (row.author, row.turn) == (teacher.model, turn - 1) and row.task_id in by_name:
            told = feedback(Verdict(**row.model_dump(include=_TOLD)))
            yield Question(by_name[row.task_id], row.sample, turn, row.history + exchange(row.answer, told))


def _sample(question: Question, reply: Completion, teacher: Teacher) -> SampleRow:
    found, task = split_reply(reply.text, thinking=reply.thinking), question.task
    return SampleRow(
        task_id=task.name,
        sample=question.sample,
        turn=question.turn,
        reasoning=found.reasoning,
        answer=found.code,
        origin="model-written",
        author=teacher.model,
        history=question.history,
        finish=reply.finish,
        unfinished="" if found.code or reply.text.strip() == found.reasoning else reply.text,
        reasoning_tokens=round(reply.tokens * len(found.reasoning) / max(len(reply.text), 1)),
        cost=reply.cost,
        provenance=task.provenance,
        licence=task.licence + (f"; teacher: {teacher.licence}" if teacher.licence else ""),
    )
