"""What the worker and a live process share: the layout of their memory, and their messages."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field

from kernelloop.core.record import Record
from kernelloop.graph.trace import Trace
from kernelloop.sandbox.engines.arena import Arena, typed
from kernelloop.sandbox.engines.shared_memory import SharedMemory
from kernelloop.sandbox.protocol.jobs import Failure, Text
from kernelloop.sandbox.protocol.plan import MAX_STEPS, Index, Name, Sizes
from kernelloop.sandbox.protocol.products import Product
from kernelloop.sandbox.record.tensors import span_bytes, spec_bytes

Order = Literal["rehearse", "load", "run", "time"]
"""`rehearse` is a timed call without the answer, made before it is loaded: it shows what a round trip costs."""


class LiveReport(Record):
    """A live process's reply. It ran the answer's Python, so all of this is only its word."""

    failure: Failure | None = None
    outputs: Annotated[tuple[tuple[Name, Sizes], ...], Field(max_length=1024)] = ()
    calls: Annotated[tuple[tuple[Name, Index], ...], Field(max_length=MAX_STEPS)] = ()
    products: Annotated[tuple[Product, ...], Field(max_length=MAX_STEPS)] = ()
    launches: Index = 0
    fed: bool = False
    """Whether a kernel's arguments or results lead to an output."""
    note: Text = ""
    milliseconds: Annotated[float, Field(ge=0, lt=math.inf)] = 0


class Exchange:
    """A guarded slot for each input, weight and output."""

    def __init__(self, trace: Trace, device: torch.device, poison: int, fd: int | None = None) -> None:
        specs = [*trace.inputs.values(), *trace.weights.values(), *trace.outputs]
        sizes = [*map(span_bytes, trace.inputs.values()), *map(spec_bytes, specs[len(trace.inputs) :])]
        self.memory = SharedMemory(Arena.layout(sizes)[1], device, fd)
        self.arena = Arena(sizes, device, poison, self.memory.tensor)
        slots = iter(map(self.arena.slot, range(len(specs))))
        self.inputs = {
            name: typed(next(slots), spec.dtype, spec.shape, spec.stride) for name, spec in trace.inputs.items()
        }
        dense = [
            typed(slot, spec.dtype, [math.prod(spec.shape)], [1]).view(spec.shape)
            for slot, spec in zip(slots, specs[len(self.inputs) :], strict=True)
        ]
        self.weights = dict(zip(trace.weights, dense, strict=False))
        self.outputs = dense[len(self.weights) :]
