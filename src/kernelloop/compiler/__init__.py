"""The rule-based writer: from a graph to kernels, and from kernels to an answer. Importing it does not import torch."""

from kernelloop.compiler.compiler import Compiler
from kernelloop.compiler.errors import NoRule
from kernelloop.compiler.schedule import KernelSchedule, Schedule, Unit

__all__ = ["Compiler", "KernelSchedule", "NoRule", "Schedule", "Unit"]
