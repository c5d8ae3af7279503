# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""Answers to the rung of fused blocks: a launch for each step that needs all of the step before."""

import torch
import triton
import triton.language as tl
from torch import nn

from kernelloop.compiler.specialise import ARCH

from .attention import append, attention, heads_for
from .operators import route
from .rotary import load_rotations, load_token, locate_heads
from .tiles import activate, linear, load_gain, load_vector, matvec, slot, soft_cap, span, store_batch, tile_for, zeros


@triton.jit
def append_kernel(
    qkv, rope, bias: ARCH.qkv_bias, gains: ARCH.qk_norm, positions, keys, values, y, eps, A: tl.constexpr
):
    pair = tl.program_id(0)
    sequence, group = pair // A.kv_heads, pair % A.kv_heads
    position = tl.load(positions + sequence)
    row = rope + position * A.rotary
    rotations = load_rotations(row, gains if ARCH.qk_norm else ..., group if ARCH.wide_norms else ..., A)
    projection = (qkv + sequence * A.kv_heads * (A.group + 2) * A.dim, 1.0, bias if ARCH.qkv_bias else ...)
    q, k, v = load_token(projection, rotations, eps if ARCH.qk_norm else ..., group, A)
    append(keys, values, pair.to(tl.int64) * A.context + position, k, v, A)
    pointers, real = locate_heads(y + pair * A.group * A.dim, A.group, A.padded, A)
    tl.store(pointers, q, real)


class Qkv(nn.Module):
    def __init__(self, hidden, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch, dtype):
        super().__init__()
        self.eps, self.heads = eps, heads_for(kv_heads, context, head_dim, heads // kv_heads)
        self.norm = slot(hidden, dtype=dtype) if ARCH.pre_norm else None
        self.qkv = slot((heads + 2 * kv_heads) * head_dim, hidden, dtype=dtype)
        if ARCH.qkv_bias:
            self.qkv_bias = slot(len(self.qkv), dtype=dtype)
        if ARCH.wide_norms:
            self.qk_gains = slot((heads + kv_heads) * head_dim, dtype=dtype)
        elif ARCH.qk_norm:
            self.qk_gains = slot(2, head_dim, dtype=dtype)
        self.rope = slot(context, 2, self.heads.rotary // 2, dtype=dtype)

    def forward(self, x, keys, values, position):
        qkv, heads = linear(x, self.qkv, self.norm, self.eps), self.heads
        q = x.new_empty(len(x), heads.kv_heads, heads.group, heads.dim)
        tensors = (qkv, self.rope, self.qkv_bias if ARCH.qkv_bias else ..., self.qk_gains if ARCH.qk_norm else ...)
        append_kernel[(len(x) * heads.kv_heads,)](*tensors, position, keys, values, q, self.eps, heads)
        return q


@triton.jit
def add_normed_kernel(x, branch, gains, y, eps, N: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0) * N
    row = load_vector(branch + start, 0, N, BLOCK)
    row *= tl.rsqrt(tl.sum(row * row) / N + eps) * load_gain(gains, 0, N, BLOCK)
    if ARCH.branch_scale:
        row *= ARCH.branch_scale
    index, inside = span(0, N, BLOCK)
    tl.store(y + start + index[None, :], load_vector(x + start, 0, N, BLOCK) + row, inside[None, :])


def add_normed(x, branch, gains, eps):
    """x + rms_norm(branch, gains)."""
    y, (batch, hidden) = torch.empty_like(x), x.shape
    add_normed_kernel[(batch,)](x, branch, gains, y, eps, hidden, triton.next_power_of_2(hidden), num_warps=8)
    return y


class AttentionOut(nn.Module):
    def __init__(self, hidden, heads, head_dim, eps: ARCH.post_norm, dtype):
        super().__init__()
        self.out = slot(hidden, heads * head_dim, dtype=dtype)
        if ARCH.out_bias:
            self.out_bias = slot(hidden, dtype=dtype)
        if ARCH.post_norm:
            self.eps, self.post_norm = eps, slot(hidden, dtype=dtype)

    def forward(self, x, q, keys, values, position):
        mixed, bias = attention(q, keys, values, position), self.out_bias if ARCH.out_bias else None
        if ARCH.post_norm:
            return add_normed(x, linear(mixed, self.out, bias=bias), self.post_norm, self.eps)
        else:
            return linear(mixed, self.out, bias=bias, residual=x)


@triton.jit
def gated_tile(x, gate_up, bias: ARCH.mlp_bias, y, gains, eps, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    row = tl.program_id(0) * T.rows
    gate = matvec(x, gate_up, row, gains, eps, N, K, T)
    if ARCH.mlp_bias:
        gate += load_vector(bias, row, N, T.rows)
    if ARCH.gated:
        up = matvec(x, gate_up + N * K, row, gains, eps, N, K, T)
        if ARCH.mlp_bias:
            up += load_vector(bias + N, row, N, T.rows)
    store_batch(y, activate(gate) * up if ARCH.gated else activate(gate), row, N, T)


class Mlp(nn.Module):
    def __init__(self, hidden, intermediate, eps, dtype):
        super().__init__()
        self.eps = eps
        self.norm = slot(hidden, dtype=dtype) if ARCH.pre_norm else None
        self.gate_up = slot(2 * intermediate if ARCH.gated else intermediate, hidden, dtype=dtype)
        self.down = slot(hidden, intermediate, dtype=dtype)
        if ARCH.mlp_bias:
            self.gate_up_bias, self.down_bias = slot(len(self.gate_up), dtype=dtype), slot(hidden, dtype=dtype)
        if ARCH.post_norm:
            self.post_norm = slot(hidden, dtype=dtype)

    def forward(self, x):
        hidden, width = self.down.shape
        gated, tile = x.new_empty(len(x), width), tile_for(len(x), hidden)
        gated_tile[(triton.cdiv(width, tile.rows),)](
            x, self.gate_up, self.gate_up_bias if ARCH.mlp_bias else ..., gated, self.norm, self.eps, width, hidden,
            tile,
        )  # fmt: skip
        bias = self.down_bias if ARCH.mlp_bias else None
        if ARCH.post_norm:
            return add_normed(x, linear(gated, self.down, bias=bias), self.post_norm, self.eps)
        else:
            return linear(gated, self.down, bias=bias, residual=x)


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
def finish_logits(logits, N: tl.constexpr, BLOCK: tl.constexpr):
    index, inside = span(tl.program_id(0) * BLOCK, N, BLOCK)
    logit = tl.load(logits + index, inside, 0).to(tl.float32)
    if ARCH.logit_scale:
        logit *= ARCH.logit_scale
    if ARCH.logit_cap:
        logit = soft_cap(logit, ARCH.logit_cap)
    tl.store(logits + index, logit, inside)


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
        if ARCH.logit_scale or ARCH.logit_cap:
            finish_logits[(triton.cdiv(logits.numel(), 1024),)](logits, logits.numel(), 1024)
        tokens, block = x.new_empty(len(x), dtype=torch.int64), min(8192, triton.next_power_of_2(vocab) // 2 or 1)
        argmax_kernel[(len(x),)](logits, tokens, vocab, block, num_warps=16)
        return logits, tokens
