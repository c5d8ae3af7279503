"""A call's arguments, and trying a module on them without leaving a trace."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelloop.core.errors import UserError, first_line
from kernelloop.inference.standalone.runtime import plain, strides_of
from kernelloop.sandbox.record.tensors import copy_strided, leaves, spec_of


class Function(nn.Module):
    """A plain function as a module. The modules that it names are its parts, so their weights count as weights."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.__name__ = function, getattr(function, "__name__", "function")
        for name, value in _named_by(function).items():
            if isinstance(value, nn.Module):
                self.add_module(f"{name}_" if hasattr(self, name) else name, value)
        self.training = all(part.training for part in self.children())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _named_by(function: Callable[..., Any]) -> dict[str, Any]:
    """A method's object, or the variables that a function takes from outside itself."""
    if isinstance(function, functools.partial):
        return _named_by(function.func)
    if isinstance(function, nn.Module) or inspect.ismethod(function):
        return {"module": getattr(function, "__self__", function)}
    if not inspect.isfunction(function):
        return {}
    found = inspect.getclosurevars(function)
    return {**found.globals, **found.nonlocals}


def name_of(module: nn.Module) -> str:
    return module.__name__ if isinstance(module, Function) else type(module).__name__


def as_module(given: object) -> nn.Module:
    if isinstance(given, type) or not callable(given):
        kind = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
        raise UserError(f"expected an nn.Module or a function, not {kind}")
    if not isinstance(given, nn.Module):
        given = Function(given)
    if isinstance(given, torch.jit.ScriptModule | torch._dynamo.OptimizedModule):
        raise UserError("pass the module itself, not what torch.jit or torch.compile made of it")
    for name, tensor in (*given.named_parameters(), *given.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UserError(f"the module's {name} has no values yet: load its weights, or call it once if it is lazy")
    return given


@dataclass(frozen=True)
class CallArguments:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, args: Any, kwargs: Any = None) -> Self:
        """From what a user gave as examples."""
        if isinstance(args, Mapping) and kwargs is None:
            args, kwargs = (), args
        if not isinstance(args, Tensor | list | tuple):
            raise UserError(f"the examples must be a tuple, a list or one tensor, not a {type(args).__name__}")
        if not isinstance(kwargs or {}, Mapping):
            raise UserError(f"the keyword examples must be a dict, not a {type(kwargs).__name__}")
        return cls((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))

    @property
    def tensors(self) -> list[Tensor]:
        """Each once, in order."""
        return list({id(tensor): tensor for tensor in leaves((self.args, self.kwargs))}.values())

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With each tensor changed, and a copy of any other object. A tensor that is passed twice still is."""
        changed = {id(tensor): change(tensor) for tensor in self.tensors}
        copied = pytree.tree_map(
            lambda leaf: changed[id(leaf)] if isinstance(leaf, Tensor) else copy.deepcopy(leaf),
            (self.args, self.kwargs),
        )
        return type(self)(*copied)

    def on(self, device: torch.device | str) -> Self:
        """With tensors of the same layouts there, which hold no values."""
        return self.map(lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device))

    def bind(self, module: nn.Module) -> inspect.BoundArguments:
        function = module.function if isinstance(module, Function) else None
        called = function if inspect.isfunction(function) else module.forward
        return inspect.signature(called).bind(*self.args, **self.kwargs)

    def canonical(self, module: nn.Module, defaults: bool = False) -> Self:
        """One form for all the ways to pass the same arguments to the module."""
        bound = self.bind(module)
        if defaults:
            bound.apply_defaults()
        return type(self)(bound.args, dict(sorted(bound.kwargs.items())) if defaults else bound.kwargs)

    def signature(self) -> Hashable:
        """All but the tensors' values."""
        seen: dict[int, int] = {}

        def of(value: Any) -> Hashable:
            if isinstance(value, Tensor):
                place = seen.setdefault(id(value), len(seen))
                return place, value.dtype, value.device, value.shape, strides_of(value)
            if isinstance(value, list | tuple):
                return tuple(map(of, value))
            if isinstance(value, dict):
                return tuple((key, of(item)) for key, item in value.items())
            return plain(value, 1)

        return of((self.args, self.kwargs))

    def layouts(self) -> list[Hashable]:
        return [plain(tensor) for tensor in self.tensors]

    def describe(self) -> str:
        seen: set[int] = set()

        def text(value: Any) -> str:
            if not isinstance(value, Tensor):
                return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
            if id(value) in seen:
                return "an earlier tensor again"
            seen.add(id(value))
            layout = "" if value.is_contiguous() else f" with strides {strides_of(value)}"
            return f"{spec_of(value)}{layout}" + ("" if value.is_meta else f" on {value.device}")

        return ", ".join(text(leaf) for leaf in pytree.tree_leaves((self.args, self.kwargs)) if leaf is not None)[:400]

    def run_example(self, function: Callable[..., Any]) -> Any:
        """Call `function` on a copy."""
        call = self.map(cloned)
        try:
            return function(*call.args, **call.kwargs)
        except Exception as error:
            raise UserError(
                f"the module fails on the examples ({type(error).__name__}: {first_line(error)})"
            ) from error


def cloned(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which has no history."""
    if tensor.layout != torch.strided or type(tensor) not in (Tensor, nn.Parameter):
        return tensor.detach().clone()
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    copied = copy_strided(empty, tensor.detach()).requires_grad_(tensor.requires_grad)
    # One that was no leaf may be changed in place, and a leaf may not.
    return copied if tensor.is_leaf or not torch.is_grad_enabled() else _Identity.apply(copied)


class _Identity(torch.autograd.Function):
    """Gives a leaf a history, and keeps its strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Afterwards the module's attributes and buffers, and the random generators, are as they were."""
    tables = [(table, dict(table)) for part in module.modules() for table in (vars(part), part._buffers)]
    values = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    try:
        with same_draws():
            yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        for buffer, value in values:
            if not torch.equal(buffer, value):
                copy_strided(buffer.detach(), value)


@contextlib.contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards it is `preserved`. Its own `train` undoes what its `eval` did to weights, such as merging adapters."""
    modes = [(part, part.training) for part in module.modules()]
    with preserved(module):
        module.eval()
        try:
            yield
        finally:
            for part, training in modes:
                if part.training != training:
                    part.train(training)


def same_draws() -> contextlib.AbstractContextManager[None]:
    """Afterwards the random generators are as they were, so that the next block draws the same."""
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
