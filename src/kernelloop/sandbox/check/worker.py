"""A worker's life: it takes one job at a time, until a fault or a hang spoils its CUDA context."""

import contextlib
import faulthandler
import gc
import math
import os
import threading
import time
import traceback
from collections.abc import Iterator

import torch

from kernelloop.sandbox.check import admission, baselines, timing, tolerance
from kernelloop.sandbox.check.gpu_lock import GpuLock, Watchdog
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.trials import Trials
from kernelloop.sandbox.engines import clock
from kernelloop.sandbox.engines.base import Engine
from kernelloop.sandbox.engines.launchers import CudaLauncher, Interpreter, Launcher
from kernelloop.sandbox.engines.live import Live
from kernelloop.sandbox.engines.replay import Replay
from kernelloop.sandbox.process.wire import Broken, Channel, Message
from kernelloop.sandbox.protocol.jobs import (
    MIN_TASK_SECONDS,
    BaselineTime,
    Calibration,
    Failure,
    Job,
    Measurement,
    Reply,
    WorkerConfig,
)
from kernelloop.sandbox.record import recorder, warm
from kernelloop.sandbox.record.tensors import spec_bytes
from kernelloop.sandbox.types import Baselines, Refusal, Status

LARGE = 1 << 30
"""A job with more bytes of tensors than this has the GPU to itself, so that no neighbour runs out of memory."""
TASK_TIMEOUTS = 5
"""Admission runs the reference some twenty times, and may take this many times the time limit."""
PATIENCE_SECONDS, PATIENCE_CALLS = 3.0, 1000
"""One call may take so long, and then as long as so many of the reference's: a hang holds up the whole GPU."""


def serve(channel: Channel) -> None:
    faulthandler.enable()
    message = channel.receive(fds=2)
    worker = Worker(channel, WorkerConfig.model_validate_json(message.text), message.fds)
    with contextlib.suppress(Broken):
        channel.send("ready")
        while True:
            message = channel.receive(fds=1)
            channel.send("taken")
            worker.work(message)


