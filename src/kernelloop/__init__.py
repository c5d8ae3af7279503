"""Train language models to write fast, correct GPU kernels."""

from typing import TYPE_CHECKING, Any

from kernelloop.core.dynamo import register_backend
from kernelloop.core.errors import UserError
from kernelloop.sandbox import Judge, Settings, Status, Verdict
from kernelloop.tasks import Task

if TYPE_CHECKING:
    from kernelloop.inference.optimizing.model import optimize

__all__ = ["Judge", "Settings", "Status", "Task", "UserError", "Verdict", "optimize"]

register_backend("kernelloop", "kernelloop.inference.optimizing.backend:compile_graph")


def __getattr__(name: str) -> Any:
    """`optimize` imports torch, so it waits until it is asked for."""
    if name != "optimize":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kernelloop.inference.optimizing.model import optimize

    return optimize
