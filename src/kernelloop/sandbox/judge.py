"""The judge: hand it tasks and answers, from any number of threads, and get verdicts."""

import hashlib
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from kernelloop.errors import JudgeOutage, UserError
from kernelloop.sandbox.case import Case
from kernelloop.sandbox.knowledge import Knowledge
from kernelloop.sandbox.messages import tidy
from kernelloop.sandbox.settings import resolve
from kernelloop.sandbox.stages import Stages
from kernelloop.sandbox.types import Admission, Refusal, Settings, Trace, Verdict
from kernelloop.tasks import Task

T = TypeVar("T")
R = TypeVar("R")
WINDOW = 1024
"""How far the `*_many` methods read ahead."""


class Judge:
    """Its processes last until `close`, or until this process ends. Use one judge for a whole run."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings, target = resolve(settings or Settings())
        self.model_device = self.settings.device
        """Where the caller's own model belongs. None leaves it open."""
        self.gpu = target.name if self.settings.device == "cuda" else None
        self.target = "sm_{}{} with {} SMs".format(*target.capability, target.multiprocessors)
        self._stages = Stages(self.settings, target)
        threads = 2 * (self.settings.jobs or 1) + self._stages.pool.size
        self._answers, self._admissions = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)
        self._known = Knowledge(self._stages, self._admissions)
        self._end = weakref.finalize(self, self._stages.nursery.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._answers.shutdown(wait=False, cancel_futures=True)
        self._end()
        self._admissions.shutdown(wait=False)

    def judge(self, task: Task, answer: str) -> Verdict:
        return self.submit(task, answer).result()

    def submit(self, task: Task, answer: str) -> Future[Verdict]:
        return self._answers.submit(self._verdict, task, answer)

    def _verdict(self, task: Task, answer: str) -> Verdict:
        return Case(self._stages, self._known, self.gpu).verdict(task, answer)

    def judge_many(self, pairs: Iterable[tuple[Task, str]]) -> Iterator[Verdict]:
        """A verdict for each pair, in order. Equal pairs that are near each other are judged once."""
        recent: OrderedDict[Hashable, Future[Verdict]] = OrderedDict()

        def submit(pair: tuple[Task, str]) -> Future[Verdict]:
            key = pair[0].digest, hashlib.sha256(pair[1].encode(errors="backslashreplace")).digest()
            if key not in recent:
                recent[key] = self.submit(*pair)
                if len(recent) > 4 * WINDOW:
                    recent.popitem(last=False)
            return recent[key]

        return _in_order(submit, pairs)

    def admit(self, task: Task) -> Admission:
        """Whether the task can tell right answers from lazy ones. For one that can, `reason` may hold a caveat."""
        try:
            calibration = self._known.calibration(task)
        except Refusal as refusal:
            return Admission(name=task.name, admitted=False, reason=tidy(refusal.message))
        return Admission(name=task.name, admitted=True, reason=calibration.note)

    def admit_many(self, tasks: Iterable[Task]) -> Iterator[Admission]:
        return _in_order(lambda task: self._answers.submit(self.admit, task), tasks)

    def trace(self, task: Task) -> Trace:
        try:
            return self._known.outline(task).trace
        except Refusal as refusal:
            raise UserError(f"{task.name}: {tidy(refusal.message)}") from None

    def trace_many(self, tasks: Iterable[Task]) -> Iterator[Trace | None]:
        """None for a task that cannot be traced; `admit` says why."""

        def attempt(task: Task) -> Trace | None:
            try:
                return self.trace(task)
            except JudgeOutage:
                raise
            except UserError:
                return None

        return _in_order(lambda task: self._answers.submit(attempt, task), tasks)


def _in_order(submit: Callable[[T], Future[R]], items: Iterable[T]) -> Iterator[R]:
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            while pending and (len(pending) >= WINDOW or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
