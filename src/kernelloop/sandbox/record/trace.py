"""Tracing the reference: its graph, and its library calls for the policy."""

import contextlib
import inspect
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kernelloop.graph.arguments import Argument, Ref
from kernelloop.graph.builder import GraphBuilder
from kernelloop.graph.derivatives import decomposition
from kernelloop.graph.listing import trace_of
from kernelloop.graph.packing import pack
from kernelloop.graph.schemas import depends_on_values, tensors_in
from kernelloop.graph.trace import Precision
from kernelloop.graph.types import Returns, Signature
from kernelloop.sandbox.protocol import ops
from kernelloop.sandbox.protocol.jobs import TaskInfo
from kernelloop.sandbox.record.tape import FILLS, Mode, does_work, is_composite, op_name
from kernelloop.sandbox.record.tensors import Weight, leaves, named_inputs, output_leaves


class TracedTask(NamedTuple):
    """What tracing finds. The graph stays out of `info`, which travels with every answer."""

    info: TaskInfo
    packed_graph: bytes


class Tracer(Mode):
    """Hands the builder each op as it was called, and counts the kinds of work that it decomposes to."""

    def __init__(self, builder: GraphBuilder, differentiates: bool = False) -> None:
        super().__init__()
        self._differentiates = differentiates
        self.kinds: Counter[str] = Counter()
        self.dtypes: set[torch.dtype] = set()
        self._builder = builder
        self._outer: list[Tensor] | None = None
        """The tensors of the reference's own call, while that call runs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._outer is not None:
            return self._run(func, args, kwargs)
        if self._differentiates and (rule := decomposition(func)):
            with self:
                if (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        self._outer = tensors_in([*args, *kwargs.values()])
        try:
            return self._builder.call(func, args, kwargs, lambda: self._run(func, args, kwargs))
        finally:
            self._outer = None

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_composite(func):
            with self:
                result = func.decompose(*args, **kwargs)
        else:
            result, given = func(*args, **kwargs), tensors_in([*args, *kwargs.values()])
            if does_work(func, given, tensors_in(result)) and func._opname not in FILLS:
                self.kinds[ops.kind_of(op_name(func)) or "other"] += 1
            if func._opname in ops.RECURRENT:  # Two products for each step, layer and direction.
                self.kinds["matmul"] += 2 * result[1].shape[0] * result[0].shape[int(args[-1] is True)]
            if depends_on_values(func, args):
                self._builder.saw_values(self._outer or [])
        self.dtypes.update(tensor.dtype for tensor in tensors_in(result))
        return result


class HostValues(TorchFunctionMode):
    """Tells the builder of values that pass between Python and a tensor with no op to show them."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self._builder = builder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._builder.saw_values(args[:1])
        self._builder.literals = []
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            lists = [part for part in parts if isinstance(part, list | tuple | range | np.ndarray)]
            with contextlib.suppress(ValueError):  # Ragged lists are PyTorch's to explain.
                self._builder.literals = [] if tensors_in(lists) else list(map(np.array, lists))
        return func(*args, **kwargs or {})


def trace_call(model: nn.Module, weights: dict[str, Weight], inputs: list[Any], differentiates: bool) -> TracedTask:
    """A task whose graph is too long, or cannot be functional, still has a trace, and so can be judged."""
    given = named_inputs(inputs)
    builder = GraphBuilder(given, {name: weight.tensor for name, weight in weights.items()})
    autograd = torch.enable_grad() if differentiates else torch.inference_mode()
    with autograd, HostValues(builder), Tracer(builder, differentiates) as tracer:
        outputs = output_leaves(returned := model(*inputs))
    if not outputs:
        raise TypeError("forward returned no tensor")
    library = {kind: tracer.kinds[kind] for kind in ops.LIBRARY if tracer.kinds[kind]}
    dtypes = tracer.dtypes | {tensor.dtype for tensor in given.values()}
    precision: Precision = "tf32" if library and torch.float32 in dtypes else "float32"
    precision = "bfloat16" if torch.bfloat16 in dtypes else "float16" if torch.float16 in dtypes else precision
    graph = builder.finish(outputs, library if tracer.kinds["other"] else {}, precision)
    graph = graph.model_copy(update={"signature": _signature(model, inputs, returned)})
    kinds = {name: weight.kind for name, weight in weights.items()}
    info = TaskInfo(trace=trace_of(graph), kinds=kinds, differentiates=differentiates)
    return TracedTask(info, pack(builder.problem or graph))


def _signature(model: nn.Module, inputs: list[Any], returned: Any) -> Signature:
    """Arguments that `forward` does not name, as under `*args`, are numbered."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    arguments, numbers, count = dict[str, Argument](), {}, 0
    for place, value in enumerate(inputs):
        held = tuple(Ref(f"x{count + offset}") for offset in range(len(leaves(value))))
        count += len(held)
        name = names[place] if place < len(names) else f"arg{place}"
        while name in arguments:
            name += "_"
        arguments[name] = held[0] if isinstance(value, Tensor) else held or None
        if type(value) in (bool, int, float) and abs(value) < 2**63:
            numbers[name] = value
    flat = isinstance(returned, list | tuple) and all(isinstance(part, Tensor) for part in returned)
    returns: Returns = "tensor" if isinstance(returned, Tensor) else "sequence" if flat else "nested"
    return Signature.model_construct(arguments=arguments, returns=returns, numbers=numbers)
