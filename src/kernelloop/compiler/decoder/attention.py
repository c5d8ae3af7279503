# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""RoPE, and attention of one token that is split over the context."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .tiles import zeros

GROUP = tl.constexpr(16)  # The query heads of one KV head are padded to this many, for the tensor cores.
LOWEST = tl.constexpr(-1e30)  # The top score of a split that sees nothing.


class Heads(NamedTuple):
    """The context is dealt out in blocks to `splits` programs. `padded` is `group`, rounded up to a power of 2."""

    kv_heads: int
    group: int
    padded: int
    dim: int
    context: int
    block: int
    splits: int


def heads_for(keys, group, most_splits=16):
    kv_heads, context, dim = keys.shape[-3:]
    block = min(64, 4096 // dim)
    return Heads(
        kv_heads, group, triton.next_power_of_2(group), dim, context, block, min(context // block or 1, most_splits)
    )


@triton.jit
def locate_heads(x, COUNT: tl.constexpr, PADDED: tl.constexpr, DIM: tl.constexpr):
    head = tl.arange(0, PADDED)[:, None]
    return x + head * DIM + tl.arange(0, DIM)[None, :], head < COUNT


@triton.jit
def load_rotated(x, scale, gains, eps, rotation, COUNT: tl.constexpr, PADDED: tl.constexpr, DIM: tl.constexpr):
    """COUNT heads, scaled, through RMSNorm if there are `gains`, and turned by one row of the RoPE table."""
    head, own = tl.arange(0, PADDED)[:, None], tl.arange(0, DIM)[None, :]
    other = (own + DIM // 2) % DIM
    a = tl.load(x + head * DIM + own, head < COUNT, 0, cache_modifier=".cg").to(tl.float32) * scale
    b = tl.load(x + head * DIM + other, head < COUNT, 0, cache_modifier=".cg").to(tl.float32) * scale
    if gains is not None:
        factor = tl.rsqrt(tl.sum(a * a, 1) / DIM + eps)[:, None]
        a *= factor * tl.load(gains + own).to(tl.float32)
        b *= factor * tl.load(gains + other).to(tl.float32)
    cos = tl.load(rotation + own % (DIM // 2)).to(tl.float32)
    sin = tl.load(rotation + own % (DIM // 2) + DIM // 2).to(tl.float32)
    return a * cos + tl.where(own < DIM // 2, -b, b) * sin


@triton.jit
def load_token(qkv, scale, qk_gains, eps, rotation, A: tl.constexpr):
    """One KV head's queries, key and value, from its rows of the projection."""
    q = load_rotated(qkv, scale, qk_gains, eps, rotation, A.group, A.padded, A.dim)
    key = qkv + A.group * A.dim
    if qk_gains is None:
        k = load_rotated(key, scale, None, eps, rotation, 1, 1, A.dim)
    else:
        k = load_rotated(key, scale, qk_gains + A.dim, eps, rotation, 1, 1, A.dim)
    v = tl.load(key + A.dim + tl.arange(0, A.dim)[None, :], cache_modifier=".cg").to(tl.float32) * scale
    return q, k, v


@triton.jit
def append(keys, values, position, k, v, A: tl.constexpr):
    place = position * A.dim + tl.arange(0, A.dim)[None, :]
    tl.store(keys + place, k)
    tl.store(values + place, v)


@triton.jit
def load_block(keys, values, start, length, A: tl.constexpr):
    position = start + tl.arange(0, A.block)[:, None]
    place = position * A.dim + tl.arange(0, A.dim)[None, :]
    return tl.load(keys + place, position < length, 0), tl.load(values + place, position < length, 0)


@triton.jit
def widen(x):
    """Repeat the rows of a group's heads, up to GROUP."""
    return tl.broadcast_to(x[None], GROUP // x.shape[0], x.shape[0], x.shape[1]).reshape(GROUP, x.shape[1])


@triton.jit
def attend_block(q, k, v, start, length, top, total, sums, A: tl.constexpr):
    """One step of an online softmax."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * A.dim**-0.5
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
    return x.new_empty(len(x), heads.kv_heads, heads.splits, heads.group, heads.dim + 4, dtype=torch.float32)


@triton.jit
def hand_in(partials, arrivals, pair, split, top, total, sums, A: tl.constexpr):
    """Store one split's result. True for the last split to arrive, which then merges them all: nobody waits."""
    head = tl.arange(0, GROUP)[:, None]
    record = partials + ((pair * A.splits + split) * A.group + head) * (A.dim + 4)
    tl.store(record + tl.arange(0, A.dim)[None, :], sums, head < A.group)
    tl.store(record + A.dim, top, head < A.group)
    tl.store(record + A.dim + 1, total, head < A.group)
    tl.debug_barrier()
    return tl.atomic_add(arrivals + pair, 1, sem="acq_rel") == A.splits - 1


@triton.jit
def merge(partials, y, pair, A: tl.constexpr):
    head = tl.arange(0, A.padded)[:, None] % A.group
    top, total, sums = zeros(A.padded, 1) + LOWEST, zeros(A.padded, 1), zeros(A.padded, A.dim)
    for split in tl.static_range(tl.constexpr(A.splits)):
        record = partials + ((pair * A.splits + split) * A.group + head) * (A.dim + 4)
        own = tl.load(record + A.dim, cache_modifier=".cg")
        higher = tl.maximum(top, own)
        share, shrink = tl.exp(own - higher), tl.exp(top - higher)
        sums = sums * shrink + share * tl.load(record + tl.arange(0, A.dim)[None, :], cache_modifier=".cg")
        top, total = higher, total * shrink + share * tl.load(record + A.dim + 1, cache_modifier=".cg")
    pointers, real = locate_heads(y + pair * A.group * A.dim, A.group, A.padded, A.dim)
    tl.store(pointers, sums / total, real)


@triton.jit
def attention_kernel(q, keys, values, positions, y, partials, arrivals, A: tl.constexpr):
    pair, split = tl.program_id(0), tl.program_id(1)  # A pair is a sequence and a KV head.
    keys += pair.to(tl.int64) * A.context * A.dim
    values += pair.to(tl.int64) * A.context * A.dim
    length = tl.load(positions + pair // A.kv_heads).to(tl.int32) + 1
    k, v = load_block(keys, values, split * A.block, length, A)
    pointers, real = locate_heads(q + pair * A.group * A.dim, A.group, A.padded, A.dim)
    top, total, sums = zeros(GROUP, 1) + LOWEST, zeros(GROUP, 1), zeros(GROUP, A.dim)
    top, total, sums = attend(tl.load(pointers, real, 0), k, v, keys, values, split, length, top, total, sums, A)
    if hand_in(partials, arrivals, pair, split, top, total, sums, A):
        merge(partials, y, pair, A)


def attention(q, keys, values, position):
    heads, y = heads_for(keys, q.shape[2]), torch.empty_like(q)
    arrivals = q.new_zeros(len(q) * heads.kv_heads, dtype=torch.int32)
    partials = new_partials(q, heads)
    attention_kernel[len(arrivals), heads.splits](q, keys, values, position, y, partials, arrivals, heads)
    return y.flatten(1)
