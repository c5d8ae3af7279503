# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""The items of work of the looped kernel. Each asks for its weights, then waits for its inputs, and then computes.

A projection is cut into tiles that add to float32 sums, and count the rows that they add. RMSNorm's factor is left
to whoever reads those sums: the squares that it needs lie beside the counter.
"""

import triton
import triton.language as tl

from .attention import append, attend, hand_in, load_block, load_token, merge, widen
from .tiles import load_batch, load_tile, load_vector, locate, product, silu, store_batch

LINE = tl.constexpr(32)  # Each counter has a cache line of 32 words. The last 16 are each sequence's sum of squares.


@triton.jit
def wait(line, count):
    while tl.atomic_add(line, 0, sem="acquire") < count:
        pass


@triton.jit
def signal(line, count):
    tl.debug_barrier()  # One thread signals, for the writes of all.
    tl.atomic_add(line, count, sem="release")


@triton.jit
def squares_of(line, sequence):
    return (line + LINE // 2).to(tl.pointer_type(tl.float32)) + sequence


@triton.jit
def norm_factor(line, sequence, S: tl.constexpr):
    return tl.rsqrt(tl.load(squares_of(line, sequence), cache_modifier=".cg") / S.hidden + S.eps)


@triton.jit
def add_and_signal(sums, line, part, row, N: tl.constexpr, T: tl.constexpr):
    pointers, inside = locate(sums, row, N, T.rows, T)
    tl.atomic_add(pointers, part, inside, sem="relaxed")
    signal(line, tl.minimum(N - row, T.rows))


@triton.jit
def await_stream(M, step, S: tl.constexpr, T: tl.constexpr):
    """The residual stream after `step` half layers, once every tile has added to it."""
    wait(M.stream_lines + step * LINE, S.hidden * tl.where(step % 2 == 0, S.mlp_chunks, S.mixed_chunks))
    return M.stream + step * T.batch * S.hidden


@triton.jit
def read_stream(item, weight, gains, step, sums, lines, measure, M, N, SHARED, S: tl.constexpr, T: tl.constexpr):
    """One tile of an [N, hidden] matrix times the normed stream. SHARED rows have one counter."""
    row, column = item // S.chunks * T.rows, item % S.chunks * T.columns
    tile = load_tile(weight, row, column, N, S.hidden, T)
    gain = load_vector(gains, column, S.hidden, T.columns)
    x = load_batch(await_stream(M, step, S, T), column, S.hidden, T.columns, T)
    line = lines + row // SHARED * LINE
    part = product(x * gain, tile)
    if measure & (row % SHARED == 0):
        tl.atomic_add(squares_of(line, tl.arange(0, T.padded)), tl.sum(x * x, 1), sem="relaxed")
    add_and_signal(sums, line, part, row, N, T)


@triton.jit
def write_stream(part, step, row, chunk, M, S: tl.constexpr, T: tl.constexpr):
    """Each step has sums of its own, so that no tile changes what another still reads. Chunk 0 adds the residual."""
    sums = M.stream + step * T.batch * S.hidden
    if chunk == 0:
        part += load_batch(sums - T.batch * S.hidden, row, S.hidden, T.rows, T)
    add_and_signal(sums, M.stream_lines + step * LINE, part, row, S.hidden, T)


@triton.jit
def enter(chunk, x, M, S: tl.constexpr, T: tl.constexpr):
    column = chunk * T.columns
    store_batch(M.stream, load_batch(x, column, S.hidden, T.columns, T), column, S.hidden, T)
    signal(M.stream_lines, tl.minimum(S.hidden - column, T.columns) * S.mlp_chunks)


@triton.jit
def qkv_item(item, layer, W, M, S: tl.constexpr, T: tl.constexpr):
    weight, gains = W.qkv + layer.to(tl.int64) * S.qkv * S.hidden, W.attention_norm + layer * S.hidden
    sums, lines = M.qkv + layer * T.batch * S.qkv, M.qkv_lines + layer * S.groups * LINE
    read_stream(item, weight, gains, 2 * layer, sums, lines, True, M, S.qkv, S.qkv // S.groups, S, T)


@triton.jit
def await_group(layer, sequence, group, M, S: tl.constexpr, T: tl.constexpr):
    """The projection's rows for one group of heads, and the factor that they still lack."""
    line = M.qkv_lines + (layer * S.groups + group) * LINE
    wait(line, S.qkv // S.groups * S.chunks)
    rows = M.qkv + (layer * T.batch + sequence) * S.qkv + group * (S.qkv // S.groups)
    return rows, norm_factor(line, sequence, S)


@triton.jit
def signal_mixed(layer, column, count, M, S: tl.constexpr, T: tl.constexpr):
    signal(M.mixed_lines + (layer * S.mixed_chunks + column // T.columns) * LINE, count)


@triton.jit
def attention_item(item, layer, C, M, A: tl.constexpr, S: tl.constexpr, T: tl.constexpr):
    """One split of the context, for one sequence and KV head. Split 0 also takes the new token, and appends it."""
    pair, split = item // A.splits, item % A.splits
    sequence, group = pair // A.kv_heads, pair % A.kv_heads
    start = (layer * T.batch * A.kv_heads + pair).to(tl.int64) * A.context * A.dim
    keys, values, position = C.k + start, C.v + start, tl.load(C.position + sequence).to(tl.int32)
    old_k, old_v = load_block(keys, values, split * A.block, position, A)
    qkv, factor = await_group(layer, sequence, group, M, S, T)
    if C.qk_gains is None:
        q, k, v = load_token(qkv, factor, None, S.eps, C.rope + position * A.dim, A)
    else:
        q, k, v = load_token(qkv, factor, C.qk_gains + layer * 2 * A.dim, S.eps, C.rope + position * A.dim, A)
    if split == 0:
        append(keys, values, position, k, v, A)
    top = widen(tl.sum(q * k, 1, keep_dims=True) * A.dim**-0.5)
    total = tl.zeros_like(top) + tl.where(split == 0, 1.0, 0.0)
    top, total, sums = attend(q, old_k, old_v, keys, values, split, position, top, total, total * v, A)
    if hand_in(C.partials, M.arrivals + layer * T.batch * A.kv_heads, pair, split, top, total, sums, A):
        merge(C.partials, M.mixed, pair, A)
        if T.columns % (A.group * A.dim) == 0:
            signal_mixed(layer, group * A.group * A.dim, A.group * A.dim, M, S, T)
        else:
            for head in range(group * A.group, (group + 1) * A.group):
                signal_mixed(layer, head * A.dim, A.dim, M, S, T)


@triton.jit
def recurrent_item(item, layer, C, M, DIM: tl.constexpr, S: tl.constexpr, T: tl.constexpr):
    """32 columns of the state of one sequence and head."""
    pair, column = item // (DIM // 32), item % (DIM // 32) * 32
    sequence, head = pair // S.groups, pair % S.groups
    rows, columns = tl.arange(0, DIM)[:, None], column + tl.arange(0, 32)[None, :]
    state = C.state + (layer * T.batch * S.groups + pair).to(tl.int64) * DIM * DIM + rows * DIM + columns
    old, decay = tl.load(state), tl.load(C.decay + layer * S.groups + head).to(tl.float32)
    qkv, factor = await_group(layer, sequence, head, M, S, T)
    q = silu(tl.load(qkv + rows, cache_modifier=".cg") * factor)
    k = silu(tl.load(qkv + DIM + rows, cache_modifier=".cg") * factor)
    v = silu(tl.load(qkv + 2 * DIM + columns, cache_modifier=".cg") * factor)
    new = decay * old.to(tl.float32) + k * v
    tl.store(state, new)
    tl.store(M.mixed + pair * DIM + columns, tl.sum(q * new, 0, keep_dims=True) * DIM**-0.5)
    signal_mixed(layer, head * DIM + column, 32, M, S, T)


@triton.jit
def out_item(item, layer, W, M, S: tl.constexpr, T: tl.constexpr):
    """Waits only for the heads that meet this tile's columns."""
    row, chunk = item % S.tiles * T.rows, item // S.tiles
    weight, column = W.out + layer.to(tl.int64) * S.hidden * S.mixed, chunk * T.columns
    tile = load_tile(weight, row, column, S.hidden, S.mixed, T)
    wait(M.mixed_lines + (layer * S.mixed_chunks + chunk) * LINE, T.batch * tl.minimum(S.mixed - column, T.columns))
    x = load_batch(M.mixed, column, S.mixed, T.columns, T)
    write_stream(product(x, tile), 2 * layer + 1, row, chunk, M, S, T)


@triton.jit
def gate_up_item(item, layer, W, M, S: tl.constexpr, T: tl.constexpr):
    """Gate tiles and up tiles take turns, and share their counters."""
    matrix = 2 * layer + item % 2
    weight, gains = W.gate_up + matrix.to(tl.int64) * S.mlp * S.hidden, W.mlp_norm + layer * S.hidden
    sums, lines = M.gate_up + matrix * T.batch * S.mlp, M.gate_up_lines + layer * S.mlp_chunks * LINE
    read_stream(item // 2, weight, gains, 2 * layer + 1, sums, lines, item % 2 == 0, M, S.mlp, T.columns, S, T)


@triton.jit
def down_item(item, layer, W, M, S: tl.constexpr, T: tl.constexpr):
    """Waits only for the gate and up rows that meet this tile's columns."""
    row, chunk = item % S.tiles * T.rows, item // S.tiles
    weight, column = W.down + layer.to(tl.int64) * S.hidden * S.mlp, chunk * T.columns
    tile = load_tile(weight, row, column, S.hidden, S.mlp, T)
    line, sums = M.gate_up_lines + (layer * S.mlp_chunks + chunk) * LINE, M.gate_up + 2 * layer * T.batch * S.mlp
    wait(line, 2 * S.chunks * tl.minimum(S.mlp - column, T.columns))
    factor = norm_factor(line, tl.arange(0, T.padded)[:, None], S)
    gate = load_batch(sums, column, S.mlp, T.columns, T) * factor
    up = load_batch(sums + T.batch * S.mlp, column, S.mlp, T.columns, T) * factor
    write_stream(product(silu(gate) * up, tile), 2 * layer + 2, row, chunk, M, S, T)


@triton.jit
def leave(item, y, W, M, S: tl.constexpr, T: tl.constexpr):
    """The LM head's tiles, if there is one. Then each chunk of the result, in the output's dtype."""
    if W.head is None:
        x = load_batch(await_stream(M, 2 * S.layers, S, T), item * T.columns, S.hidden, T.columns, T)
        store_batch(y, x, item * T.columns, S.hidden, T)
    elif item < S.head_items:
        read_stream(item, W.head, W.head_norm, 2 * S.layers, M.logits, M.logit_lines, True, M, S.vocab, T.columns, S, T)
    else:
        line, column = M.logit_lines + (item - S.head_items) * LINE, (item - S.head_items) * T.columns
        wait(line, S.chunks * tl.minimum(S.vocab - column, T.columns))
        factor = norm_factor(line, tl.arange(0, T.padded)[:, None], S)
        store_batch(y, load_batch(M.logits, column, S.vocab, T.columns, T) * factor, column, S.vocab, T)
