"""The decoder suite: tasks from one operator to a whole stack of layers, with reference answers. All of it is text."""

from kernelloop.tasks.decoder.config import Config
from kernelloop.tasks.decoder.spec import DecoderTask, Spec
from kernelloop.tasks.decoder.suites import Size, suite, training

__all__ = ["Config", "DecoderTask", "Size", "Spec", "suite", "training"]
