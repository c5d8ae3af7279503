"""What a decoder computes, as data. The defaults are Llama's."""

from dataclasses import dataclass, fields
from typing import Literal

Weights = Literal["float", "int8", "int4"]
Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Features:
    """How a decoder differs from Llama, its sizes aside. A scale, a cap or a window of None is one that it lacks."""

    activation: Activation = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    pre_norm: bool = True
    """Attention and the MLP read the stream through RMSNorm."""
    post_norm: bool = False
    """What they add to the stream goes through RMSNorm."""
    unit_offset: bool = False
    """Every norm multiplies by 1 + its weight."""
    norm_across_heads: bool = False
    """The norms on Q and K, if there are any, span all heads, and not each head alone."""
    score_scale: float | None = None
    """In place of head_dim ** -0.5."""
    score_cap: float | None = None
    logit_cap: float | None = None
    window: int | None = None
    """The positions that a sliding layer sees, its own among them."""
    sliding: tuple[bool, ...] = (True,)
    """Which layers slide, if there is a window. The pattern repeats."""
    local_theta: float | None = None
    """The base of the sliding layers' RoPE, if they have one of their own. It is never scaled."""
    rotary_share: float | None = None
    """The part of each head that RoPE turns."""
    slowdown: tuple[float, ...] = ()
    """What RoPE's frequencies are divided by: one number for all, or one for each."""
    rope_scale: float | None = None
    """Multiplies RoPE's cosines and sines."""
    embedding_scale: float | None = None
    branch_scale: float | None = None
    """Multiplies what attention and the MLP add to the stream."""
    logit_scale: float | None = None
    tied: bool = False
    """The LM head is also the embedding."""
    mixture: bool = False
    """Each layer's MLP is a mixture of experts."""
    renormalised: bool = True
    """The shares of the chosen experts add up to 1, and are not those of a softmax over all experts."""
    weights: Weights = "float"
    """Of the layers' projections. int8 has a scale for each row, and int4 for each 128 columns."""

    def __post_init__(self) -> None:
        if self.mixture and (self.mlp_bias or not self.gated):
            raise ValueError("experts must be gated, and have no biases")

    @property
    def combination(self) -> frozenset[str]:
        """Which features are present, whatever their numbers."""
        present = {field.name: getattr(self, field.name) for field in fields(self)}
        changed = {name: value for name, value in present.items() if value != getattr(Features, name)}
        return frozenset(value if isinstance(value, str) else name for name, value in changed.items())
