"""Tasks drawn at random, and a rule-based writer that answers them."""

from kernelloop.compiler.chains.writer import Writer
from kernelloop.compiler.errors import NoRule
from kernelloop.data.synthesis.fresh import Pair, fresh_pairs
from kernelloop.data.synthesis.samples import synthesise, write_samples
from kernelloop.tasks.synthesis.config import SynthesisConfig

__all__ = ["NoRule", "Pair", "SynthesisConfig", "Writer", "fresh_pairs", "synthesise", "write_samples"]
