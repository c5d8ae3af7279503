# ruff: noqa: ANN001, ANN002, ANN201
# mypy: ignore-errors
"""What the references share."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def matrix(*shape, dtype, gain=1):
    """Makes a vector `gain` times as large."""
    return nn.Parameter(torch.randn(shape, dtype=dtype).mul_(gain * shape[-1] ** -0.5), requires_grad=False)


def branch_matrix(layers, *shape, dtype):
    """Adds to the residual stream: enough that every layer matters, and so little that rounding is not amplified."""
    return matrix(layers, *shape, dtype=dtype, gain=min(2 * layers**-0.5, 1))


def gains(*shape, dtype):
    return nn.Parameter(torch.randn(shape, dtype=dtype).mul_(0.1).add_(1), requires_grad=False)


def qkv_matrix(*layers, hidden, heads, kv_heads, head_dim, dtype):
    """For each KV head in turn: the rows of its query heads, of its key, and of its value."""
    weight = matrix(*layers, (heads + 2 * kv_heads) * head_dim, hidden, dtype=dtype)
    groups = weight.view(-1, heads // kv_heads + 2, head_dim, hidden)
    groups[:, -2] = groups[:, 0]  # One head of each group starts out attending to the new token, so that it matters.
    return weight


def rope_table(context, head_dim, theta, stretch, dtype):
    """[context, 2, head_dim / 2]: cosines, then sines. `stretch` is Llama 3's scaling of the slow frequencies."""
    frequency = theta ** (torch.arange(0, head_dim, 2) / -head_dim)
    if stretch:
        factor, low, high, trained = stretch
        kept = ((trained * frequency / math.tau - low) / (high - low)).clamp(0, 1)
        frequency = frequency * (kept + (1 - kept) / factor)
    angle = torch.arange(context)[:, None] * frequency
    return torch.stack([angle.cos(), angle.sin()], 1).to(dtype)


def draw_position(batch, context):
    """Each sequence has its own, near the end of the cache."""
    return torch.randint(context - max(context // 16, 4), context, (batch,))


def draw_cache(*shape, newest, dtype):
    """Keys and values, [..., batch, kv_heads, context, head_dim]. The newest key stands out, so that it matters."""
    keys, values = torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype)
    keys[..., torch.arange(len(newest)), :, newest, :] *= 8
    return keys, values


def draw_router_logits(batch, experts, dtype):
    """Evenly spaced and shuffled, so that rounding never decides which experts are chosen."""
    return ((torch.rand(batch, experts).argsort(-1) - experts / 2 + 0.25) * (8 / experts)).to(dtype)


def rms_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def rotate(x, rotation):
    """`x` is [batch, kv_heads, heads of a group, head_dim], and `rotation` holds each sequence's row of the table."""
    cos, sin = rotation[:, None, None].unbind(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def append(qkv, keys, values, position, rotation, qk_gains, eps):
    """Write the new token's key and value into the cache, and return its queries."""
    batch, kv_heads, _, head_dim = keys.shape
    qkv = qkv.view(batch, kv_heads, -1, head_dim)
    q, k = qkv[:, :, :-2], qkv[:, :, -2:-1]
    if qk_gains is not None:
        q, k = rms_norm(q, qk_gains[0], eps), rms_norm(k, qk_gains[1], eps)
    sequence = torch.arange(batch, device=keys.device)
    keys[sequence, :, position] = rotate(k, rotation)[:, :, 0]
    values[sequence, :, position] = qkv[:, :, -1]
    return rotate(q, rotation)


def visible(position, context):
    """Each sequence sees its cache up to and including its position."""
    return torch.arange(context, device=position.device) <= position[:, None, None, None]


def attend(q, keys, values, mask):
    """The query heads that share a KV head take the place of a sequence of queries."""
    return F.scaled_dot_product_attention(q, keys, values, mask).flatten(1)


def gated_mlp(x, gate_up, down):
    gate, up = F.linear(x, gate_up).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def route(logits, top_k):
    """The shares of the best experts, which add up to 1, and their numbers. Of equals, the first wins."""
    ranked, chosen = logits.sort(dim=-1, descending=True, stable=True)
    return ranked[:, :top_k].softmax(-1), chosen[:, :top_k]
