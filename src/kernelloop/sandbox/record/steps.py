"""Steps as the tape notes them: plain tuples, since an RNN's call has a hundred thousand and is recorded repeatedly."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from kernelloop.sandbox.protocol.plan import Call, Launch, Symbol, TensorArg
from kernelloop.sandbox.record.tensors import torch_name

Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]
"""A dtype, a shape and strides."""
NotedView = tuple[int, int, Layout]
"""A storage's number, an offset into it, and a layout."""

PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class NotedStep(NamedTuple):
    """One PyTorch op or launch."""

    form: Call | Launch
    """The step without its tensors and line. Equal forms are one object, so they compare by identity."""
    views: tuple[NotedView, ...]
    line: int


class Operands:
    """The distinct tensors of one step, numbered in the order of their first use."""

    def __init__(self, view: Callable[[Tensor], NotedView], unsupported: Callable[[str], NoReturn]) -> None:
        self._view, self._unsupported = view, unsupported
        self.views: dict[NotedView, int] = {}

    def index(self, tensor: Tensor) -> int:
        return self.add(self._view(tensor))

    def add(self, view: NotedView) -> int:
        return self.views.setdefault(view, len(self.views))

    def encode(self, value: Any) -> Any:
        """An op's argument in a form whose `repr` identifies it: a tensor is `[its index]`, and a sequence a tuple."""
        if isinstance(value, Tensor):
            return [self.index(value)]
        if isinstance(value, (list, tuple)):
            return tuple(map(self.encode, value))
        if not isinstance(value, PLAIN):
            self._unsupported(f"passes a {type(value).__name__} to PyTorch")
        return value


def plan_argument(encoded: Any) -> Any:
    """What `Operands.encode` gave, as a plan holds it."""
    if isinstance(encoded, list):
        return TensorArg(tensor=encoded[0])
    if isinstance(encoded, tuple):
        return tuple(map(plan_argument, encoded))
    if isinstance(encoded, torch.device):
        return Symbol(symbol="device")
    if isinstance(encoded, torch.dtype | torch.layout | torch.memory_format):
        return Symbol(symbol=torch_name(encoded))
    return encoded
