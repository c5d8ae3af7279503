"""A worker's life: it takes one job at a time, until a fault or a hang spoils its CUDA context."""

import contextlib
import faulthandler
import gc
import math
import os
import re
import threading
import time
import traceback
from collections.abc import Iterator

import torch

from kernelloop.sandbox.check import admission, baselines, fused, timing, tolerance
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
    JOBS,
    MIN_TASK_SECONDS,
    AdmitTask,
    BaselineTime,
    Calibration,
    CheckAnswer,
    Failure,
    Job,
    JobReply,
    Measurement,
    OutOfMemory,
    TimeBaseline,
    TimeBaselines,
    WorkerConfig,
)
from kernelloop.sandbox.protocol.memory import USABLE_MEMORY, allocated_bytes
from kernelloop.sandbox.protocol.plan import Plan
from kernelloop.sandbox.record import recorder, warm
from kernelloop.sandbox.record.tensors import spec_bytes
from kernelloop.sandbox.types import Baselines, Refusal, Status

LEFT_BEHIND = 512 << 20
COPIES = 6
"""Admission holds up to about this many times a task's tensors."""
TASK_TIMEOUTS = 5
"""Admission runs the reference some twenty times, and may take this many times the time limit."""
PATIENCE_SECONDS, PATIENCE_CALLS = 3.0, 1000
"""One call may take so long, and then as long as so many of the reference's: a hang holds up the whole GPU."""
STEP_SECONDS = 3e-4
"""Added for each step of a plan, since replaying it is our own work."""
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|ALLOCATION_FAILED")

Result = Calibration | Measurement | BaselineTime | Baselines


def _memory_needed(job: Job) -> int:
    match job:
        case AdmitTask():
            return COPIES * sum(map(spec_bytes, job.info.trace.tensors()))
        case CheckAnswer(plan=Plan() as plan):
            return job.calibration.peak_bytes + allocated_bytes(plan)
        case _:
            return job.calibration.peak_bytes


