"""Tasks as text, and suites of them. Nothing here runs a task."""

from kernelloop.tasks.task import MAX_SOURCE_BYTES, Task

__all__ = ["MAX_SOURCE_BYTES", "Task"]
