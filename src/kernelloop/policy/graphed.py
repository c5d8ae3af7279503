"""Sampling from a small Llama. On a GPU, each token of a batch is one replay of a CUDA graph.

`transformers` spends about 10 ms of Python on a step, however small the model, and copies the whole KV cache in each.
Here each row has a stretch of the cache to itself, with no padding, and a row that has ended reads none of it.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kernelloop.core.errors import first_line
from kernelloop.core.progress import say

MAX_PARAMETERS = 1 << 27
"""The weights are copied, and in a larger model Python's share of a step is small."""
STEPS_BETWEEN_LOOKS = 32

Ended = Callable[[int, list[int]], None]


def suits(model: Any) -> bool:
    """Whether `Batch` and `CpuBatch` compute what this model does."""
    config = model.config
    if type(model).__name__ != "LlamaForCausalLM" or model.num_parameters() > MAX_PARAMETERS:
        return False
    plain = config.hidden_act == "silu" and not (config.attention_bias or config.mlp_bias)
    adapted = any(type(module).__module__.startswith("peft") for module in model.modules())
    if adapted or hasattr(config, "quantization_config"):
        return False
    return plain and model.model.rotary_emb.rope_type == "default" and config.head_dim.bit_count() == 1


def sample(
    model: Any,
    prompts: Sequence[list[int]],
    rooms: Sequence[int],
    ends: Collection[int],
    temperature: float,
    random: torch.Generator | None = None,
    ended: Ended | None = None,
) -> list[list[int]] | None:
    """Each row's new tokens, computed in bfloat16. None if this cannot be done, and `transformers` must."""
    if model.device.type != "cuda" or not suits(model):
        return None
    try:
        # A capture in inference mode would leave the default generator with tensors that no later one may change.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(model.device):
            return Batch(model, prompts, rooms, ends, temperature, torch.bfloat16).replies(random, ended)
    except Exception as error:  # Triton needs a C compiler, and the cache may not fit.
        say(f"warning: sampling slowly, with no CUDA graph ({type(error).__name__}: {first_line(error)})")
        return None


class _Layer(NamedTuple):
    """A layer's weights, with the matrices that read one input joined, and its cache by head and slot."""

    first_norm: Tensor
    qkv: Tensor
    out: Tensor
    second_norm: Tensor
    gate_up: Tensor
    down: Tensor
    keys: Tensor
    values: Tensor


