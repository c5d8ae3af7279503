"""What an answer itself does about its weights: hooks that run when they are loaded, and copies that go stale."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from kernelloop.sandbox.protocol.jobs import TaskInfo
from kernelloop.sandbox.record.tape import ALLOCATIONS, FILLS, Mode, storage_key, tensors_in
from kernelloop.sandbox.record.tensors import leaves, weights_of

LISTED_COPIES = 5
MODULES_OWN = frozenset(vars(nn.Module()))


class Lineage(Mode):
    """Follows which storages each storage was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[int, set[int]] = {}
        """For each storage that an op gave or wrote, those that the op read."""
        self._reserved: list[StorageWeakRef] = []  # So that a key does not pass to another storage.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, read = func(*args, **kwargs or {}), set[int]()
        if func._opname not in ALLOCATIONS and func._opname not in FILLS and not func._opname.endswith("_like"):
            read.update(map(self._key, _dense(args)))
        for key in map(self._key, _dense([result])):
            self.operands.setdefault(key, set()).update(read)
        return result

    def origins(self, keys: set[int]) -> set[int]:
        """These storages, and all that they were computed from."""
        found, pending = set(keys), list(keys)
        while pending:
            new = self.operands.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return found

    def _key(self, tensor: Tensor) -> int:
        self._reserved.append(StorageWeakRef(tensor.untyped_storage()))
        return storage_key(tensor)


class Constructor:
    """Builds an answer's model, and notes which of its attributes it derives from which of its weights."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self.copies: dict[str, list[str]] = {}

    def __call__(self, *arguments: Any, **named: Any) -> nn.Module:
        with Lineage() as lineage:
            model = self._cls(*arguments, **named)
        if not isinstance(model, nn.Module):
            raise TypeError("ModelNew is not a torch.nn.Module")
        weights = {key: name for name, weight in reversed(weights_of(model).items()) for key in _keys(weight.tensor)}
        for name, keys in _held(model).items():
            self.copies[name] = sorted({weights[key] for key in lineage.origins(keys) if key in weights} - {name})
        return model


def _dense(values: Any) -> list[Tensor]:
    return [
        tensor for tensor in tensors_in(values) if torch._C._has_storage(tensor) and not nn.parameter.is_lazy(tensor)
    ]


def _keys(value: Any) -> set[int]:
    return {*map(storage_key, _dense(leaves(value)))}


def _held(model: nn.Module) -> dict[str, set[int]]:
    """The storages that each attribute of the model holds, alone or in a list or a dictionary."""
    held = {}
    for prefix, module in model.named_modules():
        for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
            if isinstance(value, Tensor | list | tuple | dict) and name not in MODULES_OWN:
                held[f"{prefix}.{name}" if prefix else name] = _keys(value)
    return held


def finish_loading(
    model: nn.Module,
    info: TaskInfo,
    weight: Callable[[str], Tensor],
    pairs: Mapping[str, str],
    copies: Mapping[str, list[str]],
) -> str:
    """Once the paired weights are in place: run the answer's own loading code, and say which copies are left stale.

    `weight` gives the reference's weight of a name, and `copies` is the `Constructor`'s.
    """
    renewal = Lineage()
    if _customises_loading(model):
        state = {name: weight(name) for name, kind in info.kinds.items() if kind != "attribute"}
        with renewal:
            _load_state(model, state)
    suspects = {name: [origin for origin in origins if origin in pairs] for name, origins in copies.items()}
    suspects = {name: origins for name, origins in suspects.items() if origins and name not in pairs}
    if not suspects:
        return ""
    held = _held(model)
    fresh = set(renewal.operands).union(*(held.get(name, ()) for name in pairs))
    stale = [f"`{name}` from `{origins[0]}`" for name, origins in suspects.items() if held.get(name, set()) - fresh]
    if not stale:
        return ""
    return (
        f"The constructor derives {', '.join(stale[:LISTED_COPIES])[:600]} before the reference's weights are loaded, "
        "so that copy is stale: make it in the first call of forward, or in a `load_state_dict` post hook."
    )


def _customises_loading(model: nn.Module) -> bool:
    code: list[Any] = [model.load_state_dict]
    for module in model.modules():
        hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
        code += [module._load_from_state_dict, *(getattr(hook, "hook", hook) for hook in hooks)]
    return any(not str(getattr(part, "__module__", "")).startswith("torch.") for part in code)


def _load_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Names and shapes that differ are no error, since those weights were paired by order and size."""
    parameters = inspect.signature(model.load_state_dict).parameters.values()
    takes_strict = any(part.name == "strict" or part.kind is part.VAR_KEYWORD for part in parameters)
    try:
        model.load_state_dict(state, **{"strict": False} if takes_strict else {})
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
