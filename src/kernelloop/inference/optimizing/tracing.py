"""A module's forward under `torch.compile`, set up so that as much as possible is traced, and all of it guarded."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import nn

from kernelloop.core.errors import UserError
from kernelloop.inference.calls import CallArguments, Function, preserved

# A hook that is added later must count. Functions that many layers share are compiled once for each.
_configure_dynamo = torch._dynamo.config._make_closure_patcher(skip_nnmodule_hook_guards=False, recompile_limit=256)


class TracedForward:
    """Calls the module's forward through `torch.compile`, which gets these keywords."""

    def __init__(self, module: nn.Module, **keywords: Any) -> None:
        forward = type(module).forward

        def entry(*args: Any, **kwargs: Any) -> Any:
            return forward(module, *args, **kwargs)

        # Dynamo keeps its graphs with the code, so each model gets code of its own.
        own = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
        self._compiled, self._scopes = torch.compile(own, dynamic=False, **keywords), _unimportable_scopes(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        restore, fast_path = _configure_dynamo(), torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # On it, a transformer layer is one op that cannot be cut.
        names = [(scope, scope.pop("__name__")) for scope in self._scopes if "__name__" in scope]
        try:
            return self._compiled(*args, **kwargs)
        finally:
            for scope, name in names:
                scope["__name__"] = name
            torch.backends.mha.set_fastpath_enabled(fast_path)
            restore()


def _unimportable_scopes(module: nn.Module) -> list[dict[str, Any]]:
    """The globals of code that was run from a file or a string. Dynamo tries to import any that have a name."""
    functions: list[Callable[..., Any]] = [type(part).forward for part in module.modules()]
    functions += [part.function for part in module.modules() if isinstance(part, Function)]
    scopes = {id(scope): scope for each in functions if (scope := getattr(inspect.unwrap(each), "__globals__", None))}
    imported = {key: sys.modules.get(scope.get("__name__")) for key, scope in scopes.items()}
    return [scope for key, scope in scopes.items() if getattr(imported[key], "__dict__", None) is not scope]


@contextlib.contextmanager
def noting_breaks(module: nn.Module, call: CallArguments, lines: list[str]) -> Iterator[None]:
    """Add to `lines` each that the block's tracing of this call had to leave to Python, with the reason."""
    breaks, refusals = torch._dynamo.utils.graph_break_reasons, torch._dynamo.utils.counters["unimplemented"]
    first, before = len(breaks), refusals.total()
    yield
    found = [(each.user_stack, each.reason) for each in breaks[first:]]
    if not found and refusals.total() > before:  # Of a break in a loop it keeps no record.
        try:
            with preserved(module):
                call.run_example(TracedForward(module, backend="eager", fullgraph=True))
        except UserError as error:
            found = [(getattr(error.__cause__, "real_stack", []), str(error.__cause__))]
    for stack, reason in found:
        own = [frame for frame in stack or () if frame.filename != __file__]
        where = f"{Path(own[-1].filename).name}, line {own[-1].lineno}, `{own[-1].line}`: " if own else ""
        if (line := where + reason.strip().partition("\n")[0]) not in lines:
            lines.append(line)
