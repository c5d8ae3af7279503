# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""Answers to the operator rung: one launch each."""

import math

import torch
import triton
import triton.language as tl
from torch import nn

from kernelloop.compiler.specialise import ARCH

from .attention import attention, heads_for
from .rotary import channels, load_rotation, locate_heads
from .tiles import (
    activate,
    linear,
    load_batch,
    load_gain,
    load_tile,
    load_vector,
    product,
    slot,
    span,
    store_batch,
    tile_for,
    zeros,
)


@triton.jit
def rms_norm_kernel(x, gains, y, eps, N: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0) * N
    row = load_vector(x + start, 0, N, BLOCK)
    row *= tl.rsqrt(tl.sum(row * row) / N + eps) * load_gain(gains, 0, N, BLOCK)
    index, inside = span(0, N, BLOCK)
    tl.store(y + start + index[None, :], row, inside[None, :])


class RmsNorm(nn.Module):
    def __init__(self, hidden, eps, dtype):
        super().__init__()
        self.eps = eps
        self.norm = slot(hidden, dtype=dtype)

    def forward(self, x):
        y, (batch, hidden) = torch.empty_like(x), x.shape
        rms_norm_kernel[(batch,)](x, self.norm, y, self.eps, hidden, triton.next_power_of_2(hidden), num_warps=8)
        return y


@triton.jit
def rope_kernel(q, positions, rope, y, A: tl.constexpr):
    pair = tl.program_id(0)  # A sequence and a KV head.
    cos, sin = load_rotation(rope + tl.load(positions + pair // A.kv_heads) * A.rotary, A)
    place, inside = locate_heads(pair * A.group * A.dim, A.group, A.padded, A)
    own, partner = channels(A)
    first, second = tl.load(q + place, inside, 0), tl.load(q + place - own + partner, inside, 0)
    tl.store(y + place, first.to(tl.float32) * cos + second.to(tl.float32) * sin, inside)


class Rope(nn.Module):
    def __init__(self, context, head_dim, theta, stretch, dtype):
        super().__init__()
        rotary = int(head_dim * ARCH.rotary_share) if ARCH.rotary_share else head_dim
        self.rope = slot(context, 2, rotary // 2, dtype=dtype)

    def forward(self, q, position):
        y, (batch, kv_heads, group, dim) = torch.empty_like(q), q.shape
        heads = heads_for(kv_heads, len(self.rope), dim, group)
        rope_kernel[(batch * kv_heads,)](q, position, self.rope, y, heads, num_warps=1)
        return y


class Gemv(nn.Module):
    def __init__(self, hidden, intermediate, dtype):
        super().__init__()
        self.weight = slot(intermediate, hidden, dtype=dtype)

    def forward(self, x):
        return linear(x, self.weight)


@triton.jit
def swiglu_kernel(gate, up, y, N: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    index, inside = span(start, N, BLOCK)
    gated = activate(load_vector(gate, start, N, BLOCK)) * load_vector(up, start, N, BLOCK)
    tl.store(y + index[None, :], gated, inside[None, :])


class Swiglu(nn.Module):
    def forward(self, gate, up):
        y = torch.empty_like(gate)
        swiglu_kernel[(triton.cdiv(y.numel(), 256),)](gate, up, y, y.numel(), 256)
        return y


class Attention(nn.Module):
    def forward(self, q, keys, values, position):
        return attention(q, keys, values, position)


class Int8Gemv(nn.Module):
    def __init__(self, hidden, intermediate, dtype):
        super().__init__()
        self.weight = slot(intermediate, hidden, dtype=torch.int8)
        self.scale = slot(intermediate, dtype=dtype)

    def forward(self, x):
        return linear(x, self.weight, scale=self.scale)


@triton.jit
def int4_kernel(x, weight, scales, y, N: tl.constexpr, K: tl.constexpr, SHARED: tl.constexpr, T: tl.constexpr):
    """SHARED columns have one scale."""
    row = tl.program_id(0) * T.rows
    total = zeros(T.padded, T.rows)
    for column in range(0, K, T.columns):
        packed = load_tile(weight, row, column, N, K, T, 2)
        scale = load_tile(scales, row, column, N, K, T, SHARED)
        levels = tl.interleave(packed & 15, packed >> 4).to(tl.float32) - 8
        tile = levels.reshape(T.rows, T.columns // SHARED, SHARED) * scale.to(tl.float32)[:, :, None]
        total += product(load_batch(x, column, K, T.columns, T), tile.reshape(T.rows, T.columns).to(scale.dtype))
    store_batch(y, total, row, N, T)


class Int4Gemv(nn.Module):
    def __init__(self, hidden, intermediate, dtype):
        super().__init__()
        self.shared = math.gcd(hidden, 128)
        self.weight = slot(intermediate, hidden // 2, dtype=torch.uint8)
        self.scale = slot(intermediate, hidden // self.shared, dtype=dtype)

    def forward(self, x):
        (batch, k), n = x.shape, len(self.weight)
        y, tile = x.new_empty(batch, n), tile_for(batch, max(k, 2 * self.shared))
        int4_kernel[(triton.cdiv(n, tile.rows),)](x, self.weight, self.scale, y, n, k, self.shared, tile)
        return y


@triton.jit
def route_kernel(logits, shares, chosen, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """An expert's rank is the number of experts that beat it, so all ranks are found at once."""
    sequence, expert = tl.program_id(0), tl.arange(0, BLOCK)
    logit = tl.load(logits + sequence * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    ours, theirs = logit[:, None], logit[None, :]
    rank = tl.sum(((theirs > ours) | ((theirs == ours) & (expert[None, :] < expert[:, None]))).to(tl.int32), 1)
    share = tl.exp(logit - tl.max(logit))
    if ARCH.renormalised:
        share = tl.where(rank < TOP_K, share, 0.0)
    tl.store(shares + sequence * TOP_K + rank, share / tl.sum(share), rank < TOP_K)
    tl.store(chosen + sequence * TOP_K + rank, expert, rank < TOP_K)


def route(logits, top_k):
    batch, experts = logits.shape
    shares, chosen = logits.new_empty(batch, top_k), logits.new_empty(batch, top_k, dtype=torch.int64)
    route_kernel[(batch,)](logits, shares, chosen, experts, top_k, triton.next_power_of_2(experts))
    return shares, chosen


class Routing(nn.Module):
    def __init__(self, top_k):
        super().__init__()
        self.top_k = top_k

    def forward(self, logits):
        return route(logits, self.top_k)
