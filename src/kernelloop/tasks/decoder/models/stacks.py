# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors
"""The layer rung and the looped rung. A layer is a stack of one."""

import torch
import torch.nn.functional as F
from torch import nn

from .parts import (
    append,
    attend,
    branch_matrix,
    draw_cache,
    draw_position,
    gains,
    gated_mlp,
    matrix,
    qkv_matrix,
    rms_norm,
    rope_table,
    visible,
)


class Stack(nn.Module):
    """One decode step through Llama-like layers. Appends to each layer's cache in place."""

    repeated_method = "layer"

    def __init__(
        self, layers, hidden, intermediate, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch, dtype
    ):
        super().__init__()
        self.eps = eps
        self.attention_norm = gains(layers, hidden, dtype=dtype)
        self.qkv = qkv_matrix(layers, hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)
        self.qk_gains = gains(layers, 2, head_dim, dtype=dtype) if qk_norm else None
        self.out = branch_matrix(layers, hidden, heads * head_dim, dtype=dtype)
        self.mlp_norm = gains(layers, hidden, dtype=dtype)
        self.gate_up = matrix(layers, 2 * intermediate, hidden, dtype=dtype)
        self.down = branch_matrix(layers, hidden, intermediate, dtype=dtype)
        self.register_buffer("rope", rope_table(context, head_dim, theta, stretch, dtype))

    def forward(self, x, keys, values, position):
        rotation, mask = self.rope[position], visible(position, keys.shape[-2])
        for i in range(len(self.qkv)):
            qk_gains = None if self.qk_gains is None else self.qk_gains[i]
            weights = self.attention_norm[i], self.qkv[i], self.out[i], self.mlp_norm[i], self.gate_up[i], self.down[i]
            x = self.layer(x, keys[i], values[i], position, rotation, mask, qk_gains, *weights)
        return x

    def layer(self, x, keys, values, position, rotation, mask, qk_gains, norm, qkv, out, mlp_norm, gate_up, down):
        q = append(F.linear(rms_norm(x, norm, self.eps), qkv), keys, values, position, rotation, qk_gains, self.eps)
        x = x + F.linear(attend(q, keys, values, mask), out)
        return x + gated_mlp(rms_norm(x, mlp_norm, self.eps), gate_up, down)


def stack_inputs(layers, batch, hidden, kv_heads, head_dim, context, dtype):
    position = draw_position(batch, context)
    keys, values = draw_cache(layers, batch, kv_heads, context, head_dim, newest=position - 1, dtype=dtype)
    return [torch.randn(batch, hidden, dtype=dtype), keys, values, position]


class StackHead(Stack):
    """The stack, the final norm and the LM head. Returns the logits."""

    def __init__(
        self, vocab, layers, hidden, intermediate, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch,
        dtype,
    ):  # fmt: skip
        super().__init__(
            layers, hidden, intermediate, heads, kv_heads, head_dim, context, qk_norm, eps, theta, stretch, dtype
        )
        self.head_norm = gains(hidden, dtype=dtype)
        self.head = matrix(vocab, hidden, dtype=dtype)

    def forward(self, x, keys, values, position):
        return F.linear(rms_norm(super().forward(x, keys, values, position), self.head_norm, self.eps), self.head)


def stack_head_inputs(layers, batch, hidden, kv_heads, head_dim, context, dtype):
    position = draw_position(batch, context)
    keys, values = draw_cache(layers, batch, kv_heads, context, head_dim, newest=position - 1, dtype=dtype)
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
        return x + gated_mlp(rms_norm(x, mlp_norm, self.eps), gate_up, down)


def recurrent_inputs(layers, batch, hidden, heads, head_dim, dtype):
    state = torch.randn(layers, batch, heads, head_dim, head_dim, dtype=dtype)
    return [torch.randn(batch, hidden, dtype=dtype), state]
