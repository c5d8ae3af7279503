# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""The rung of fused blocks."""

import torch
import torch.nn.functional as F
from torch import nn

from kernelloop.compiler.specialise import ARCH

from .parts import (
    SLOWDOWN,
    append,
    attend,
    biases,
    draw_cache,
    draw_position,
    draw_router_logits,
    gains,
    lm_head,
    matrix,
    mix_experts,
    mlp,
    qkv_matrix,
    rms_norm,
    rope_table,
    route,
    visible,
    within_window,
)


class Qkv(nn.Module):
    """Norm, QKV projection and RoPE. Appends to the cache in place, and returns the queries."""

    def __init__(self, hidden, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch, dtype):
        super().__init__()
        self.eps = eps
        if ARCH.pre_norm:
            self.norm = gains(hidden, dtype=dtype)
        self.qkv = qkv_matrix(hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
        if ARCH.qkv_bias:
            self.qkv_bias = biases(len(self.qkv), dtype=dtype)
        if ARCH.wide_norms:
            self.qk_gains = gains((heads + kv_heads) * head_dim, dtype=dtype)
        else:
            self.qk_gains = gains(2, head_dim, dtype=dtype) if qk_norm else None
        rope = rope_table(context, head_dim, theta, stretch, SLOWDOWN if ARCH.slowdown else ..., dtype)
        self.register_buffer("rope", rope)

    def forward(self, x, keys, values, position):
        if ARCH.pre_norm:
            x = rms_norm(x, self.norm, self.eps)
        qkv = F.linear(x, self.qkv, self.qkv_bias if ARCH.qkv_bias else ...)
        return append(qkv, keys, values, position, self.rope[position], self.qk_gains, self.eps)


def qkv_inputs(batch, hidden, kv_heads, head_dim, context, dtype):
    keys, values = (torch.randn(batch, kv_heads, context, head_dim, dtype=dtype) for _ in range(2))
    return [torch.randn(batch, hidden, dtype=dtype), keys, values, draw_position(batch, context)]


class AttentionOut(nn.Module):
    """Attention over a KV cache that already holds the token, the output projection, and the residual."""

    def __init__(self, hidden, heads, head_dim, eps: ARCH.post_norm, dtype):
        super().__init__()
        self.out = matrix(hidden, heads * head_dim, dtype=dtype)
        if ARCH.out_bias:
            self.out_bias = biases(hidden, dtype=dtype)
        if ARCH.post_norm:
            self.eps, self.post_norm = eps, gains(hidden, dtype=dtype)

    def forward(self, x, q, keys, values, position):
        mask = within_window(position, keys.shape[-2]) if ARCH.window else visible(position, keys.shape[-2])
        branch = F.linear(attend(q, keys, values, mask), self.out, self.out_bias if ARCH.out_bias else ...)
        if ARCH.post_norm:
            branch = rms_norm(branch, self.post_norm, self.eps)
        return x + branch * ARCH.branch_scale if ARCH.branch_scale else x + branch


def attention_out_inputs(batch, hidden, heads, kv_heads, head_dim, context, dtype):
    position = draw_position(batch, context)
    keys, values = draw_cache(batch, kv_heads, context, head_dim, newest=position, dtype=dtype)
    q = torch.randn(batch, kv_heads, heads // kv_heads, head_dim, dtype=dtype)
    return [torch.randn(batch, hidden, dtype=dtype) / 4, q, keys, values, position]


class Mlp(nn.Module):
    """The MLP, with its norm and the residual."""

    def __init__(self, hidden, intermediate, eps, dtype):
        super().__init__()
        self.eps = eps
        if ARCH.pre_norm:
            self.norm = gains(hidden, dtype=dtype)
        self.gate_up = matrix(2 * intermediate if ARCH.gated else intermediate, hidden, dtype=dtype)
        self.down = matrix(hidden, intermediate, dtype=dtype)
        if ARCH.mlp_bias:
            self.gate_up_bias, self.down_bias = biases(len(self.gate_up), dtype=dtype), biases(hidden, dtype=dtype)
        if ARCH.post_norm:
            self.post_norm = gains(hidden, dtype=dtype)

    def forward(self, x):
        branch = rms_norm(x, self.norm, self.eps) if ARCH.pre_norm else x
        if ARCH.mlp_bias:
            branch = mlp(branch, self.gate_up, self.down, self.gate_up_bias, self.down_bias)
        else:
            branch = mlp(branch, self.gate_up, self.down)
        if ARCH.post_norm:
            branch = rms_norm(branch, self.post_norm, self.eps)
        return x + branch * ARCH.branch_scale if ARCH.branch_scale else x + branch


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
        return mix_experts(x, shares, self.gate_up[chosen], self.down[chosen])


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
        logits = lm_head(rms_norm(x, self.norm, self.eps), self.head)
        return logits, logits.argmax(-1)


def head_inputs(batch, hidden, dtype):
    x = torch.randn(batch, hidden, dtype=dtype)
    x[torch.arange(batch), torch.randint(hidden, (batch,))] = 24  # So that rounding does not decide the token.
    return [x]
