"""From synthesised tasks to judged training pairs. Importing this does not import torch."""

from kernelloop.data.config import CurateConfig
from kernelloop.data.records import read_tasks
from kernelloop.data.stages import curate

__all__ = ["CurateConfig", "curate", "read_tasks"]
