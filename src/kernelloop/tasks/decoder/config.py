"""The sizes of a model: those that the suite uses, and those in a user's `config.json`."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.files import read_text

MODEL_TYPES = ("llama", "mistral", "qwen3")
HEAD_DIMS = (32, 64, 128, 256)
MAX_GROUP = 16
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Config:
    name: str
    layers: int
    hidden: int
    intermediate: int
    """In a mixture of experts, that of one expert."""
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    eps: float = 1e-5
    theta: float = 500_000.0
    stretch: tuple[float, float, float, int] | None = None
    """Llama 3's RoPE scaling: the factor, the low and the high frequency factor, and the original context."""
    qk_norm: bool = False
    experts: int = 0
    top_k: int = 0

    def tiny(self) -> "Config":
        """The same architecture for a CPU, in sizes that leave ragged tiles."""
        hidden, group = 64 + 16 * min(self.hidden // 1024, 4), min(self.heads // self.kv_heads, 4)
        sizes = replace(self, layers=3, hidden=hidden, intermediate=hidden - 16, vocab=200)
        mixture = replace(sizes, experts=min(self.experts, 12), top_k=min(self.top_k, 3))
        return replace(mixture, heads=2 * group, kv_heads=2, head_dim=32)


DENSE = (
    Config("llama-3.2-1b", 16, 2048, 8192, 32, 8, 64, 128_256, stretch=(32.0, 1.0, 4.0, 8192)),
    Config("llama-3.1-8b", 32, 4096, 14_336, 32, 8, 128, 128_256, stretch=(8.0, 1.0, 4.0, 8192)),
    Config("qwen3-0.6b", 28, 1024, 3072, 16, 8, 128, 151_936, eps=1e-6, theta=1e6, qk_norm=True),
)
MIXTURES = (
    Config("qwen3-30b-a3b", 48, 2048, 768, 32, 4, 128, 151_936, 1e-6, 1e6, qk_norm=True, experts=128, top_k=8),
    Config("mixtral-8x7b", 32, 4096, 14_336, 32, 8, 128, 32_000, theta=1e6, experts=8, top_k=2),
)

Count = Annotated[int, Field(gt=0, le=1 << 20)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Rope(BaseModel):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None


class _File(BaseModel):
    """The keys that decide what a layer computes, as transformers 4 and 5 write them."""

    num_hidden_layers: Count = Field(le=256)
    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: Count
    vocab_size: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    partial_rotary_factor: float = 1
    rope_theta: Positive = 10_000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None


_DEFAULTS: dict[str, dict[str, int]] = {
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "use_sliding_window": True},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096},
}


def read_config(path: str | Path, context: int) -> Config:
    """A Hugging Face `config.json`, or the folder that holds one, for tasks of up to `context` positions."""
    path = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    try:
        keys = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error})") from None
    if not isinstance(keys, dict):
        raise UserError(f"{path} is not a model's configuration: expected one JSON object")
    name = path.absolute().parent.name if path.stem == "config" else path.stem
    try:
        return _express(re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:40] or "model", keys, context)
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error)}") from None
    except ValueError as error:
        raise UserError(f"{path} cannot be made into decoder tasks: {error}") from None


def _express(name: str, keys: dict[str, Any], context: int) -> Config:
    if (model_type := keys.get("model_type")) not in MODEL_TYPES:
        raise ValueError(f"its model_type is {model_type!r:.40}, and not one of {', '.join(MODEL_TYPES)}")
    file = _File.model_validate(_DEFAULTS.get(model_type, {}) | keys)
    rope, heads = file.rope_scaling or file.rope_parameters or _Rope(), file.num_attention_heads
    kv_heads, head_dim = file.num_key_value_heads or heads, file.head_dim or file.hidden_size // heads
    window = file.sliding_window if file.use_sliding_window and file.sliding_window else context
    reasons = {
        f"its activation is {file.hidden_act!r:.40}, and not silu": file.hidden_act not in ("silu", "swish"),
        "its projections have biases": file.attention_bias or file.mlp_bias,
        f"its sliding window of {window} is shorter than the context of {context}": window < context,
        "it rotates only part of each head": file.partial_rotary_factor != 1 or rope.partial_rotary_factor != 1,
        f"its head_dim is {head_dim}, and not one of {', '.join(map(str, HEAD_DIMS))}": head_dim not in HEAD_DIMS,
        f"its {heads} heads do not divide among {kv_heads} KV heads": heads % kv_heads,
        f"more than {MAX_GROUP} heads share a KV head": heads > MAX_GROUP * kv_heads,
        "its hidden_size is not a multiple of 16": file.hidden_size % 16,
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise ValueError("; ".join(found))
    sizes = file.num_hidden_layers, file.hidden_size, file.intermediate_size, heads, kv_heads, head_dim, file.vocab_size
    theta = rope.rope_theta or file.rope_theta
    return Config(name, *sizes, file.rms_norm_eps, theta, _stretch(rope), qk_norm=model_type == "qwen3")


def _stretch(rope: _Rope) -> tuple[float, float, float, int] | None:
    kind = rope.rope_type or rope.type
    if kind == "default":
        return None
    if kind != "llama3":
        raise ValueError(f"its RoPE scaling is {kind!r:.40}, and not default or llama3")
    low, high, trained = rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings
    if not (rope.factor and low and high and trained and low < high):
        raise ValueError("its RoPE scaling needs factor, low_freq_factor < high_freq_factor and the original context")
    return rope.factor, low, high, trained
