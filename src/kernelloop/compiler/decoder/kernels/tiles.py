# ruff: noqa: ANN001, ANN002, ANN201
# mypy: ignore-errors
"""A few rows of activations times a matrix, one tile of weights at a time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import nn

from kernelloop.compiler.specialise import ARCH


def slot(*shape, dtype):
    """Room for one of the reference's weights."""
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Tile(NamedTuple):
    """A tile of weights, and the batch that it meets, which tensor cores want padded to 16."""

    batch: int
    padded: int
    rows: int
    columns: int


def tile_for(batch, width):
    """For `matvec`. Short tiles make enough programs to fill the GPU."""
    tile = Tile(1, 1, 8, 1024) if batch == 1 else Tile(batch, 16, 16, 256)
    return tile._replace(columns=64) if width < 256 else tile


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def span(start, N: tl.constexpr, SIZE: tl.constexpr):
    """SIZE indices, and which are below N. Where SIZE divides N the mask compiles away."""
    index = start + tl.arange(0, SIZE)
    return index, (index < N) | (N % SIZE == 0)


@triton.jit
def locate_tile(weight, row, column, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr, PACKED: tl.constexpr = 1):
    """Pointers to a tile of an [N, K] matrix with PACKED columns to an element, and their mask."""
    corner = weight + row.to(tl.int64) * (K // PACKED) + column // PACKED
    inside = span(row, N, T.rows)[1][:, None] & span(column // PACKED, K // PACKED, T.columns // PACKED)[1][None, :]
    # Each thread takes 8 columns, as it does of the activations: else the tile would detour through shared memory.
    columns = tl.max_contiguous(tl.arange(0, T.columns // PACKED), max(8 // PACKED, 1))
    offsets = tl.arange(0, T.rows)[:, None] * (K // PACKED) + columns[None, :]
    return corner + offsets, inside


@triton.jit
def load_tile(weight, row, column, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr, PACKED: tl.constexpr = 1):
    """Weights are read once, so L2 need not keep them."""
    pointers, inside = locate_tile(weight, row, column, N, K, T, PACKED)
    return tl.load(pointers, inside, 0, eviction_policy="evict_first")


@triton.jit
def load_vector(vector, start, N: tl.constexpr, SIZE: tl.constexpr):
    index, inside = span(start, N, SIZE)
    return tl.load(vector + index[None, :], inside[None, :], 0).to(tl.float32)


@triton.jit
def load_gain(gains, start, N: tl.constexpr, SIZE: tl.constexpr):
    """What a norm multiplies by."""
    return 1 + load_vector(gains, start, N, SIZE) if ARCH.unit_offset else load_vector(gains, start, N, SIZE)


@triton.jit
def locate(x, start, N: tl.constexpr, SIZE: tl.constexpr, T: tl.constexpr):
    """Pointers to SIZE columns of a [batch, N] tensor, and their mask."""
    sequence, real = span(0, T.batch, T.padded)
    index, inside = span(start, N, SIZE)
    return x + sequence[:, None] * N + index[None, :], real[:, None] & inside[None, :]


@triton.jit
def load_batch(x, start, N: tl.constexpr, SIZE: tl.constexpr, T: tl.constexpr):
    """Straight from L2, since another SM may just have written it."""
    pointers, inside = locate(x, start, N, SIZE, T)
    return tl.load(pointers, inside, 0, cache_modifier=".cg").to(tl.float32)


@triton.jit
def store_batch(x, values, start, N: tl.constexpr, T: tl.constexpr):
    pointers, inside = locate(x, start, N, values.shape[1], T)
    tl.store(pointers, values, inside)


@triton.jit
def product(x, tile):
    """x @ tile.T, in float32."""
    if x.shape[0] == 1 and tile.shape[0] >= 64 and tile.dtype == tl.bfloat16:
        # Tensor cores spare the shuffles of a sum. Two rows of bfloat16 hold x and what rounding took from it.
        high, row = x.to(tile.dtype), tl.arange(0, 16)[:, None]
        parts = tl.where(row == 0, high, tl.where(row == 1, x - high, 0.0).to(tile.dtype))
        result = tl.sum(tl.dot(tile, tl.trans(parts)), 1)[None, :]
    elif x.shape[0] == 1:
        result = tl.sum(tile.to(tl.float32) * x, 1)[None, :]
    elif tile.shape[0] >= 64:  # Tall enough for Hopper to multiply it straight from shared memory.
        result = tl.trans(tl.dot(tile, tl.trans(x.to(tile.dtype)), input_precision="ieee"))
    else:
        result = tl.dot(x.to(tile.dtype), tl.trans(tile), input_precision="ieee")
    return result


@triton.jit
def activate(x):
    if ARCH.activation == "silu":
        return x * tl.sigmoid(x)  # SiLU.
    elif ARCH.activation == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))  # GELU.
    else:
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # GELU, by way of tanh.


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap)."""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit
def matvec(x, weight, row, gains, eps, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    """One tile's rows of x @ weight.T. With `gains`, x goes through RMSNorm, whose factor can wait until the end."""
    total, squares = zeros(T.padded, T.rows), zeros(T.padded, 1)
    for column in range(0, K, T.columns):
        tile = load_tile(weight, row, column, N, K, T).to(x.dtype.element_ty)
        part = load_batch(x, column, K, T.columns, T)
        if gains is not None:
            squares += tl.sum(part * part, 1, keep_dims=True)
            part *= load_gain(gains, column, K, T.columns)
        total += product(part, tile)
    if gains is not None:
        total *= tl.rsqrt(squares / K + eps)
    return total


@triton.jit
def linear_kernel(x, weight, y, gains, scale, bias, residual, eps, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    row = tl.program_id(0) * T.rows
    total = matvec(x, weight, row, gains, eps, N, K, T)
    if scale is not None:
        total *= load_vector(scale, row, N, T.rows)
    if bias is not None:
        total += load_vector(bias, row, N, T.rows)
    if residual is not None:
        if ARCH.branch_scale:
            total *= ARCH.branch_scale
        total += load_batch(residual, row, N, T.rows, T)
    store_batch(y, total, row, N, T)


def linear(x, weight, gains=None, eps=0.0, scale=None, bias=None, residual=None):
    """rms_norm(x, gains) @ weight.T * scale + bias + residual, less the parts that are None."""
    n, k = weight.shape
    y, tile = x.new_empty(len(x), n), tile_for(len(x), k)
    linear_kernel[(triton.cdiv(n, tile.rows),)](x, weight, y, gains, scale, bias, residual, eps, n, k, tile)
    return y
