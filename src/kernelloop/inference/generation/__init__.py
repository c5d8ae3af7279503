"""Text from a Hugging Face model through the looped kernel, one launch a token. Importing this imports torch."""

from kernelloop.inference.generation.loading import generate
from kernelloop.inference.generation.model import LoopedModel
from kernelloop.inference.generation.request import Continuation, Decoding

__all__ = ["Continuation", "Decoding", "LoopedModel", "generate"]
