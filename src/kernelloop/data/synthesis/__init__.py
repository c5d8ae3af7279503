"""Tasks drawn at random, and a rule-based writer that answers them."""

from kernelloop.data.synthesis.config import SynthesisConfig
from kernelloop.data.synthesis.samples import write_samples
from kernelloop.data.synthesis.synth import synthesise
from kernelloop.data.synthesis.writing.lowering import NoRule
from kernelloop.data.synthesis.writing.writer import Writer

__all__ = ["NoRule", "SynthesisConfig", "Writer", "synthesise", "write_samples"]