class Worker:
    def __init__(self, channel: Channel, config: WorkerConfig, locks: list[int]) -> None:
        self.channel, self.settings, self.target = channel, config.settings, config.target
        self.seed, self.gpu = config.seed, self.settings.device == "cuda"
        self.device = torch.device("cuda", 0) if self.gpu else torch.device("cpu")
        self.as_kernelbench = self.settings.protocol == "kernelbench"
        self.watchdog = Watchdog(lambda refusal: self._reply(Reply(result=Failure.of(refusal), spent=True)))
        self.gpu_lock = GpuLock(locks, self.watchdog)
        self.stages: dict[str, float] = {}
        self._replying = threading.Lock()
        if self.gpu:
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
            if self.settings.gpu_memory_gb:
                torch.cuda.set_per_process_memory_fraction(
                    min(self.settings.gpu_memory_gb * 1e9 / self.target.memory, 1)
                )
            with torch.inference_mode():  # CUDA loads each of PyTorch's kernels on its first use.
                admission.admit(Reference(warm.TASK, recorder.warm_info(), self.device, Calibration(seed=0), False))
                clock.TimedGraph(clock.chill).time()

    def _reply(self, reply: Reply) -> None:
        with self._replying:
            self.channel.send(reply)
            if reply.spent:
                os._exit(0)

    def work(self, message: Message) -> None:
        job, self.stages = Job.model_validate_json(message.text), {}
        planned = sum(storage.nbytes for storage in job.plan.storages) if job.plan else 0
        large = max(sum(map(spec_bytes, job.info.trace.tensors())), planned) > LARGE
        waited = self.watchdog.waited
        with self.gpu_lock.alone() if large else self.gpu_lock.together():
            result = self._attempt(job, message, large)
            spent = not self._tidy(large, failed=isinstance(result, Failure))
        self.stages["wait for the GPU"] = self.watchdog.waited - waited
        self._reply(Reply(result=result, spent=spent, stages=self.stages))

    def _attempt(self, job: Job, message: Message, large: bool) -> Calibration | Measurement | Baselines | Failure:
        torch.set_default_dtype(torch.float32)
        admission.draw_from(self.seed and f"{self.seed} {job.calibration is None} {job.task}")
        try:
            with torch.no_grad() if job.info.differentiates else torch.inference_mode():
                calibration = job.calibration or Calibration(seed=admission.secret())
                reference = Reference(job.task, job.info, self.device, calibration, self.as_kernelbench)
                with tolerance.tf32(self.as_kernelbench, matmul=False):
                    if job.all_baselines:
                        with self._patient():
                            return baselines.time_all(reference, self.gpu_lock)
                    return self._check(job, reference, message) if job.calibration else self._admit(job, reference)
        except Exception as error:
            if isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                status = Status.BAD_TASK if large else Status.JUDGE_ERROR
                return Failure(status=status, message="the task and its checks do not fit in the GPU's free memory")
            if isinstance(error, Refusal):
                return Failure.of(error)
            return Failure(status=Status.JUDGE_ERROR, message=traceback.format_exc(limit=-4)[-1500:])

    def _tidy(self, large: bool, failed: bool) -> bool:
        """False if this worker can do no more."""
        if large or failed:  # A traceback holds tensors in a cycle.
            gc.collect()
        try:
            if self.gpu:
                torch.cuda.synchronize()
                clock.trim_memory()
                if large and hasattr(torch._C, "_host_emptyCache"):  # What `making_room` pinned. It has no public name.
                    torch._C._host_emptyCache()
        except RuntimeError:
            return False
        return True

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = time.monotonic() - self.watchdog.waited
        try:
            yield
        finally:
            self.stages[name] = time.monotonic() - self.watchdog.waited - start

    def _patient(self) -> contextlib.AbstractContextManager[None]:
        """The time limit for work that is the reference's alone."""
        seconds = TASK_TIMEOUTS * max(self.settings.timeout, MIN_TASK_SECONDS)
        return self.watchdog.limit(seconds, Status.BAD_TASK, "the reference")

    def _admit(self, job: Job, reference: Reference) -> Calibration:
        with self._patient():
            calibration = admission.admit(reference)
        if job.wants_baseline:
            self._baseline(reference)
        return calibration

    def _baseline(self, reference: Reference) -> BaselineTime:
        with self._stage("baseline"), self._patient(), reference.blamed():
            return baselines.time_one(reference, self.settings.baseline, self.gpu_lock, graph=not self.as_kernelbench)

    @contextlib.contextmanager
    def _guard(self, job: Job) -> Iterator[None]:
        """Held while the answer runs."""
        assert job.calibration
        patience = PATIENCE_SECONDS + PATIENCE_CALLS * job.calibration.seconds if self.gpu and job.plan else math.inf
        try:
            with (
                self.watchdog.limit(patience, Status.TIMEOUT, "one call of the answer"),
                tolerance.libraries(job.info.trace.precision, self.as_kernelbench),
            ):
                yield
                if self.gpu:
                    torch.cuda.synchronize()
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(Status.RUNTIME_ERROR, str(error).partition("\n")[0][:300] or repr(error)) from None

    def _check(self, job: Job, reference: Reference, message: Message) -> Measurement:
        # The interpreter keeps its own time, since only it can tell a slow kernel from an endless one.
        seconds = 2 * self.settings.timeout + 5 if self.settings.engine == "interpret" else self.settings.timeout
        with contextlib.closing(self._engine(job, message)) as engine:
            checks = Trials(reference, engine, lambda: self._guard(job))
            with self._stage("check"), self.watchdog.limit(seconds, Status.TIMEOUT, "checking the answer"):
                checks.run()
            if not job.timed:
                return Measurement(launches=engine.launches)
            with self._stage("time"), self.watchdog.limit(seconds, Status.TIMEOUT, "timing the answer"):
                measured = timing.time_answer(checks, self.gpu_lock, self.target, self.settings.profile)
        return measured.model_copy(update={"baseline": self._baseline(reference) if job.wants_baseline else None})

    def _engine(self, job: Job, message: Message) -> Engine:
        assert self.settings.policy
        if job.plan is None:
            return Live(Channel(message.fds[0]), job.info.trace, self.device, self.settings.policy, self.gpu_lock.away)
        launcher: Launcher = (
            CudaLauncher(job.plan.kernels, message.blob)
            if self.gpu
            else Interpreter(job.plan.kernels, message.blob, self.settings.timeout)
        )
        return Replay(job.plan, message.blob, launcher, self.device, self.settings.policy)
