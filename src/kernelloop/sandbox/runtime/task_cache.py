"""What the judge has found out about tasks, so that it finds each thing out once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kernelloop.sandbox.protocol.jobs import BaselineTime, Calibration, TaskInfo
from kernelloop.sandbox.runtime.stages import StageRunner, own_failures
from kernelloop.sandbox.types import Baselines, Refusal, Status
from kernelloop.tasks import Task

T = TypeVar("T")
MAX_TASKS = 20_000


@dataclass
class Entry:
    findings: dict[str, Future[Any]] = field(default_factory=dict)
    baseline: BaselineTime | None = None


class TaskCache:
    def __init__(self, stages: StageRunner, background: Executor) -> None:
        self._stages, self._background = stages, background
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._lock = threading.RLock()

    def _entry(self, task: Task) -> Entry:
        with self._lock:
            entry = self._entries.setdefault(task.digest, Entry())
            self._entries.move_to_end(task.digest)
            if len(self._entries) > MAX_TASKS:
                self._entries.popitem(last=False)
            return entry

    def _once(self, task: Task, name: str, work: Callable[[], T]) -> T:
        """A refusal of the task is remembered too, but a failure of the judge's own is not."""
        findings, mine = self._entry(task).findings, Future[T | Refusal]()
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

    def info(self, task: Task) -> TaskInfo:
        return self._once(task, "info", lambda: self._stages.trace(task))

    def calibration(self, task: Task) -> Calibration:
        return self._once(task, "calibration", lambda: self._stages.admit(task.source, self.info(task)))

    def baselines(self, task: Task) -> Baselines | None:
        known = task.source, self.info(task), self.calibration(task)
        return self._once(task, "baselines", lambda: self._stages.baselines(*known))

    def start_admitting(self, task: Task) -> None:
        """So that admission overlaps with recording the first answer."""
        if "calibration" not in self._entry(task).findings:
            self._background.submit(self.calibration, task)

    def baseline(self, task: Task, measured: BaselineTime | None = None) -> BaselineTime | None:
        """The first that was measured, so that all answers to a task are held to one figure."""
        with self._lock:
            entry = self._entry(task)
            entry.baseline = entry.baseline or measured
            return entry.baseline
