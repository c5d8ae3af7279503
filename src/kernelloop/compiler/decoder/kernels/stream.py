# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""The looped kernel's counters, and its residual stream.

A projection is cut into tiles that add to float32 sums, and count the rows that they add. RMSNorm's factor is left
to whoever reads those sums: the squares that it needs lie beside the counter.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from kernelloop.compiler.specialise import ARCH

from .quantised import any_product, load_quantised
from .tiles import load_batch, load_gain, load_tile, load_vector, locate, locate_tile, product, span, store_batch, zeros

LINE = tl.constexpr(32)  # Each counter has a cache line of 32 words. The last 16 are each sequence's sum of squares.
PARTS = tl.constexpr(ARCH.schedule.parts)


@triton.jit
def wait(line, count):
    if ARCH.overlapped:
        gdc_wait()  # For the whole of the launch before.
    else:
        while tl.atomic_add(line, 0, sem="acquire") < count:
            pass


@triton.jit
def signal(line, count):
    if ARCH.overlapped:
        pass  # The end of the launch is the signal.
    else:
        tl.debug_barrier()  # One thread signals, for the writes of all.
        tl.atomic_add(line, count, sem="release")


@triton.jit
def squares_of(line, sequence):
    return (line + LINE // 2).to(tl.pointer_type(tl.float32)) + sequence


@triton.jit
def norm_factor(line, sequence, S: tl.constexpr):
    return tl.rsqrt(tl.load(squares_of(line, sequence), cache_modifier=".cg") / S.hidden + S.eps)


@triton.jit
def load_paced(weight, row, column, line, count, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr):
    """A tile in PARTS parts, with a poll between them for as long as its inputs are not ready.

    Asked for at once, it would fill the queues to L2, ahead of the sums and signals that everyone is waiting for.
    """
    pointers, inside = locate_tile(weight, row, column, N, K, T)
    part = tl.arange(0, T.rows)[:, None] * PARTS // T.rows
    tile, ready = zeros(T.rows, T.columns).to(weight.dtype.element_ty), False
    for index in tl.static_range(PARTS):
        tile = tl.load(pointers, inside & (part == index), tile, eviction_policy="evict_first")
        if index < PARTS - 1 and not ready:
            ready = tl.atomic_add(line, 0, sem="acquire") >= count
    return tile


@triton.jit
def load_weights(
    stack, scales: ARCH.bits, index, row, column, due: ARCH.paced, N: tl.constexpr, K: tl.constexpr, T: tl.constexpr
):
    """A tile of one of a stack of [N, K] matrices."""
    if ARCH.bits:
        return load_quantised(stack, scales, index, row, column, N, K, T)
    elif ARCH.paced:
        return load_paced(stack + index.to(tl.int64) * N * K, row, column, due[0], due[1], N, K, T)
    else:
        return load_tile(stack + index.to(tl.int64) * N * K, row, column, N, K, T)


@triton.jit
def add_and_signal(sums, line, part, row, N: tl.constexpr, T: tl.constexpr):
    pointers, inside = locate(sums, row, N, T.rows, T)
    tl.atomic_add(pointers, part, inside, sem="relaxed")
    signal(line, tl.minimum(N - row, T.rows))


@triton.jit
def additions(step, S: tl.constexpr):
    """How many tiles add to each row of the stream in one half layer."""
    return tl.where(step % 2 == 0, S.mlp_chunks * S.choices if ARCH.mixture else S.mlp_chunks, S.mixed_chunks)


@triton.jit
def stream_due(step, column, M, S: tl.constexpr, T: tl.constexpr):
    """The counter of one chunk of the stream after `step` half layers, and its count once every tile has added."""
    line = M.stream_lines + (step * S.chunks + column // T.columns) * LINE
    return line, tl.minimum(S.hidden - column, T.columns) * additions(step, S)


@triton.jit
def await_stream(step, column, M, S: tl.constexpr, T: tl.constexpr):
    """That chunk, once it is complete."""
    wait(*stream_due(step, column, M, S, T))
    return load_batch(M.stream + step * S.batch * S.hidden, column, S.hidden, T.columns, T)


@triton.jit
def project(x, gain, tile, line, measure, T: tl.constexpr):
    """A tile times the stream. Of the tiles that share a counter, those of one row also `measure` the stream."""
    if ARCH.pre_norm or gain is not None:
        part = any_product(x * gain, tile) if ARCH.bits else product(x * gain, tile)
        if measure:
            tl.atomic_add(squares_of(line, tl.arange(0, T.padded)), tl.sum(x * x, 1), sem="relaxed")
    else:
        part = any_product(x, tile) if ARCH.bits else product(x, tile)
    return part


@triton.jit
def carry(x, step, column, M, S: tl.constexpr, T: tl.constexpr):
    """The residual connection: adds a chunk of the stream to the next step's sums.

    A tile that has read the chunk anyway does this, long before those sums are due.
    """
    pointers, inside = locate(M.stream + (step + 1) * S.batch * S.hidden, column, S.hidden, T.columns, T)
    tl.atomic_add(pointers, x, inside, sem="relaxed")


@triton.jit
def write_stream(
    x, tile, bias: ARCH.stream_bias, step, sequence: ARCH.mixture, row, M, S: tl.constexpr, T: tl.constexpr
):
    """Adds a tile times `x` to the stream. Each step has sums of its own, so no tile changes what another reads."""
    start = (step * S.batch + sequence) * S.hidden if ARCH.mixture else step * S.batch * S.hidden
    part = any_product(x, tile) if ARCH.bits else product(x, tile)
    if ARCH.stream_bias:
        part += bias
    if ARCH.post_norm:
        add_and_signal(M.branch + start, M.branch_lines + step * LINE, part, row, S.hidden, T)
    else:
        if ARCH.branch_scale:
            part *= ARCH.branch_scale
        add_and_signal(M.stream + start, stream_due(step, row, M, S, T)[0], part, row, S.hidden, T)


@triton.jit
def load_bias(biases, row, chunk, S: tl.constexpr, T: tl.constexpr):
    """Of the tiles that add to the same rows of the stream, only the first brings the bias."""
    return tl.where(chunk == 0, load_vector(biases, row, S.hidden, T.rows), 0.0)


@triton.jit
def post_norm_item(chunk, step, gains, M, S: tl.constexpr, T: tl.constexpr):
    """One chunk of the stream: the one before, plus what the tiles have summed, through RMSNorm."""
    column, start = chunk * T.columns, step * S.batch * S.hidden
    gain = load_gain(gains, column, S.hidden, T.columns)
    if ARCH.branch_scale:
        gain *= ARCH.branch_scale
    wait(M.branch_lines + step * LINE, S.hidden * additions(step, S))
    squares = zeros(T.padded, T.columns)
    for other in tl.range(0, S.hidden, T.columns, loop_unroll_factor=4 if T.batch == 1 else 1):
        part = load_batch(M.branch + start, other, S.hidden, T.columns, T)
        squares += part * part
    x = load_batch(M.stream + start - S.batch * S.hidden, column, S.hidden, T.columns, T)
    branch = load_batch(M.branch + start, column, S.hidden, T.columns, T)
    x += branch * gain * tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / S.hidden + S.eps)
    store_batch(M.stream + start, x, column, S.hidden, T)
    signal(*stream_due(step, column, M, S, T))


@triton.jit
def enter(chunk, x, W: ARCH.whole, M, S: tl.constexpr, T: tl.constexpr):
    """One chunk of the stream at the start."""
    column = chunk * T.columns
    if ARCH.whole:
        sequence, real = span(0, T.batch, T.padded)
        index, inside = span(column, S.hidden, T.columns)
        token = tl.load(x + sequence, real, 0)
        embedding = W.head if ARCH.tied else W.embedding
        first = tl.load(embedding + token[:, None] * S.hidden + index[None, :], inside[None, :], 0).to(tl.float32)
        if ARCH.embedding_scale:
            first *= ARCH.embedding_scale
    else:
        first = load_batch(x, column, S.hidden, T.columns, T)
    store_batch(M.stream, first, column, S.hidden, T)
    signal(*stream_due(0, column, M, S, T))
