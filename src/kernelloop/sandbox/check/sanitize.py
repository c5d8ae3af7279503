"""The job of a sanitizing process: interpret an answer's kernels for their faults, and not for their values."""

import contextlib
import signal
from collections.abc import Iterator

import torch
from pydantic import TypeAdapter
from torch import Tensor

from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.engines.launchers import Interpreter, SanitizerRefusal, Storages, Uninterpretable
from kernelloop.sandbox.engines.replay import Replay
from kernelloop.sandbox.interpreter.memory import untouched
from kernelloop.sandbox.process.wire import Channel
from kernelloop.sandbox.protocol.jobs import Calibration, Variant
from kernelloop.sandbox.protocol.plan import Launch, Plan, Steps
from kernelloop.sandbox.protocol.sanitizing import ConfirmSuspect, SanitizePlan, SanitizerJob, SanitizerReport
from kernelloop.sandbox.types import Refusal

CPU = torch.device("cpu")
CPU_SECONDS = 4
"""For each job. Processor time, so that a busy machine finds what an idle one does."""
NO_DEADLINE = float("inf")
ROUGHLY = 0.05
DRAW = Variant(seed=0)


class OutOfTime(BaseException):
    """Not an `Exception`, so that nothing on the way takes it for the answer's failure."""


def serve(channel: Channel) -> None:
    message = channel.receive()
    job: SanitizePlan | ConfirmSuspect = TypeAdapter(SanitizerJob).validate_json(message.text)
    torch.set_num_threads(1)
    with torch.no_grad():
        report = sanitize(job, message.blob) if isinstance(job, SanitizePlan) else confirm(job, message.blob)
    channel.send(report)


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def sanitize(job: SanitizePlan, blob: bytes) -> SanitizerReport:
    done = 0
    try:
        with _time_limit():
            reference = Reference(job.task, job.info, CPU, Calibration(seed=0), job.training)
            interpreter = Interpreter(job.plan.kernels, blob, NO_DEADLINE, watched_calls=job.configurations)
            while done < job.configurations:
                _call(reference, _untuned(job.plan, done), blob, interpreter)
                done += 1
    except SanitizerRefusal as finding:
        suspect = finding.suspect
        certain = not job.shrunk or (suspect.race and _fits(reference, _untuned(job.plan, done), blob))
        return SanitizerReport(suspect=suspect, certain=certain, done=done)
    except Refusal as refusal:
        reason = refusal.reason if isinstance(refusal, Uninterpretable) else refusal.message
        return SanitizerReport(done=done, problem=reason[:500])
    except OutOfTime:
        return SanitizerReport(done=done, problem=f"interpreting it takes more than {CPU_SECONDS} s")
    return SanitizerReport(done=done)


def _untuned(plan: Plan, number: int) -> Plan:
    """The plan with one configuration for each launch. Tuning would run them all on each other's results."""
    prepare, forward = (
        Steps(
            step.model_copy(update={"configs": (step.configs[number % len(step.configs)],)})
            if isinstance(step, Launch)
            else step
            for step in steps
        )
        for steps in (plan.prepare.entries, plan.forward.entries)
    )
    return plan.model_copy(update={"prepare": prepare, "forward": forward})


def _call(reference: Reference, plan: Plan, blob: bytes, interpreter: Interpreter) -> list[Tensor]:
    engine = Replay(plan, blob, interpreter, CPU, "mixed")
    engine.load(reference.weights())
    return engine.run(reference.inputs(DRAW)).outputs


def _fits(reference: Reference, plan: Plan, blob: bytes) -> bool:
    """Whether the answer is meant for these sizes: races apart, it keeps in bounds and gives about the right values."""
    with contextlib.suppress(Exception, OutOfTime), _time_limit():
        got = _call(reference, plan, blob, Interpreter(plan.kernels, blob, NO_DEADLINE, watched_calls=0))
        pairs = [(ours.double(), theirs.double()) for ours, theirs in zip(got, reference.run(DRAW), strict=True)]
        return all(a.shape == b.shape and (a - b).norm() <= ROUGHLY * b.norm() for a, b in pairs)
    return False


def confirm(job: ConfirmSuspect, blob: bytes) -> SanitizerReport:
    """The buffers have their real sizes, but hold zeros, and take up memory only where they are written."""
    plan, suspect = job.plan, job.suspect
    launches = [
        (config, step.tensors)
        for step in (*plan.prepare, *plan.forward)
        if isinstance(step, Launch)
        for config in step.configs
        if plan.kernels[config.kernel].name == suspect.kernel and 0 not in config.grid
    ]
    interpreter = Interpreter(plan.kernels, blob, NO_DEADLINE, watched_calls=int(suspect.race), suspect=suspect)
    with contextlib.suppress(OutOfTime), _time_limit():
        for config, tensors in sorted(launches, key=lambda launch: launch[0].label != suspect.label):
            sizes = {view.storage: plan.storages[view.storage].nbytes for view in tensors}
            memory = {number: torch.from_numpy(untouched(size, "u1")) for number, size in sizes.items()}
            try:
                interpreter.launch(config, tensors, Storages(plan, memory))
            except SanitizerRefusal as finding:
                if finding.suspect.race == suspect.race and finding.suspect.lines & suspect.lines:
                    return SanitizerReport(suspect=finding.suspect, certain=True)
            except Refusal:
                continue
    return SanitizerReport()
