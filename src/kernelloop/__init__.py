"""Train language models to write fast, correct GPU kernels."""

from kernelloop.core.errors import UserError
from kernelloop.sandbox import Judge, Settings, Status, Verdict
from kernelloop.tasks import Task

__all__ = ["Judge", "Settings", "Status", "Task", "UserError", "Verdict"]
