# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""Answers to the layer rung and the looped rung, and the module that generates text: one persistent kernel."""

import math
from itertools import pairwise

import torch
import triton
from torch import nn

from kernelloop.compiler.specialise import ARCH

from .attention import heads_for, new_partials
from .ending import STOPS
from .loop import Cache, Choice, Sizes, Weights, decode_step
from .mlp import EXPERTS, TOP_K
from .plan import Tiles, cuts, ending_stages, layer_stages, zeroed_memory
from .quantised import quantised_slots
from .tiles import Tile, slot


class Looped(nn.Module):
    """The weights of a stack of layers, and the launch of the kernel that loops over them."""

    launch_per = "stage" if ARCH.overlapped else "step"  # A step, a layer or a stage: the kernel is the same.
    attention_rows = ARCH.schedule.attention_rows
    mlp_rows = ARCH.schedule.mlp_rows
    head_rows = ARCH.schedule.head_rows
    columns = ARCH.schedule.columns
    most_splits = ARCH.schedule.most_splits
    warps = ARCH.schedule.warps
    programs_per_sm = ARCH.schedule.programs_per_sm

    def __init__(self, layers, hidden, intermediate, qkv, mixed, eps, dtype):
        super().__init__()
        self.layers, self.eps, self.widths = layers, eps, (hidden, qkv, mixed, intermediate)
        gate_up = 2 * intermediate if ARCH.gated else intermediate
        mlps = (layers, EXPERTS.value) if ARCH.mixture else (layers,)
        if ARCH.pre_norm:
            self.attention_norm = slot(layers, hidden, dtype=dtype)
            self.mlp_norm = slot(layers, hidden, dtype=dtype)
        if ARCH.post_norm:
            self.attention_post_norm = slot(layers, hidden, dtype=dtype)
            self.mlp_post_norm = slot(layers, hidden, dtype=dtype)
        if ARCH.bits:
            self.qkv, self.qkv_scale = quantised_slots(layers, qkv, hidden, dtype=dtype)
            self.out, self.out_scale = quantised_slots(layers, hidden, mixed, dtype=dtype)
            self.gate_up, self.gate_up_scale = quantised_slots(*mlps, gate_up, hidden, dtype=dtype)
            self.down, self.down_scale = quantised_slots(*mlps, hidden, intermediate, dtype=dtype)
        else:
            self.qkv = slot(layers, qkv, hidden, dtype=dtype)
            self.out = slot(layers, hidden, mixed, dtype=dtype)
            self.gate_up = slot(*mlps, gate_up, hidden, dtype=dtype)
            self.down = slot(*mlps, hidden, intermediate, dtype=dtype)
        if ARCH.mixture:
            self.router = slot(*mlps, hidden, dtype=dtype)
        if ARCH.qkv_bias:
            self.qkv_bias = slot(layers, qkv, dtype=dtype)
        if ARCH.out_bias:
            self.out_bias = slot(layers, hidden, dtype=dtype)
        if ARCH.mlp_bias:
            self.gate_up_bias = slot(layers, gate_up, dtype=dtype)
            self.down_bias = slot(layers, hidden, dtype=dtype)

    def plan(self, batch, groups, dim, mix_items):
        """The stages, sizes and tiles of a step. No tile may straddle two heads."""
        tile = Tile(batch, 1 if batch == 1 else 16, math.gcd(self.attention_rows, dim), self.columns)
        mlp_tile = Tile(1, 1, self.mlp_rows, self.columns) if ARCH.mixture else tile._replace(rows=self.mlp_rows)
        T = Tiles(tile, mlp_tile, tile._replace(rows=self.head_rows))
        hidden, _, mixed, mlp = self.widths
        sizes = [*self.widths, *(triton.cdiv(width, self.columns) for width in (hidden, mixed, mlp))]
        if ARCH.mixture:
            sizes.append(batch * TOP_K.value)
        if ARCH.head:
            sizes += [len(self.head), triton.cdiv(len(self.head), self.columns)]
        S = Sizes(batch, self.layers, self.eps, groups, *sizes)
        return layer_stages(mix_items, S, T), ending_stages(S, T), S, T

    def run(self, x, y, cache, M, choice: ARCH.whole, A, E, F, S, T):
        W = Weights(*(getattr(self, name) for name in Weights._fields))
        tensors = (x, y, W, cache, M, choice if ARCH.whole else ...)
        if ARCH.generating and not x.is_cuda:
            resident = self.programs_per_sm
        else:
            resident = self.programs_per_sm * torch.cuda.get_device_properties(x.device).multi_processor_count
        registers = min(65_536 // (self.programs_per_sm * self.warps * 32) // 8 * 8, 255)
        options = {"num_warps": self.warps, "num_stages": 1, "maxnreg": registers}
        for launch, (first, last) in enumerate(pairwise(cuts(self.launch_per, E, F, S))):
            if ARCH.overlapped:
                options["launch_pdl"] = launch > 0  # The first waits for the whole of the step before.
            grid = (last - first if ARCH.overlapped else min(resident, last - first, E.end // 2),)
            decode_step[grid](*tensors, launch, first, last, A, E, F, S, *T, **options)


class Stack(Looped):
    """One decode step."""

    def __init__(
        self, vocab: ARCH.head, layers, hidden, intermediate, heads, kv_heads, head_dim, context, qk_norm, eps, theta,
        stretch, dtype,
    ):  # fmt: skip
        super().__init__(layers, hidden, intermediate, (heads + 2 * kv_heads) * head_dim, heads * head_dim, eps, dtype)
        self.heads = heads_for(kv_heads, context, head_dim, heads // kv_heads, self.most_splits)
        if ARCH.wide_norms:
            self.qk_gains = slot(layers, (heads + kv_heads) * head_dim, dtype=dtype)
        elif ARCH.qk_norm:
            self.qk_gains = slot(layers, 2, head_dim, dtype=dtype)
        self.rope = slot(context, 2, self.heads.rotary // 2, dtype=dtype)
        if ARCH.local_theta:
            self.local_rope = slot(context, 2, self.heads.rotary // 2, dtype=dtype)
        if ARCH.head:
            self.head_norm = slot(hidden, dtype=dtype)
            self.head = slot(vocab, hidden, dtype=dtype)
        if ARCH.whole and not ARCH.tied:
            self.embedding = slot(vocab, hidden, dtype=dtype)

    if ARCH.generating:

        def start(self, keys, values, position, stops, seed, temperature, top_p):
            """Takes the prompts' cache. From here on, each call is one launch, and reads nothing back."""
            A, batch, device = self.heads, len(position), position.device
            self.cache = Cache(keys, values, position, new_partials(position, A))
            self.step = self.plan(batch, A.kv_heads, A.dim, batch * A.kv_heads * A.splits)
            self.memories = [zeroed_memory(self.step[2], device) for _ in range(2)]
            self.logits = torch.empty(batch, len(self.head), dtype=torch.float32, device=device)
            padded = torch.tensor([*stops, *[len(self.head)] * (STOPS.value - len(stops))], device=device)
            self.settings = {"stops": padded, "stopped": torch.zeros(batch, dtype=torch.int32, device=device)}
            if ARCH.sampled:
                self.settings |= {"seed": torch.tensor([seed], device=device), "temperature": float(temperature)}
            if ARCH.nucleus:
                self.settings["top_p"] = float(top_p)

        def forward(self, token, chosen):
            """Writes to `chosen` the token that follows each sequence's `token`."""
            (_, M), (spare, _) = self.memories
            choice = Choice(chosen=chosen, spare=spare, **self.settings)
            self.run(token, self.logits, self.cache, M, choice, self.heads, *self.step)
            self.memories.reverse()
    else:

        def forward(self, x, keys, values, position):
            A, batch = self.heads, len(x)
            E, F, S, T = self.plan(batch, A.kv_heads, A.dim, batch * A.kv_heads * A.splits)
            cache, (_, M) = Cache(keys, values, position, new_partials(x, A)), zeroed_memory(S, x.device)
            y = keys.new_empty(batch, S.vocab if ARCH.head else S.hidden)
            if ARCH.whole:
                chosen = torch.empty_like(x)
                self.run(x, y, cache, M, Choice(chosen), A, E, F, S, T)
                return y, chosen
            else:
                self.run(x, y, cache, M, A, E, F, S, T)
                return y


class Recurrent(Looped):
    """One decode step through layers of linear attention."""

    def __init__(self, layers, hidden, intermediate, heads, head_dim, eps, dtype):
        super().__init__(layers, hidden, intermediate, 3 * heads * head_dim, heads * head_dim, eps, dtype)
        self.decay = slot(layers, heads, dtype=dtype)

    def forward(self, x, state):
        _, batch, heads, dim, _ = state.shape
        E, F, S, T = self.plan(batch, heads, dim, batch * heads * dim // 32)
        y = torch.empty_like(x)
        self.run(x, y, state, zeroed_memory(S, x.device)[1], dim, E, F, S, T)
        return y
