# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""The looped kernel, and the records that it takes."""

from collections import namedtuple
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernelloop.compiler.specialise import ARCH

from .ending import choice_item, clear_item, head_item, leave, logits_item
from .layers import attention_item, out_item, qkv_item, recurrent_item
from .mlp import down_item, gate_up_item, route_item, router_item
from .stream import enter, post_norm_item

Weights = namedtuple("Weights", ARCH.all_weights)
Cache = namedtuple("Cache", "k v position partials")


class Choice(NamedTuple):
    """Where the next tokens go, and what else their choice needs."""

    chosen: torch.Tensor
    if ARCH.generating:
        stops: torch.Tensor
        stopped: torch.Tensor
        spare: torch.Tensor  # The next step's sums and counters.
    if ARCH.sampled:
        seed: torch.Tensor
        temperature: float
    if ARCH.nucleus:
        top_p: float


class Sizes(NamedTuple):
    """The sizes of a step."""

    batch: int
    layers: int
    eps: float
    groups: int  # Of heads that share a key.
    hidden: int  # This and the next three are widths of activations.
    qkv: int
    mixed: int
    mlp: int
    chunks: int  # How many tiles wide the stream is, and so on.
    mixed_chunks: int
    mlp_chunks: int
    if ARCH.mixture:
        choices: int  # Of an expert, by all sequences together.
    if ARCH.head:
        vocab: int
        vocab_chunks: int


class Stages(NamedTuple):
    """Where each stage starts among the items of a layer, and where they end."""

    qkv: int
    mix: int
    out: int
    if ARCH.post_norm:
        attention_post_norm: int
    if ARCH.mixture:
        router: int
        route: int
    gate_up: int
    down: int
    if ARCH.post_norm:
        mlp_post_norm: int
    end: int


class Ending(NamedTuple):
    """The same for the items after the last layer."""

    if ARCH.head:
        head: int
    result: int
    if ARCH.whole:
        choice: int
    if ARCH.generating:
        clear: int
    end: int


@triton.jit
def layer_item(
    item, layer, W, C, M, A: tl.constexpr, E: tl.constexpr, S: tl.constexpr,
    TA: tl.constexpr, TM: tl.constexpr, TH: tl.constexpr,
):  # fmt: skip
    """TA and TM are the tiles of attention's projections and of the MLP's. TH is that of a head or a router."""
    if ARCH.post_norm and item >= E.mlp_post_norm:
        post_norm_item(item - E.mlp_post_norm, 2 * layer + 2, W.mlp_post_norm + layer * S.hidden, M, S, TA)
    elif item >= E.down:
        down_item(item - E.down, layer, W, M, S, TM)
    elif item >= E.gate_up:
        gate_up_item(item - E.gate_up, layer, W, M, S, TM)
    elif ARCH.mixture and item >= E.route:
        route_item(item - E.route, layer, M, S)
    elif ARCH.mixture and item >= E.router:
        router_item(item - E.router, layer, W, M, S, TH)
    elif ARCH.post_norm and item >= E.attention_post_norm:
        gains = W.attention_post_norm + layer * S.hidden
        post_norm_item(item - E.attention_post_norm, 2 * layer + 1, gains, M, S, TA)
    elif item >= E.out:
        out_item(item - E.out, layer, W, C if ARCH.late_merge else ..., M, A if ARCH.late_merge else ..., S, TA)
    elif item >= E.mix:
        if ARCH.recurrent:
            recurrent_item(item - E.mix, layer, W, C, M, A, S, TA)
        else:
            attention_item(item - E.mix, layer, W, C, M, A, S, TA)
    else:
        qkv_item(item, layer, W, M, A, S, TA)


@triton.jit
def ending_item(item, y, W, C, M, G: ARCH.whole, F: tl.constexpr, S: tl.constexpr, T: tl.constexpr):
    if ARCH.generating and item >= F.clear:
        clear_item(item - F.clear, G)
    elif ARCH.whole and item >= F.choice:
        choice_item(item - F.choice, y if ARCH.nucleus else ..., C if ARCH.generating else ..., M, G, S)
    elif item >= F.result:
        logits_item(item - F.result, y, C if ARCH.sampled else ..., M, G if ARCH.sampled else ..., S, T)
    else:
        head_item(item, W, M, S, T)


@triton.jit
def run_item(
    ticket, x, y, W, C, M, G: ARCH.whole, A: tl.constexpr, E: tl.constexpr, F: tl.constexpr, S: tl.constexpr,
    TA: tl.constexpr, TM: tl.constexpr, TH: tl.constexpr,
):  # fmt: skip
    """A step's items are numbered in the order of its stages."""
    item = ticket - S.chunks
    if ticket < S.chunks:
        enter(ticket, x, W if ARCH.whole else ..., M, S, TA)
    elif item < S.layers * E.end:
        layer_item(item % E.end, item // E.end, W, C, M, A, E, S, TA, TM, TH)
    elif ARCH.head:
        ending_item(item - S.layers * E.end, y, W, C, M, G if ARCH.whole else ..., F, S, TH)
    else:
        leave(item - S.layers * E.end, y, M, S, TA)


@triton.jit(do_not_specialize=["launch", "first", "last"])
def decode_step(
    x, y, W, C, M, G: ARCH.whole, launch, first, last, A: tl.constexpr, E: tl.constexpr, F: tl.constexpr,
    S: tl.constexpr, TA: tl.constexpr, TM: tl.constexpr, TH: tl.constexpr,
):  # fmt: skip
    if ARCH.overlapped:
        """One stage, with a program for each item. The next stage's programs may start, and ask for their weights."""
        gdc_launch_dependents()
        run_item(first + tl.program_id(0), x, y, W, C, M, G if ARCH.whole else ..., A, E, F, S, TA, TM, TH)
    else:
        """Programs draw numbered items from one counter, and an item waits only for items with lower numbers.

        Those were drawn by programs that are running, so the lowest unfinished item can always go on: there is no
        deadlock, however few programs are resident.
        """
        ticket = first + tl.atomic_add(M.tickets + launch, 1, sem="relaxed")
        while tl.condition(ticket < last, disable_licm=True):  # Hoisting all branches' addresses would spill registers.
            run_item(ticket, x, y, W, C, M, G if ARCH.whole else ..., A, E, F, S, TA, TM, TH)
            ticket = first + tl.atomic_add(M.tickets + launch, 1, sem="relaxed")
