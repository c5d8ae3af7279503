"""What the judge has found out about tasks, so that it finds each thing out once: in memory, and on disk."""

import functools
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from kernelloop.core.record import Record
from kernelloop.sandbox.protocol.jobs import (
    BaselineTime,
    Calibration,
    Inadmissible,
    TaskInfo,
    TimeBaseline,
    TimeBaselines,
)
from kernelloop.sandbox.runtime import identity
from kernelloop.sandbox.runtime.disk_cache import DiskCache, default_folder
from kernelloop.sandbox.runtime.stages import StageRunner, own_failures
from kernelloop.sandbox.types import Baseline, Baselines, Refusal, Status
from kernelloop.tasks import Task

T = TypeVar("T")
R = TypeVar("R", bound=Record)
MAX_TASKS = 20_000


class AdmissionResult(Record):
    """A task's calibration, or why it is refused."""

    calibration: Calibration | None = None
    refusal: str = ""


class TaskCache:
    """Gives each finding about a task, and has it made if it is the first to ask.

    Times are never stored on disk, since both sides of a speedup are measured in one run.
    """

    def __init__(self, stages: StageRunner, background: Executor) -> None:
        self._stages, self._background = stages, background
        self._findings: OrderedDict[str, dict[str, Future[Any]]] = OrderedDict()
        self._lock = threading.Lock()
        settings = stages.settings
        # Without the jail, an answer could write there.
        self._disk = DiskCache(default_folder(), 0 if settings.unsafe_no_jail else settings.cache_mb << 20)
        how = settings.protocol, settings.device, stages.target.name, stages.seed
        self._context = json.dumps([*how, identity.code_digest(), identity.installed()])

    def _of(self, task: Task) -> dict[str, Future[Any]]:
        with self._lock:
            findings = self._findings.setdefault(task.digest, {})
            self._findings.move_to_end(task.digest)
            if len(self._findings) > MAX_TASKS:
                self._findings.popitem(last=False)
            return findings

    def _once(self, task: Task, name: str, work: Callable[[], T]) -> T:
        """A refusal of the task is remembered too, but a failure of the judge's own is not."""
        findings, mine = self._of(task), Future[T | Refusal]()
        if (finding := findings.setdefault(name, mine)) is mine:
            try:
                with own_failures():
                    mine.set_result(work())
            except BaseException as error:
                refusal = error if isinstance(error, Refusal) else Refusal(Status.JUDGE_ERROR, "interrupted")
                if refusal.status is not Status.BAD_TASK:
                    del findings[name]
                mine.set_result(Refusal(refusal.status, refusal.message))
                raise
        result: T | Refusal = finding.result()
        if isinstance(result, Refusal):
            raise Refusal(result.status, result.message)  # A copy, or its traceback would grow with each answer.
        return result

    def _key(self, task: Task, name: str) -> str:
        return hashlib.sha256(f"{name} {task.digest} {self._context}".encode()).hexdigest()

    def _stored(self, task: Task, kind: type[R], work: Callable[[], R]) -> R:
        """What is on disk; else `work`'s result, unless another judge has stored its own meanwhile."""
        key = self._key(task, kind.__name__)
        if (stored := self._disk.get(key)) is None:
            found = work()
            if (stored := self._disk.get(key)) is None:
                self._disk.put(key, found.model_dump_json().encode())
                return found
        return kind.model_validate_json(stored)

    def info(self, task: Task) -> TaskInfo:
        return self._once(task, "info", lambda: self._stored(task, TaskInfo, lambda: self._traced(task)[0]))

    def packed_graph(self, task: Task) -> bytes:
        return self._disk.get(self._key(task, "graph")) or self._traced(task)[1]

    def _traced(self, task: Task) -> tuple[TaskInfo, bytes]:
        def trace() -> tuple[TaskInfo, bytes]:
            info, graph = self._stages.trace(task)
            self._disk.put(self._key(task, "graph"), graph)
            return info, graph

        return self._once(task, "traced", trace)

    def calibration(self, task: Task) -> Calibration:
        def admit() -> AdmissionResult:
            try:
                return AdmissionResult(calibration=self._stages.admit(task.source, self.info(task)))
            except Inadmissible as refusal:
                return AdmissionResult(refusal=refusal.message)

        result = self._once(task, "admission", lambda: self._stored(task, AdmissionResult, admit))
        if result.calibration is None:
            raise Refusal(Status.BAD_TASK, result.refusal)
        return result.calibration

    def start_admitting(self, task: Task) -> None:
        """So that admission overlaps with recording the first answer."""
        if "admission" not in self._of(task):
            self._background.submit(self.calibration, task)

    def baseline(self, task: Task) -> BaselineTime:
        """Measured once, so that all answers to a task are held to one figure."""
        job = TimeBaseline(task=task.source, info=self.info(task), calibration=self.calibration(task))
        work, mode = functools.partial(self._stages.baseline, job), self._stages.settings.baseline
        return self._once(task, "baseline", lambda: self._timed(task, work, mode))

    def baselines(self, task: Task) -> Baselines | None:
        job = TimeBaselines(task=task.source, info=self.info(task), calibration=self.calibration(task))
        work = functools.partial(self._stages.baselines, job)
        return self._once(task, "baselines", lambda: self._timed(task, work, "compile"))

    def _timed(self, task: Task, work: Callable[[bytes], tuple[T, bytes]], mode: Baseline) -> T:
        """Hand `work` the code that Inductor compiled for this task and mode before, and store what it compiles."""
        key = self._key(task, f"compiled {mode}")
        result, compiled = work(self._disk.get(key) or b"")
        if compiled:
            self._disk.put(key, compiled)
        return result
