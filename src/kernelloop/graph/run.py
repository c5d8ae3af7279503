"""Runs a graph in PyTorch, in this process.

A valid graph can still ask PyTorch for any amount of memory, or hand an op indices that it does not check. Run the
graphs of those tasks only whose code you would run.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelloop.core.errors import UserError
from kernelloop.graph import ops
from kernelloop.graph.arguments import Argument, Ref, TorchName
from kernelloop.graph.schemas import overload_of, schema_of, tensors_in
from kernelloop.graph.trace import TensorSpec
from kernelloop.graph.types import Graph, Node, weight_path
from kernelloop.graph.views import Geometry


class GraphResult(NamedTuple):
    """The outputs in order, and the new content of each input or weight that the reference changes."""

    outputs: list[Tensor]
    updates: dict[str, Tensor]


@torch.no_grad()
def run_graph(graph: Graph, inputs: Sequence[Tensor], weights: Mapping[str, Tensor] | None = None) -> GraphResult:
    """Run it on the device of the given tensors, and change none of them. `weights` are by their paths in the model."""
    if graph.data_dependent:
        raise UserError("the reference looks at tensor values, so its graph holds only for the data it was traced on")
    if len(inputs) != len(graph.inputs):
        raise UserError(f"the graph takes {len(graph.inputs)} inputs, and got {len(inputs)}")
    given = dict(zip(graph.inputs, inputs, strict=True))
    for name in graph.weights:
        if weights is None or weight_path(name) not in weights:
            raise UserError(f"the graph needs the weight {weight_path(name)}")
        given[name] = weights[weight_path(name)]
    device = next((tensor.device for tensor in given.values()), torch.get_default_device())
    specs, values = graph.specs(), {}
    for name, tensor in given.items():
        if (tensor.dtype, tensor.shape) != (_named(specs[name].dtype), specs[name].shape):
            raise UserError(f"{name} must be {specs[name]}, and is {tensor.dtype} of {list(tensor.shape)}")
        values[name] = _laid_out(tensor.to(device), specs[name])
    for name, constant in graph.constants.items():
        if constant.values is None:
            raise UserError(f"the graph does not hold the values of its constant {name}, a {constant.spec}")
        tensor = torch.tensor(constant.values, dtype=_named(constant.spec.dtype), device=device)
        values[name] = _laid_out(tensor.view(constant.spec.shape), constant.spec)
    last_use = {name: place for place, node in enumerate(graph.nodes) for name in (*node.makes(), *node.reads())}
    kept = {ref.name for ref in (*graph.outputs, *graph.updates.values())}
    for place, node in enumerate(graph.nodes):
        values |= _run_node(node, values, specs, device)
        for name in {*node.makes(), *node.reads()} - kept:
            if last_use[name] == place:
                del values[name]
    updates = {weight_path(name): values[ref.name] for name, ref in graph.updates.items()}
    return GraphResult([values[ref.name] for ref in graph.outputs], updates)


def _run_node(
    node: Node, values: Mapping[str, Tensor], specs: Mapping[str, TensorSpec], device: torch.device
) -> dict[str, Tensor]:
    if node.name in ops.USES_FILES or (overload := overload_of(node.target)) is None:
        raise UserError(f"{node.target} is not an ATen op that a graph may run")
    schema = schema_of(overload)
    copies = {old: _laid_out(values[old].clone(), specs[old]) for old in node.writes}

    def decoded(value: Argument) -> Any:
        match value:
            case Ref(name) if name in copies:
                return copies[name]
            case Ref(name) if node.name.startswith("as_strided") and values[name].storage_offset():
                return _laid_out(values[name].clone(), specs[name])  # Its offset counts from the storage's start.
            case Ref(name):
                return values[name]
            case TorchName(name):
                return _named(name)
            case tuple():
                return [decoded(item) for item in value]
        return value

    placement = {"device": device, "cudnn_enabled": True}
    args = {key: decoded(value) for key, value in node.args.items()}
    args |= {key: value for key, value in placement.items() if key in schema.names}
    if unknown := args.keys() - set(schema.names):
        raise UserError(f"{node.target} has no argument {min(unknown)}")
    written = {id(tensor) for key in schema.writes_to(args) for tensor in tensors_in(args.get(key))}
    if not written <= {id(copy) for copy in copies.values()}:
        raise UserError(f"{node.target} writes to a tensor that its node does not declare")
    made = tensors_in(overload(**args))
    if [tensor.shape for tensor in made] != [spec.shape for spec in node.results.values()]:
        raise UserError(f"{node.target} gives {[list(each.shape) for each in made]}, against what its node declares")
    results = {name: _laid_out(tensor, specs[name]) for name, tensor in zip(node.results, made, strict=True)}
    return {new: copies[old] for old, new in node.writes.items()} | results


def _named(name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), torch.dtype | torch.memory_format):
        raise UserError(f"torch.{name} is no dtype or memory format")
    return found


def _laid_out(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """With the spec's dtype, as an in-place op would round to it, and its strides, which later views rely on."""
    tensor = tensor.to(_named(spec.dtype))
    wanted = Geometry(spec.dtype, spec.shape, spec.stride, 0)
    if wanted.axes == wanted._replace(stride=tensor.stride()).axes or wanted.overlaps():
        return tensor
    return torch.empty_strided(spec.shape, spec.stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