class _Rows:
    """The model's weights, and a cache that holds all but the last token of each prompt."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], rooms: Sequence[int], dtype: torch.dtype) -> None:
        config, device = model.config, model.device
        self._config = config
        lengths = [len(prompt) + room for prompt, room in zip(prompts, rooms, strict=True)]
        *starts, slots = accumulate(lengths, initial=0)

        def joined(*modules: Any) -> Tensor:
            return torch.cat([module.weight for module in modules]).to(dtype)

        def layer(block: Any) -> _Layer:
            attention, mlp = block.self_attn, block.mlp
            cache = torch.empty(2, config.num_key_value_heads, slots, config.head_dim, dtype=dtype, device=device)
            return _Layer(
                joined(block.input_layernorm),
                joined(attention.q_proj, attention.k_proj, attention.v_proj),
                joined(attention.o_proj),
                joined(block.post_attention_layernorm),
                joined(mlp.gate_proj, mlp.up_proj),
                joined(mlp.down_proj),
                *cache,
            )

        self._layers = [*map(layer, model.model.layers)]
        self._embedding, self._norm, self._head = map(
            joined, (model.model.embed_tokens, model.model.norm, model.lm_head)
        )
        places = torch.arange(max(lengths), device=device)[None]
        self._cos, self._sin = (part[0].contiguous() for part in model.model.rotary_emb(places.float(), places))

        self._starts = torch.tensor(starts, device=device)
        self._tokens = torch.tensor([prompt[-1] for prompt in prompts], device=device)
        self._positions = torch.tensor([len(prompt) - 1 for prompt in prompts], device=device)

        alike: dict[tuple[int, ...], list[int]] = {}
        for prompt, start in zip(prompts, starts, strict=True):
            alike.setdefault(tuple(prompt[:-1]), []).append(start)
        for known, its_starts in alike.items():
            if known:
                self._prefill(torch.tensor(known, device=device), torch.tensor(its_starts, device=device))

    def _logits(self, attend: Callable[[_Layer, Tensor], Tensor]) -> Tensor:
        return functional.linear(self._normed(self._forward(self._tokens, attend), self._norm), self._head).float()

    def _forward(self, tokens: Tensor, attend: Callable[[_Layer, Tensor], Tensor]) -> Tensor:
        x = self._embedding[tokens]
        for layer in self._layers:
            x = x.addmm(attend(layer, functional.linear(self._normed(x, layer.first_norm), layer.qkv)), layer.out.T)
            gate, up = functional.linear(self._normed(x, layer.second_norm), layer.gate_up).chunk(2, -1)
            x = x.addmm(functional.silu(gate) * up, layer.down.T)
        return x

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self._config.rms_norm_eps)

    def _prefill(self, tokens: Tensor, starts: Tensor) -> None:
        """Cache these tokens for each row that starts with them."""
        count, heads, shared = len(tokens), self._config.num_attention_heads, self._config.num_key_value_heads
        slots = starts[:, None] + torch.arange(count, device=starts.device)

        def attend(layer: _Layer, qkv: Tensor) -> Tensor:
            turned, v = qkv.view(count, heads + 2 * shared, -1).transpose(0, 1).split([heads + shared, shared])
            turned = _rotated(turned, self._cos[:count], self._sin[:count])
            q, k = turned.to(v.dtype).contiguous().split([heads, shared])
            layer.keys[:, slots], layer.values[:, slots] = k[:, None], v[:, None]
            mixed = functional.scaled_dot_product_attention(
                q[None], k[None], v[None].contiguous(), is_causal=True, enable_gqa=heads != shared
            )
            return mixed[0].transpose(0, 1).reshape(count, -1)

        self._forward(tokens, attend)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class CpuBatch(_Rows):
    """Gives `decoding` the logits of the rows that go on. It does no work for the others."""

    def logits(self) -> Tensor:
        heads, shared = self._config.num_attention_heads, self._config.num_key_value_heads
        cos, sin = self._cos[self._positions, None], self._sin[self._positions, None]
        slots = self._starts + self._positions
        stretches = [*map(slice, self._starts.tolist(), (slots + 1).tolist())]

        def attend(layer: _Layer, qkv: Tensor) -> Tensor:
            turned, v = qkv.view(len(qkv), heads + 2 * shared, -1).split([heads + shared, shared], 1)
            q, k = _rotated(turned, cos, sin).split([heads, shared], 1)
            layer.keys[:, slots], layer.values[:, slots] = k.transpose(0, 1), v.transpose(0, 1)
            queries = (q * q.shape[-1] ** -0.5).unflatten(1, (shared, -1))
            mixed = [  # For one query, two products are faster than PyTorch's fused attention.
                query.bmm(layer.keys[:, own].mT).softmax(-1).bmm(layer.values[:, own])
                for query, own in zip(queries, stretches, strict=True)
            ]
            return torch.stack(mixed).flatten(1)

        return self._logits(attend)

    def advance(self, tokens: Tensor, going: list[int]) -> None:
        self._tokens, self._starts, self._positions = tokens[going], self._starts[going], self._positions[going] + 1


class Batch(_Rows):
    """Rows that are sampled together. A step changes its tensors in place, so that it can be replayed."""

    def __init__(
        self,
        model: Any,
        prompts: Sequence[list[int]],
        rooms: Sequence[int],
        ends: Collection[int],
        temperature: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(model, prompts, rooms, dtype)
        self._temperature, self._steps, device = temperature, max(rooms), model.device
        self._firsts, self._limits = self._positions.tolist(), self._positions + torch.tensor(rooms, device=device)
        self._live = torch.ones_like(self._tokens)
        self._goes_on = torch.tensor([int(token not in ends) for token in range(len(self._head))], device=device)
        self._noise = torch.ones(len(prompts), len(self._head), device=device)

    def replies(self, random: torch.Generator | None = None, ended: Ended | None = None) -> list[list[int]]:
        """Sample every row to its end. `ended` hears of each soon after."""
        found: dict[int, list[int]] = {}
        drawn, step = self._tokens.new_empty(len(self._tokens), self._steps), self._first_step
        for index in range(self._steps):
            if self._temperature > 0:
                self._noise.exponential_(generator=random)
            step = step() or step
            drawn[:, index] = self._tokens
            if (index + 1) % STEPS_BETWEEN_LOOKS == 0 or index + 1 == self._steps:
                for row, (live, position) in enumerate(zip(self._live.tolist(), self._positions.tolist(), strict=True)):
                    if not live and row not in found:
                        found[row] = drawn[row, : position - self._firsts[row]].tolist()
                        if ended:
                            ended(row, found[row])
                if len(found) == len(drawn):
                    break
        return [found[row] for row in range(len(drawn))]

    def _first_step(self) -> Any:
        """Make a step, which compiles the kernel, and return what makes the others."""
        if not self._tokens.is_cuda:
            self._step()
            return self._step
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._step()
        return graph.replay

    def _step(self) -> None:
        logits = self._logits(self._attend_to_cache)
        if self._temperature > 0:  # The Gumbel-max trick.
            logits = logits - self._temperature * self._noise.log()
        self._tokens.copy_(logits.argmax(-1))
        self._positions.add_(self._live)
        self._live.mul_(self._goes_on[self._tokens] * (self._positions < self._limits))

    def _attend_to_cache(self, layer: _Layer, qkv: Tensor) -> Tensor:
        heads, (shared, slots, width) = self._config.num_attention_heads, layer.keys.shape
        mixed = qkv.new_empty(len(qkv), heads * width)
        rows = (self._starts, self._positions, self._live)
        attend_kernel[len(qkv), heads](
            qkv, layer.keys, layer.values, self._cos, self._sin, *rows, mixed, slots, heads, shared, width, 128
        )
        return mixed


@triton.jit(do_not_specialize=["slots"])
def attend_kernel(
    qkv_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    live_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one head of one row: rotate the new query and key, cache the key and the value, and attend."""
    row, head = tl.program_id(0), tl.program_id(1)
    shared, col = head // (HEADS // SHARED), tl.arange(0, WIDTH)
    position = tl.load(positions_ptr + row)
    cos = tl.load(cos_ptr + position * WIDTH + col)
    sin = tl.load(sin_ptr + position * WIDTH + col) * tl.where(col < WIDTH // 2, -1.0, 1.0)
    partner = (col + WIDTH // 2) % WIDTH
    q_ptr = qkv_ptr + (row * (HEADS + 2 * SHARED) + head) * WIDTH
    k_ptr = qkv_ptr + (row * (HEADS + 2 * SHARED) + HEADS + shared) * WIDTH
    q = (tl.load(q_ptr + col) * cos + tl.load(q_ptr + partner) * sin) * WIDTH**-0.5
    k = (tl.load(k_ptr + col) * cos + tl.load(k_ptr + partner) * sin).to(keys_ptr.dtype.element_ty)
    v = tl.load(k_ptr + SHARED * WIDTH + col)
    start = (shared.to(tl.int64) * slots + tl.load(starts_ptr + row)) * WIDTH
    if head % (HEADS // SHARED) == 0:
        tl.store(keys_ptr + start + position * WIDTH + col, k)
        tl.store(values_ptr + start + position * WIDTH + col, v)

    peak, total, mixed = tl.sum(q * k), tl.full((), 1.0, tl.float32), v.to(tl.float32)
    earlier = (position * tl.load(live_ptr + row)).to(tl.int32)
    for first in range(0, earlier, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        place, inside = start + slot[:, None] * WIDTH + col[None, :], slot[:, None] < earlier
        keys = tl.load(keys_ptr + place, mask=inside, other=0.0)
        values = tl.load(values_ptr + place, mask=inside, other=0.0)
        scores = tl.where(slot < earlier, tl.sum(keys * q[None, :], 1), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        total = total * fade + tl.sum(weights)
        mixed = mixed * fade + tl.sum(weights[:, None] * values, 0)
        peak = higher
    tl.store(out_ptr + (row * HEADS + head) * WIDTH + col, mixed / total)
