# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""From the QKV projection to one token's queries, key and value: biases, norms and RoPE."""

import triton
import triton.language as tl

from kernelloop.compiler.specialise import ARCH

from .tiles import span, zeros


@triton.jit
def locate_heads(x, COUNT: tl.constexpr, PADDED: tl.constexpr, A: tl.constexpr):
    """Pointers to COUNT heads in a row, and their mask."""
    head, real = span(0, COUNT, PADDED)
    channel, inside = span(0, A.dim, A.width)
    return x + head[:, None] * A.dim + channel[None, :], real[:, None] & inside[None, :]


@triton.jit
def channels(A: tl.constexpr):
    """Each channel of a group's heads, and the one that RoPE mixes into it.

    All that is loaded for a token has this one shape, the key and the value too, so nothing need change its layout.
    """
    own = tl.broadcast_to(tl.arange(0, A.width)[None, :], A.padded, A.width)
    return own % A.dim, (own + A.rotary // 2) % A.rotary


@triton.jit
def load_rotation(row, A: tl.constexpr):
    """What each channel and its partner are multiplied by, from one row of the RoPE table."""
    own, _ = channels(A)
    cos = tl.load(row + own % (A.rotary // 2)).to(tl.float32)
    sin = tl.load(row + own % (A.rotary // 2) + A.rotary // 2).to(tl.float32)
    sin = tl.where(own < A.rotary // 2, -sin, sin)
    if ARCH.rotary_share:
        return tl.where(own < A.rotary, cos, 1.0), tl.where(own < A.rotary, sin, 0.0)
    else:
        return cos, sin


@triton.jit
def with_gains(rotation, gains, A: tl.constexpr):
    """A rotation that applies a norm's gains first."""
    own, partner = channels(A)
    first, second = tl.load(gains + own).to(tl.float32), tl.load(gains + partner).to(tl.float32)
    if ARCH.unit_offset:
        return rotation[0] * (1 + first), rotation[1] * (1 + second)
    else:
        return rotation[0] * first, rotation[1] * second


@triton.jit
def load_rotations(row, gains: ARCH.qk_norm, group: ARCH.wide_norms, A: tl.constexpr):
    """Those of one group's queries and of its key. They can be loaded before the projection is ready."""
    rotation = load_rotation(row, A)
    if ARCH.wide_norms:
        q_gains = gains + (group * A.group + tl.arange(0, A.padded)[:, None] % A.group) * A.dim
        k_gains = gains + (A.kv_heads * A.group + group) * A.dim
        return with_gains(rotation, q_gains, A), with_gains(rotation, k_gains, A)
    elif ARCH.qk_norm:
        return with_gains(rotation, gains, A), with_gains(rotation, gains + A.dim, A)
    else:
        return rotation, rotation


@triton.jit
def first_row(group, member, A: tl.constexpr):
    """Where a head starts in the projection. A group's members are its query heads, its key, and its value."""
    if ARCH.generating:
        return tl.where(member < A.group, group * A.group + member, member * A.kv_heads + group) * A.dim
    else:
        return (group * (A.group + 2) + member) * A.dim


@triton.jit
def load_rows(qkv, row, inside):
    """`qkv` holds a sequence's projection, and then what that has still to be finished with."""
    x = tl.load(qkv[0] + row, inside, 0, cache_modifier=".cg").to(tl.float32) * qkv[1]
    return x + tl.load(qkv[2] + row, inside, 0).to(tl.float32) if ARCH.qkv_bias else x


@triton.jit
def mean_square(qkv, FIRST: tl.constexpr, COUNT: tl.constexpr, A: tl.constexpr):
    """Over COUNT members of every group."""
    channel, inside = span(0, A.dim, A.width)
    squares = zeros(8, A.width)
    for start in tl.static_range(0, A.kv_heads * COUNT, 8):
        head, real = span(start, A.kv_heads * COUNT, 8)
        row = first_row(head // COUNT, FIRST + head % COUNT, A)[:, None] + channel[None, :]
        x = load_rows(qkv, row, real[:, None] & inside[None, :])
        squares += x * x
    return tl.sum(squares) / (A.kv_heads * COUNT * A.dim)


@triton.jit
def load_token(qkv, rotations, eps: ARCH.qk_norm, group, A: tl.constexpr):
    """One group's queries, key and value. Everything is asked for before any of it is needed."""
    own, partner = channels(A)
    inside = span(0, A.dim, A.width)[1][None, :]
    queries = first_row(group, 0, A) + tl.arange(0, A.padded)[:, None] % A.group * A.dim
    key, value = first_row(group, A.group, A), first_row(group, A.group + 1, A)
    q, q_partner = load_rows(qkv, queries + own, inside), load_rows(qkv, queries + partner, inside)
    k, k_partner = load_rows(qkv, key + own, inside), load_rows(qkv, key + partner, inside)
    v = load_rows(qkv, value + own, inside)
    tl.debug_barrier()  # Or the compiler would put some of those loads off, and wait for memory twice.
    turned_q = q * rotations[0][0] + q_partner * rotations[0][1]
    turned_k = k * rotations[1][0] + k_partner * rotations[1][1]
    if ARCH.wide_norms:
        turned_q *= tl.rsqrt(mean_square(qkv, 0, A.group, A) + eps)
        turned_k *= tl.rsqrt(mean_square(qkv, A.group, 1, A) + eps)
    elif ARCH.qk_norm:
        turned_q *= tl.rsqrt(tl.sum(q * q, 1, keep_dims=True) / A.dim + eps)
        turned_k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) / A.dim + eps)
    return turned_q, turned_k, v
