"""The stages of a verdict, each in a jailed process: trace, admit, record, check."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from typing import TypeVar

from pydantic import ValidationError

from kernelloop.sandbox.process.fork_server import ORPHANED, Child, ForkServer
from kernelloop.sandbox.process.jail import Limits
from kernelloop.sandbox.process.wire import Broken, Message
from kernelloop.sandbox.protocol import memory, messages, policy
from kernelloop.sandbox.protocol.jobs import (
    MIN_TASK_SECONDS,
    NOT_STARTED,
    SILENT,
    AdmitTask,
    Assignment,
    BaselineTime,
    Calibration,
    CheckAnswer,
    Failure,
    Inadmissible,
    Job,
    JobReply,
    Measurement,
    OutOfMemory,
    Recording,
    Target,
    TaskInfo,
    TimeBaseline,
    TimeBaselines,
    WorkerConfig,
    too_slow,
)
from kernelloop.sandbox.runtime.disk_faults import excuse_disk_faults
from kernelloop.sandbox.runtime.pool import FairQueue, Pool, WorkerLost
from kernelloop.sandbox.types import Baselines, Refusal, Settings, Status
from kernelloop.tasks import Task

T = TypeVar("T")
ATTEMPTS = 2
CPU_WORKERS = 8
LAST_WORDS_SECONDS = 1


@contextlib.contextmanager
def own_failures() -> Iterator[None]:
    """Whatever goes wrong in the judge itself becomes a `judge_error`, and costs one verdict."""
    try:
        yield
    except Refusal:
        raise
    except (Broken, WorkerLost) as error:
        raise Refusal(Status.JUDGE_ERROR, str(error)) from None
    except Exception as error:
        raise Refusal(Status.JUDGE_ERROR, f"{type(error).__name__}: {error}") from error


class StageRunner:
    """Runs each stage in a process of the right kind, and decides whose fault a failure is."""

    def __init__(self, settings: Settings, target: Target, base: "StageRunner | None" = None) -> None:
        """With `base`, it shares that one's cores and its fork server, whose locks keep each timing alone on a GPU."""
        assert settings.jobs
        self.settings, self.target = settings, target
        self._capacity = min(target.memory, (settings.gpu_memory_gb or math.inf) * 1e9)
        self.fork_server: ForkServer = (
            base.fork_server if base else ForkServer(target, enforce=not settings.unsafe_no_jail)
        )
        gpus = (
            [*(settings.gpus or ())] * settings.workers_per_gpu
            if settings.device == "cuda"
            else [None] * min(settings.jobs, CPU_WORKERS)
        )
        self.seed = os.environ.get("KERNELLOOP_SEED") or None
        config = WorkerConfig(settings=settings, target=target, seed=self.seed)
        self.pool = Pool(self.fork_server, config, gpus)
        self._cores: FairQueue[int] = base._cores if base else FairQueue(range(settings.jobs))

    @contextlib.contextmanager
    def _child(self, role: str, limits: Limits) -> Iterator[Child]:
        child = self.fork_server.start(role, limits)
        try:
            yield child
        finally:
            child.stop()

    @excuse_disk_faults
    def trace(self, task: Task) -> tuple[TaskInfo, bytes]:
        """With the task's graph, which stays packed until it is asked for."""
        if problem := task.problem():
            raise Refusal(Status.BAD_TASK, problem)
        seconds = max(self.settings.timeout, MIN_TASK_SECONDS)
        for _ in range(ATTEMPTS):
            with self._cores.borrowed(), self._child("trace", Limits(memory=16 << 30)) as child:
                try:
                    training = self.settings.protocol == "kernelbench"
                    child.channel.send({"task": task.source, "training": training, "target": self.target.model_dump()})
                    message = child.channel.receive(timeout=seconds)
                    result = JobReply.model_validate_json(message.text).result
                except TimeoutError:
                    raise Refusal(Status.BAD_TASK, f"the reference did not finish within {seconds:g} s") from None
                except Broken:
                    ending = child.stop(dying=True)
                    continue
            if isinstance(result, TaskInfo):
                return result, message.blob
            raise Refusal(Status.BAD_TASK, getattr(result, "message", ""))
        raise Refusal(Status.BAD_TASK, f"the task's process {ending.reason}. {ending.output[-300:]}")

    def admit(self, task: str, info: TaskInfo) -> Calibration:
        return self._without_answer(AdmitTask(task=task, info=info), Calibration)[0]

    def baseline(self, job: TimeBaseline, compiled: bytes) -> tuple[BaselineTime, bytes]:
        """The time, and the code that Inductor compiled if `compiled` did not hold it already."""
        return self._without_answer(job, BaselineTime, compiled)

    def baselines(self, job: TimeBaselines, compiled: bytes) -> tuple[Baselines | None, bytes]:
        """None if they cannot be measured, which says nothing against the task or an answer."""
        with contextlib.suppress(Refusal):
            return self._without_answer(job, Baselines, compiled)
        return None, b""

    @excuse_disk_faults
    def _without_answer(self, job: Job, kind: type[T], blob: bytes = b"") -> tuple[T, bytes]:
        """Run a job that only concerns a task. A failure that may be the worker's counts if it recurs on another."""
        for _ in range(ATTEMPTS):
            with self.pool.slot() as slot:
                try:
                    reply, made = self.pool.run(slot, job, blob)
                except WorkerLost as loss:
                    refusal = Refusal(Status.JUDGE_ERROR, str(loss))
                    continue
                if isinstance(reply.result, kind):
                    return reply.result, made
                if isinstance(reply.result, OutOfMemory):
                    job, refusal = job.model_copy(update={"alone": True}), memory.task_failure(job.info, self._capacity)
                    continue
                assert isinstance(reply.result, Failure)
                refusal = reply.result.refusal()
                if refusal.status is Status.BAD_TASK and not blob:
                    break
                self.pool.retire(slot)
                blob = b""  # Code from the cache may be what failed, so the next worker compiles anew.
        raise refusal

    @excuse_disk_faults
    def record(self, assignment: Assignment, stages: dict[str, float]) -> tuple[Recording, bytes]:
        """The answer's plan, once it has passed inspection."""
        assert self.settings.policy
        for attempt in range(1, ATTEMPTS + 1):
            with self._cores.borrowed():
                start = time.monotonic()
                child = self.fork_server.start("record", Limits())
                try:
                    recording, blob = self._recorded(child, assignment)
                    break
                except Refusal as refusal:
                    ours = refusal.status is Status.JUDGE_ERROR or child.stop().reason == ORPHANED
                    if not ours or attempt == ATTEMPTS:
                        raise
                finally:
                    child.stop()
                    stages["record"] = time.monotonic() - start
        policy.inspect(recording.plan, assignment.info.trace, self.settings.policy)
        return recording, blob

    def _recorded(self, child: Child, assignment: Assignment) -> tuple[Recording, bytes]:
        try:
            child.channel.send(assignment)
            child.channel.receive(timeout=max(self.settings.timeout, MIN_TASK_SECONDS))
        except (Broken, TimeoutError):  # The answer has not run yet.
            ending = child.stop(dying=True)
            problem = f"the recorder {ending.reason or 'did not start'}. {ending.output[-1200:]}"
            raise Refusal(Status.JUDGE_ERROR, problem) from None
        try:
            message = child.channel.receive(timeout=self.settings.timeout + LAST_WORDS_SECONDS)
        except TimeoutError:
            raise Refusal(Status.TIMEOUT, too_slow(self.settings)) from None
        except Broken:
            raise _died(child) from None
        try:
            return read_recording(message)
        except Refusal as refusal:
            words = messages.compiler_lines(child.stop().output) if refusal.status is Status.COMPILE_ERROR else ""
            raise Refusal(refusal.status, f"{refusal.message}\n{words}") from None

    @excuse_disk_faults
    def check(self, job: CheckAnswer, blob: bytes, live: Assignment | None, stages: dict[str, float]) -> Measurement:
        """What recurs with the answer and not without it is the answer's fault: it must never earn a `judge_error`."""
        failures = 0
        while failures < ATTEMPTS:
            match result := self._try_check(job, blob, live, stages):
                case Measurement():
                    return result
                case OutOfMemory() if job.alone:
                    raise memory.answer_failure(job, result, self._capacity)
                case OutOfMemory():
                    job = job.model_copy(update={"alone": True})
                case Failure(status=Status.BAD_TASK | Status.JUDGE_ERROR, message=problem):
                    failures += 1
                case Failure(message=words) if live and not job.alone and "out of memory" in words:
                    job = job.model_copy(update={"alone": True})
                case Failure():
                    raise result.refusal()
        with contextlib.suppress(Inadmissible):  # Here it only matters that the reference runs.
            self.admit(job.task, job.info)
        raise Refusal(Status.RUNTIME_ERROR, f"the checks fail with this answer, and not without it: {problem}")

    def _try_check(
        self, job: CheckAnswer, blob: bytes, live: Assignment | None, stages: dict[str, float]
    ) -> Measurement | OutOfMemory | Failure:
        start = time.monotonic()
        with self.pool.slot() as slot, contextlib.ExitStack() as stack:
            stages["wait for a worker"] = time.monotonic() - start
            child = stack.enter_context(self._live(live, slot.gpu)) if live else None
            try:
                reply, _ = self.pool.run(slot, job, blob, [child.channel.fileno()] if child else [])
            except WorkerLost as loss:
                return Failure(status=Status.JUDGE_ERROR, message=str(loss))
            stages.update(reply.stages)
            result = reply.result
            assert isinstance(result, Measurement | OutOfMemory | Failure)
            if isinstance(result, Failure):
                if child and result.status is Status.JUDGE_ERROR and result.message.startswith(NOT_STARTED):
                    raise Refusal(Status.JUDGE_ERROR, f"{result.message}. {child.stop(dying=True).output[-600:]}")
                if child and result.message == SILENT and (ending := child.stop(dying=True)).reason:
                    raise Refusal(Status.RUNTIME_ERROR, f"the answer's process {ending.reason}. {ending.output[-300:]}")
                if result.status in (Status.BAD_TASK, Status.JUDGE_ERROR):
                    self.pool.retire(slot)
            return result

    @contextlib.contextmanager
    def _live(self, assignment: Assignment, gpu: int | None) -> Iterator[Child]:
        with self._child("live", Limits(memory=32 << 30, disk=4 << 30, tasks=256, output=16 << 20, gpu=gpu)) as child:
            child.channel.send(assignment)
            child.channel.socket.settimeout(None)
            yield child


def read_recording(message: Message) -> tuple[Recording, bytes]:
    """The plan reader: whatever the bytes, a sound plan or a refusal that is the answer's fault."""
    try:
        result = JobReply.model_validate_json(message.text).result
    except ValidationError:
        result = Failure(status=Status.JUDGE_ERROR, message="")
    if isinstance(result, Recording) and all(
        span.start + span.size <= len(message.blob) for span in result.plan.spans()
    ):
        return result, message.blob
    raise (result if isinstance(result, Failure) else Failure(status=Status.JUDGE_ERROR, message="")).refusal(
        trusted=False
    )


def _died(child: Child) -> Refusal:
    ending = child.stop(dying=True)
    if words := messages.compiler_lines(ending.output):
        return Refusal(Status.COMPILE_ERROR, f"the compiler crashed: {words}")
    return Refusal(
        Status.RUNTIME_ERROR,
        f"the answer's process {ending.reason or 'closed its channel to the judge'} before forward returned",
    )
