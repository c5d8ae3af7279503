# ruff: noqa: ANN001, ANN002, ANN201
# mypy: ignore-errors
"""What the references share."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from kernelloop.compiler.specialise import ARCH

WINDOW = ARCH.window
SLOWDOWN = ARCH.slowdown


def matrix(*shape, dtype, gain=1):
    """Makes a vector `gain` times as large."""
    return nn.Parameter(torch.randn(shape, dtype=dtype).mul_(gain * shape[-1] ** -0.5), requires_grad=False)


def branch_matrix(layers, *shape, dtype):
    """Adds to the residual stream: enough that every layer matters, and so little that rounding is not amplified."""
    return matrix(layers, *shape, dtype=dtype, gain=min(2 * layers**-0.5, 1))


def gains(*shape, dtype):
    if ARCH.unit_offset:
        return nn.Parameter(torch.randn(shape, dtype=dtype).mul_(0.1), requires_grad=False)
    else:
        return nn.Parameter(torch.randn(shape, dtype=dtype).mul_(0.1).add_(1), requires_grad=False)


def scaled_gains(*shape, size, dtype):
    """For a norm whose result has this size."""
    gain = (1 + 0.1 * torch.randn(shape)) * size
    return nn.Parameter((gain - 1 if ARCH.unit_offset else gain).to(dtype), requires_grad=False)


def biases(*shape, dtype):
    return nn.Parameter(torch.randn(shape, dtype=dtype).mul_(0.2), requires_grad=False)


def quantised(weight):
    if ARCH.bits == 4:
        """Levels and scales. Two weights a byte, the low bits first, each offset by 8, with a scale for each group."""
        groups = weight.unflatten(-1, (-1, math.gcd(weight.shape[-1], 128)))
        scales = groups.abs().amax(-1) / 7
        levels = (groups / scales[..., None]).round_().add_(8).flatten(-2).to(torch.uint8)
        levels = levels[..., ::2] + 16 * levels[..., 1::2]
    else:
        """Levels of 8 bits, and a scale for each row."""
        scales = weight.abs().amax(-1, keepdim=True) / 126
        levels = (weight / scales).round_().to(torch.int8)
    return nn.Parameter(levels, requires_grad=False), nn.Parameter(scales, requires_grad=False)


def dequantise(levels, scales):
    if ARCH.bits == 4:
        levels = torch.stack([levels & 15, levels >> 4], -1).to(scales.dtype) - 8
        return (levels.view(*scales.shape, -1) * scales[..., None]).flatten(-2)
    else:
        return levels.to(scales.dtype) * scales


def qkv_matrix(*layers, hidden, heads, kv_heads, head_dim, dtype):
    """For each KV head in turn: the rows of its query heads, of its key, and of its value."""
    weight = matrix(*layers, (heads + 2 * kv_heads) * head_dim, hidden, dtype=dtype)
    groups = weight.view(-1, heads // kv_heads + 2, head_dim, hidden)
    groups[:, -2] = groups[:, 0]  # One head of each group starts out attending to the new token, so that it matters.
    return weight


def rope_table(context, head_dim, theta, stretch, slowdown: ARCH.slowdown, dtype):
    """[context, 2, head_dim / 2]: cosines, then sines. `stretch` is Llama 3's scaling of the slow frequencies."""
    if ARCH.rotary_share:
        head_dim = int(head_dim * ARCH.rotary_share)  # The rest of each head is not turned.
    frequency = theta ** (torch.arange(0, head_dim, 2) / -head_dim)
    if ARCH.slowdown:
        frequency = frequency / torch.tensor(slowdown)
    if stretch:
        factor, low, high, trained = stretch
        kept = ((trained * frequency / math.tau - low) / (high - low)).clamp(0, 1)
        frequency = frequency * (kept + (1 - kept) / factor)
    angle = torch.arange(context)[:, None] * frequency
    if ARCH.rope_scale:
        return (torch.stack([angle.cos(), angle.sin()], 1) * ARCH.rope_scale).to(dtype)
    else:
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
    return F.rms_norm(x, x.shape[-1:], 1 + weight if ARCH.unit_offset else weight, eps)


