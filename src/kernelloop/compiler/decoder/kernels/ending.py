# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""The items after the last layer: the LM head, and the choice of the next token.

A sample is the token whose logit, over the temperature and with Gumbel noise added, is highest. So greedy choice and
sampling are one search for a maximum, which each chunk of the logits starts as soon as it is ready.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from kernelloop.compiler.specialise import ARCH

from .stream import LINE, add_and_signal, await_stream, norm_factor, project, signal, wait
from .tiles import load_batch, load_gain, load_tile, soft_cap, span, store_batch

STOPS = tl.constexpr(32)  # The list of stop tokens is padded to this length.
CLEARED = tl.constexpr(8192)  # The words that one item clears.


@triton.jit
def leave(chunk, y, M, S: tl.constexpr, T: tl.constexpr):
    """One chunk of the result, in the output's dtype."""
    x = await_stream(2 * S.layers, chunk * T.columns, M, S, T)
    store_batch(y, x, chunk * T.columns, S.hidden, T)


@triton.jit
def head_item(item, W, M, S: tl.constexpr, T: tl.constexpr):
    row, column = item // S.chunks * T.rows, item % S.chunks * T.columns
    tile = load_tile(W.head, row, column, S.vocab, S.hidden, T)
    gain = load_gain(W.head_norm, column, S.hidden, T.columns)
    x = await_stream(2 * S.layers, column, M, S, T)
    line = M.logit_lines + row // T.columns * LINE
    add_and_signal(M.logits, line, project(x, gain, tile, line, row % T.columns == 0, T), row, S.vocab, T)


@triton.jit
def logits_item(chunk, y, C: ARCH.sampled, M, G: ARCH.sampled, S: tl.constexpr, T: tl.constexpr):
    """One chunk of the logits."""
    line, column = M.logit_lines + chunk * LINE, chunk * T.columns
    wait(line, S.chunks * tl.minimum(S.vocab - column, T.columns))
    logits = load_batch(M.logits, column, S.vocab, T.columns, T) * norm_factor(line, tl.arange(0, T.padded)[:, None], S)
    if ARCH.logit_scale:
        logits *= ARCH.logit_scale
    if ARCH.logit_cap:
        logits = soft_cap(logits, ARCH.logit_cap)
    store_batch(y, logits, column, S.vocab, T)
    if ARCH.whole:
        nominate(logits, chunk, C if ARCH.sampled else ..., M, G if ARCH.sampled else ..., S, T)


@triton.jit
def nominate(logits, chunk, C: ARCH.sampled, M, G: ARCH.sampled, S: tl.constexpr, T: tl.constexpr):
    """Notes each sequence's best token in one chunk."""
    sequence, real = span(0, T.batch, T.padded)
    token, inside = span(chunk * T.columns, S.vocab, T.columns)
    scores, place = tl.where(inside[None, :], logits, -float("inf")), sequence * S.vocab_chunks + chunk
    if ARCH.nucleus:
        tl.store(M.top_logits + place, tl.max(scores, 1), real)
    if ARCH.sampled:
        draw = tl.load(C.position + sequence, real, 0).to(tl.int64) * T.batch + sequence
        uniform = tl.rand(tl.load(G.seed), draw[:, None] * S.vocab + token[None, :])
        scores -= G.temperature * tl.log(-tl.log(tl.maximum(uniform, 1e-10)))
    if ARCH.nucleus:
        store_batch(M.scores, scores, chunk * T.columns, S.vocab, T)
    best, index = tl.max(scores, 1, return_indices=True)
    tl.store(M.best_scores + place, best, real)
    tl.store(M.best_tokens + place, tl.minimum(chunk * T.columns + index, S.vocab - 1), real)
    signal(M.choice_line, 1)


@triton.jit
def share_above(logits, pivot, top, temperature, S: tl.constexpr):
    """The probability of all tokens whose logits are above `pivot`."""
    above, total = 0.0, 0.0
    for start in range(0, S.vocab, 4096):
        token, inside = span(start, S.vocab, 4096)
        logit = tl.load(logits + token, inside, -float("inf"), cache_modifier=".cg")
        weight = tl.exp((logit - top) / temperature)
        above, total = above + tl.sum(tl.where(logit > pivot, weight, 0.0)), total + tl.sum(weight)
    return above / total


@triton.jit
def best_above(logits, scores, pivot, S: tl.constexpr):
    """The token with the highest score, of those whose logits are above `pivot`."""
    best, winner = -float("inf"), 0
    for start in range(0, S.vocab, 2048):
        token, inside = span(start, S.vocab, 2048)
        logit = tl.load(logits + token, inside, -float("inf"), cache_modifier=".cg")
        score = tl.load(scores + token, inside, 0, cache_modifier=".cg")
        own, index = tl.max(tl.where(logit > pivot, score, -float("inf")), 0, return_indices=True)
        best, winner = tl.maximum(best, own), tl.where(own > best, start + index, winner)
    return winner


@triton.jit
def within_nucleus(token, top, logits, scores, G, S: tl.constexpr):
    """Top-p without a sort: while the winner lies outside the nucleus, only likelier tokens stay in the race."""
    pivot = tl.load(logits + token, cache_modifier=".cg")
    while pivot < top:
        if share_above(logits, pivot, top, G.temperature, S) < G.top_p:
            pivot = top
        else:
            token = best_above(logits, scores, pivot, S)
            pivot = tl.load(logits + token, cache_modifier=".cg")
    return token


@triton.jit
def choice_item(sequence, y: ARCH.nucleus, C: ARCH.generating, M, G, S: tl.constexpr):
    """Chooses a sequence's next token among the best of each chunk. Of equals, the first wins."""
    chunk, inside = span(0, S.vocab_chunks, triton.next_power_of_2(S.vocab_chunks))
    place = sequence * S.vocab_chunks + chunk
    wait(M.choice_line, S.vocab_chunks)
    scores = tl.load(M.best_scores + place, inside, -float("inf"), cache_modifier=".cg")
    tokens = tl.load(M.best_tokens + place, inside, 0, cache_modifier=".cg")
    token = tl.sum(tl.where(chunk == tl.argmax(scores, 0), tokens, 0))
    if ARCH.nucleus:
        top = tl.max(tl.load(M.top_logits + place, inside, -float("inf"), cache_modifier=".cg"))
        token = within_nucleus(token, top, y + sequence * S.vocab, M.scores + sequence * S.vocab, G, S)
    tl.store(G.chosen + sequence, token)
    if ARCH.generating:
        # A sequence that has stopped stays at its position, and so within its cache.
        stops = tl.max((tl.load(G.stops + tl.arange(0, STOPS)) == token).to(tl.int32))
        stopped = tl.atomic_or(G.stopped + sequence, stops, sem="relaxed") | stops
        tl.atomic_add(C.position + sequence, 1 - stopped, sem="relaxed")


@triton.jit
def clear_item(item, G):
    """Steps take turns with two blocks of sums and counters, and each clears the next one's."""
    if ARCH.overlapped:
        gdc_wait()  # So that the end of this launch is the end of the step.
    tl.store(G.spare + item * CLEARED + tl.arange(0, CLEARED), 0)
