"""What a reference computes, as data.

Importing this does not import torch. Only `schemas`, `aliases`, `builder`, `run` and `upgrade` do.
"""

from kernelloop.graph.arguments import Argument, Ref, TorchName
from kernelloop.graph.repeats import Repeat, find_repeats
from kernelloop.graph.trace import TensorSpec, Trace, TracedOp
from kernelloop.graph.types import Constant, Graph, Node

__all__ = [
    "Argument",
    "Constant",
    "Graph",
    "Node",
    "Ref",
    "Repeat",
    "TensorSpec",
    "TorchName",
    "Trace",
    "TracedOp",
    "find_repeats",
]
