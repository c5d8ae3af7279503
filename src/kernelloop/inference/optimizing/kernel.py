"""A verified answer as an operator that autograd and Inductor can call, and putting it in a fragment's place."""

import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from kernelloop.graph import TensorSpec
from kernelloop.graph.fragments import Fragment
from kernelloop.inference import gpu
from kernelloop.sandbox.record.tensors import copy_strided, leaves

ALIGNMENT = 16
KERNELS: dict[str, "FragmentKernel"] = {}
"""By key, since an operator's arguments must be plain data."""


class FragmentKernel:
    """An answer as a pure function. Weights are among its inputs, so it holds nothing that could go stale.

    It sees only tensors that are laid out as the judge's were, and returns fresh ones laid out as PyTorch's are.
    """

    def __init__(
        self,
        answer: str,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        backward: "FragmentKernel | None" = None,
        differentiated: Sequence[int] = (),
    ) -> None:
        self._answer, self.inputs, self.outputs = answer, inputs, outputs
        self.backward, self.differentiated = backward, differentiated
        self._modules: dict[torch.device, nn.Module] = {}
        identity = answer, inputs, outputs, backward and backward.key, differentiated
        self.key: str = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
        KERNELS[self.key] = self

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        device = tensors[0].device
        if device not in self._modules:
            self._modules[device] = gpu.kernel_module(self._answer, device)
        given = [_conformed(tensor, spec) for tensor, spec in zip(tensors, self.inputs, strict=True)]
        with torch.cuda.device(device if device.type == "cuda" else -1), torch._C._DisableAutocast():
            results = leaves(self._modules[device](*given))
        taken, fresh = {tensor.untyped_storage()._cdata for tensor in tensors}, []
        for result, spec in zip(results, self.outputs, strict=True):
            shared = result.untyped_storage()._cdata in taken or result.storage_offset() > 0
            fresh.append(_conformed(result, spec, copy=shared))
            taken.add(result.untyped_storage()._cdata)
        return fresh


def _conformed(tensor: Tensor, spec: TensorSpec, copy: bool = False) -> Tensor:
    if tensor.shape != spec.shape or str(tensor.dtype) != f"torch.{spec.dtype}":
        raise RuntimeError(f"a kernel that is verified for {spec} met {tensor.dtype} of {list(tensor.shape)}")
    if not copy and not tensor.data_ptr() % ALIGNMENT:
        if tensor.stride() == spec.stride:
            return tensor
        if all(
            size == 1 or own == step for size, own, step in zip(spec.shape, tensor.stride(), spec.stride, strict=True)
        ):
            return tensor.as_strided(spec.shape, spec.stride)
    return copy_strided(tensor.new_empty_strided(spec.shape, spec.stride), tensor)


@torch.library.custom_op("kernelloop::fragment", mutates_args=())
def run_fragment(tensors: list[Tensor], key: str) -> list[Tensor]:
    return KERNELS[key].run(tensors)


@run_fragment.register_fake
def _empty_results(tensors: list[Tensor], key: str) -> list[Tensor]:
    like = tensors[0]
    return [like.new_empty_strided(s.shape, s.stride, dtype=getattr(torch, s.dtype)) for s in KERNELS[key].outputs]


def _save_inputs(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.key = inputs[1]


def _gradients(ctx: Any, given: list[Tensor]) -> tuple[list[Tensor | None], None]:
    kernel, tensors = KERNELS[ctx.key], ctx.saved_tensors
    needed = {place for place, tensor in enumerate(tensors) if tensor.requires_grad}
    if kernel.backward is None or not needed <= set(kernel.differentiated):
        raise RuntimeError("this kernel of kernelloop's has no verified kernel for these gradients")
    floating = [gradient for gradient, spec in zip(given, kernel.outputs, strict=True) if "float" in spec.dtype]
    found = dict(zip(kernel.differentiated, run_fragment([*tensors, *floating], kernel.backward.key), strict=True))
    return [found.get(place) for place in range(len(tensors))], None


run_fragment.register_autograd(_gradients, setup_context=_save_inputs)


def swapped(module: fx.GraphModule, kernels: Sequence[tuple[Fragment, FragmentKernel]]) -> fx.GraphModule:
    """A copy of a lowered module, in which each kernel runs in its fragment's place."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    nodes = {old.name: new for old, new in copies.items()}
    for fragment, kernel in kernels:
        first = min(nodes[name] for name in fragment.outputs)
        with graph.inserting_before(first):
            operands = [nodes[name] for name in fragment.inputs]
            call = graph.call_function(torch.ops.kernelloop.fragment.default, (operands, kernel.key))
            for place, name in enumerate(fragment.outputs):
                result = graph.call_function(operator.getitem, (call, place))
                result.meta["spec"] = kernel.outputs[place]
                nodes[name].replace_all_uses_with(result)
                nodes[name] = result
    graph.eliminate_dead_code(lambda node: not node.meta.get("pure"))
    for owner in (node.all_input_nodes[0] for node in graph.nodes if node.op == "call_method"):
        if spec := owner.meta.get("spec"):  # Without this, Inductor does not know it for a tensor, and caches nothing.
            dtype = getattr(torch, spec.dtype)
            owner.meta["example_value"] = torch.empty_strided(spec.shape, spec.stride, dtype=dtype, device="meta")
    return fx.GraphModule(module, graph)


def extracted(module: fx.GraphModule, fragment: Fragment) -> fx.GraphModule:
    """The fragment's own ops, as a module that takes its inputs."""
    graph, nodes = fx.Graph(), {node.name: node for node in module.graph.nodes}
    copies: dict[fx.Node, fx.Node] = {nodes[name]: graph.placeholder(name) for name in fragment.inputs}

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    graph.output(tuple(copied(nodes[name]) for name in fragment.outputs))
    return fx.GraphModule({}, graph)
