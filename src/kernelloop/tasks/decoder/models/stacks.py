# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""The layer rung and the looped rung. A layer is a stack of one."""

from collections import namedtuple

import torch
import torch.nn.functional as F
from torch import nn

from kernelloop.compiler.specialise import ARCH

from .parts import (
    SLOWDOWN,
    append,
    attend,
    biases,
    branch_matrix,
    dequantise,
    draw_cache,
    draw_position,
    gains,
    lm_head,
    matrix,
    mix_experts,
    mlp,
    qkv_matrix,
    quantised,
    rms_norm,
    rope_table,
    route,
    scaled_gains,
    visible,
    within_window,
)

EXPERTS = ARCH.experts
TOP_K = ARCH.top_k
TOPICS = 4
Layer = namedtuple("Layer", ARCH.layer_weights)


def router_matrix(layers, hidden, dtype):
    """Each of the first TOPICS channels favours TOP_K experts, so that rounding never decides which are chosen."""
    router = matrix(layers, EXPERTS, hidden, dtype=dtype, gain=0.5)
    router[:, :, :TOPICS] = (torch.rand(layers, EXPERTS, TOPICS).argsort(1) < TOP_K) * 12 * hidden**-0.5
    return router


def draw_stream(rows, hidden, dtype):
    """Each row has one of the routers' topics."""
    x = torch.randn(rows, hidden, dtype=dtype)
    x[torch.arange(rows), torch.randint(TOPICS, (rows,))] = hidden**0.5
    return x


