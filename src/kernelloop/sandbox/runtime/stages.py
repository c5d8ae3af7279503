"""The stages of a verdict, each in a jailed process: trace, admit, record, check."""

import contextlib
import os
import time
from collections.abc import Iterator

from pydantic import ValidationError

from kernelloop.sandbox.process.fork_server import ORPHANED, Child, ForkServer
from kernelloop.sandbox.process.jail import Limits
from kernelloop.sandbox.process.wire import Broken, Message
from kernelloop.sandbox.protocol import messages, policy
from kernelloop.sandbox.protocol.jobs import (
    MIN_TASK_SECONDS,
    SILENT,
    Assignment,
    Calibration,
    Failure,
    Job,
    Measurement,
    Recording,
    Reply,
    Target,
    TaskInfo,
    WorkerConfig,
    too_slow,
)
from kernelloop.sandbox.runtime.pool import FairQueue, Pool, WorkerLost
from kernelloop.sandbox.types import Baselines, Refusal, Settings, Status
from kernelloop.tasks import Task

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
    def __init__(self, settings: Settings, target: Target, base: "StageRunner | None" = None) -> None:
        """With `base`, it shares that one's cores and its fork server, whose locks keep each timing alone on a GPU."""
        assert settings.jobs
        self.settings, self.target = settings, target
        self.fork_server: ForkServer = (
            base.fork_server if base else ForkServer(target, enforce=not settings.unsafe_no_jail)
        )
        gpus = (
            [*(settings.gpus or ())] * settings.workers_per_gpu
            if settings.device == "cuda"
            else [None] * min(settings.jobs, CPU_WORKERS)
        )
        config = WorkerConfig(settings=settings, target=target, seed=os.environ.get("KERNELLOOP_SEED") or None)
        self.pool = Pool(self.fork_server, config, gpus)
        self._cores: FairQueue[int] = base._cores if base else FairQueue(range(settings.jobs))

    @contextlib.contextmanager
    def _child(self, role: str, limits: Limits) -> Iterator[Child]:
        child = self.fork_server.start(role, limits)
        try:
            yield child
        finally:
            child.stop()

    def trace(self, task: Task) -> TaskInfo:
        if problem := task.problem():
            raise Refusal(Status.BAD_TASK, problem)
        seconds = max(self.settings.timeout, MIN_TASK_SECONDS)
        for _ in range(ATTEMPTS):
            with self._cores.borrowed(), self._child("trace", Limits(memory=16 << 30)) as child:
                try:
                    training = self.settings.protocol == "kernelbench"
                    child.channel.send({"task": task.source, "training": training, "target": self.target.model_dump()})
                    result = Reply.model_validate_json(child.channel.receive(timeout=seconds).text).result
                except TimeoutError:
                    raise Refusal(Status.BAD_TASK, f"the reference did not finish within {seconds:g} s") from None
                except Broken:
                    ending = child.stop(dying=True)
                    continue
            if isinstance(result, TaskInfo):
                return result
            raise Refusal(Status.BAD_TASK, getattr(result, "message", ""))
        raise Refusal(Status.BAD_TASK, f"the task's process {ending.reason}. {ending.output[-300:]}")

    def admit(self, task: str, info: TaskInfo, with_baseline: bool = False) -> Calibration:
        """A failure that may be the worker's counts only if it recurs on another."""
        for _ in range(ATTEMPTS):
            with self.pool.slot() as slot:
                try:
                    reply = self.pool.run(slot, Job(task=task, info=info, wants_baseline=with_baseline))
                except WorkerLost as loss:
                    refusal = Refusal(Status.JUDGE_ERROR, str(loss))
                    continue
                if isinstance(reply.result, Calibration):
                    return reply.result
                assert isinstance(reply.result, Failure)
                refusal = reply.result.refusal()
                if refusal.status is Status.BAD_TASK:
                    break
                self.pool.retire(slot)
        raise refusal

    def baselines(self, task: str, info: TaskInfo, calibration: Calibration) -> Baselines | None:
        """None if they cannot be measured, which says nothing against the task or an answer."""
        job = Job(task=task, info=info, calibration=calibration, all_baselines=True)
        with self.pool.slot() as slot, contextlib.suppress(WorkerLost):
            if isinstance(result := self.pool.run(slot, job).result, Baselines):
                return result
        return None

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

    def check(self, job: Job, blob: bytes, live: Assignment | None, stages: dict[str, float]) -> Measurement:
        """What recurs with the answer and not without it is the answer's fault: it must never earn a `judge_error`."""
        for _ in range(ATTEMPTS):
            start = time.monotonic()
            with self.pool.slot() as slot, contextlib.ExitStack() as stack:
                stages["wait for a worker"] = time.monotonic() - start
                child = stack.enter_context(self._live(live, slot.gpu)) if live else None
                try:
                    reply = self.pool.run(slot, job, blob, [child.channel.fileno()] if child else [])
                except WorkerLost as loss:
                    problem = str(loss)
                    continue
                stages.update(reply.stages)
                if isinstance(reply.result, Measurement):
                    return reply.result
                assert isinstance(reply.result, Failure)
                if child and reply.result.message == SILENT and (ending := child.stop(dying=True)).reason:
                    raise Refusal(Status.RUNTIME_ERROR, f"the answer's process {ending.reason}. {ending.output[-300:]}")
                if reply.result.status not in (Status.BAD_TASK, Status.JUDGE_ERROR):
                    raise reply.result.refusal()
                problem = reply.result.message
                self.pool.retire(slot)
        self.admit(job.task, job.info, job.wants_baseline)
        raise Refusal(Status.RUNTIME_ERROR, f"the checks fail with this answer, and not without it: {problem}")

    @contextlib.contextmanager
    def _live(self, assignment: Assignment, gpu: int | None) -> Iterator[Child]:
        with self._child("live", Limits(memory=32 << 30, disk=4 << 30, tasks=256, output=16 << 20, gpu=gpu)) as child:
            child.channel.send(assignment)
            child.channel.socket.settimeout(None)
            yield child


def read_recording(message: Message) -> tuple[Recording, bytes]:
    """The plan reader: whatever the bytes, a sound plan or a refusal that is the answer's fault."""
    try:
        result = Reply.model_validate_json(message.text).result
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
