"""The job of a recording process: turn an answer into a plan."""

import functools
import gc
import os
import signal
from collections.abc import Callable
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from kernelloop.core.errors import explain
from kernelloop.sandbox.process.wire import MAX_BLOB, Channel
from kernelloop.sandbox.protocol.jobs import (
    Assignment,
    Failure,
    JobReply,
    Matching,
    Recording,
    Target,
    TaskInfo,
    too_slow,
)
from kernelloop.sandbox.record import inductor, loading, source, warm
from kernelloop.sandbox.record.assemble import assemble
from kernelloop.sandbox.record.building import build, move, on_tape
from kernelloop.sandbox.record.calls import Caller
from kernelloop.sandbox.record.matching import fitted, match
from kernelloop.sandbox.record.source import blamed
from kernelloop.sandbox.record.stand_in import pretend
from kernelloop.sandbox.record.tape import META, Tape
from kernelloop.sandbox.record.tensors import (
    Weight,
)
from kernelloop.sandbox.record.tracer import trace_task
from kernelloop.sandbox.record.triton_hooks import Driver
from kernelloop.sandbox.types import Refusal, Settings, Status

_target = Target()


def warm_up(target: Target) -> None:
    """Do once, before any fork, all that torch and Triton do on first use."""
    global _target
    _target = target
    record(Assignment(task=warm.TASK, info=warm_info(), answer=warm.ANSWER, settings=Settings()), Tape())


@functools.cache
def warm_info() -> TaskInfo:
    return trace_task(warm.TASK, training=False)


def serve(channel: Channel) -> None:
    gc.set_threshold(100_000)  # Nearly all that a recording makes lives to its end.
    job, tape = Assignment.model_validate_json(channel.receive().text), Tape()
    pretend(_target, tape.unsupported)

    def expire(*_: object) -> None:
        """Only to name the line. The judge keeps the time too, and needs no help to end this process."""
        message = source.at_line(source.current_line()) + too_slow(job.settings)
        channel.send(JobReply(result=Failure(status=Status.TIMEOUT, message=message)))
        os._exit(0)

    def started() -> None:
        channel.send("started")
        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, job.settings.timeout)

    try:
        reply, blob = JobReply(result=record(job, tape, started)), bytes(tape.blob)
    except Refusal as refusal:
        reply, blob = JobReply(result=Failure.of(tape.failure or refusal)), b""
    signal.setitimer(signal.ITIMER_REAL, 0)
    channel.send(reply, blob)


def record(job: Assignment, tape: Tape, started: Callable[[], None] = lambda: None) -> Recording:
    driver = Driver(_target, tape)
    with driver.installed():
        source.import_libraries(job.answer)
        if inductor.is_used(job.answer):
            inductor.record_launches(driver.autotuning)
        with on_tape(tape):
            source.seed_all(0)
            task = source.load("task", job.task)
            arguments, template = task.get_init_inputs(), list(task.get_inputs())
            started()
            constructor = loading.Constructor(source.load_answer(job.answer))
            with blamed(Status.RUNTIME_ERROR):
                model, own = build(constructor, arguments, job.settings.protocol == "kernelbench", META)
                weights, loaded, matching = _load_weights(job, tape, model, own, constructor)
                tape.building = False
                built = tape.pop_steps()
                preparation, steady = Caller(job, driver, model, template, loaded).settle()
    if tape.failure:
        raise tape.failure
    if len(tape.blob) > MAX_BLOB:
        tape.unsupported(f"has more than {MAX_BLOB >> 20} MiB of kernels and constants")
    try:
        return Recording(plan=assemble(tape, driver.kernels, weights, built + preparation, steady), matching=matching)
    except ValidationError as error:
        tape.unsupported(f"goes beyond what a plan can hold ({explain(error)})")


def _load_weights(
    job: Assignment, tape: Tape, model: nn.Module, own: dict[str, Weight], constructor: loading.Constructor
) -> tuple[dict[int, str], set[int], Matching]:
    """The storages that the reference's weights arrive in, those that the answer keeps them in, and the matching."""
    specs = job.info.trace.weights
    pairs, matching = match(job.info, own, job.by_order)
    weights = {_load(tape, own[ours], specs[theirs]): theirs for ours, theirs in pairs.items()}

    def weight(name: str) -> Tensor:
        given = torch.empty(specs[name].shape, dtype=getattr(torch, specs[name].dtype), device=META)
        weights[tape.number(given)] = name
        return given

    loaded = {tape.number(getattr(own[name].owner, own[name].attribute)) for name in pairs}
    stale = loading.finish_loading(model, job.info, weight, pairs, constructor.copies)
    return weights, loaded | set(weights), matching.model_copy(update={"note": f"{stale} {matching.note}".strip()})


def _load(tape: Tape, weight: Weight, spec: Any) -> int:
    """Load the reference's weight into the answer's, and give the number of the storage that holds it."""
    move(weight, META)
    target, given = (
        getattr(weight.owner, weight.attribute),
        torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=META),
    )
    whole = target.is_contiguous() and target.untyped_storage().nbytes() == given.nbytes
    if whole and target.dtype == given.dtype and fitted(given, target).is_contiguous():
        return tape.number(target, anew=True)
    target.copy_(fitted(given, target))
    return tape.number(given)
