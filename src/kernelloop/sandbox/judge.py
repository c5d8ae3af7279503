"""The judge: hand it tasks and answers, from any number of threads, and get verdicts."""

import copy
import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from kernelloop.core.errors import UserError
from kernelloop.graph import Graph, Trace
from kernelloop.sandbox.backend import Backend, Local
from kernelloop.sandbox.types import Admission, Settings, Verdict
from kernelloop.tasks import Task

T = TypeVar("T")
R = TypeVar("R")
WINDOW = 1024
"""How far the `*_many` methods read ahead."""


class Judge:
    """Its processes last until `close`, or until this process ends. Use one judge for a whole run.

    With `settings.url` the work is done elsewhere, and any method may raise `JudgeOutage`.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        if settings.url:
            from kernelloop.sandbox.service.remote import Remote

            self.backend: Backend = Remote(settings)
        else:
            self.backend = Local(settings)
        self.settings, self.gpu, self.target = self.backend.settings, self.backend.gpu, self.backend.target
        self.model_device = settings.device if settings.url else self.settings.device
        """Where the caller's own model belongs. None leaves it open."""
        self._threads = ThreadPoolExecutor(self.backend.threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.backend.close()

    def variant(self, **changes: Any) -> Self:
        """A judge on the same hardware, with these settings changed. Close it before this one."""
        other = copy.copy(self)
        other.backend = self.backend.variant(self.backend.fit(changes))
        other.settings, other.gpu = other.backend.settings, other.backend.gpu
        other._threads = ThreadPoolExecutor(other.backend.threads)
        return other

    def judge(self, task: Task, answer: str) -> Verdict:
        return self.submit(task, answer).result()

    def submit(self, task: Task, answer: str) -> Future[Verdict]:
        return self._threads.submit(self.backend.verdict, task, answer)

    def prepare(self, task: Task, answer: str) -> None:
        """Start to compile an answer whose verdict will be asked for soon. No GPU is used, so the caller may be on it.

        It waits only for the task's trace. With a judge elsewhere, or the live engine, it does nothing.
        """
        if isinstance(self.backend, Local):
            self.backend.prepare(task, answer)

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
        return self.backend.admit(task)

    def admit_many(self, tasks: Iterable[Task]) -> Iterator[Admission]:
        return _in_order(lambda task: self._threads.submit(self.admit, task), tasks)

    def trace(self, task: Task) -> Trace:
        return _or_raise(task, self.backend.trace(task))

    def trace_many(self, tasks: Iterable[Task]) -> Iterator[Trace | None]:
        """None for a task that cannot be traced; `admit` says why."""
        return self._or_none(self.backend.trace, tasks)

    def graph(self, task: Task) -> Graph:
        """What the reference computes, whole. A task whose graph is refused may still have a trace, and be judged."""
        return _or_raise(task, self.backend.graph(task))

    def graph_many(self, tasks: Iterable[Task]) -> Iterator[Graph | None]:
        """None for a task that has no graph; `graph` says why."""
        return self._or_none(self.backend.graph, tasks)

    def _or_none(self, find: Callable[[Task], R | str], tasks: Iterable[Task]) -> Iterator[R | None]:
        for found in _in_order(lambda task: self._threads.submit(find, task), tasks):
            yield None if isinstance(found, str) else found


def _or_raise(task: Task, found: R | str) -> R:
    if isinstance(found, str):
        raise UserError(f"{task.name}: {found}")
    return found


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
