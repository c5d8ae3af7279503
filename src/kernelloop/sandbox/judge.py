"""The judge: hand it tasks and answers, from any number of threads, and get verdicts."""

import hashlib
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from kernelloop.errors import UserError
from kernelloop.sandbox import gpus, messages
from kernelloop.sandbox.jobs import Assignment, Calibration, Job, Measurement, Outline, Target
from kernelloop.sandbox.pool import WorkerLost
from kernelloop.sandbox.process import jail
from kernelloop.sandbox.process.wire import Broken
from kernelloop.sandbox.stages import Stages
from kernelloop.sandbox.types import Admission, Refusal, Settings, Status, Trace, Verdict
from kernelloop.tasks import MAX_SOURCE_BYTES, Task
from kernelloop.tasks.resize import resized

T = TypeVar("T")
R = TypeVar("R")
INTERPRETED_ELEMENTS = 1 << 21
CACHED_TASKS = 20_000
WINDOW = 1024
"""How far the `*_many` methods read ahead."""
LIVE_TIMEOUT = 300.0


class Judge:
    """Starts its processes when they are first needed, and ends them on `close` or at exit.

    with Judge() as judge:
        verdict = judge.judge(Task.load("task.py"), Path("answer.py").read_text())
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings, self._target = _resolve(settings or Settings())
        self.gpu = self._target.name if self.settings.device == "cuda" else None
        self.target = "sm_{}{} with {} SMs".format(*self._target.capability, self._target.multiprocessors)
        self._stages = Stages(self.settings, self._target)
        threads = 2 * (self.settings.jobs or 1) + self._stages.pool.size
        self._answers, self._admissions = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)
        self._known: OrderedDict[Hashable, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()
        self._end = weakref.finalize(self, self._stages.nursery.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        for executor in self._answers, self._admissions:
            executor.shutdown(wait=False, cancel_futures=True)
        self._end()

    def judge(self, task: Task, answer: str) -> Verdict:
        return self.submit(task, answer).result()

    def submit(self, task: Task, answer: str) -> Future[Verdict]:
        return self._answers.submit(self._verdict, task, answer)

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
            calibration = _as_refusal(lambda: self._calibration(task).result())
        except Refusal as refusal:
            return Admission(name=task.name, admitted=False, reason=messages.tidy(refusal.message))
        return Admission(name=task.name, admitted=True, reason=calibration.note)

    def admit_many(self, tasks: Iterable[Task]) -> Iterator[Admission]:
        return _in_order(lambda task: self._answers.submit(self.admit, task), tasks)

    def trace(self, task: Task) -> Trace:
        try:
            return _as_refusal(lambda: self._outline(task)).trace
        except Refusal as refusal:
            raise UserError(f"{task.name}: {messages.tidy(refusal.message)}") from None

    def trace_many(self, tasks: Iterable[Task]) -> Iterator[Trace | None]:
        """None for a task that cannot be traced; `admit` says why."""

        def attempt(task: Task) -> Trace | None:
            try:
                return self.trace(task)
            except UserError:
                return None

        return _in_order(lambda task: self._answers.submit(attempt, task), tasks)

    def _once(self, key: Hashable, work: Callable[[], T], background: bool = False) -> Future[T]:
        """Remember what is found out about a task, unless that is the judge's own failure."""
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
            future = self._known[key] = Future[T]()
            if len(self._known) > 2 * CACHED_TASKS:
                self._known.popitem(last=False)

        def fill() -> None:
            try:
                future.set_result(_as_refusal(work))
            except Refusal as refusal:
                if refusal.status is not Status.BAD_TASK:
                    self._known.pop(key, None)
                future.set_exception(Refusal(refusal.status, refusal.message))

        if background:
            job = self._admissions.submit(fill)
            job.add_done_callback(lambda done: done.cancelled() and future.cancel())
        else:
            fill()
        return future

    def _outline(self, task: Task) -> Outline:
        def trace() -> Outline:
            if problem := task.problem():
                raise Refusal(Status.BAD_TASK, problem)
            return self._stages.trace(task)

        return _result(self._once(("outline", task.digest), trace))

    def _calibration(self, task: Task) -> Future[Calibration]:
        return self._once(
            ("calibration", task.digest),
            lambda: self._stages.admit(task, self._outline(task), timed=True),
            background=True,
        )

    def _verdict(self, task: Task, answer: str) -> Verdict:
        facts: dict[str, Any] = {
            "engine": self.settings.engine,
            "protocol": self.settings.protocol,
            "gpu": self.gpu,
            "stages": {},
        }
        try:
            facts |= _as_refusal(lambda: self._passed(task, answer, facts))
            status, message = Status.CORRECT, facts.pop("message")
        except Refusal as refusal:
            status, message = refusal.status, refusal.message
        facts["stages"] = {name: round(seconds, 5) for name, seconds in facts["stages"].items()}
        return Verdict(status=status, message=messages.tidy(message), **facts)

    def _passed(self, task: Task, answer: str, facts: dict[str, Any]) -> dict[str, Any]:
        if len(answer) > MAX_SOURCE_BYTES or len(encoded := answer.encode(errors="replace")) > MAX_SOURCE_BYTES:
            raise Refusal(Status.COMPILE_ERROR, f"the answer is larger than the limit of {MAX_SOURCE_BYTES:,} bytes")
        answer = encoded.decode().removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        measured, calibration = self._run(task, answer, facts, timed=True)
        notes = ["passed every check"]
        if self.settings.extra_shapes:
            notes.append(f"also on {self._run_resized(task, answer, facts)} further shapes")
        if measured.time_ms is None or calibration.baseline_ms is None:
            return {"message": "; ".join([*notes, "not timed, for want of a GPU"])}
        if measured.below_floor:
            notes.append("its time is less than reading the inputs and writing the outputs would take")
        if not calibration.graphed and self.settings.protocol != "kernelbench":
            notes.append("the baseline waits for the host, so it was timed outside a CUDA graph")
        speedup = calibration.baseline_ms / measured.time_ms
        return measured.model_dump() | {
            "baseline_ms": calibration.baseline_ms,
            "speedup": speedup,
            "message": "; ".join(notes),
        }

    def _run(self, task: Task, answer: str, facts: dict[str, Any], timed: bool) -> tuple[Measurement, Calibration]:
        outline = self._outline(task)
        admission = self._calibration(task) if self._can_run(outline.trace) else None
        try:
            if not answer.strip():
                raise Refusal(Status.NO_CODE, "the answer holds no code")
            assignment = Assignment(task=task.source, outline=outline, answer=answer, settings=self.settings)
            return self._check(assignment, admission, facts, timed)
        except Refusal:
            if admission:  # A bad task is a bad task for every answer.
                _result(admission)
            raise

    def _can_run(self, trace: Trace) -> bool:
        return self.gpu is not None or trace.largest() <= INTERPRETED_ELEMENTS

    def _check(
        self, assignment: Assignment, admission: Future[Calibration] | None, facts: dict[str, Any], timed: bool
    ) -> tuple[Measurement, Calibration]:
        live = assignment if self.settings.engine == "live" else None
        recording, blob = (None, b"") if live else self._stages.record(assignment, facts["stages"])
        if recording and timed:
            facts["launches"] = len(recording.plan.launches)
        if admission is None:
            done = "it compiles and keeps to the policy, but " if recording else ""
            raise Refusal(
                Status.UNCHECKED,
                f"{done}a task with a tensor of more than {INTERPRETED_ELEMENTS:,} elements needs a GPU",
            )
        calibration = _result(admission)
        job = Job(
            task=assignment.task,
            outline=assignment.outline,
            calibration=calibration,
            timed=timed,
            plan=recording.plan if recording else None,
        )
        try:
            measured = self._stages.check(job, blob, live, facts["stages"])
        except Refusal as refusal:
            if refusal.status is not Status.WRONG or not recording or not recording.matching.note:
                raise
            if recording.matching.ambiguous and not assignment.by_order:
                try:
                    return self._check(assignment.model_copy(update={"by_order": True}), admission, facts, timed)
                except Refusal:
                    pass
            raise Refusal(Status.WRONG, f"{refusal.message}\n{recording.matching.note}") from None
        facts["launches"] = measured.launches if timed else facts["launches"]
        return measured, calibration

    def _run_resized(self, task: Task, answer: str, facts: dict[str, Any]) -> int:
        """Judge the answer on the task at other sizes, and say on how many."""
        seen = [self._outline(task).trace.inputs]
        for other in resized(task):
            if len(seen) > self.settings.extra_shapes:
                break
            if not self.admit(other).admitted or (inputs := self._outline(other).trace.inputs) in seen:
                continue
            seen.append(inputs)
            try:
                self._run(other, answer, facts | {"stages": {}}, timed=False)
            except Refusal as refusal:
                raise Refusal(
                    refusal.status, f"with inputs {', '.join(map(str, inputs.values()))}: {refusal.message}"
                ) from None
        return len(seen) - 1


