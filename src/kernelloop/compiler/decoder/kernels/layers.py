# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""The items of a layer's first half. Each asks for its weights, then waits for its inputs, and then computes."""

import triton
import triton.language as tl

from kernelloop.compiler.specialise import ARCH

from .attention import WINDOW, append, attend, hand_in, load_block, load_merged, merge, score, store_partial, widen
from .rotary import first_row, load_rotations, load_token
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
from .tiles import activate, load_batch, load_gain


@triton.jit
def qkv_item(item, layer, W, M, A: tl.constexpr, S: tl.constexpr, T: tl.constexpr):
    """The rows that attention needs together share a counter."""
    SHARED: tl.constexpr = S.qkv if ARCH.wide_norms else S.qkv // S.groups
    row, column = item // S.chunks * T.rows, item % S.chunks * T.columns
    line, measure = M.qkv_lines + (layer * S.groups + row // SHARED) * LINE, row % SHARED == 0
    if ARCH.generating:
        head = row // A.dim  # Items go group by group, and a checkpoint has all queries first.
        row = first_row(head // (A.group + 2), head % (A.group + 2), A) + row % A.dim
    if ARCH.paced:
        tile = load_weights(W.qkv, layer, row, column, stream_due(2 * layer, column, M, S, T), S.qkv, S.hidden, T)
    else:
        tile = load_weights(W.qkv, W.qkv_scale if ARCH.bits else ..., layer, row, column, S.qkv, S.hidden, T)
    gain = load_gain(W.attention_norm + layer * S.hidden, column, S.hidden, T.columns) if ARCH.pre_norm else None
    x = await_stream(2 * layer, column, M, S, T)
    part = project(x, gain, tile, line, measure, T)
    if not ARCH.post_norm and row == 0:
        carry(x, 2 * layer, column, M, S, T)
    add_and_signal(M.qkv + layer * S.batch * S.qkv, line, part, row, S.qkv, T)


@triton.jit
def await_group(layer, sequence, group, M, S: tl.constexpr):
    """A sequence's projection, once one group of heads has its rows, and the factor that those still lack."""
    line = M.qkv_lines + (layer * S.groups + group) * LINE
    wait(line, S.qkv * S.chunks if ARCH.wide_norms else S.qkv // S.groups * S.chunks)
    return M.qkv + (layer * S.batch + sequence) * S.qkv, norm_factor(line, sequence, S) if ARCH.pre_norm else 1.0


@triton.jit
def signal_mixed(layer, start, COUNT: tl.constexpr, M, S: tl.constexpr, T: tl.constexpr):
    """Counts columns of attention's result, for each chunk of the output projection that they fall in."""
    lines = M.mixed_lines + layer * S.mixed_chunks * LINE
    if T.columns % COUNT == 0:
        signal(lines + start // T.columns * LINE, COUNT)
    else:
        for column in range(start // T.columns * T.columns, start + COUNT, T.columns):
            count = tl.minimum(column + T.columns, start + COUNT) - tl.maximum(column, start)
            signal(lines + column // T.columns * LINE, count)


@triton.jit
def attention_item(item, layer, W, C, M, A: tl.constexpr, S: tl.constexpr, T: tl.constexpr):
    """One split of the context, for one sequence and KV head. Split 0 also takes the new token, and appends it."""
    pair, split = item // A.splits, item % A.splits
    sequence, group = pair // A.kv_heads, pair % A.kv_heads
    start = (layer * S.batch * A.kv_heads + pair).to(tl.int64) * A.context * A.dim
    position = tl.load(C.position + sequence).to(tl.int32)
    rope = W.rope + position * A.rotary
    if ARCH.window:
        skipped = tl.maximum(position + 1 - WINDOW, 0)
        if ARCH.some_slide:
            slides = ARCH.slides
            skipped = tl.where(slides, skipped, 0)
        if ARCH.local_theta:
            rope = tl.where(slides, W.local_rope + position * A.rotary, rope)
        start, position = start + skipped * A.dim, position - skipped
    keys, values = C.k + start, C.v + start
    old_k, old_v = load_block(keys, values, split * A.block, position, A)
    if ARCH.wide_norms:
        rotations = load_rotations(rope, W.qk_gains + layer * (A.group + 1) * A.kv_heads * A.dim, group, A)
        qkv, factor = await_group(layer, sequence, 0, M, S)  # The norms need every head, so all share a counter.
    else:
        rotations = load_rotations(rope, W.qk_gains + layer * 2 * A.dim if ARCH.qk_norm else ..., A)
        qkv, factor = await_group(layer, sequence, group, M, S)
    projection = (qkv, factor, W.qkv_bias + layer * S.qkv if ARCH.qkv_bias else ...)
    q, k, v = load_token(projection, rotations, S.eps if ARCH.qk_norm else ..., group, A)
    if split == 0:
        append(keys, values, position, k, v, A)
    top = widen(score(tl.sum(q * k, 1, keep_dims=True), A))
    total = tl.zeros_like(top) + tl.where(split == 0, 1.0, 0.0)
    top, total, sums = attend(q, old_k, old_v, keys, values, split, position, top, total, total * widen(v), A)
    if ARCH.late_merge:
        store_partial(C.partials, pair, split, top, total, sums, A)
        signal_mixed(layer, group * A.group * A.dim, A.group * A.dim, M, S, T)
    elif hand_in(C.partials, M.arrivals + layer * S.batch * A.kv_heads, pair, split, top, total, sums, A):
        merge(C.partials, M.mixed, pair, A)
        signal_mixed(layer, group * A.group * A.dim, A.group * A.dim, M, S, T)


@triton.jit
def recurrent_item(item, layer, W, states, M, DIM: tl.constexpr, S: tl.constexpr, T: tl.constexpr):
    """32 columns of the state of one sequence and head."""
    pair, column = item // (DIM // 32), item % (DIM // 32) * 32
    sequence, head = pair // S.groups, pair % S.groups
    rows, columns = tl.arange(0, DIM)[:, None], column + tl.arange(0, 32)[None, :]
    state = states + (layer * S.batch * S.groups + pair).to(tl.int64) * DIM * DIM + rows * DIM + columns
    old, decay = tl.load(state), tl.load(W.decay + layer * S.groups + head).to(tl.float32)
    qkv, factor = await_group(layer, sequence, head, M, S)
    qkv += head * 3 * DIM
    q = activate(tl.load(qkv + rows, cache_modifier=".cg") * factor)
    k = activate(tl.load(qkv + DIM + rows, cache_modifier=".cg") * factor)
    v = activate(tl.load(qkv + 2 * DIM + columns, cache_modifier=".cg") * factor)
    new = decay * old.to(tl.float32) + k * v
    tl.store(state, new)
    tl.store(M.mixed + pair * DIM + columns, tl.sum(q * new, 0, keep_dims=True) * DIM**-0.5)
    signal_mixed(layer, head * DIM + column, 32, M, S, T)


@triton.jit
def out_item(item, layer, W, C: ARCH.late_merge, M, A: ARCH.late_merge, S: tl.constexpr, T: tl.constexpr):
    """Waits only for the heads that meet this tile's columns."""
    TILES: tl.constexpr = triton.cdiv(S.hidden, T.rows)
    row, chunk = item % TILES * T.rows, item // TILES
    column = chunk * T.columns
    line, count = M.mixed_lines + (layer * S.mixed_chunks + chunk) * LINE, tl.minimum(S.mixed - column, T.columns)
    due = (line, count * S.batch * A.splits if ARCH.late_merge else count * S.batch)
    if ARCH.paced:
        tile = load_weights(W.out, layer, row, column, due, S.hidden, S.mixed, T)
    else:
        tile = load_weights(W.out, W.out_scale if ARCH.bits else ..., layer, row, column, S.hidden, S.mixed, T)
    if ARCH.stream_bias:
        bias = load_bias(W.out_bias + layer * S.hidden, row, chunk, S, T) if ARCH.out_bias else 0.0
    wait(*due)
    x = load_merged(C.partials, column, A, T) if ARCH.late_merge else load_batch(M.mixed, column, S.mixed, T.columns, T)
    write_stream(x, tile, bias if ARCH.stream_bias else ..., 2 * layer + 1, 0 if ARCH.mixture else ..., row, M, S, T)
