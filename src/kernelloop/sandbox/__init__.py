"""The judge. Importing it does not import torch: all that runs tasks and answers lives in jailed processes."""

from kernelloop.graph.trace import TensorSpec, Trace, TracedOp
from kernelloop.sandbox.judge import Judge
from kernelloop.sandbox.types import Admission, Settings, Status, Verdict

__all__ = ["Admission", "Judge", "Settings", "Status", "TensorSpec", "Trace", "TracedOp", "Verdict"]
