"""The judge: hand it tasks and answers, from any number of threads, and get verdicts."""

import hashlib
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self, TypeVar

from kernelloop.errors import UserError
from kernelloop.sandbox.case import Case
from kernelloop.sandbox.jobs import Shift, Target
from kernelloop.sandbox.knowledge import Knowledge
from kernelloop.sandbox.messages import tidy
from kernelloop.sandbox.pool import Pool
from kernelloop.sandbox.settings import resolve
from kernelloop.sandbox.stages import CPU_WORKERS, Stages
from kernelloop.sandbox.types import Admission, Refusal, Settings, Trace, Verdict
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

    def judge(self, task: Task, answer: str) -> Verdict:
        return self.submit(task, answer).result()

    def submit(self, task: Task, answer: str) -> Future[Verdict]:
        return self._threads.submit(self.backend.verdict, task, answer)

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
        if isinstance(found := self.backend.trace(task), str):
            raise UserError(f"{task.name}: {found}")
        return found

    def trace_many(self, tasks: Iterable[Task]) -> Iterator[Trace | None]:
        """None for a task that cannot be traced; `admit` says why."""

        def attempt(task: Task) -> Trace | None:
            return None if isinstance(found := self.backend.trace(task), str) else found

        return _in_order(lambda task: self._threads.submit(attempt, task), tasks)


class Backend(Protocol):
    """What stands behind a `Judge`. Its methods block, and `threads` calls at a time keep it busy."""

    settings: Settings
    gpu: str | None
    target: str
    threads: int

    def verdict(self, task: Task, answer: str) -> Verdict: ...

    def admit(self, task: Task) -> Admission: ...

    def trace(self, task: Task) -> Trace | str:
        """Or why there is none."""

    def fit(self, changes: Mapping[str, Any]) -> Settings:
        """The settings that it would have, had it been started with these changes."""

    def variant(self, settings: Settings) -> "Backend":
        """A back end with settings from `fit`, on the same hardware."""

    def close(self) -> None: ...


class Local:
    """The back end that judges on this machine."""

    def __init__(self, settings: Settings, base: "Local | None" = None) -> None:
        self._given = settings
        self.settings, found = resolve(settings)
        self._target: Target = base._target if base else found
        self.gpu = self._target.name if self.settings.device == "cuda" else None
        self.target = "sm_{}{} with {} SMs".format(*self._target.capability, self._target.multiprocessors)
        stages = _Sharing(base._stages, self.settings, self._target) if base else Stages(self.settings, self._target)
        self._stages: Stages = stages
        self.threads = 2 * (self.settings.jobs or 1) + stages.pool.size
        self._admissions = ThreadPoolExecutor(self.threads)
        self._known = Knowledge(stages, self._admissions)
        self._end = stages.close if isinstance(stages, _Sharing) else weakref.finalize(self, stages.nursery.close)

    def close(self) -> None:
        self._end()
        self._admissions.shutdown(wait=False)

    def verdict(self, task: Task, answer: str) -> Verdict:
        return Case(self._stages, self._known, self.gpu).verdict(task, answer)

    def admit(self, task: Task) -> Admission:
        try:
            calibration = self._known.calibration(task)
        except Refusal as refusal:
            return Admission(name=task.name, admitted=False, reason=tidy(refusal.message))
        return Admission(name=task.name, admitted=True, reason=calibration.note)

    def trace(self, task: Task) -> Trace | str:
        try:
            return self._known.outline(task).trace
        except Refusal as refusal:
            return tidy(refusal.message)

    def fit(self, changes: Mapping[str, Any]) -> Settings:
        if self.gpu is None and (changes.get("device") == "cuda" or changes.get("engine") == "replay"):
            raise UserError(f"{'device' if changes.get('device') == 'cuda' else 'engine'}: this judge has no GPU")
        # With a GPU, the device follows from the engine, and the other way round.
        left_out = {"device", "engine"} if changes.get("device") == "cpu" else {"device"}
        given = self._given.model_dump(exclude_unset=True, exclude=left_out if self.gpu else None)
        return resolve(Settings(**given | ({} if self.gpu else {"device": "cpu"}) | dict(changes)))[0]

    def variant(self, settings: Settings) -> "Local":
        return Local(settings, base=self)


class _Sharing(Stages):
    """Workers of its own, with the nursery and cores of `base`. The nursery's locks keep each timing alone on a GPU."""

    def __init__(self, base: Stages, settings: Settings, target: Target) -> None:
        vars(self).update(vars(base), settings=settings)
        on_gpus = [*(settings.gpus or ())] * settings.workers_per_gpu
        seats: list[Any] = on_gpus or [None] * min(settings.jobs or 1, CPU_WORKERS)
        self.pool = Pool(self.nursery, Shift(settings=settings, target=target), seats)

    def close(self) -> None:
        for _ in range(self.pool.size):
            self.pool.retire(self.pool._free.get())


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
