"""The job of a tracing process: run a task's reference, and say what it does."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelloop.sandbox.process.wire import Channel
from kernelloop.sandbox.protocol.jobs import Failure, JobReply, Target, TaskInfo
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.building import build, on_tape
from kernelloop.sandbox.record.source import blamed
from kernelloop.sandbox.record.stand_in import Redirect, pretend
from kernelloop.sandbox.record.tape import META, Tape
from kernelloop.sandbox.record.tensors import (
    copy_strided,
    leaves,
    map_tensors,
)
from kernelloop.sandbox.record.trace import TracedTask, trace_call
from kernelloop.sandbox.types import Refusal, Status

TRACED_WITH_DATA = 1 << 28
ASKS_FOR_GRADIENTS = {
    torch.autograd.grad,
    torch.autograd.backward,
    torch._make_dual,
    Tensor.backward,
    Tensor.requires_grad_,
}


def serve(channel: Channel) -> None:
    job = channel.receive().json()
    pretend(Target.model_validate(job["target"]), lambda what: sys.exit(f"the task {what}"))
    try:
        traced = trace_with_graph(job["task"], job["training"])
        channel.send(JobReply(result=traced.info), traced.packed_graph)
    except Refusal as refusal:
        channel.send(JobReply(result=Failure.of(refusal)))


class Differentiation(TorchFunctionMode):
    """Notices that a reference takes gradients. In inference mode those fail, or are zero without a word."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in ASKS_FOR_GRADIENTS or torch._C._are_functorch_transforms_active()
        return func(*args, **kwargs or {})


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy with the same strides, which need not be dense."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return copy if device == META else copy_strided(copy, tensor)


def trace_task(text: str, training: bool) -> TaskInfo:
    return trace_with_graph(text, training).info


def trace_with_graph(text: str, training: bool) -> TracedTask:
    """On meta tensors; or with data, if what the reference does depends on values."""

    def run(device: torch.device, watch: Differentiation | None) -> TracedTask:
        source.seed_all(0)
        task = source.load("task", text)
        model, weights = build(task.Model, task.get_init_inputs(), training, device)
        drawn = task.get_inputs()
        if not isinstance(drawn, list | tuple):
            raise TypeError("get_inputs() must return a list")
        inputs = map_tensors(lambda tensor: _placed(tensor, device), list(drawn))
        sizes.append(sum(tensor.numel() for tensor in leaves(inputs)))
        if watch is not None:
            with watch:
                return trace_call(model, weights, inputs, differentiates=False)
        for tensor, original in zip(leaves(inputs), leaves(list(drawn)), strict=True):
            tensor.requires_grad_(original.requires_grad)
        return trace_call(model, weights, inputs, differentiates=True)

    def attempt(device: torch.device) -> TracedTask:
        watch = Differentiation()
        try:
            found = run(device, watch)
        except Exception:
            if not watch.seen:
                raise
        return run(device, None) if watch.seen else found

    sizes: list[int] = []
    with blamed(Status.BAD_TASK, "task"):
        try:
            with on_tape(Tape()):
                return attempt(META)
        except Exception as error:
            if max(sizes, default=0) <= TRACED_WITH_DATA:
                with Redirect("cpu"), torch.no_grad():
                    return attempt(torch.device("cpu"))
            if isinstance(error, Refusal):
                raise ValueError("it depends on tensor values, and is too large to trace with data") from None
            raise
