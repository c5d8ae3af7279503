# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""Attention of one token, split over the context."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kernelloop.compiler.specialise import ARCH

from .rotary import locate_heads
from .tiles import soft_cap, zeros

GROUP = tl.constexpr(16)  # The query heads of one KV head are padded to this many, for the tensor cores.
LOWEST = tl.constexpr(-1e30)  # The top score of a split that sees nothing.
WINDOW = tl.constexpr(ARCH.window)


class Heads(NamedTuple):
    """The shape of attention. The context is dealt out in blocks to `splits` programs."""

    kv_heads: int
    group: int
    padded: int  # `group`, rounded up to a power of 2.
    dim: int
    width: int  # `dim`, likewise.
    rotary: int  # The channels that RoPE turns.
    context: int
    block: int
    splits: int


def heads_for(kv_heads, context, dim, group, most_splits=16):
    width = max(triton.next_power_of_2(dim), 16)
    block, rotary = min(64, 4096 // width), int(dim * ARCH.rotary_share) if ARCH.rotary_share else dim
    splits = min(context // block or 1, most_splits)
    padded = max(triton.next_power_of_2(group), 4 if width <= 128 else 1)  # A narrow head is quickest within one warp.
    return Heads(kv_heads, group, padded, dim, width, rotary, context, block, splits)


@triton.jit
def append(keys, values, position, k, v, A: tl.constexpr):
    """Every row of `k` is the key, and of `v` the value."""
    place, inside = locate_heads(position * A.dim, 1, A.padded, A)
    tl.store(keys + place, k, inside)
    tl.store(values + place, v, inside)


@triton.jit
def load_block(keys, values, start, length, A: tl.constexpr):
    place, inside = locate_heads(start * A.dim, A.block, A.block, A)
    inside &= start + tl.arange(0, A.block)[:, None] < length
    return tl.load(keys + place, inside, 0), tl.load(values + place, inside, 0)


@triton.jit
def widen(x):
    """Repeat the rows of a group's heads, up to GROUP."""
    return tl.broadcast_to(x[None], GROUP // x.shape[0], x.shape[0], x.shape[1]).reshape(GROUP, x.shape[1])


@triton.jit
def score(products, A: tl.constexpr):
    scaled = products * ARCH.score_scale if ARCH.score_scale else products * A.dim**-0.5
    return soft_cap(scaled, ARCH.score_cap) if ARCH.score_cap else scaled


@triton.jit
def attend_block(q, k, v, start, length, top, total, sums, A: tl.constexpr):
    """One step of an online softmax."""
    scores = score(tl.dot(q, tl.trans(k), input_precision="ieee"), A)
    scores = tl.where(start + tl.arange(0, A.block)[None, :] < length, scores, -float("inf"))
    higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    shares, shrink = tl.exp(scores - higher), tl.exp(top - higher)
    sums = tl.dot(shares.to(v.dtype), v, sums * shrink, input_precision="ieee")
    return higher, total * shrink + tl.sum(shares, 1, keep_dims=True), sums


@triton.jit
def attend(q, first_k, first_v, keys, values, split, length, top, total, sums, A: tl.constexpr):
    """All of one split's blocks. The caller has asked for the first, before it had `q`."""
    q = widen(q.to(first_k.dtype))
    top, total, sums = attend_block(q, first_k, first_v, split * A.block, length, top, total, sums, A)
    for start in range((split + A.splits) * A.block, length, A.splits * A.block):
        k, v = load_block(keys, values, start, length, A)
        top, total, sums = attend_block(q, k, v, start, length, top, total, sums, A)
    return top, total, sums


def new_partials(x, heads):
    """For each split of each query head: its sums, its top score and its total, padded to 16 bytes."""
    return x.new_empty(len(x), heads.kv_heads, heads.splits, heads.group, heads.width + 4, dtype=torch.float32)


@triton.jit
def store_partial(partials, pair, split, top, total, sums, A: tl.constexpr):
    head = tl.arange(0, GROUP)[:, None]
    record = partials + ((pair * A.splits + split) * A.group + head) * (A.width + 4)
    tl.store(record + tl.arange(0, A.width)[None, :], sums, head < A.group)
    tl.store(record + A.width, top, head < A.group)
    tl.store(record + A.width + 1, total, head < A.group)


@triton.jit
def hand_in(partials, arrivals, pair, split, top, total, sums, A: tl.constexpr):
    """Store one split's result. True for the last split to arrive, which then merges them all: nobody waits."""
    store_partial(partials, pair, split, top, total, sums, A)
    tl.debug_barrier()
    return tl.atomic_add(arrivals + pair, 1, sem="acq_rel") == A.splits - 1


@triton.jit
def merged(partials, pair, head, channel, A: tl.constexpr):
    """Attention's result from all splits, for a column of heads and some channels of each."""
    top, total = zeros(head.shape[0], 1) + LOWEST, zeros(head.shape[0], 1)
    sums = zeros(head.shape[0], channel.shape[1])
    for split in tl.static_range(tl.constexpr(A.splits)):
        record = partials + ((pair * A.splits + split) * A.group + head) * (A.width + 4)
        own = tl.load(record + A.width, cache_modifier=".cg")
        higher = tl.maximum(top, own)
        share, shrink = tl.exp(own - higher), tl.exp(top - higher)
        sums = sums * shrink + share * tl.load(record + channel, cache_modifier=".cg")
        top, total = higher, total * shrink + share * tl.load(record + A.width + 1, cache_modifier=".cg")
    return sums / total


@triton.jit
def merge(partials, y, pair, A: tl.constexpr):
    HEADS: tl.constexpr = triton.next_power_of_2(A.group)
    result = merged(partials, pair, tl.arange(0, HEADS)[:, None] % A.group, tl.arange(0, A.width)[None, :], A)
    pointers, real = locate_heads(y + pair * A.group * A.dim, A.group, HEADS, A)
    tl.store(pointers, result, real)


@triton.jit
def load_merged(partials, column, A: tl.constexpr, T: tl.constexpr):
    """The columns of attention's result that meet a tile. Padding repeats the last sequence and the last head."""
    RUN: tl.constexpr = min(A.dim & -A.dim, T.columns)  # So many columns surely lie in one head.
    run = tl.arange(0, T.padded * T.columns // RUN)[:, None]
    sequence, start = tl.minimum(run // (T.columns // RUN), T.batch - 1), column + run * RUN % T.columns
    head = tl.minimum(start // A.dim, A.kv_heads * A.group - 1)
    channel = start // RUN % (A.dim // RUN) * RUN + tl.arange(0, RUN)[None, :]
    x = merged(partials, sequence * A.kv_heads + head // A.group, head % A.group, channel, A)
    return x.reshape(T.padded, T.columns)


@triton.jit
def attention_kernel(q, keys, values, positions, y, partials, arrivals, A: tl.constexpr):
    pair, split = tl.program_id(0), tl.program_id(1)  # A pair is a sequence and a KV head.
    start = pair.to(tl.int64) * A.context * A.dim
    length = tl.load(positions + pair // A.kv_heads).to(tl.int32) + 1
    if ARCH.window:
        start += tl.maximum(length - WINDOW, 0) * A.dim
        length = tl.minimum(length, WINDOW)
    keys, values = keys + start, values + start
    k, v = load_block(keys, values, split * A.block, length, A)
    pointers, real = locate_heads(q + pair * A.group * A.dim, A.group, A.padded, A)
    top, total, sums = zeros(GROUP, 1) + LOWEST, zeros(GROUP, 1), zeros(GROUP, A.width)
    top, total, sums = attend(tl.load(pointers, real, 0), k, v, keys, values, split, length, top, total, sums, A)
    if hand_in(partials, arrivals, pair, split, top, total, sums, A):
        merge(partials, y, pair, A)


def attention(q, keys, values, position):
    heads, y = heads_for(*keys.shape[-3:], q.shape[2]), torch.empty_like(q)
    arrivals = q.new_zeros(len(q) * heads.kv_heads, dtype=torch.int32)
    partials = new_partials(q, heads)
    attention_kernel[len(arrivals), heads.splits](q, keys, values, position, y, partials, arrivals, heads)
    return y.flatten(1)
