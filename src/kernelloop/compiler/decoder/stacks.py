# ruff: noqa: ANN001, ANN002, ANN201, ANN204
# mypy: ignore-errors
"""Answers to the layer rung and the looped rung: one persistent kernel."""

import math
from collections import namedtuple
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import nn

from .attention import heads_for, new_partials
from .items import LINE, attention_item, down_item, enter, gate_up_item, leave, out_item, qkv_item, recurrent_item
from .tiles import Tile, slot

Weights = namedtuple("Weights", "attention_norm qkv out mlp_norm gate_up down head_norm head")
Cache = namedtuple("Cache", "k v position rope qk_gains partials")
State = namedtuple("State", "state decay")
Memory = namedtuple(
    "Memory",
    "stream qkv mixed gate_up logits stream_lines qkv_lines mixed_lines gate_up_lines logit_lines arrivals tickets",
)


class Sizes(NamedTuple):
    layers: int
    eps: float
    groups: int  # Of heads that share a key.
    hidden: int  # This and the next four are widths of activations.
    qkv: int
    mixed: int
    mlp: int
    vocab: int
    tiles: int  # How many tiles high the stream is.
    chunks: int  # How many tiles wide the stream is, and so on.
    mixed_chunks: int
    mlp_chunks: int
    head_items: int


class Ends(NamedTuple):
    """Where each stage ends among the items of a layer."""

    qkv: int
    mix: int
    out: int
    gate_up: int
    down: int


@triton.jit(do_not_specialize=["launch", "first", "last"])
def decode_step(
    x, y, W, C, M, launch, first, last, MIX: tl.constexpr, A: tl.constexpr, E: tl.constexpr, S: tl.constexpr,
    T: tl.constexpr,
):  # fmt: skip
    """Programs draw numbered items from one counter, and an item waits only for items with lower numbers.

    Those were drawn by programs that are running, so the lowest unfinished item can always go on: there is no
    deadlock, however few programs are resident.
    """
    ticket = first + tl.atomic_add(M.tickets + launch, 1, sem="relaxed")
    while tl.condition(ticket < last, disable_licm=True):  # Hoisting every branch's addresses would spill registers.
        layer, item = (ticket - S.chunks) // E.down, (ticket - S.chunks) % E.down
        if ticket < S.chunks:
            enter(ticket, x, M, S, T)
        elif layer >= S.layers:
            leave(ticket - S.chunks - S.layers * E.down, y, W, M, S, T)
        elif item < E.qkv:
            qkv_item(item, layer, W, M, S, T)
        elif item < E.mix:
            MIX(item - E.qkv, layer, C, M, A, S, T)
        elif item < E.out:
            out_item(item - E.mix, layer, W, M, S, T)
        elif item < E.gate_up:
            gate_up_item(item - E.out, layer, W, M, S, T)
        else:
            down_item(item - E.gate_up, layer, W, M, S, T)
        ticket = first + tl.atomic_add(M.tickets + launch, 1, sem="relaxed")


