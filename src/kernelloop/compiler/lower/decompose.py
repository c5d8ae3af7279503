"""For an op with no rule: the graph of PyTorch's own decomposition of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from kernelloop.compiler.errors import NoRule
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower.rules import require
from kernelloop.graph import Argument, Graph, Node, Ref, TorchName
from kernelloop.graph.builder import GraphBuilder
from kernelloop.graph.ops import USES_FILES
from kernelloop.graph.schemas import overload_of, tensors_in


class Decomposing(TorchDispatchMode):
    """Hands each call that a decomposition makes to a builder."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self._builder = builder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._builder.call(func, args, kwargs or {}, lambda: func(*args, **kwargs or {}))


def decomposed(node: Node, operands: Sequence[Tensor]) -> Graph:
    """Its inputs are `operands`, the distinct tensors that the node reads. It runs on tensors that hold no data."""
    overload = overload_of(node.target)
    if overload is None or node.name in USES_FILES or torch.Tag.nondeterministic_seeded in overload.tags:
        raise NoRule(f"no rule for {node.target}")
    composite = overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    require(composite or overload in decomposition_table, node.target)
    with torch.inference_mode():
        given = [torch.empty(each.shape, dtype=getattr(torch, each.dtype), device="meta") for each in operands]
        by_name = dict(zip(dict.fromkeys(node.reads()), given, strict=True))

        def decoded(value: Argument) -> Any:
            match value:
                case Ref(name):
                    return by_name[name]
                case TorchName(name):
                    return getattr(torch, name)
                case tuple():
                    return [decoded(item) for item in value]
            return value

        named = {argument.name for argument in overload._schema.arguments if argument.kwarg_only}
        args = [decoded(value) for key, value in node.args.items() if key not in named]
        kwargs = {key: decoded(value) for key, value in node.args.items() if key in named}
        if "device" in named:
            kwargs["device"] = "meta"
        builder = GraphBuilder({f"x{number}": tensor for number, tensor in enumerate(given)}, {})
        try:
            with Decomposing(builder):
                results = (overload.decompose if composite else decomposition_table[overload])(*args, **kwargs)
        except Exception as error:
            raise NoRule(f"no rule for {node.target}, and PyTorch cannot decompose it: {error}"[:300]) from None
        graph = builder.finish(tensors_in(results), {}, "float32")
    require(not builder.problem and not graph.updates and len(graph.outputs) == len(node.results), node.target)
    return graph
