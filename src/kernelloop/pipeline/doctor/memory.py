"""What a training stage will hold in memory, worked out from the model's configuration. No weights are made."""

from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from kernelloop.training import models
from kernelloop.training.config import Lora

LOGIT_ROWS = 1024
"""About how many tokens' logits exist at once: TRL works out its losses in chunks."""
PREFILL_SHARE = 0.75
"""Of what a layer keeps in training, the share that it holds at once without gradients. Fitted to one measurement."""


class Workload(NamedTuple):
    """A stage at its longest, on one rank. `architecture` is a configuration of `transformers`."""

    architecture: Any
    lora: Lora | None
    prompt: int
    reply: int
    rows: int
    """In one pass."""
    generated_rows: int = 0
    """The replies that the trainer itself writes at once."""

    def random_model(self, device: Any, bf16: bool) -> Any:
        """As training would hold it."""
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(self.architecture, dtype=models.weight_type(bool(self.lora), bf16))
            return models.with_adapter(model, self.lora) if self.lora else model


class MemoryEstimate(NamedTuple):
    """Bytes on one rank. Generation is over before the activations are made, so only the larger of the two counts."""

    parameters: int
    state: float
    """Weights, gradients and the optimiser."""
    activations: float
    cache: float

    @property
    def peak(self) -> float:
        return self.state + max(self.activations, self.cache)


def estimate(work: Workload, args: Any, shards: int = 1) -> MemoryEstimate:
    """`args` is TRL's configuration, and `shards` the number of ranks that FSDP splits the state over."""
    weights = list(work.random_model("meta", args.bf16).parameters())
    state = sum(weight.numel() * (16 if weight.requires_grad else weight.element_size()) for weight in weights)
    parameters = sum(weight.numel() for weight in weights)
    if getattr(args, "beta", 0) and not work.lora:
        state += 4 * parameters  # The KL term's frozen copy.

    shape, size = work.architecture.get_text_config(), 2 if args.bf16 or args.fp16 else 4
    width, layers, heads = shape.hidden_size, shape.num_hidden_layers, shape.num_attention_heads
    # For one token: what a layer keeps for its backward pass, and its input, which is all that checkpointing keeps.
    layer = size * (16 * width + 5 * (getattr(shape, "intermediate_size", None) or 4 * width))
    kept = layers * width * (size if work.lora else 4) + layer if args.gradient_checkpointing else layers * layer
    length = work.prompt + work.reply
    logits = 8 * shape.vocab_size * min(LOGIT_ROWS, work.rows * length)
    keys = (getattr(shape, "num_key_value_heads", None) or heads) * (getattr(shape, "head_dim", None) or width // heads)
    cached = 2 * layers * keys * size
    # Generation peaks at the end of the replies, or when all of the prompts go through a layer at once.
    cache = work.generated_rows * max(length * cached, work.prompt * (cached + PREFILL_SHARE * layer))
    return MemoryEstimate(parameters, state / shards, work.rows * length * kept + logits, cache)