def zeroed_memory(x, S, launches):
    """All sums and counters, cleared by one fill."""
    batch, steps, logit_chunks = len(x), 2 * S.layers + 1, triton.cdiv(S.vocab, 32)
    sums = [batch * n for n in (steps * S.hidden, S.layers * S.qkv, S.mixed, 2 * S.layers * S.mlp, S.vocab)]
    lines = [steps, S.layers * S.groups, S.layers * S.mixed_chunks, S.layers * S.mlp_chunks, logit_chunks]
    sizes = [*sums, *(n * LINE.value for n in lines), S.layers * batch * S.groups, launches]
    padded = [(size // LINE.value + 1) * LINE.value for size in sizes]
    parts = x.new_zeros(sum(padded), dtype=torch.int32).split(padded)
    return Memory(*(part.view(torch.float32) for part in parts[: len(sums)]), *parts[len(sums) :])


class Looped(nn.Module):
    launch_per = "step"  # Or "layer", or "stage": the same kernel on fewer items at a time.
    programs_per_sm = 4
    warps = 4
    tile = None  # Rows and columns, if not the usual.
    most_splits = 16

    def __init__(self, layers, hidden, intermediate, qkv, mixed, eps, dtype):
        super().__init__()
        self.eps = eps
        self.attention_norm = slot(layers, hidden, dtype=dtype)
        self.qkv = slot(layers, qkv, hidden, dtype=dtype)
        self.out = slot(layers, hidden, mixed, dtype=dtype)
        self.mlp_norm = slot(layers, hidden, dtype=dtype)
        self.gate_up = slot(layers, 2 * intermediate, hidden, dtype=dtype)
        self.down = slot(layers, hidden, intermediate, dtype=dtype)
        self.head_norm = self.head = None

    def plan(self, batch, groups, dim, mix_items):
        """No tile may straddle two groups' rows, and no head two tiles' columns."""
        (layers, hidden, mlp), qkv, mixed = self.down.shape, self.qkv.shape[1], self.out.shape[2]
        vocab = 0 if self.head is None else len(self.head)
        rows, columns = self.tile or ((16, 1024) if batch == 1 else (64, 256))
        if hidden < 256:
            rows, columns = 32, 64
        T = Tile(batch, 1 if batch == 1 else 16, math.gcd(rows, qkv // groups), max(columns, dim))
        tiles, qkv_tiles, mlp_tiles, head_tiles = (triton.cdiv(n, T.rows) for n in (hidden, qkv, mlp, vocab))
        chunks, mixed_chunks, mlp_chunks = (triton.cdiv(n, T.columns) for n in (hidden, mixed, mlp))
        widths = hidden, qkv, mixed, mlp, vocab
        S = Sizes(layers, self.eps, groups, *widths, tiles, chunks, mixed_chunks, mlp_chunks, head_tiles * chunks)
        items = qkv_tiles * chunks, mix_items, tiles * mixed_chunks, 2 * mlp_tiles * chunks, tiles * mlp_chunks
        return Ends(*accumulate(items)), S, T

    def run(self, x, mix, cache, A, E, S, T):
        y = x.new_empty(len(x), S.vocab or S.hidden)
        total = S.chunks + S.layers * E.down + S.head_items + triton.cdiv(y.shape[1], T.columns)
        ends = {"step": (), "layer": (E.down,), "stage": E}[self.launch_per]
        cuts = [0, *[S.chunks + layer * E.down + end for layer in range(S.layers) for end in ends][:-1], total]
        W, M = Weights(*(getattr(self, name) for name in Weights._fields)), zeroed_memory(x, S, len(cuts))
        resident = self.programs_per_sm * torch.cuda.get_device_properties(x.device).multi_processor_count
        registers = min(65_536 // (self.programs_per_sm * self.warps * 32) // 8 * 8, 255)
        for launch, (first, last) in enumerate(pairwise(cuts)):
            decode_step[(min(resident, last - first, E.down // 2),)](
                x, y, W, cache, M, launch, first, last, mix, A, E, S, T,
                num_warps=self.warps, num_stages=1, maxnreg=registers,
            )  # fmt: skip
        return y


class Stack(Looped):
    def __init__(
        self, layers, hidden, intermediate, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch, dtype
    ):
        super().__init__(layers, hidden, intermediate, (heads + 2 * kv_heads) * head_dim, heads * head_dim, eps, dtype)
        self.group = heads // kv_heads
        self.qk_gains = slot(layers, 2, head_dim, dtype=dtype) if qk_norm else None
        self.rope = slot(context, 2, head_dim // 2, dtype=dtype)

    def forward(self, x, keys, values, position):
        A = heads_for(keys, self.group, self.most_splits)
        cache = Cache(keys, values, position, self.rope, self.qk_gains, new_partials(x, A))
        plan = self.plan(len(x), A.kv_heads, A.dim, len(x) * A.kv_heads * A.splits)
        return self.run(x, attention_item, cache, A, *plan)


class StackHead(Stack):
    def __init__(self, vocab, layers, hidden, *sizes):
        super().__init__(layers, hidden, *sizes)
        self.head_norm = slot(hidden, dtype=self.qkv.dtype)
        self.head = slot(vocab, hidden, dtype=self.qkv.dtype)


class Recurrent(Looped):
    def __init__(self, layers, hidden, intermediate, heads, head_dim, eps, dtype):
        super().__init__(layers, hidden, intermediate, 3 * heads * head_dim, heads * head_dim, eps, dtype)
        self.decay = slot(layers, heads, dtype=dtype)

    def forward(self, x, state):
        _, batch, heads, dim, _ = state.shape
        plan = self.plan(batch, heads, dim, batch * heads * dim // 32)
        return self.run(x, recurrent_item, State(state, self.decay), dim, *plan)
