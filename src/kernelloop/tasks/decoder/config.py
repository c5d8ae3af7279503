"""A decoder as data: its sizes and its features. And those of the models that the suites use."""

from dataclasses import dataclass, field, replace
from typing import Any

from kernelloop.compiler.decoder import DecoderVariant, Features, LoopSchedule, Weights


@dataclass(frozen=True)
class Config:
    """A decoder. Both its tasks and its kernels are printed from this."""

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
    features: Features = field(default_factory=Features)

    def variant(self, **options: Any) -> DecoderVariant:
        """What to print, for the given fields of `DecoderVariant`."""
        return DecoderVariant(
            **vars(self.features) | options, qk_norm=self.qk_norm, experts=self.experts, top_k=self.top_k
        )

    def first_schedule(self, batch: int, dtype: str) -> LoopSchedule:
        return LoopSchedule.first_choice(self.hidden, self.head_dim, batch, dtype, self.variant().bits)

    def quantised(self, weights: Weights) -> "Config":
        name = self.name if weights == "float" else f"{self.name}-{weights}"
        return replace(self, name=name, features=replace(self.features, weights=weights))

    def weight_bytes(self, item_size: int, experts: float | None = None) -> int:
        """Of the layers' matrices, with `experts` of a mixture's, or else all. Scales are counted, and vectors not."""
        features, width = self.features, self.heads * self.head_dim
        mlps = (experts or self.experts) if features.mixture else 1
        attention = 2 * (width + self.kv_heads * self.head_dim) * self.hidden
        mlp = (3 if features.gated else 2) * self.intermediate * self.hidden
        each = {"float": item_size, "int8": 1, "int4": 0.5 + item_size / 128}[features.weights]
        router = self.experts * self.hidden * item_size if features.mixture else 0
        return int(self.layers * ((attention + mlps * mlp) * each + router))

    def cache_bytes(self, batch: int, context: int, item_size: int) -> int:
        return 2 * self.layers * batch * context * self.kv_heads * self.head_dim * item_size

    def tiny(self) -> "Config":
        """The same architecture for a CPU, in sizes that leave ragged tiles."""
        hidden, group = 64 + 16 * min(self.hidden // 1024, 4), min(self.heads // self.kv_heads, 4)
        sizes = replace(self, layers=3, hidden=hidden, intermediate=hidden - 16, vocab=200)
        mixture = replace(sizes, experts=min(self.experts, 12), top_k=min(self.top_k, 3))
        head_dim = 24 if self.head_dim & (self.head_dim - 1) else 32
        return replace(mixture, heads=2 * group, kv_heads=2, head_dim=head_dim, features=_tiny(self.features, head_dim))


def _tiny(features: Features, head_dim: int) -> Features:
    """With windows and caps that still bite, and with both kinds of layer among the first two."""
    half = max(int(head_dim * (features.rotary_share or 1)) // 2, 1)
    slowdown = features.slowdown
    if len(slowdown) > 1:
        slowdown = tuple(slowdown[index * len(slowdown) // half] for index in range(half))
    return replace(
        features,
        window=features.window and min(features.window, 20),
        sliding=features.sliding if all(features.sliding) else (features.sliding[0], not features.sliding[0]),
        score_cap=features.score_cap and min(features.score_cap, 5.0),
        logit_cap=features.logit_cap and min(features.logit_cap, 10.0),
        rotary_share=features.rotary_share and 2 * half / head_dim,
        slowdown=slowdown,
    )


DENSE = (
    Config("llama-3.2-1b", 16, 2048, 8192, 32, 8, 64, 128_256, stretch=(32.0, 1.0, 4.0, 8192)),
    Config("llama-3.1-8b", 32, 4096, 14_336, 32, 8, 128, 128_256, stretch=(8.0, 1.0, 4.0, 8192)),
    Config("qwen3-0.6b", 28, 1024, 3072, 16, 8, 128, 151_936, eps=1e-6, theta=1e6, qk_norm=True),
)
MIXTURES = (
    Config("qwen3-30b-a3b", 48, 2048, 768, 32, 4, 128, 151_936, 1e-6, 1e6, qk_norm=True, experts=128, top_k=8),
    Config("mixtral-8x7b", 32, 4096, 14_336, 32, 8, 128, 32_000, theta=1e6, experts=8, top_k=2),
)
_GEMMA = Features("gelu_tanh", post_norm=True, unit_offset=True, tied=True)
_GEMMA_2 = replace(_GEMMA, score_cap=50.0, logit_cap=30.0, window=4096, sliding=(True, False), embedding_scale=48.0)
_GEMMA_3 = replace(_GEMMA, window=512, sliding=(*[True] * 5, False), local_theta=1e4, embedding_scale=34.0)
_OLMO_2 = Features(pre_norm=False, post_norm=True, norm_across_heads=True)
_GRANITE = Features(score_scale=1 / 64, embedding_scale=12.0, branch_scale=0.22, logit_scale=0.125, tied=True)
WIDE = (
    Config("qwen2.5-7b", 28, 3584, 18_944, 28, 4, 128, 152_064, 1e-6, 1e6, features=Features(qkv_bias=True)),
    Config("mistral-7b", 32, 4096, 14_336, 32, 8, 128, 32_000, theta=1e4, features=Features(window=4096)),
    Config("gemma-2-2b", 26, 2304, 9216, 8, 4, 256, 256_000, 1e-6, 1e4, features=_GEMMA_2),
    Config("gemma-3-1b", 26, 1152, 6912, 4, 1, 256, 262_144, 1e-6, 1e6, qk_norm=True, features=_GEMMA_3),
    Config("phi-3-mini", 32, 3072, 8192, 32, 32, 96, 32_064, theta=1e4, features=Features(window=2047)),
    Config("phi-4-mini", 32, 3072, 8192, 24, 8, 128, 200_064, theta=1e4, features=Features(rotary_share=0.75)),
    Config("olmo-2-1b", 16, 2048, 8192, 16, 16, 128, 100_352, 1e-6, qk_norm=True, features=_OLMO_2),
    Config("granite-3-2b", 40, 2048, 8192, 32, 8, 64, 49_159, theta=1e7, features=_GRANITE),
    *(
        # As deep as lets the judge hold them four times over.
        replace(config, name=f"{config.name}-{layers}-layers", layers=layers, features=Features(mixture=True))
        for config, layers in zip(MIXTURES, (8, 4), strict=True)
    ),
)
