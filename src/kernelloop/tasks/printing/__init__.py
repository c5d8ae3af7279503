"""A graph as the text of an ordinary task."""

from kernelloop.tasks.printing.task import PrintedTask, print_task

__all__ = ["PrintedTask", "print_task"]
