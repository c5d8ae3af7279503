# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""Answers to the rung of fused blocks: a launch for each step that needs all of the step before."""

import torch
import triton
import triton.language as tl
from torch import nn

from .attention import append, attention, heads_for, load_token, locate_heads
from .operators import route
from .tiles import linear, matvec, silu, slot, span, store_batch, tile_for, zeros


@triton.jit
def append_kernel(qkv, qk_gains, rope, positions, keys, values, y, eps, A: tl.constexpr):
    pair = tl.program_id(0)  # A sequence and a KV head.
    position = tl.load(positions + pair // A.kv_heads)
    q, k, v = load_token(qkv + pair * (A.group + 2) * A.dim, 1.0, qk_gains, eps, rope + position * A.dim, A)
    append(keys, values, pair.to(tl.int64) * A.context + position, k, v, A)
    pointers, real = locate_heads(y + pair * A.group * A.dim, A.group, A.padded, A.dim)
    tl.store(pointers, q, real)


class Qkv(nn.Module):
    def __init__(self, hidden, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch, dtype):
        super().__init__()
        self.eps, self.group = eps, heads // kv_heads
        self.norm = slot(hidden, dtype=dtype)
        self.qkv = slot((heads + 2 * kv_heads) * head_dim, hidden, dtype=dtype)
        self.qk_gains = slot(2, head_dim, dtype=dtype) if qk_norm else None
        self.rope = slot(context, 2, head_dim // 2, dtype=dtype)

    def forward(self, x, keys, values, position):
        qkv, heads = linear(x, self.qkv, self.norm, self.eps), heads_for(keys, self.group)
        q = x.new_empty(len(x), heads.kv_heads, heads.group, heads.dim)
        grid = (len(x) * heads.kv_heads,)
        append_kernel[grid](qkv, self.qk_gains, self.rope, position, keys, values, q, self.eps, heads)
        return q


class AttentionOut(nn.Module):
    def __init__(self, hidden, heads, head_dim, dtype):
        super().__init__()
        self.out = slot(hidden, heads * head_dim, dtype=dtype)

    def forward(self, x, q, keys, values, position):
        return linear(attention(q, keys, values, position), self.out, residual=x)


@triton.jit
def gated_tile(x, gate_up, y, gains, eps, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    row = tl.program_id(0) * T.rows
    gate = matvec(x, gate_up, row, gains, eps, N, K, T)
    up = matvec(x, gate_up + N * K, row, gains, eps, N, K, T)
    store_batch(y, silu(gate) * up, row, N, T)


class Mlp(nn.Module):
    def __init__(self, hidden, intermediate, eps, dtype):
        super().__init__()
        self.eps = eps
        self.norm = slot(hidden, dtype=dtype)
        self.gate_up = slot(2 * intermediate, hidden, dtype=dtype)
        self.down = slot(hidden, intermediate, dtype=dtype)

    def forward(self, x):
        hidden, width = self.down.shape
        gated, tile = x.new_empty(len(x), width), tile_for(len(x), hidden)
        gated_tile[(triton.cdiv(width, tile.rows),)](x, self.gate_up, gated, self.norm, self.eps, width, hidden, tile)
        return linear(gated, self.down, residual=x)


@triton.jit
def experts_up(x, chosen, gate_up, y, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    choice = tl.program_id(1)
    expert = tl.load(chosen + choice)
    gated_tile(x + choice // TOP_K * K, gate_up + expert * 2 * N * K, y + choice * N, None, 0.0, N, K, T)


@triton.jit
def experts_down(x, chosen, shares, down, y, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    row, sequence = tl.program_id(0) * T.rows, tl.program_id(1)
    total = zeros(1, T.rows)
    for choice in range(sequence * TOP_K, (sequence + 1) * TOP_K):
        expert, share = tl.load(chosen + choice), tl.load(shares + choice).to(tl.float32)
        total += share * matvec(x + choice * K, down + expert * N * K, row, None, 0.0, N, K, T)
    store_batch(y + sequence * N, total, row, N, T)


class Moe(nn.Module):
    def __init__(self, hidden, intermediate, experts, top_k, dtype):
        super().__init__()
        self.top_k = top_k
        self.gate_up = slot(experts, 2 * intermediate, hidden, dtype=dtype)
        self.down = slot(experts, hidden, intermediate, dtype=dtype)

    def forward(self, x, logits):
        (batch, hidden), width, top_k = x.shape, self.down.shape[-1], self.top_k
        shares, chosen = route(logits, top_k)
        gated, y = x.new_empty(batch * top_k, width), torch.empty_like(x)
        up, down = tile_for(1, hidden), tile_for(1, width)  # Each token has experts of its own.
        experts_up[triton.cdiv(width, up.rows), len(gated)](x, chosen, self.gate_up, gated, top_k, width, hidden, up)
        grid = triton.cdiv(hidden, down.rows), batch
        experts_down[grid](gated, chosen, shares, self.down, y, top_k, hidden, width, down)
        return y


@triton.jit
def argmax_kernel(logits, tokens, N: tl.constexpr, BLOCK: tl.constexpr):
    sequence = tl.program_id(0)
    best, where = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, N, BLOCK):
        index, inside = span(start, N, BLOCK)
        logit = tl.load(logits + sequence * N + index, inside, -float("inf")).to(tl.float32)
        best, where = tl.maximum(best, logit), tl.where(logit > best, index, where)
    tl.store(tokens + sequence, tl.min(tl.where(best == tl.max(best), where, N)))


class Head(nn.Module):
    def __init__(self, hidden, vocab, eps, dtype):
        super().__init__()
        self.eps = eps
        self.norm = slot(hidden, dtype=dtype)
        self.head = slot(vocab, hidden, dtype=dtype)

    def forward(self, x):
        logits, vocab = linear(x, self.head, self.norm, self.eps), len(self.head)
        tokens, block = x.new_empty(len(x), dtype=torch.int64), min(8192, triton.next_power_of_2(vocab) // 2 or 1)
        argmax_kernel[(len(x),)](logits, tokens, vocab, block, num_warps=16)
        return logits, tokens
