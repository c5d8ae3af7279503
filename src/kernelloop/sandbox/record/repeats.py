"""Launches that repeat an earlier one but for where their tensors lie. An RNN makes tens of thousands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelloop.sandbox.protocol.plan import Call, Launch
from kernelloop.sandbox.record.steps import Operands
from kernelloop.sandbox.record.tape import Tape

ALIGNMENT = 16
"""Triton specialises a kernel on whether this divides a pointer."""
PLAIN = {int, float, bool, str, type(None)}
TENSORS = {Tensor, torch.nn.Parameter}


class Noted(NamedTuple):
    """What Triton made of a launch."""

    kernel: Any
    form: Call | Launch
    globals: list[Any]
    """The values of those that the kernel uses. Triton refuses a launch once one has changed."""


class Repeats:
    """Notes a launch without asking Triton, if all that Triton would look at is as it was before."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._known = tape, dict[tuple[Any, ...], Noted]()

    def launch(self, run: Callable[..., Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`run` is Triton's own `JITFunction.run`."""
        operands, grid = self._tape.operands(), kwargs.get("grid")
        options = {name: value for name, value in kwargs.items() if name != "grid"}
        described = self._described([*args, *options.values()], operands)
        if described is None or grid is None or kwargs.get("warmup") or function.pre_run_hooks:
            return run(function, *args, **kwargs)
        key, steps = (function, described, *options), self._tape.steps
        if callable(grid) and (*key, "named") in self._known:  # The first time, Triton says what is amiss.
            named = {each.name: each.default for each in function.params if each.has_default}
            named |= zip(function.arg_names, args, strict=False)
            grid = grid(named | {name: options[name] for name in function.arg_names if name in options})
        noted = self._known.get((*key, repr(grid))) if _is_plain(grid) else None
        if noted and noted.globals == _globals(function):
            self._tape.add(noted.form, operands)
            return noted.kernel
        before, kernel = len(steps), run(function, *args, grid=grid, **options)
        if len(steps) == before + 1 and steps[-1].views == tuple(operands.views):
            self._known[*key, repr(grid) if _is_plain(grid) else "named"] = Noted(
                kernel, steps[-1].form, _globals(function)
            )
        return kernel

    def _described(self, values: list[Any], operands: Operands) -> str | None:
        """Equal for arguments that give the same kernel and parameters. None unless all are of the plainest kinds."""
        parts = []
        with torch._C.DisableTorchFunction():
            for value in values:
                if type(value) in PLAIN:
                    parts.append(value)
                elif type(value) in TENSORS and value.is_meta:
                    view = _, offset, (dtype, _, _) = self._tape.view(value)
                    parts.append((operands.add(view), id(dtype), offset * dtype.itemsize % ALIGNMENT == 0))
                else:
                    return None
        return repr(parts)


def _is_plain(grid: Any) -> bool:
    return isinstance(grid, (tuple, list)) and all(type(size) is int for size in grid)


def _globals(function: Any) -> list[Any]:
    return [scope.get(name) for (name, _), (_, scope) in function.used_global_vals.items()]
