"""Small helpers on tensors and modules that the recorder and the worker share."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from kernelloop.graph.trace import TensorSpec

CHUNK = 1 << 25


def torch_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(dtype=torch_name(tensor.dtype), shape=tuple(tensor.shape), stride=tensor.stride())


def spec_bytes(spec: TensorSpec) -> int:
    return int(math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize)


def span_bytes(spec: TensorSpec) -> int:
    """Bytes from its first element to its last: more than `spec_bytes` if it is sliced, and fewer if expanded."""
    return int(_span(spec.shape, spec.stride) * getattr(torch, spec.dtype).itemsize)


def _span(shape: Sequence[int], stride: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _unexpanded(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    return tensor if all(stride) else tensor[tuple(slice(None if step else 1) for step in stride)]


def copy_strided(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, which PyTorch refuses for an expanded target."""
    _unexpanded(target, target.stride()).copy_(_unexpanded(source, target.stride()))
    return target


def distinct_elements(tensor: Tensor) -> Tensor:
    """A view in which no two elements share memory, so that it can be changed in place."""
    tensor = _unexpanded(tensor, tensor.stride())
    span = _span(tensor.shape, tensor.stride())
    return tensor.as_strided((span,), (1,)) if span < tensor.numel() else tensor


def leaves(tree: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dictionaries."""
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return tree_map_only(Tensor, function, tree)


def named_inputs(tree: Any) -> dict[str, Tensor]:
    return {f"x{index}": tensor for index, tensor in enumerate(leaves(tree))}


def output_leaves(tree: Any) -> list[Tensor]:
    """The tensors that a call returned. A number becomes a tensor on the host, with no dimensions.

    The values of a dictionary or a dataclass come in the order of their names.
    """
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Mapping):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, Mapping):
        tree = [tree[key] for key in sorted(tree, key=str)]
    if isinstance(tree, bool | int | float):
        return [torch.tensor(tree, dtype=torch.float64 if isinstance(tree, float) else None, device="cpu")]
    if isinstance(tree, list | tuple):
        return [leaf for part in tree for leaf in output_leaves(part)]
    if tree is not None and not isinstance(tree, Tensor):
        raise TypeError(f"forward returned a {type(tree).__name__}, where only tensors and numbers can be compared")
    return [] if tree is None else [tree]


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape, in index order, each small enough for temporaries not to matter."""
    first = tensors[0]
    if first.numel() <= CHUNK:
        yield tensors
    elif first.shape[0] == 1:
        yield from chunks(*(tensor[0] for tensor in tensors))
    else:
        rows = max(CHUNK // (first.numel() // first.shape[0]), 1)
        for parts in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            yield from chunks(*parts)


class Weight(NamedTuple):
    """A tensor that a model holds, and where."""

    tensor: Tensor
    kind: Literal["parameter", "buffer", "attribute"]
    owner: nn.Module
    attribute: str


def weights_of(model: nn.Module, order: list[tuple[int, str]] | None = None) -> dict[str, Weight]:
    """Every tensor that a model holds, once, by name; in the order of registration if that is given."""
    found: dict[int, tuple[str, Weight]] = {}
    for prefix, module in model.named_modules():
        for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
            if isinstance(value, Tensor):
                saved = name in module._buffers and name not in module._non_persistent_buffers_set
                weight = Weight(
                    value,
                    "parameter" if name in module._parameters else "buffer" if saved else "attribute",
                    module,
                    name,
                )
                found.setdefault(id(value), (f"{prefix}.{name}" if prefix else name, weight))
    rank = {key: place for place, key in reversed(list(enumerate(order or [])))}
    return dict(
        sorted(found.values(), key=lambda item: rank.get((id(item[1].owner), item[1].attribute), len(order or [])))
    )


@contextlib.contextmanager
def registration_order() -> Iterator[list[tuple[int, str]]]:
    """Note parameters and buffers as they are made: `named_parameters` lists a module's own before its children's."""
    order: list[tuple[int, str]] = []

    def note(module: nn.Module, name: str, _: object) -> None:
        order.append((id(module), name))

    hooks = torch.nn.modules.module
    with hooks.register_module_parameter_registration_hook(note), hooks.register_module_buffer_registration_hook(note):
        yield order