def activate(x):
    if ARCH.activation == "silu":
        return F.silu(x)
    else:
        return F.gelu(x) if ARCH.activation == "gelu" else F.gelu(x, approximate="tanh")


def soft_cap(x, cap):
    return cap * torch.tanh(x / cap)


def lm_head(x, weight):
    if ARCH.logit_scale:
        x = x * ARCH.logit_scale
    return soft_cap(F.linear(x, weight), ARCH.logit_cap) if ARCH.logit_cap else F.linear(x, weight)


def rotate(x, rotation):
    """`x` is [batch, kv_heads, heads of a group, head_dim], and `rotation` holds each sequence's row of the table."""
    cos, sin = rotation[:, None, None].unbind(-2)
    if ARCH.rotary_share:
        half = cos.shape[-1]
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    else:
        first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest if ARCH.rotary_share else ...], -1)


def append(qkv, keys, values, position, rotation, qk_gains, eps):
    """Write the new token's key and value into the cache, and return its queries."""
    batch, kv_heads, _, head_dim = keys.shape
    qkv = qkv.view(batch, kv_heads, -1, head_dim)
    q, k = qkv[:, :, :-2], qkv[:, :, -2:-1]
    if ARCH.wide_norms:
        q = rms_norm(q.flatten(1), qk_gains[: -kv_heads * head_dim], eps).view(q.shape)
        k = rms_norm(k.flatten(1), qk_gains[-kv_heads * head_dim :], eps).view(k.shape)
    elif qk_gains is not None:
        q, k = rms_norm(q, qk_gains[0], eps), rms_norm(k, qk_gains[1], eps)
    sequence = torch.arange(batch, device=keys.device)
    keys[sequence, :, position] = rotate(k, rotation)[:, :, 0]
    values[sequence, :, position] = qkv[:, :, -1]
    return rotate(q, rotation)


def visible(position, context):
    """Each sequence sees its cache up to and including its position."""
    return torch.arange(context, device=position.device) <= position[:, None, None, None]


def within_window(position, context):
    """The last WINDOW of those."""
    return visible(position, context) & ~visible(position - WINDOW, context)


def attend(q, keys, values, mask):
    """The query heads that share a KV head take the place of a sequence of queries."""
    if ARCH.score_cap:
        scores = q @ keys.mT * ARCH.score_scale if ARCH.score_scale else q @ keys.mT * q.shape[-1] ** -0.5
        scores = soft_cap(scores, ARCH.score_cap).masked_fill(~mask, -torch.inf)
        return (scores.softmax(-1) @ values).flatten(1)
    elif ARCH.score_scale:
        return F.scaled_dot_product_attention(q, keys, values, mask, scale=ARCH.score_scale).flatten(1)
    else:
        return F.scaled_dot_product_attention(q, keys, values, mask).flatten(1)


def mlp(x, gate_up, down, gate_up_bias: ARCH.mlp_bias, down_bias: ARCH.mlp_bias):
    if ARCH.gated:
        gate, up = F.linear(x, gate_up, gate_up_bias if ARCH.mlp_bias else ...).chunk(2, -1)
        hidden = activate(gate) * up
    else:
        hidden = activate(F.linear(x, gate_up, gate_up_bias if ARCH.mlp_bias else ...))
    return F.linear(hidden, down, down_bias if ARCH.mlp_bias else ...)


def mix_experts(x, shares, gate_up, down):
    """The weights are those of each sequence's chosen experts."""
    gate, up = (gate_up @ x[:, None, :, None]).chunk(2, -2)
    return (shares[..., None] * (down @ (activate(gate) * up)).squeeze(-1)).sum(1)


def route(logits, top_k):
    """The shares of the best experts, and their numbers. Of equals, the first wins."""
    ranked, chosen = logits.sort(dim=-1, descending=True, stable=True)
    return ranked[:, :top_k].softmax(-1) if ARCH.renormalised else ranked.softmax(-1)[:, :top_k], chosen[:, :top_k]