class Stack(nn.Module):
    if ARCH.whole:
        """One whole decode step, from tokens to the logits and the likeliest next tokens. Appends to the cache."""
    elif ARCH.head:
        """One decode step through the layers and the LM head, to the logits. Appends to each layer's cache in place."""
    else:
        """One decode step through the layers. Appends to each layer's cache in place."""

    repeated_method = "layer"

    def __init__(
        self, vocab: ARCH.head, layers, hidden, intermediate, heads, kv_heads, head_dim, context, qk_norm, eps, theta,
        stretch, dtype,
    ):  # fmt: skip
        super().__init__()
        self.eps = eps
        if ARCH.pre_norm:
            self.attention_norm = gains(layers, hidden, dtype=dtype)
        self.qkv = qkv_matrix(layers, hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
        if ARCH.qkv_bias:
            self.qkv_bias = biases(layers, (heads + 2 * kv_heads) * head_dim, dtype=dtype)
        if ARCH.wide_norms:
            self.qk_gains = gains(layers, (heads + kv_heads) * head_dim, dtype=dtype)
        else:
            self.qk_gains = gains(layers, 2, head_dim, dtype=dtype) if qk_norm else None
        self.out = branch_matrix(layers, hidden, heads * head_dim, dtype=dtype)
        if ARCH.out_bias:
            self.out_bias = biases(layers, hidden, dtype=dtype)
        if ARCH.pre_norm:
            self.mlp_norm = gains(layers, hidden, dtype=dtype)
        if ARCH.mixture:
            self.router = router_matrix(layers, hidden, dtype)
            self.gate_up = matrix(layers, EXPERTS, 2 * intermediate, hidden, dtype=dtype)
            self.down = branch_matrix(layers, EXPERTS, hidden, intermediate, dtype=dtype)
        else:
            self.gate_up = matrix(layers, 2 * intermediate if ARCH.gated else intermediate, hidden, dtype=dtype)
            self.down = branch_matrix(layers, hidden, intermediate, dtype=dtype)
        if ARCH.mlp_bias:
            self.gate_up_bias = biases(*self.gate_up.shape[:2], dtype=dtype)
            self.down_bias = biases(layers, hidden, dtype=dtype)
        if ARCH.post_norm:
            self.attention_post_norm = scaled_gains(layers, hidden, size=(layers + 3) ** -0.5, dtype=dtype)
            self.mlp_post_norm = scaled_gains(layers, hidden, size=(layers + 3) ** -0.5, dtype=dtype)
        if ARCH.bits:
            self.qkv, self.qkv_scale = quantised(self.qkv)
            self.out, self.out_scale = quantised(self.out)
            self.gate_up, self.gate_up_scale = quantised(self.gate_up)
            self.down, self.down_scale = quantised(self.down)
        rope = rope_table(context, head_dim, theta, stretch, SLOWDOWN if ARCH.slowdown else ..., dtype)
        self.register_buffer("rope", rope)
        if ARCH.local_theta:
            rope = rope_table(context, head_dim, ARCH.local_theta, None, 1.0 if ARCH.slowdown else ..., dtype)
            self.register_buffer("local_rope", rope)
        if ARCH.whole:
            # The head is made of the embedding's rows. So each token favours one successor, whatever the rounding.
            scale = ARCH.embedding_scale if ARCH.embedding_scale else 1.0
            embedding = draw_stream(vocab, hidden, dtype) if ARCH.mixture else torch.randn(vocab, hidden, dtype=dtype)
            self.head_norm = scaled_gains(hidden, size=scale * hidden**-0.5, dtype=dtype)
            if ARCH.tied:
                self.head = nn.Parameter(embedding / scale, requires_grad=False)
            else:
                self.embedding = nn.Parameter(embedding / scale, requires_grad=False)
                self.head = nn.Parameter(self.embedding[torch.randperm(vocab)], requires_grad=False)
        elif ARCH.head:
            self.head_norm = gains(hidden, dtype=dtype)
            self.head = matrix(vocab, hidden, dtype=dtype)

    def forward(self, x, keys, values, position):
        if ARCH.whole:
            x = self.head[x] if ARCH.tied else self.embedding[x]
            if ARCH.embedding_scale:
                x = x * ARCH.embedding_scale
        if ARCH.some_slide:
            full = self.rope[position], visible(position, keys.shape[-2])
            local = self.local_rope[position] if ARCH.local_theta else full[0], within_window(position, keys.shape[-2])
        elif ARCH.window:
            rotation, mask = self.rope[position], within_window(position, keys.shape[-2])
        else:
            rotation, mask = self.rope[position], visible(position, keys.shape[-2])
        for layer in range(len(keys)):
            if ARCH.some_slide:
                slides = ARCH.slides
                rotation, mask = local if slides else full
            weights = Layer(*(getattr(self, name)[layer] for name in Layer._fields))
            x = self.layer(x, keys[layer], values[layer], position, rotation, mask, weights)
        if ARCH.head:
            logits = lm_head(rms_norm(x, self.head_norm, self.eps), self.head)
            if ARCH.whole:
                return logits, logits.argmax(-1)
            else:
                return logits
        else:
            return x

    def layer(self, x, keys, values, position, rotation, mask, w):
        if ARCH.bits:
            w = w._replace(qkv=dequantise(w.qkv, w.qkv_scale), out=dequantise(w.out, w.out_scale))
        branch = rms_norm(x, w.attention_norm, self.eps) if ARCH.pre_norm else x
        qkv = F.linear(branch, w.qkv, w.qkv_bias if ARCH.qkv_bias else ...)
        q = append(qkv, keys, values, position, rotation, w.qk_gains if ARCH.qk_norm else None, self.eps)
        branch = F.linear(attend(q, keys, values, mask), w.out, w.out_bias if ARCH.out_bias else ...)
        if ARCH.post_norm:
            branch = rms_norm(branch, w.attention_post_norm, self.eps)
        x = x + branch * ARCH.branch_scale if ARCH.branch_scale else x + branch
        branch = rms_norm(x, w.mlp_norm, self.eps) if ARCH.pre_norm else x
        if ARCH.mixture:
            shares, chosen = route(F.linear(branch, w.router), TOP_K)
            gate_up = dequantise(w.gate_up[chosen], w.gate_up_scale[chosen]) if ARCH.bits else w.gate_up[chosen]
            down = dequantise(w.down[chosen], w.down_scale[chosen]) if ARCH.bits else w.down[chosen]
            branch = mix_experts(branch, shares, gate_up, down)
        else:
            if ARCH.bits:
                w = w._replace(gate_up=dequantise(w.gate_up, w.gate_up_scale), down=dequantise(w.down, w.down_scale))
            if ARCH.mlp_bias:
                branch = mlp(branch, w.gate_up, w.down, w.gate_up_bias, w.down_bias)
            else:
                branch = mlp(branch, w.gate_up, w.down)
        if ARCH.post_norm:
            branch = rms_norm(branch, w.mlp_post_norm, self.eps)
        return x + branch * ARCH.branch_scale if ARCH.branch_scale else x + branch


def stack_inputs(layers, batch, vocab: ARCH.whole, hidden, kv_heads, head_dim, context, dtype):
    position = draw_position(batch, context)
    keys, values = draw_cache(layers, batch, kv_heads, context, head_dim, newest=position - 1, dtype=dtype)
    if ARCH.whole:
        return [torch.randint(vocab, (batch,)), keys, values, position]
    elif ARCH.mixture:
        return [draw_stream(batch, hidden, dtype), keys, values, position]
    else:
        return [torch.randn(batch, hidden, dtype=dtype), keys, values, position]


class Recurrent(nn.Module):
    """One decode step through layers of linear attention. Updates each head's decaying state in place."""

    repeated_method = "layer"

    def __init__(self, layers, hidden, intermediate, heads, head_dim, eps, dtype):
        super().__init__()
        self.eps = eps
        self.attention_norm = gains(layers, hidden, dtype=dtype)
        self.qkv = matrix(layers, heads * 3 * head_dim, hidden, dtype=dtype)
        self.decay = nn.Parameter(torch.rand(layers, heads, dtype=dtype) / 2 + 0.5, requires_grad=False)
        self.out = branch_matrix(layers, hidden, heads * head_dim, dtype=dtype)
        self.mlp_norm = gains(layers, hidden, dtype=dtype)
        self.gate_up = matrix(layers, 2 * intermediate, hidden, dtype=dtype)
        self.down = branch_matrix(layers, hidden, intermediate, dtype=dtype)

    def forward(self, x, state):
        for i in range(len(state)):
            weights = self.attention_norm[i], self.qkv[i], self.out[i], self.mlp_norm[i], self.gate_up[i], self.down[i]
            x = self.layer(x, state[i], self.decay[i], *weights)
        return x

    def layer(self, x, state, decay, norm, qkv, out, mlp_norm, gate_up, down):
        batch, heads, head_dim, _ = state.shape
        projected = F.silu(F.linear(rms_norm(x, norm, self.eps), qkv))
        q, k, v = projected.view(batch, heads, 3, head_dim).chunk(3, -2)
        state.copy_(decay[:, None, None] * state + k.mT * v)
        x = x + F.linear((q @ state).flatten(1) * head_dim**-0.5, out)
        return x + mlp(rms_norm(x, mlp_norm, self.eps), gate_up, down)


def recurrent_inputs(layers, batch, hidden, heads, head_dim, dtype):
    state = torch.randn(layers, batch, heads, head_dim, head_dim, dtype=dtype)
    return [torch.randn(batch, hidden, dtype=dtype), state]
