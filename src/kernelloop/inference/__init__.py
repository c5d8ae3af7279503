"""From a task or a module to kernels that the judge accepted. Importing this does not import torch."""

from kernelloop.inference.solving import Budget, Unsolved
from kernelloop.inference.writing import Written, write

__all__ = ["Budget", "Unsolved", "Written", "write"]
