"""A graph as the text of an ordinary task."""

from kernelloop.inference.printing.task import PrintedTask, print_task

__all__ = ["PrintedTask", "print_task"]
