"""Building a task's or an answer's module on tensors that hold no data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._library.triton import set_wrap_triton_enabled

from kernelloop.sandbox.record.stand_in import StandIn, move_in_place
from kernelloop.sandbox.record.tape import META, Tape
from kernelloop.sandbox.record.tensors import (
    Weight,
    registration_order,
    weights_of,
)
from kernelloop.tasks.task import construct


@contextlib.contextmanager
def on_tape(tape: Tape) -> Iterator[None]:
    with StandIn(tape.address, tape.reads_values), tape, torch.no_grad(), set_wrap_triton_enabled(False):
        yield


def build(
    cls: Callable[..., Any], arguments: list[Any], training: bool, device: torch.device
) -> tuple[nn.Module, dict[str, Weight]]:
    with registration_order() as order:
        model = construct(cls, arguments)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{cls.__name__} is not a torch.nn.Module")
    for weight in weights_of(model).values():
        if weight.kind != "attribute" or weight.attribute in weight.owner._buffers:
            move(weight, device)
    return model.train(training), weights_of(model, order)


def move(weight: Weight, device: torch.device) -> None:
    if device == META and not weight.tensor.is_meta:
        try:
            move_in_place(weight.tensor, weight.tensor.to(META))
        except RuntimeError:  # Something else holds on to it, such as a view.
            moved = weight.tensor.detach().to(META)
            if weight.kind == "parameter":
                moved = nn.Parameter(moved, weight.tensor.requires_grad)
            setattr(weight.owner, weight.attribute, moved)
