"""The decoder suites: tasks from one operator to a whole decode step, with reference answers. All of it is text."""

from kernelloop.compiler.decoder import Features
from kernelloop.tasks.decoder.config import Config
from kernelloop.tasks.decoder.invented import training
from kernelloop.tasks.decoder.spec import DecoderTask, Spec
from kernelloop.tasks.decoder.suites import Size, suite, wide

__all__ = ["Config", "DecoderTask", "Features", "Size", "Spec", "suite", "training", "wide"]
