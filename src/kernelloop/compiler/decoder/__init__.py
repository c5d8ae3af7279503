"""Prints a decoder's kernels from its description. `kernels` holds their text."""

from kernelloop.compiler.decoder.features import Features, Weights
from kernelloop.compiler.decoder.schedule import LoopSchedule
from kernelloop.compiler.decoder.variant import DecoderVariant

__all__ = ["DecoderVariant", "Features", "LoopSchedule", "Weights"]
