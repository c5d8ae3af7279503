"""A teacher's answers: the search, with a curation's folder as its archive."""

import ipaddress
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing
from urllib.parse import urlsplit

from kernelloop.core.errors import UserError
from kernelloop.core.journal import Journal
from kernelloop.core.progress import say
from kernelloop.data import records
from kernelloop.data.config import CurateConfig, Teacher
from kernelloop.data.folder import Folder
from kernelloop.data.judging import JudgingQueue, admit, admitted
from kernelloop.data.records import Judged, SampleRow
from kernelloop.policy import open_model
from kernelloop.sandbox import Judge, Verdict
from kernelloop.search import Candidate, ModelProposer, mend_each, search
from kernelloop.search.types import Scored


def teach(config: CurateConfig, teacher: Teacher, judge: Judge, folder: Folder, journal: Journal) -> None:
    """One round a turn. Answers to RL tasks only rate those tasks, so they get no second turn."""
    if teacher.language == "cuda" and judge.settings.engine != "live":
        raise UserError("teacher.language: cuda needs --engine live")
    tasks = folder.tasks()
    rows = [row for row in tasks.values() if row.split == "train" or (row.split == "rl" and config.filters_rl)]
    admit(rows, judge, folder)
    sound = admitted(folder)
    prompts = {
        row.task: row.prompt(config.prompt_style, judge.settings.policy or "library", judge.target, teacher.language)
        for row in rows
        if row.name in sound and row.trace
    }
    with closing(FolderArchive(config, teacher, judge, folder, journal)) as archive:
        proposer = ModelProposer(
            model=open_model(teacher, judge.model_device),
            author=teacher.name or teacher.model,
            prompts=prompts,
            sampling=teacher.model_copy(update={"seed": config.seed + teacher.seed}),
            refine=mend_each({task for task in prompts if tasks[task.name].split == "train"}),
            token_budget=(teacher.token_budget or math.inf) - archive.spent,
        )
        search([proposer], archive, teacher.turns, judge_last=archive.overlap)


class FolderArchive(JudgingQueue):
    """An `Archive` in `samples.jsonl` and `judged.jsonl`. Each reply is saved before anything else is done with it."""

    def __init__(self, config: CurateConfig, teacher: Teacher, judge: Judge, folder: Folder, samples: Journal) -> None:
        super().__init__(config, judge, folder)
        self._samples, self._shared_gpu = samples, _shares_the_gpu(teacher, judge)
        self._licence = f"; teacher: {teacher.licence}" if teacher.licence else ""
        costs = {row.key: row.cost for row in folder.rows(records.SAMPLES, SampleRow)}
        self.keys, self.spent = set(costs), sum(costs.values())
        self.overlap = not self._shared_gpu if teacher.overlap is None else teacher.overlap
        if self._shared_gpu and self.overlap:
            say("warning: the teacher may share the judge's GPU, which spoils the times; such verdicts say shared_gpu")
        elif self._shared_gpu:
            say("The teacher may share the judge's GPU, so they take turns; teacher.overlap=true if it has its own")

    def add(self, candidates: Sequence[Candidate]) -> None:
        samples = [*map(self._sample, candidates)]
        self._samples.append(*(sample.model_dump() for sample in samples))
        self.keys.update(sample.key for sample in samples)
        if self.overlap:
            self.offer(samples, self._shared_gpu)

    def scored(self) -> Iterator[Scored]:
        for row in self._folder.rows(records.JUDGED, Judged):
            if row.task_id in self._tasks and row.finish != "prompt_too_long":
                task = self._tasks[row.task_id].task
                verdict = Verdict(**row.model_dump(include={*Verdict.model_fields}))
                yield Candidate(task, row.author, row.sample, row.turn, row.reasoning, row.answer, row.history), verdict

    def _sample(self, candidate: Candidate) -> SampleRow:
        task, reply = self._tasks[candidate.task.name], candidate.reply
        assert reply
        return SampleRow(
            task_id=task.name,
            sample=candidate.sample,
            turn=candidate.round,
            reasoning=candidate.reasoning,
            answer=candidate.code,
            origin="model-written",
            author=candidate.author,
            history=candidate.history,
            finish=reply.finish,
            unfinished="" if candidate.code or reply.text.strip() == candidate.reasoning else reply.text,
            reasoning_tokens=round(reply.tokens * len(candidate.reasoning) / max(len(reply.text), 1)),
            cost=reply.cost,
            provenance=task.provenance,
            licence=task.licence + self._licence,
        )


def _shares_the_gpu(teacher: Teacher, judge: Judge) -> bool:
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
