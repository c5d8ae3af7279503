"""The archive on disk: `FOLDER/GPU/GRAPH.jsonl`. Rows are only ever appended, so a kill loses none that is whole."""

import fcntl
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal, TypeVar

from kernelloop.compiler import Schedule
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError, cannot
from kernelloop.core.journal import Journal, read_journal
from kernelloop.core.record import Record
from kernelloop.graph import Graph
from kernelloop.policy import Completion, Messages
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.sandbox.runtime.identity import code_digest
from kernelloop.search.archive import Chores, MemoryArchive
from kernelloop.search.types import Candidate
from kernelloop.tasks import Task

R = TypeVar("R", bound=Record)
RESOURCES = {"jobs", "gpus", "workers_per_gpu", "cache_mb", "url", "outage_seconds"}
"""The judge's settings that change no verdict."""


class ArchiveRow(Record):
    """A candidate, as it is proposed and once more with its verdict."""

    version: Literal[1] = 1
    task: str
    digest: str
    """Of the task's text. Tasks that share a graph may differ in their constructors, so answers are not shared."""
    judge: str
    """A hash of `judge_identity`."""
    origin: Literal["rule-generated", "model-written"]
    author: str
    sample: int
    round: int
    parent: tuple[str, int, int] | None
    """The author, sample and round of the candidate that it varies."""
    schedule: Schedule
    reasoning: str
    code: str
    history: Messages
    reply: Completion | None
    verdict: Verdict | None


class DiskArchive(MemoryArchive):
    """An `Archive` of the tasks in `graphs`, which starts with what `folder` holds of them.

    A verdict counts only under the judge that gave it. Under another, a model's answers are judged again, and the
    writer's, which cost nothing to write, are left where they are.
    """

    def __init__(
        self, folder: str | Path, judge: Judge, graphs: Mapping[Task, Graph | None], chores: Chores | None = None
    ) -> None:
        super().__init__(judge, chores)
        self._identity = _hash(json.dumps(judge_identity(judge), sort_keys=True))
        self._files = {
            task: gpu_folder(folder, judge) / f"{_hash(graph.model_dump_json() if graph else task.source)}.jsonl"
            for task, graph in graphs.items()
        }
        for task, file in self._files.items():
            self._load(task, (row for row in read_rows(file, ArchiveRow) if row.digest == task.digest))

    def add(self, candidates: Sequence[Candidate]) -> None:
        for task in dict.fromkeys(candidate.task for candidate in candidates):
            append_rows(self._files[task], (self._row(each, None) for each in candidates if each.task == task))
        super().add(candidates)

    def _keep(self, candidate: Candidate, verdict: Verdict) -> None:
        if verdict.status is not Status.JUDGE_ERROR:
            append_rows(self._files[candidate.task], [self._row(candidate, verdict)])
        super()._keep(candidate, verdict)

    def _row(self, candidate: Candidate, verdict: Verdict | None) -> ArchiveRow:
        return ArchiveRow(
            task=candidate.task.name,
            digest=candidate.task.digest,
            judge=self._identity,
            origin="model-written" if candidate.reply else "rule-generated",
            parent=candidate.parent[1:] if candidate.parent else None,
            verdict=verdict,
            **{field: getattr(candidate, field) for field in _AS_THEY_ARE},
        )

    def _load(self, task: Task, rows: Iterable[ArchiveRow]) -> None:
        found = {}
        for row in rows:
            if row.judge == self._identity or row.origin == "model-written":
                fields = {field: getattr(row, field) for field in _AS_THEY_ARE}
                candidate = Candidate(task, parent=(task.name, *row.parent) if row.parent else None, **fields)
                found[candidate.key, candidate.code] = candidate
            if row.judge == self._identity and row.verdict:
                self._verdicts[task, row.code] = row.verdict
        self.candidates += found.values()


_AS_THEY_ARE = ("author", "sample", "round", "schedule", "reasoning", "code", "history", "reply")


def judge_identity(judge: Judge) -> list[object]:
    """All that decides a verdict: the settings, the GPU, the libraries, and the judge's own code."""
    libraries = [sorted({found.version for found in distributions(name=name)}) for name in ("torch", "triton")]
    return [judge.settings.model_dump(exclude=RESOURCES), judge.gpu, libraries, code_digest()]


def gpu_folder(folder: str | Path, judge: Judge) -> Path:
    if Path(folder).exists() and not Path(folder).is_dir():
        raise UserError(f"{folder} is a file, and an archive is a folder")
    return Path(folder) / re.sub(r"[^a-z0-9]+", "-", (judge.gpu or "cpu").lower())


def read_rows(path: Path, kind: type[R]) -> Iterator[R]:
    for number, row in enumerate(read_journal(path), 1):
        if row.get("version", 1) != 1:
            raise UserError(f"{path} is from a later release of kernelloop: upgrade, or choose another archive")
        yield validate(kind, row, f"{path}, row {number}")


def append_rows(path: Path, rows: Iterable[Record]) -> None:
    """Several runs may share an archive, so each waits for its turn to write."""
    with cannot(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with (path.parent / ".lock").open("a") as lock:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            with Journal(path) as journal:
                journal.append(*(row.model_dump(mode="json") for row in rows))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
