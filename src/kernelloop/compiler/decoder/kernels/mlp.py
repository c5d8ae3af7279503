# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""The items of a layer's second half: an MLP, or a mixture of them.

In a mixture, each of a sequence's `top_k` choices is an MLP at batch 1, with sums and counters of its own.
"""

import triton
import triton.language as tl

from kernelloop.compiler.specialise import ARCH

from .stream import (
    LINE,
    add_and_signal,
    await_stream,
    carry,
    load_bias,
    load_weights,
    norm_factor,
    project,
    signal,
    stream_due,
    wait,
    write_stream,
)
from .tiles import activate, load_batch, load_gain, load_tile, load_vector

EXPERTS = tl.constexpr(ARCH.experts)
TOP_K = tl.constexpr(ARCH.top_k)


@triton.jit
def router_item(item, layer, W, M, S: tl.constexpr, T: tl.constexpr):
    row, column = item // S.chunks * T.rows, item % S.chunks * T.columns
    tile = load_tile(W.router + layer * EXPERTS * S.hidden, row, column, EXPERTS, S.hidden, T)
    gain = load_gain(W.mlp_norm + layer * S.hidden, column, S.hidden, T.columns) if ARCH.pre_norm else None
    x = await_stream(2 * layer + 1, column, M, S, T)
    line = M.router_lines + layer * LINE
    part = project(x, gain, tile, line, row == 0, T)
    if not ARCH.post_norm and row == 0:
        carry(x, 2 * layer + 1, column, M, S, T)
    add_and_signal(M.router + layer * S.batch * EXPERTS, line, part, row, EXPERTS, T)


@triton.jit
def route_item(sequence, layer, M, S: tl.constexpr):
    """Chooses a sequence's experts, and their shares. Of equals, the first wins."""
    line, expert = M.router_lines + layer * LINE, tl.arange(0, triton.next_power_of_2(EXPERTS))
    wait(line, EXPERTS * S.chunks)
    sums = M.router + (layer * S.batch + sequence) * EXPERTS
    logit = tl.load(sums + expert, expert < EXPERTS, -float("inf"), cache_modifier=".cg")
    if ARCH.pre_norm:
        logit *= norm_factor(line, sequence, S)
    share, rank = tl.exp(logit - tl.max(logit)), tl.full(expert.shape, TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        best = tl.argmax(tl.where(rank < TOP_K, -float("inf"), logit), 0)
        rank = tl.where(expert == best, place, rank)
    share /= tl.sum(tl.where(rank < TOP_K, share, 0.0)) if ARCH.renormalised else tl.sum(share)
    choice = layer * S.choices + sequence * TOP_K + rank
    tl.store(M.experts + choice, tl.minimum(expert, EXPERTS - 1), rank < TOP_K)
    tl.store(M.shares + choice, share, rank < TOP_K)
    signal(M.route_lines + layer * LINE, 1)


@triton.jit
def await_expert(layer, choice, M, S: tl.constexpr):
    """Where a choice's expert lies among those of all layers. Its weights cannot be asked for any sooner."""
    wait(M.route_lines + layer * LINE, S.batch)
    return layer * EXPERTS + tl.load(M.experts + layer * S.choices + choice, cache_modifier=".cg")


@triton.jit
def gate_up_item(item, layer, W, M, S: tl.constexpr, T: tl.constexpr):
    """The rows that one chunk of the down projection needs share a counter."""
    if ARCH.mixture:
        ITEMS: tl.constexpr = 2 * triton.cdiv(S.mlp, T.rows) * S.chunks
        choice, item = item // ITEMS, item % ITEMS
        matrix, mlp = await_expert(layer, choice, M, S), layer * S.choices + choice
    else:
        matrix, mlp = layer, layer
    if ARCH.gated:
        half, item = item % 2, item // 2  # Gate tiles and up tiles take turns.
        matrix, sums = 2 * matrix + half, M.gate_up + (2 * mlp + half) * T.batch * S.mlp
    else:
        sums = M.gate_up + mlp * T.batch * S.mlp
    row, column = item // S.chunks * T.rows, item % S.chunks * T.columns
    if ARCH.paced:
        due = stream_due(2 * layer + 1, column, M, S, T)
        tile = load_weights(W.gate_up, matrix, row, column, due, S.mlp, S.hidden, T)
    else:
        tile = load_weights(W.gate_up, W.gate_up_scale if ARCH.bits else ..., matrix, row, column, S.mlp, S.hidden, T)
    gain = load_gain(W.mlp_norm + layer * S.hidden, column, S.hidden, T.columns) if ARCH.pre_norm else None
    if ARCH.mixture:
        stream = M.stream + ((2 * layer + 1) * S.batch + choice // TOP_K) * S.hidden  # The router waited for it.
        x = load_batch(stream, column, S.hidden, T.columns, T)
    else:
        x = await_stream(2 * layer + 1, column, M, S, T)
    line = M.gate_up_lines + (mlp * S.mlp_chunks + row // T.columns) * LINE
    measure = (row % T.columns == 0) & (half == 0) if ARCH.gated else row % T.columns == 0
    part = project(x, gain, tile, line, measure, T)
    if not ARCH.post_norm and not ARCH.mixture and measure & (row == 0):
        carry(x, 2 * layer + 1, column, M, S, T)
    add_and_signal(sums, line, part, row, S.mlp, T)


@triton.jit
def load_hidden(index, line, column, W: ARCH.mlp_bias, M, S: tl.constexpr, T: tl.constexpr):
    """A chunk of the result of one gate or up matrix."""
    x = load_batch(M.gate_up + index * T.batch * S.mlp, column, S.mlp, T.columns, T)
    if ARCH.pre_norm:
        x *= norm_factor(line, tl.arange(0, T.padded)[:, None], S)
    return x + load_vector(W.gate_up_bias + index * S.mlp, column, S.mlp, T.columns) if ARCH.mlp_bias else x


@triton.jit
def down_item(item, layer, W, M, S: tl.constexpr, T: tl.constexpr):
    """Waits only for the rows of the stage before that meet this tile's columns."""
    TILES: tl.constexpr = triton.cdiv(S.hidden, T.rows)
    if ARCH.mixture:
        choice, item = item // (TILES * S.mlp_chunks), item % (TILES * S.mlp_chunks)
        matrix, mlp = await_expert(layer, choice, M, S), layer * S.choices + choice
    else:
        matrix, mlp = layer, layer
    row, chunk = item % TILES * T.rows, item // TILES
    column, line = chunk * T.columns, M.gate_up_lines + (mlp * S.mlp_chunks + chunk) * LINE
    count = tl.minimum(S.mlp - column, T.columns) * (2 * S.chunks if ARCH.gated else S.chunks)
    if ARCH.paced:
        tile = load_weights(W.down, matrix, row, column, (line, count), S.hidden, S.mlp, T)
    else:
        tile = load_weights(W.down, W.down_scale if ARCH.bits else ..., matrix, row, column, S.hidden, S.mlp, T)
    if ARCH.stream_bias:
        bias = load_bias(W.down_bias + layer * S.hidden, row, chunk, S, T) if ARCH.mlp_bias else 0.0
    wait(line, count)
    if ARCH.gated:
        gate = load_hidden(2 * mlp, line, column, W if ARCH.mlp_bias else ..., M, S, T)
        up = load_hidden(2 * mlp + 1, line, column, W if ARCH.mlp_bias else ..., M, S, T)
        x = activate(gate) * up
    else:
        x = activate(load_hidden(mlp, line, column, W if ARCH.mlp_bias else ..., M, S, T))
    if ARCH.mixture:
        x *= tl.load(M.shares + mlp, cache_modifier=".cg")
        write_stream(x, tile, bias if ARCH.stream_bias else ..., 2 * layer + 2, choice // TOP_K, row, M, S, T)
    else:
        write_stream(x, tile, bias if ARCH.stream_bias else ..., 2 * layer + 2, row, M, S, T)
