# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""The rung of fused blocks."""

import torch
import torch.nn.functional as F
from torch import nn

from .parts import (
    append,
    attend,
    draw_cache,
    draw_position,
    draw_router_logits,
    gains,
    gated_mlp,
    matrix,
    qkv_matrix,
    rms_norm,
    rope_table,
    route,
    visible,
)


class Qkv(nn.Module):
    """Norm, QKV projection and RoPE. Appends to the cache in place, and returns the queries."""

    def __init__(self, hidden, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch, dtype):
        super().__init__()
        self.eps = eps
        self.norm = gains(hidden, dtype=dtype)
        self.qkv = qkv_matrix(hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
        self.qk_gains = gains(2, head_dim, dtype=dtype) if qk_norm else None
        self.register_buffer("rope", rope_table(context, head_dim, theta, stretch, dtype))

    def forward(self, x, keys, values, position):
        qkv = F.linear(rms_norm(x, self.norm, self.eps), self.qkv)
        return append(qkv, keys, values, position, self.rope[position], self.qk_gains, self.eps)


def qkv_inputs(batch, hidden, kv_heads, head_dim, context, dtype):
    keys, values = (torch.randn(batch, kv_heads, context, head_dim, dtype=dtype) for _ in range(2))
    return [torch.randn(batch, hidden, dtype=dtype), keys, values, draw_position(batch, context)]


class AttentionOut(nn.Module):
    """Attention over a KV cache that already holds the token, the output projection, and the residual."""

    def __init__(self, hidden, heads, head_dim, dtype):
        super().__init__()
        self.out = matrix(hidden, heads * head_dim, dtype=dtype)

    def forward(self, x, q, keys, values, position):
        return x + F.linear(attend(q, keys, values, visible(position, keys.shape[-2])), self.out)


def attention_out_inputs(batch, hidden, heads, kv_heads, head_dim, context, dtype):
    position = draw_position(batch, context)
    keys, values = draw_cache(batch, kv_heads, context, head_dim, newest=position, dtype=dtype)
    q = torch.randn(batch, kv_heads, heads // kv_heads, head_dim, dtype=dtype)
    return [torch.randn(batch, hidden, dtype=dtype) / 4, q, keys, values, position]


class Mlp(nn.Module):
    """Norm, gated MLP and the residual."""

    def __init__(self, hidden, intermediate, eps, dtype):
        super().__init__()
        self.eps = eps
        self.norm = gains(hidden, dtype=dtype)
        self.gate_up = matrix(2 * intermediate, hidden, dtype=dtype)
        self.down = matrix(hidden, intermediate, dtype=dtype)

    def forward(self, x):
        return x + gated_mlp(rms_norm(x, self.norm, self.eps), self.gate_up, self.down)


def mlp_inputs(batch, hidden, dtype):
    return [torch.randn(batch, hidden, dtype=dtype)]


class Moe(nn.Module):
    """A mixture of gated MLPs, chosen by the router's logits."""

    def __init__(self, hidden, intermediate, experts, top_k, dtype):
        super().__init__()
        self.top_k = top_k
        self.gate_up = matrix(experts, 2 * intermediate, hidden, dtype=dtype)
        self.down = matrix(experts, hidden, intermediate, dtype=dtype)

    def forward(self, x, logits):
        shares, chosen = route(logits, self.top_k)
        gate, up = (self.gate_up[chosen] @ x[:, None, :, None]).chunk(2, -2)
        outputs = (self.down[chosen] @ (F.silu(gate) * up)).squeeze(-1)
        return (shares[..., None] * outputs).sum(1)


def moe_inputs(batch, hidden, experts, dtype):
    return [torch.randn(batch, hidden, dtype=dtype), draw_router_logits(batch, experts, dtype)]


class Head(nn.Module):
    """The final norm and the LM head. Returns the logits and the likeliest token."""

    def __init__(self, hidden, vocab, eps, dtype):
        super().__init__()
        self.eps = eps
        self.norm = gains(hidden, dtype=dtype)
        self.head = matrix(vocab, hidden, dtype=dtype)
        self.head[torch.randint(vocab, (hidden,)), torch.arange(hidden)] = 1  # Each channel favours one token.

    def forward(self, x):
        logits = F.linear(rms_norm(x, self.norm, self.eps), self.head)
        return logits, logits.argmax(-1)


def head_inputs(batch, hidden, dtype):
    x = torch.randn(batch, hidden, dtype=dtype)
    x[torch.arange(batch), torch.randint(hidden, (batch,))] = 24  # So that rounding does not decide the token.
    return [x]
