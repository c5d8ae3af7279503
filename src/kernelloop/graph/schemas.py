"""What PyTorch's schemas say of an op: its arguments, their defaults, and what it writes to."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelloop.graph import ops
from kernelloop.graph.arguments import Argument, Number, TorchName

# A schema gives these defaults as numbers.
_NAMED_DEFAULTS: dict[tuple[str, Argument], Argument] = {
    ("memory_format", 0): TorchName("contiguous_format"),
    ("dtype", 4): TorchName("int64"),
}


class Schema(NamedTuple):
    """An overload's signature."""

    target: str
    names: tuple[str, ...]
    defaults: dict[str, Argument]
    written: tuple[str, ...]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, in order, without those that say where it runs."""
        given = self.defaults | dict(zip(self.names, args, strict=False)) | dict(kwargs)
        return {name: given[name] for name in self.names if name not in ops.PLACEMENT}

    def writes_to(self, bound: Mapping[str, Any]) -> tuple[str, ...]:
        """The arguments that this call changes."""
        switch = ops.UPDATES_STATISTICS.get(self.target.split(".")[1])
        return (*self.written, "running_mean", "running_var") if switch and bound[switch] else self.written


@functools.cache
def schema_of(overload: Any) -> Schema:
    arguments, defaults = overload._schema.arguments, dict[str, Argument]()
    for argument in arguments:
        if argument.has_default_value() and argument.name not in ops.PLACEMENT:
            value = encode(argument.default_value, repr)
            defaults[argument.name] = _NAMED_DEFAULTS.get((argument.name, value), value)
    return Schema(
        f"{overload.namespace}.{overload._opname}.{overload._overloadname}",
        tuple(argument.name for argument in arguments),
        defaults,
        tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write),
    )


@functools.lru_cache(maxsize=4096)
def overloads(name: str) -> list[Any]:
    """Those of an ATen op that the dispatcher knows. The others are TorchScript's, for lists and numbers."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    found = (getattr(packet, overload) for overload in packet.overloads())
    return [overload for overload in found if torch._C._dispatch_has_kernel(overload.name())]


def overload_of(target: str) -> Any | None:
    """The overload that a node's target names, if it is ATen's."""
    return next((each for each in overloads(target.split(".")[1]) if schema_of(each).target == target), None)


@functools.cache
def functional_form(overload: Any) -> Any | None:
    """`add.Tensor` for `add_.Tensor`: the op that takes the same arguments, and returns what this one writes."""

    def signature(each: Any) -> list[tuple[str, str, str]]:
        return [
            (argument.name, str(argument.type), repr(argument.default_value)) for argument in each._schema.arguments
        ]

    name = overload._opname
    if overload.namespace != "aten" or name.endswith("__") or len(overload._schema.returns) != 1:
        return None
    if not name.endswith("_") or schema_of(overload).written != schema_of(overload).names[:1]:
        return None
    pure = (each for each in overloads(name[:-1]) if not each._schema.is_mutable)
    return next((each for each in pure if signature(each) == signature(overload)), None)


def depends_on_values(overload: Any, args: Sequence[Any]) -> bool:
    """Whether a call gives Python a tensor's values, or gives a tensor whose shape follows from them."""
    if overload is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in overload.tags or torch.Tag.dynamic_output_shape in overload.tags


def encode(value: Any, other: Callable[[Any], Argument]) -> Argument:
    """A value that PyTorch passes as an argument. `other` gets tensors, and all else that is not plain data."""
    if isinstance(value, list | tuple):
        return tuple(encode(item, other) for item in value)
    if isinstance(value, torch.dtype | torch.memory_format):
        return TorchName(str(value).removeprefix("torch."))
    return value if value is None or isinstance(value, Number | str | TorchName) else other(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
