"""A module to use in another's place: the same object in all but its `forward`."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import nn

from kernelloop.core.errors import UserError
from kernelloop.inference.calls import name_of


class FallbackWarning(UserWarning):
    """A call is outside what the kernels were verified for, and runs in PyTorch."""


class Runner:
    """Decides how each call of a twin runs."""

    def __init__(self, module: nn.Module) -> None:
        if "forward" in vars(module):
            raise UserError("the module's forward was replaced on the object itself, as offloading does: undo that")
        self.module, self._warned = module, False
        self.report: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def attribute(self, name: str) -> Any:
        """One that the module lacks."""
        raise AttributeError(f"'{type(self.module).__name__}' object has no attribute '{name}'")

    def in_pytorch(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def warn(self, reason: str) -> None:
        """Only the first time."""
        if not self._warned:
            self._warned = True
            message = f"kernelloop: {name_of(self.module)} runs in PyTorch, since {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)


def twin_of(runner: Runner) -> nn.Module:
    """An instance of the module's class that shares its `__dict__`, and so its weights, hooks, mode and settings."""
    base: type = type(runner.module)
    twin: nn.Module = object.__new__(_twin_class(base))
    object.__setattr__(twin, "__dict__", runner.module.__dict__)
    object.__setattr__(twin, "_runner", runner)
    return twin


def original_of(module: Any) -> Any:
    """The module behind a twin; anything else as it is."""
    return module._runner.module if isinstance(getattr(module, "_runner", None), Runner) else module


@functools.cache
def _twin_class(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return base.forward(self, *args, **kwargs)
        return self._runner(*args, **kwargs)

    def attribute(self: Any, name: str) -> Any:
        try:
            return base.__getattr__(self, name)
        except AttributeError:
            if name.startswith("_") or torch.compiler.is_compiling():
                raise
        return self._runner.attribute(name)

    members = {
        "__slots__": ("_runner",),
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),  # As when a `Sequential` is sliced.
        "__getattr__": attribute,
        "__reduce_ex__": lambda self, _: (twin_of, (self._runner,)),
        "__deepcopy__": lambda self, memo: twin_of(copy.deepcopy(self._runner, memo)),
        "_replicate_for_data_parallel": lambda self: self._runner.module._replicate_for_data_parallel(),
        "forward": forward,
        "report": property(lambda self: self._runner.report),
    }
    return type(base)(base.__name__, (base,), members)
