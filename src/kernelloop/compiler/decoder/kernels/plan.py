# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""The host's side of the looped kernel: how a step is cut into items, and the memory that they share."""

from itertools import accumulate
from typing import NamedTuple

import torch
import triton

from kernelloop.compiler.specialise import ARCH

from .ending import CLEARED
from .loop import Ending, Stages
from .mlp import EXPERTS
from .stream import LINE
from .tiles import Tile


class Tiles(NamedTuple):
    """The tile of each kind of projection. All are equally wide."""

    attention: Tile
    mlp: Tile
    head: Tile


class Workspace(NamedTuple):
    """The float32 sums of a step, and its int32 counters. All start at 0."""

    stream: torch.Tensor
    stream_lines: torch.Tensor
    qkv: torch.Tensor
    qkv_lines: torch.Tensor
    if not ARCH.late_merge:
        mixed: torch.Tensor
    mixed_lines: torch.Tensor
    gate_up: torch.Tensor
    gate_up_lines: torch.Tensor
    if ARCH.post_norm:
        branch: torch.Tensor  # What attention or the MLP adds to the stream, before its norm.
        branch_lines: torch.Tensor
    if ARCH.mixture:
        router: torch.Tensor
        router_lines: torch.Tensor
        experts: torch.Tensor
        shares: torch.Tensor
        route_lines: torch.Tensor
    if ARCH.head:
        logits: torch.Tensor
        logit_lines: torch.Tensor
    if ARCH.whole:
        best_scores: torch.Tensor  # Of each chunk of the logits.
        best_tokens: torch.Tensor
        choice_line: torch.Tensor
    if ARCH.nucleus:
        top_logits: torch.Tensor
        scores: torch.Tensor
    if not ARCH.recurrent and not ARCH.late_merge:
        arrivals: torch.Tensor
    tickets: torch.Tensor


def memory_sizes(S):
    """The words of each of the sums, and of each of the counters."""
    steps, line = 2 * S.layers + 1, LINE.value
    sums = {"stream": steps * S.hidden, "qkv": S.layers * S.qkv}  # For each sequence.
    if not ARCH.late_merge:
        sums["mixed"] = S.mixed
    counters = {"stream_lines": steps * S.chunks * line, "qkv_lines": S.layers * S.groups * line}
    counters["mixed_lines"] = S.layers * S.mixed_chunks * line
    if ARCH.mixture:
        top_k = S.choices // S.batch
        sums |= {"gate_up": S.layers * top_k * 2 * S.mlp, "router": S.layers * EXPERTS.value}
        sums["shares"], counters["experts"] = S.layers * top_k, S.layers * S.choices
        counters["gate_up_lines"] = S.layers * S.choices * S.mlp_chunks * line
        counters["router_lines"] = counters["route_lines"] = S.layers * line
    else:
        sums["gate_up"] = S.layers * 2 * S.mlp if ARCH.gated else S.layers * S.mlp
        counters["gate_up_lines"] = S.layers * S.mlp_chunks * line
    if ARCH.post_norm:
        sums["branch"], counters["branch_lines"] = steps * S.hidden, steps * line
    if ARCH.head:
        sums["logits"], counters["logit_lines"] = S.vocab, S.vocab_chunks * line
    if ARCH.whole:
        sums["best_scores"], counters["best_tokens"] = S.vocab_chunks, S.batch * S.vocab_chunks
        counters["choice_line"] = line
    if ARCH.nucleus:
        sums |= {"top_logits": S.vocab_chunks, "scores": S.vocab}
    if not ARCH.recurrent and not ARCH.late_merge:
        counters["arrivals"] = S.layers * S.batch * S.groups
    counters["tickets"] = (S.layers + 1) * len(Stages._fields)  # One for each launch, however the step is cut.
    return {name: S.batch * words for name, words in sums.items()}, counters


def zeroed_memory(S, device):
    """One block of zeros, and its parts. Each starts a cache line."""
    sums, counters = memory_sizes(S)
    sizes = [triton.cdiv(words, LINE.value) * LINE.value for words in (sums | counters).values()]
    if ARCH.generating:
        sizes[-1] += -sum(sizes) % CLEARED.value
    block = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
    parts = dict(zip(sums | counters, block.split(sizes), strict=True))
    return block, Workspace(**parts | {name: parts[name].view(torch.float32) for name in sums})


def layer_stages(mix_items, S, T):
    """The items of each stage of a layer, added up."""
    items = [triton.cdiv(S.qkv, T.attention.rows) * S.chunks, mix_items]
    items.append(triton.cdiv(S.hidden, T.attention.rows) * S.mixed_chunks)
    if ARCH.post_norm:
        items.append(S.chunks)
    up, down = triton.cdiv(S.mlp, T.mlp.rows) * S.chunks, triton.cdiv(S.hidden, T.mlp.rows) * S.mlp_chunks
    if ARCH.mixture:
        items += [triton.cdiv(EXPERTS.value, T.head.rows) * S.chunks, S.batch, S.choices * 2 * up, S.choices * down]
    else:
        items += [2 * up if ARCH.gated else up, down]
    if ARCH.post_norm:
        items.append(S.chunks)
    return Stages(*accumulate(items, initial=0))


def ending_stages(S, T):
    """The same for the stages after the last layer."""
    items = [triton.cdiv(S.vocab, T.head.rows) * S.chunks, S.vocab_chunks] if ARCH.head else [S.chunks]
    if ARCH.whole:
        items.append(S.batch)
    if ARCH.generating:
        items.append(len(zeroed_memory(S, "meta")[0]) // CLEARED.value)
    return Ending(*accumulate(items, initial=0))


def cuts(launch_per, E, F, S):
    """The first item of each launch, and the end of the last."""
    layers = [S.chunks + layer * E.end for layer in range(S.layers + 1)]
    if launch_per == "stage":
        starts = [first + start for first in layers[:-1] for start in E[:-1]]
        return [0, *starts, *(layers[-1] + start for start in F)]
    return [0, *layers[1:-1], layers[-1] + F.end] if launch_per == "layer" else [0, layers[-1] + F.end]