def _result(future: Future[T]) -> T:
    """A remembered refusal is raised as a copy, or its traceback would grow with each answer."""
    error = future.exception()
    if isinstance(error, Refusal):
        raise Refusal(error.status, error.message)
    return future.result()


def _as_refusal(work: Callable[[], T]) -> T:
    try:
        return work()
    except Refusal:
        raise
    except (Broken, WorkerLost) as error:
        raise Refusal(Status.JUDGE_ERROR, str(error)) from None
    except Exception as error:
        raise Refusal(Status.JUDGE_ERROR, f"{type(error).__name__}: {error}") from error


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


def _resolve(settings: Settings) -> tuple[Settings, Target]:
    """Fill in what the user left open, and refuse what this machine cannot do."""
    if not settings.unsafe_no_jail and (problem := jail.problem()):
        raise UserError(f"{problem}; --unsafe-no-jail runs tasks and answers with all of your rights instead")
    found = () if settings.device == "cpu" else gpus.find()
    if not found and (settings.device == "cuda" or settings.engine == "replay"):
        asked = "--device cuda" if settings.device == "cuda" else "the replay engine"
        raise UserError(
            f"{asked} needs an NVIDIA GPU, and none is in use; --device cpu checks answers without timing them"
        )
    if settings.engine == "interpret" and settings.device == "cuda":
        raise UserError("the interpret engine runs on the CPU: leave out --device cuda")
    on_gpu = bool(found) and settings.engine != "interpret"
    chosen = settings.gpus or tuple(index for index, gpu in enumerate(found) if gpu.name == found[0].name)
    if on_gpu and (not set(chosen) <= set(range(len(found))) or len({found[index].name for index in chosen}) > 1):
        raise UserError(f"gpus must be of one model, and among 0 to {len(found) - 1}")
    as_kernelbench = settings.protocol == "kernelbench"
    engine = settings.engine or (("live" if as_kernelbench else "replay") if on_gpu else "interpret")
    if as_kernelbench and engine == "replay":
        raise UserError("the kernelbench protocol times the answer's Python too, which needs the live engine")
    resolved = {
        "device": "cuda" if on_gpu else "cpu",
        "engine": engine,
        "policy": settings.policy or ("mixed" if as_kernelbench else "library"),
        "jobs": settings.jobs or len(os.sched_getaffinity(0)),
        "gpus": chosen if on_gpu else None,
        "timeout": LIVE_TIMEOUT
        if engine == "live" and "timeout" not in settings.model_fields_set
        else settings.timeout,
    }
    return settings.model_copy(update=resolved), found[chosen[0]] if on_gpu else Target()
