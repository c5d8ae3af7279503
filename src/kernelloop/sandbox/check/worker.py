"""A worker's life: it takes one job at a time, until a fault or a hang spoils its CUDA context."""

import contextlib
import gc
import os
import threading
import time
import traceback
from collections.abc import Iterator

import torch

from kernelloop.sandbox.check import admission, timing, tolerance
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.trials import Trials
from kernelloop.sandbox.check.turns import Turns, Watchdog
from kernelloop.sandbox.engines import clock
from kernelloop.sandbox.engines.base import Engine
from kernelloop.sandbox.engines.launchers import CudaLauncher, Interpreter, Launcher
from kernelloop.sandbox.engines.live import Live
from kernelloop.sandbox.engines.replay import Replay
from kernelloop.sandbox.jobs import Calibration, Failure, Job, Measurement, Reply, Shift
from kernelloop.sandbox.process.wire import Broken, Channel, Message
from kernelloop.sandbox.record import recorder, warm
from kernelloop.sandbox.tensors import spec_bytes
from kernelloop.sandbox.types import Refusal, Status

LARGE = 1 << 30
"""A job with more bytes of tensors than this has the GPU to itself, so that no neighbour runs out of memory."""
ADMISSION_TIMEOUTS = 5
"""Admission runs the reference some twenty times, and may take this many times the time limit."""
PATIENCE_SECONDS, PATIENCE_BASELINES = 3.0, 3000
"""One call may take the first plus so many baselines: a kernel that hangs holds up the whole GPU."""


def serve(channel: Channel) -> None:
    message = channel.receive(fds=2)
    worker = Worker(channel, Shift.model_validate_json(message.text), message.fds)
    with contextlib.suppress(Broken):
        channel.send("ready")
        while True:
            worker.work(channel.receive(fds=1))


class Worker:
    def __init__(self, channel: Channel, shift: Shift, locks: list[int]) -> None:
        self.channel, self.settings, self.target = channel, shift.settings, shift.target
        self.gpu = self.settings.device == "cuda"
        self.device = torch.device("cuda", 0) if self.gpu else torch.device("cpu")
        self.as_kernelbench = self.settings.protocol == "kernelbench"
        self.watchdog = Watchdog(lambda refusal: self._reply(Reply(result=Failure.of(refusal), spent=True)))
        self.turns = Turns(locks, self.watchdog)
        self.stages: dict[str, float] = {}
        self._replying = threading.Lock()
        if self.gpu:
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
            if self.settings.gpu_memory_gb:
                torch.cuda.set_per_process_memory_fraction(
                    min(self.settings.gpu_memory_gb * 1e9 / self.target.memory, 1)
                )
            with torch.inference_mode():  # CUDA loads each of PyTorch's kernels on its first use.
                admission.admit(Reference(warm.TASK, recorder.warm_outline(), self.device, Calibration(seed=0), False))
                clock.Graph(clock.chill).time()

    def _reply(self, reply: Reply) -> None:
        with self._replying:
            self.channel.send(reply)
            if reply.spent:
                os._exit(0)

    def work(self, message: Message) -> None:
        job, self.stages = Job.model_validate_json(message.text), {}
        planned = sum(storage.nbytes for storage in job.plan.storages) if job.plan else 0
        large = max(sum(map(spec_bytes, job.outline.trace.tensors())), planned) > LARGE
        waited = self.watchdog.waited
        with self.turns.alone() if large else self.turns.together():
            result = self._attempt(job, message)
            spent = not self._tidy(large, failed=isinstance(result, Failure))
        self.stages["wait for the GPU"] = self.watchdog.waited - waited
        self._reply(Reply(result=result, spent=spent, stages=self.stages))

    def _attempt(self, job: Job, message: Message) -> Calibration | Measurement | Failure:
        torch.set_default_dtype(torch.float32)
        try:
            with torch.inference_mode():
                calibration = job.calibration or Calibration(seed=admission.secret())
                reference = Reference(job.task, job.outline, self.device, calibration, self.as_kernelbench)
                with tolerance.tf32(self.as_kernelbench, matmul=False):
                    return self._check(job, reference, message) if job.calibration else self._admit(job, reference)
        except Refusal as refusal:
            return Failure.of(refusal)
        except torch.OutOfMemoryError:
            return Failure(
                status=Status.BAD_TASK, message="the task does not fit in the GPU's memory beside its checks"
            )
        except Exception:
            return Failure(status=Status.JUDGE_ERROR, message=traceback.format_exc(limit=-4)[-1500:])

    def _tidy(self, large: bool, failed: bool) -> bool:
        """False if this worker can do no more."""
        if large or failed:  # A traceback holds tensors in a cycle.
            gc.collect()
        try:
            if self.gpu:
                torch.cuda.synchronize()
                clock.trim_memory()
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

    def _fast_libraries(self, job: Job) -> contextlib.AbstractContextManager[None]:
        return tolerance.libraries(job.outline.trace.precision, self.as_kernelbench)

    def _admit(self, job: Job, reference: Reference) -> Calibration:
        with self.watchdog.limit(ADMISSION_TIMEOUTS * self.settings.timeout, Status.BAD_TASK, "the reference"):
            calibration = admission.admit(reference)
            if not (self.gpu and job.timed):
                return calibration
            with self._fast_libraries(job):
                baseline_ms, graphed = timing.time_baseline(reference, self.settings.baseline, self.turns)
            return calibration.model_copy(update={"baseline_ms": baseline_ms, "graphed": graphed})

    def _check(self, job: Job, reference: Reference, message: Message) -> Measurement:
        timeout, baseline_ms = self.settings.timeout, reference.calibration.baseline_ms
        patience = (
            timeout
            if job.plan is None or not baseline_ms
            else PATIENCE_SECONDS + PATIENCE_BASELINES * baseline_ms / 1000
        )

        @contextlib.contextmanager
        def guard() -> Iterator[None]:
            try:
                with (
                    self.watchdog.limit(patience, Status.TIMEOUT, "one call of the answer")
                    if patience < timeout
                    else contextlib.nullcontext(),
                    self._fast_libraries(job),
                ):
                    yield
                    if self.gpu:
                        torch.cuda.synchronize()
            except Refusal:
                raise
            except Exception as error:
                raise Refusal(Status.RUNTIME_ERROR, str(error).partition("\n")[0][:300] or repr(error)) from None

        # The interpreter keeps its own time, since only it can tell a slow kernel from an endless one.
        with self.watchdog.limit(timeout if self.gpu else 2 * timeout + 5, Status.TIMEOUT, "running the answer"):
            with guard():
                engine = self._engine(job, message)
            with contextlib.closing(engine):
                checks = Trials(reference, engine, guard)
                with self._stage("check"):
                    checks.run()
                if not (self.gpu and job.timed):
                    return Measurement(launches=engine.launches)
                with self._stage("time"):
                    clock.trim_memory()
                    return timing.time_answer(checks, self.turns, self.target)

    def _engine(self, job: Job, message: Message) -> Engine:
        assert self.settings.policy
        if job.plan is None:
            return Live(Channel(message.fds[0]), job.outline.trace, self.device, self.settings.policy, self.turns.away)
        launcher: Launcher = (
            CudaLauncher(job.plan.kernels, message.blob)
            if self.gpu
            else Interpreter(job.plan.kernels, message.blob, self.settings.timeout)
        )
        return Replay(job.plan, message.blob, launcher, self.device, self.settings.policy)
