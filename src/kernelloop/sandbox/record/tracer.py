"""The job of a tracing process: run a task's reference, and say what it does."""

import sys

import torch

from kernelloop.sandbox.process.wire import Channel
from kernelloop.sandbox.protocol.jobs import Failure, Reply, Target, TaskInfo
from kernelloop.sandbox.record import source, trace
from kernelloop.sandbox.record.building import build, on_tape
from kernelloop.sandbox.record.source import blamed
from kernelloop.sandbox.record.stand_in import Redirect, pretend
from kernelloop.sandbox.record.tape import META, Tape
from kernelloop.sandbox.record.tensors import (
    map_tensors,
    named_inputs,
)
from kernelloop.sandbox.types import Refusal, Status

TRACED_WITH_DATA = 1 << 28


def serve(channel: Channel) -> None:
    job = channel.receive().json()
    pretend(Target.model_validate(job["target"]), lambda what: sys.exit(f"the task {what}"))
    try:
        channel.send(Reply(result=trace_task(job["task"], job["training"])))
    except Refusal as refusal:
        channel.send(Reply(result=Failure.of(refusal)))


def trace_task(text: str, training: bool) -> TaskInfo:
    """On meta tensors; or with data, if what the reference does depends on values."""

    def attempt(device: torch.device) -> TaskInfo:
        source.seed_all(0)
        task = source.load("task", text)
        model, weights = build(task.Model, task.get_init_inputs(), training, device)
        inputs = task.get_inputs()
        if not isinstance(inputs, list | tuple):
            raise TypeError("get_inputs() must return a list")
        inputs = map_tensors(lambda tensor: torch.empty_like(tensor, device=device).copy_(tensor), list(inputs))
        sizes.append(sum(tensor.numel() for tensor in named_inputs(inputs).values()))
        return trace.info(model, weights, inputs)

    sizes: list[int] = []
    with blamed(Status.BAD_TASK, "task"):
        try:
            with on_tape(Tape()):
                return attempt(META)
        except Exception as error:
            if sum(sizes) <= TRACED_WITH_DATA:
                with Redirect("cpu"), torch.no_grad():
                    return attempt(torch.device("cpu"))
            if isinstance(error, Refusal):
                raise ValueError("it depends on tensor values, and is too large to trace with data") from None
            raise
