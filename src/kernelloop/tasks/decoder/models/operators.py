# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""The operator rung."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from kernelloop.compiler.specialise import ARCH

from .parts import (
    SLOWDOWN,
    activate,
    attend,
    draw_cache,
    draw_position,
    draw_router_logits,
    gains,
    matrix,
    rms_norm,
    rope_table,
    rotate,
    route,
    visible,
    within_window,
)


class RmsNorm(nn.Module):
    def __init__(self, hidden, eps, dtype):
        super().__init__()
        self.eps = eps
        self.norm = gains(hidden, dtype=dtype)

    def forward(self, x):
        return rms_norm(x, self.norm, self.eps)


def rms_norm_inputs(batch, hidden, dtype):
    return [torch.randn(batch, hidden, dtype=dtype)]


class Rope(nn.Module):
    """Rotary position embedding of one token's query heads."""

    def __init__(self, context, head_dim, theta, stretch, dtype):
        super().__init__()
        rope = rope_table(context, head_dim, theta, stretch, SLOWDOWN if ARCH.slowdown else ..., dtype)
        self.register_buffer("rope", rope)

    def forward(self, q, position):
        return rotate(q, self.rope[position])


def rope_inputs(batch, heads, kv_heads, head_dim, context, dtype):
    return [torch.randn(batch, kv_heads, heads // kv_heads, head_dim, dtype=dtype), torch.randint(context, (batch,))]


class Gemv(nn.Module):
    def __init__(self, hidden, intermediate, dtype):
        super().__init__()
        self.weight = matrix(intermediate, hidden, dtype=dtype)

    def forward(self, x):
        return F.linear(x, self.weight)


def gemv_inputs(batch, hidden, dtype):
    return [torch.randn(batch, hidden, dtype=dtype)]


class Swiglu(nn.Module):
    def forward(self, gate, up):
        return activate(gate) * up


def swiglu_inputs(batch, intermediate, dtype):
    return [torch.randn(batch, intermediate, dtype=dtype), torch.randn(batch, intermediate, dtype=dtype)]


class Attention(nn.Module):
    """Grouped-query attention of one token over a KV cache that already holds it."""

    def forward(self, q, keys, values, position):
        mask = within_window(position, keys.shape[-2]) if ARCH.window else visible(position, keys.shape[-2])
        return attend(q, keys, values, mask)


def attention_inputs(batch, heads, kv_heads, head_dim, context, dtype):
    position = draw_position(batch, context)
    keys, values = draw_cache(batch, kv_heads, context, head_dim, newest=position, dtype=dtype)
    return [torch.randn(batch, kv_heads, heads // kv_heads, head_dim, dtype=dtype), keys, values, position]


class Int8Gemv(nn.Module):
    """Weights of 8 bits, with a scale for each row."""

    def __init__(self, hidden, intermediate, dtype):
        super().__init__()
        self.register_buffer("weight", torch.randint(-128, 128, (intermediate, hidden), dtype=torch.int8))
        self.register_buffer("scale", (torch.rand(intermediate, dtype=dtype) + 0.5) / (74 * hidden**0.5))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


def int8_gemv_inputs(batch, hidden, dtype):
    return [torch.randn(batch, hidden, dtype=dtype)]


class Int4Gemv(nn.Module):
    """Two weights a byte, the low bits first, each offset by 8, with a scale for each group of columns."""

    def __init__(self, hidden, intermediate, dtype):
        super().__init__()
        groups = hidden // math.gcd(hidden, 128)
        self.register_buffer("weight", torch.randint(256, (intermediate, hidden // 2), dtype=torch.uint8))
        self.register_buffer("scale", (torch.rand(intermediate, groups, dtype=dtype) + 0.5) / (4.6 * hidden**0.5))

    def forward(self, x):
        levels = torch.stack([self.weight & 15, self.weight >> 4], -1).to(x.dtype) - 8
        return F.linear(x, (levels.view(*self.scale.shape, -1) * self.scale[..., None]).flatten(1))


def int4_gemv_inputs(batch, hidden, dtype):
    return [torch.randn(batch, hidden, dtype=dtype)]


class Routing(nn.Module):
    def __init__(self, top_k):
        super().__init__()
        self.top_k = top_k

    def forward(self, logits):
        return route(logits, self.top_k)


def routing_inputs(batch, experts, dtype):
    return [draw_router_logits(batch, experts, dtype)]
