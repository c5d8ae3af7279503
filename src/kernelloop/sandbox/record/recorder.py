"""The job of a recording process: turn an answer into a plan."""

import functools
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from kernelloop.core.errors import explain
from kernelloop.sandbox.process.wire import MAX_BLOB, Channel
from kernelloop.sandbox.protocol import policy
from kernelloop.sandbox.protocol.jobs import Assignment, Failure, Recording, Reply, Target, TaskInfo, too_slow
from kernelloop.sandbox.protocol.plan import Call, Launch
from kernelloop.sandbox.record import source, warm
from kernelloop.sandbox.record.assemble import RecordedCall, assemble, split_off_preparation
from kernelloop.sandbox.record.building import build, move, on_tape
from kernelloop.sandbox.record.matching import fitted, match
from kernelloop.sandbox.record.source import blamed
from kernelloop.sandbox.record.stand_in import pretend
from kernelloop.sandbox.record.steps import NotedView
from kernelloop.sandbox.record.tape import META, Tape
from kernelloop.sandbox.record.tensors import (
    Weight,
    map_tensors,
    named_inputs,
    output_leaves,
)
from kernelloop.sandbox.record.tracer import trace_task
from kernelloop.sandbox.record.triton_hooks import Driver
from kernelloop.sandbox.types import Refusal, Settings, Status

CALLS = 17
"""The first, and 16 that must agree."""
FEWEST_CALLS, STEPS_IN_ALL = 3, 60_000
"""A long forward is called only as often as fits in this many steps. Each configuration of a launch counts as one."""
COUNTING_CALLS, COUNTING_SECONDS = 1100, 2.0
"""How long to go on while the answer seems to be counting its calls."""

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
        channel.send(Reply(result=Failure(status=Status.TIMEOUT, message=message)))
        os._exit(0)

    def started() -> None:
        channel.send("started")
        signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, job.settings.timeout)

    try:
        reply, blob = Reply(result=record(job, tape, started)), bytes(tape.blob)
    except Refusal as refusal:
        reply, blob = Reply(result=Failure.of(tape.failure or refusal)), b""
    signal.setitimer(signal.ITIMER_REAL, 0)
    channel.send(reply, blob)


def record(job: Assignment, tape: Tape, started: Callable[[], None] = lambda: None) -> Recording:
    driver, specs = Driver(_target, tape), job.info.trace
    with driver.installed(), on_tape(tape):
        source.seed_all(0)
        task = source.load("task", job.task)
        arguments, template = task.get_init_inputs(), list(task.get_inputs())
        started()
        cls = source.load_answer(job.answer)
        with blamed(Status.RUNTIME_ERROR):
            model, own = build(cls, arguments, job.settings.protocol == "kernelbench", META)
            pairs, matching = match(job.info, own, job.by_order)
            weights = {_load(tape, own[ours], specs.weights[theirs]): theirs for ours, theirs in pairs.items()}
            tape.building = False
            built = tape.pop_steps()

            def new_inputs() -> list[Any]:
                return _inputs_like(template, map(_empty, specs.inputs.values()))

            first = _call(tape, model, new_inputs())
            inputs = new_inputs()
            steady = _call(tape, model, inputs)
            preparation = split_off_preparation(tape, first, steady)
            if preparation is None:
                raise _changes(1)
            calls = _call_count(steady)
            if calls < CALLS:  # The judge would refuse it too, but only after the cost of a long plan.
                _check_policy(steady, job)
            _call_again(tape, model, new_inputs, inputs, steady, calls)
    if tape.failure:
        raise tape.failure
    if len(tape.blob) > MAX_BLOB:
        tape.unsupported(f"has more than {MAX_BLOB >> 20} MiB of kernels and constants")
    try:
        return Recording(plan=assemble(tape, driver.kernels, weights, built + preparation, steady), matching=matching)
    except ValidationError as error:
        tape.unsupported(f"goes beyond what a plan can hold ({explain(error)})")


def _inputs_like(template: list[Any], tensors: Iterator[Tensor]) -> list[Any]:
    """The task's arguments, with these tensors in the place of its own."""
    return [
        next(tensors) if isinstance(part, Tensor) else map_tensors(lambda _: next(tensors), part) for part in template
    ]


def _empty(spec: Any) -> Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=getattr(torch, spec.dtype), device=META)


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


def _call(tape: Tape, model: nn.Module, inputs: list[Any]) -> RecordedCall:
    named = named_inputs(inputs)
    before = _views(tape, named.values())
    given = {view[0]: name for name, view in zip(named, before, strict=True)}
    first_new = len(tape.storages)
    with torch.inference_mode():
        returned = model(*inputs)
    if tape.failure:
        raise tape.failure
    try:
        outputs = output_leaves(returned)
    except TypeError as error:
        raise Refusal(Status.WRONG, str(error)) from None
    if not all(output.is_meta for output in outputs):
        raise Refusal(Status.WRONG, "forward returned a tensor that is not on the GPU")
    if before != _views(tape, named_inputs(inputs).values()):
        raise Refusal(Status.WRONG, "forward changed the shape or the storage of an input")
    return RecordedCall(given, tape.pop_steps(), _views(tape, outputs), first_new)


def _views(tape: Tape, tensors: Iterable[Tensor]) -> list[NotedView]:
    with torch._C.DisableTorchFunction():
        return [*map(tape.view, tensors)]


def _call_count(steady: RecordedCall) -> int:
    length = sum(len(step.form.configs) if isinstance(step.form, Launch) else 1 for step in steady.steps)
    return min(max(STEPS_IN_ALL // max(length, 1), FEWEST_CALLS), CALLS)


def _check_policy(call: RecordedCall, job: Assignment) -> None:
    ops = [(step.form.op, step.line) for step in call.steps if isinstance(step.form, Call)]
    policy.check_calls(ops, len(call.steps) - len(ops), job.info.trace, job.settings.policy or "mixed")


def _call_again(
    tape: Tape,
    model: nn.Module,
    new_inputs: Callable[[], list[Any]],
    inputs: list[Any],
    steady: RecordedCall,
    calls: int,
) -> None:
    """Every later call must do what the second did: on new inputs, and on the same objects again."""
    deadline, state = time.monotonic() + COUNTING_SECONDS, _counters(model)
    for number in range(3, COUNTING_CALLS):
        inputs = inputs if number == calls else new_inputs()
        if split_off_preparation(tape, _call(tape, model, inputs), steady) != []:
            raise _changes(number, "on the same input tensors as the call before, " if number == calls else "")
        if number >= calls - 1:
            before, state = state, _counters(model)
            if number >= calls and (state == before or time.monotonic() > deadline):
                return


def _counters(model: nn.Module) -> list[Any]:
    holders = [sys.modules["answer"], type(model), *model.modules()]
    values = (value for holder in holders for value in vars(holder).values())
    return [
        len(value) if isinstance(value, list | dict) else value
        for value in values
        if isinstance(value, int | list | dict)
    ]


def _changes(number: int, detail: str = "") -> Refusal:
    return Refusal(
        Status.WRONG, f"the answer's work changes from call to call: {detail}call {number} does not do what call 2 does"
    )
