"""Running ops on meta tensors so that their results have the layouts that a GPU would give them."""

from typing import Any

import torch
from torch import Tensor

from kernelloop.sandbox.protocol import ops
from kernelloop.sandbox.record.steps import Layout

META = torch.device("meta")


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, tensor.shape, tensor.stride()


def allocate(layout: Layout) -> Tensor:
    dtype, shape, stride = layout
    return torch.empty_strided(shape, stride, dtype=dtype, device=META)


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func._opname in ops.RECURRENT and func._overloadname == "input" and not kwargs:
        return _recurrent(func, args)
    result = func(*args, **kwargs)
    if func._opname == "convolution" and result.dim() in (4, 5):
        layout = torch.channels_last if result.dim() == 4 else torch.channels_last_3d
        if any(part.is_contiguous(memory_format=layout) and not part.is_contiguous() for part in args[:2]):
            return torch.empty_like(result, memory_format=layout)
    return result


def _recurrent(func: Any, args: Any) -> tuple[Tensor, ...]:
    """An RNN's results, from its first time step alone: on meta, PyTorch would run each step's ops in Python."""
    sequence, time = args[0], 1 if args[-1] else 0
    first, *states = func(sequence.narrow(time, 0, min(sequence.shape[time], 1)), *args[1:])
    output = first.new_empty(sequence.shape[time], sequence.shape[1 - time], first.shape[2])
    return output.transpose(0, time), *states
