# ruff: noqa: ANN001, ANN002, ANN201
# mypy: ignore-errors
"""Tiles of int8 and int4 weights, which are read as 32-bit words of several levels each."""

import math

import torch
import triton
import triton.language as tl

from kernelloop.compiler.specialise import ARCH

from .tiles import product, slot, span

BITS = tl.constexpr(ARCH.bits)
ZERO = tl.constexpr(8 if ARCH.bits == 4 else 128)  # The level that stands for 0.


def quantised_slots(*shape, dtype):
    """Room for the levels of a stack of matrices, and for their scales."""
    *rows, columns = shape
    if ARCH.bits == 4:
        groups = columns // math.gcd(columns, 128)
        return slot(*rows, columns // 2, dtype=torch.uint8), slot(*rows, groups, dtype=dtype)
    else:
        return slot(*shape, dtype=torch.int8), slot(*rows, 1, dtype=dtype)


@triton.jit
def load_quantised(levels, scales, index, row, column, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    """A tile's words, where they lie, and its scales, from one of a stack of [N, K] matrices."""
    WORDS: tl.constexpr = K * BITS // 32
    corner = levels.to(tl.pointer_type(tl.int32)) + (index.to(tl.int64) * N + row) * WORDS
    word, inside = span(column // (32 // BITS), WORDS, T.columns * BITS // 32)
    rows, real = tl.arange(0, T.rows)[:, None], span(row, N, T.rows)[1][:, None]
    pointers = (corner + rows * WORDS + word[None, :])[None]  # Of rank 3, or it may take the layout of the keys.
    words = tl.load(pointers, (real & inside[None, :])[None], 0, eviction_policy="evict_first")
    if ARCH.bits == 4:
        SHARED: tl.constexpr = 128 if K % 128 == 0 else K & -K  # So many columns have one scale.
        group, inside = span(column // SHARED, K // SHARED, T.columns // SHARED)
        scales += (index.to(tl.int64) * N + row + rows) * (K // SHARED) + group[None, :]
        return words, pointers, tl.load(scales, real & inside[None, :], 0, eviction_policy="evict_first")
    else:
        return words, pointers, tl.load(scales + index.to(tl.int64) * N + row + rows, real, 0)


@triton.jit
def add_levels(total, words, x, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Adds levels FIRST, FIRST + STEP, ... of each word, times their columns of `x`, times 2**-53.

    A level needs no conversion: with the other bits masked, it is a subnormal float that is proportional to it.
    """
    if STEP * BITS == 32:
        half = words if FIRST * BITS < 16 else words >> 16
        subnormal = (half & ((2 * ZERO - 1) << FIRST * BITS % 16)).to(tl.float32, bitcast=True)
        total += subnormal * (x * 2.0 ** (96 - FIRST * BITS % 16))
    else:
        even, odd = x.reshape(1, x.shape[1] // 2, 2).split()
        total = add_levels(add_levels(total, words, even, FIRST, 2 * STEP), words, odd, FIRST + STEP, 2 * STEP)
    return total


@triton.jit
def unpack(words, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Levels FIRST, FIRST + STEP, ... of each word, side by side."""
    if STEP * BITS == 32:
        levels = (words >> FIRST * BITS) & (2 * ZERO - 1)
    else:
        levels = tl.interleave(unpack(words, FIRST, 2 * STEP), unpack(words, FIRST + STEP, 2 * STEP))
    return levels


@triton.jit
def quantised_product(x, words, pointers, scales):
    """x @ tile.T, in float32."""
    ROWS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    if x.shape[0] == 1:
        # This reads nothing. Triton computes in the layout of the latest load, which would else be that of `x`.
        words = tl.load(pointers, tl.arange(0, ROWS)[None, :, None] < 0, words)
    words = words.reshape(ROWS, words.shape[2])
    if ARCH.bits == 8:
        words ^= ~0x7F7F7F7F  # From signed levels to ones that are offset by ZERO.
    if x.shape[0] == 1:
        offset = tl.sum(x.reshape(1, words.shape[1], 32 // BITS), 2) * (-ZERO * 2.0**-53)
        sums = add_levels(tl.broadcast_to(offset, words.shape), words, x, 0, 1)
        sums = tl.sum(sums.reshape(ROWS, GROUPS, words.shape[1] // GROUPS), 2) * 2.0**53
        result = tl.sum(sums * scales.to(tl.float32), 1)[None, :]
    else:
        levels = (unpack(words, 0, 1) - ZERO).to(tl.float32).reshape(ROWS, GROUPS, x.shape[1] // GROUPS)
        result = product(x, (levels * scales.to(tl.float32)[:, :, None]).to(scales.dtype).reshape(ROWS, x.shape[1]))
    return result


@triton.jit
def any_product(x, tile):
    """For a tile that may be quantised."""
    return quantised_product(x, tile[0], tile[1], tile[2]) if isinstance(tile, tl.tuple) else product(x, tile)