def _out_of_memory(error: BaseException | None) -> str:
    """The words of PyTorch, a library or the driver, if `error` comes from a failed allocation."""
    while error is not None:
        if isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error)):
            return str(error).partition(". ")[0][:200]
        error = error.__cause__ or error.__context__
    return ""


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
    """Runs tasks and plans in one CUDA context, or on the CPU."""

    def __init__(self, channel: Channel, config: WorkerConfig, locks: list[int]) -> None:
        self.channel, self.settings, self.target = channel, config.settings, config.target
        self.seed, self.gpu = config.seed, self.settings.device == "cuda"
        self.device = torch.device("cuda", 0) if self.gpu else torch.device("cpu")
        self.as_kernelbench = self.settings.protocol == "kernelbench"
        self.watchdog = Watchdog(lambda refusal: self._reply(JobReply(result=Failure.of(refusal), spent=True)))
        self.gpu_lock = GpuLock(locks, self.watchdog)
        self.stages: dict[str, float] = {}
        self._compiled = b""
        self._replying = threading.Lock()
        if self.gpu:
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
            clock.share_memory(self.settings.workers_per_gpu)
            if self.settings.gpu_memory_gb:
                torch.cuda.set_per_process_memory_fraction(
                    min(self.settings.gpu_memory_gb * 1e9 / self.target.memory, 1)
                )
            with torch.inference_mode():  # CUDA loads each of PyTorch's kernels on its first use.
                admission.admit(Reference(warm.TASK, recorder.warm_info(), self.device, Calibration(seed=0), False))
                clock.TimedGraph(clock.chill).time()
                fused.fingerprints([torch.zeros(1, device=self.device)], key=0)
            gc.collect()
            gc.freeze()  # Later collections then have little to look through.

    def _reply(self, reply: JobReply, blob: bytes = b"") -> None:
        with self._replying:
            self.channel.send(reply, blob)
            if reply.spent:
                os._exit(0)

    def work(self, message: Message) -> None:
        job, self.stages, self._compiled = JOBS.validate_json(message.text), {}, b""
        needed, waited = _memory_needed(job), self.watchdog.waited
        crowds = needed > USABLE_MEMORY * self.target.memory / self.settings.workers_per_gpu
        with self.gpu_lock.alone() if job.alone or crowds else self.gpu_lock.together():
            result = self._attempt(job, message)
            # Libraries and half-made graphs may keep what they took, so only a new process frees all that is ours.
            # The lock is free before a dead process's memory is, so it is tidied all the same.
            usable = self._tidy(crowds, isinstance(result, Failure | OutOfMemory))
            spent = isinstance(result, OutOfMemory) or not usable
            self.stages["wait for the GPU"] = self.watchdog.waited - waited
            if spent:
                self._reply(JobReply(result=result, spent=True, stages=self.stages))
        self._reply(JobReply(result=result, stages=self.stages), self._compiled)

    def _attempt(self, job: Job, message: Message) -> Result | OutOfMemory | Failure:
        torch.set_default_dtype(torch.float32)
        admission.draw_from(self.seed and f"{self.seed} {isinstance(job, AdmitTask)} {job.task}")
        calibration = Calibration(seed=admission.secret()) if isinstance(job, AdmitTask) else job.calibration
        try:
            with torch.no_grad() if job.info.differentiates else torch.inference_mode():
                reference = Reference(job.task, job.info, self.device, calibration, self.as_kernelbench)
                with tolerance.tf32(self.as_kernelbench, matmul=False):
                    return self._do(job, reference, message)
        except Exception as error:
            if self.gpu and (words := _out_of_memory(error)):
                return OutOfMemory(words=words)
            if isinstance(error, Refusal):
                return Failure.of(error)
            return Failure(status=Status.JUDGE_ERROR, message=traceback.format_exc(limit=-4)[-1500:])

    def _do(self, job: Job, reference: Reference, message: Message) -> Result:
        match job:
            case AdmitTask():
                return self._admit(reference)
            case CheckAnswer():
                return self._check(job, reference, message)
            case TimeBaseline():
                with self._timing_baselines(reference, message.blob, self.settings.baseline != "eager"):
                    return baselines.time_one(reference, self.settings.baseline, self.gpu_lock, not self.as_kernelbench)
            case TimeBaselines():
                with self._timing_baselines(reference, message.blob, compiles=True):
                    return baselines.time_all(reference, self.gpu_lock)

    def _tidy(self, crowded: bool, failed: bool) -> bool:
        """Free what the job held. False if this worker can do no more."""
        try:
            if failed or (self.gpu and clock.memory("allocated") > LEFT_BEHIND):
                gc.collect()  # A traceback holds tensors in a cycle.
            if self.gpu:
                torch.cuda.synchronize()
                clock.trim_memory()
                if crowded and hasattr(torch._C, "_host_emptyCache"):  # What `making_room` pinned has no public name.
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

    def _admit(self, reference: Reference) -> Calibration:
        if self.gpu:
            torch.cuda.reset_peak_memory_stats()
        with self._patient():
            calibration = admission.admit(reference)
        return calibration.model_copy(update={"peak_bytes": torch.cuda.max_memory_allocated() if self.gpu else 0})

    @contextlib.contextmanager
    def _timing_baselines(self, reference: Reference, compiled: bytes, compiles: bool) -> Iterator[None]:
        """Start from the code that Inductor compiled in an earlier run, or else keep what it compiles now."""
        with self._stage("baseline"), self._patient(), reference.blamed():
            if compiles:
                baselines.load_compiled(compiled)
            yield
            if compiles and not compiled:
                self._compiled = baselines.save_compiled()

    @contextlib.contextmanager
    def _guard(self, job: CheckAnswer) -> Iterator[None]:
        """Held while the answer runs."""
        patience = math.inf
        if self.gpu and job.plan:
            patience = PATIENCE_SECONDS + PATIENCE_CALLS * job.calibration.seconds
            patience += STEP_SECONDS * len(job.plan.forward)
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
            raise Refusal(Status.RUNTIME_ERROR, str(error).partition("\n")[0][:300] or repr(error)) from error

    def _check(self, job: CheckAnswer, reference: Reference, message: Message) -> Measurement:
        # The interpreter keeps its own time, since only it can tell a slow kernel from an endless one.
        seconds = 2 * self.settings.timeout + 5 if self.settings.engine == "interpret" else self.settings.timeout
        with contextlib.closing(self._engine(job, message)) as engine:
            checks = Trials(reference, engine, lambda: self._guard(job), self.settings.narrow_products)
            with self._stage("check"), self.watchdog.limit(seconds, Status.TIMEOUT, "checking the answer"):
                checks.run()
            if not job.timed:
                return Measurement(launches=engine.launches)
            with self._stage("time"), self.watchdog.limit(seconds, Status.TIMEOUT, "timing the answer"):
                return timing.time_answer(checks, self.gpu_lock, self.target, self.settings.profile)

    def _engine(self, job: CheckAnswer, message: Message) -> Engine:
        assert self.settings.policy
        if job.plan is None:
            return Live(Channel(message.fds[0]), job.info.trace, self.device, self.settings.policy, self.gpu_lock.away)
        launcher: Launcher = (
            CudaLauncher(job.plan.kernels, message.blob)
            if self.gpu
            else Interpreter(job.plan.kernels, message.blob, self.settings.timeout)
        )
        return Replay(job.plan, message.blob, launcher, self.device, self.settings.policy)
