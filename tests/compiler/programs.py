"""Small tasks, by name. Their sizes are odd on purpose, so that tiles end raggedly."""

TEMPLATE = """
import math

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{layers}

    def forward(self, {parameters}):
{forward}


def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return []
"""


def task(forward, *inputs, **layers):
    """Inputs are named x, y, z and w. One that is a tuple is the shape of random floats."""
    *statements, result = forward.split("; ")
    return TEMPLATE.format(
        layers="".join(f"        self.{name} = {layer}\n" for name, layer in layers.items()),
        parameters=", ".join("xyzw"[: len(inputs)]),
        forward="".join(f"        {line}\n" for line in [*statements, f"return {result}"]),
        inputs=", ".join(each if isinstance(each, str) else f"torch.randn({each})" for each in inputs),
    )


def labels(count, *shape):
    return f"torch.randint(0, {count}, {shape})"


IMAGE, HEADS = (2, 3, 13, 15), (2, 2, 37, 16)
CONV = "nn.Conv2d(3, 20, 3)"
POINTWISE = {
    "activations": task("F.gelu(x) + F.mish(x) * F.elu(x) - F.softplus(x) / (2 + F.hardswish(x).abs())", (5, 37)),
    "broadcast": task("(x - y) * z - (x - (y - 1))", (3, 5, 7), (5, 1), (7,)),
    "transposed": task("x.permute(0, 2, 1).contiguous() + y", (3, 37, 41), (3, 41, 37)),
    "strided_input": task("x * 2", "torch.randn(9, 40)[:, ::3]"),
    "slices": task("a, b = x.chunk(2, -1); torch.cat([-b, a], -1)[:, 1::2].flip(0)", (7, 22)),
    "joined": task(
        "torch.cat([self.c(x).relu(), F.max_pool2d(x, 3, 1, 1), self.d(x)], 1)",
        (2, 4, 6, 7),
        c="nn.Conv2d(4, 6, 3, 1, 1)",
        d="nn.Conv2d(4, 5, 1)",
    ),
    "many_pieces": task("torch.cat([x * n for n in range(1, 11)], 1).relu()", (3, 5)),
    "pads": task("F.pad(x, (1, 2, -1, 3), value=2.0).sum() + F.pad(x, (2, 1, 1, 2), 'reflect')", IMAGE),
    "roll": task("torch.roll(x, (2, -3), (2, 3)).repeat(1, 2, 1, 1)", IMAGE),
    "upsample": task("F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 20), mode='bilinear')", IMAGE),
    "masks": task("torch.where(torch.arange(9, device=x.device) % 3 == 0, x.tril(), x.triu(2) + 1)", (7, 9)),
    "integers": task("(x // 3 - x % -4) * 2, (x > 4) & ~(x == 7), x.float() / 2", "torch.randint(-9, 9, (5, 7))"),
    "half": task("(x.float() * 3).half() + y", "torch.randn(5, 33).half()", "torch.randn(33).half()"),
    "table": task("x * torch.tensor([1.0, 2.0, 4.0], device=x.device)", (5, 3)),
    "same_twice": task("h = x.exp(); h, h.t(), x", (5, 7)),
    "update": task("y[:, 2] = x.relu(); x.mul_(2); y.sum(1)", (4,), (4, 6)),
    "cache": task(
        "y[:, :, 5:6] = x * 2; z[:, :, w] = x; y.sum(2) + z.amax(2)", (2, 3, 1, 4), *[(2, 3, 9, 4)] * 2, labels(9, 1)
    ),
    "embedding": task("self.e(x) * 2 + y[x[:, 0]][:, None]", labels(11, 3, 5), (11, 9), e="nn.Embedding(11, 9)"),
    "gather": task("x.softmax(1).gather(1, y)", (6, 19), labels(19, 6, 3)),
    "scatter_add": task("torch.zeros_like(x).index_add(0, y, z * 2) + x", (7, 5), labels(7, 19), (19, 5)),
    "index_put": task("x[:, y] = z; x + 1", (3, 9, 4), "torch.randperm(9)[:4]", (3, 4, 4)),
}
REDUCTIONS = {
    "softmax": task("x.softmax(-1)", (5, 37)),
    "long_softmax": task("x.log_softmax(-1)", (2, 33001)),
    "split_softmax": task("x.softmax(-1)", (1, 40001)),
    "channel_softmax": task("x.softmax(1)", IMAGE),
    "layer_norm": task("self.n(x + y), x + y", (3, 5003), (3, 5003), n="nn.LayerNorm(5003)"),
    "group_norm": task("self.n(x).relu()", (2, 6, 5, 7), n="nn.GroupNorm(2, 6)"),
    "channels_last_norm": task("self.n(x)", "torch.randn(2, 25, 23, 6).permute(0, 3, 1, 2)", n="nn.GroupNorm(2, 6)"),
    "variance": task("(x + 100).var(), x.std(0)", (601, 35)),
    "columns": task("x.sum(1), x.amax((0, 2)), (1 + x / 9).prod(2)", (3, 300, 17)),
    "argmax": task("x.argmax(1), *x.min(0), (x > 2).any(1)", (37, 41)),
    "long_argmax": task("x.round().argmax(1), *x.round().min(0), x.argmin()", (7, 5003)),
    "cumsum": task("x.cumsum(1), (1 + x / 9).cumprod(0)", (5, 2500)),
    "reverse_cumsum": task("x.flip(1).cumsum(1).flip(1)", (5, 37)),
    "pools": task(
        "F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, 4)", IMAGE
    ),
    "pool_indices": task("F.max_pool2d(x, 3, 2, 1, return_indices=True)", IMAGE),
    "cross_entropy": task(
        "F.cross_entropy(x, y, z.abs(), ignore_index=2, label_smoothing=0.1)", (33, 5), labels(5, 33), (5,)
    ),
    "losses": task("F.smooth_l1_loss(x, y) + F.kl_div(x, y.softmax(1)) + F.cosine_similarity(x, y)", (9, 33), (9, 33)),
}
PRODUCTS = {
    "linear": task("self.l(x).relu()", (3, 11, 40), l="nn.Linear(40, 50)"),
    "mlp": task("self.b(self.a(x).tanh())", (33, 40), a="nn.Linear(40, 50)", b="nn.Linear(50, 20)"),
    "matmul": task("x @ y", (37, 70), (70, 41)),
    "split_depth": task("x.t() @ y", (1024, 20), (1024, 33)),
    "batched": task("torch.einsum('bhij,bkj->bhik', x, y).sigmoid()", (2, 3, 17, 20), (2, 19, 20)),
    "vector": task("x @ y", (37, 70), (70,)),
    "gated": task("a, b = self.l(x).chunk(2, -1); F.silu(a) * b", (33, 24), l="nn.Linear(24, 80)"),
    "linear_softmax": task("self.l(x).softmax(1)", (33, 24), l="nn.Linear(24, 50)"),
    "linear_logsumexp": task("self.l(x).logsumexp(1)", (33, 24), l="nn.Linear(24, 300)"),
    "conv": task("self.c(x).relu()", IMAGE, c=CONV),
    "wide_conv": task("self.c(x).relu()", (2, 32, 7, 15), c="nn.Conv2d(32, 24, 3, padding=1)"),
    "wide_transposed": task("self.c(x).softmax(1)", (1, 32, 2, 8, 16), c="nn.ConvTranspose3d(32, 16, 3, 2, 1, 1)"),
    "large_conv": task("self.c(x).relu()", (2, 3, 93, 95), c="nn.Conv2d(3, 5, 3)"),
    "long_conv": task("F.conv2d(x, y, padding=1).relu()", (3, 5, 30, 30), (4, 5, 30, 30)),
    "last_depthwise": task(
        "self.c(x).relu()", "torch.randn(2, 5, 7, 6).permute(0, 3, 1, 2)", c="nn.Conv2d(6, 6, 3, groups=6)"
    ),
    "one_pixel": task("self.c(x).logsumexp(1)", (1, 2, 3), c="nn.Conv1d(2, 6, 2, 3)"),
    "conv1d": task("self.c(x).relu()", (2, 32, 41), c="nn.Conv1d(32, 24, 3, 2, 2, 3)"),
    "conv3d": task("self.c(x).tanh()", (2, 4, 5, 6, 7), c="nn.Conv3d(4, 6, (2, 3, 3), (1, 2, 1), 1, groups=2)"),
    "same_padding": task("self.c(x).relu()", IMAGE, c="nn.Conv2d(3, 8, (2, 3), padding='same')"),
    "depthwise": task("self.c(x).relu()", IMAGE, c="nn.Conv2d(3, 6, 3, 2, 1, groups=3)"),
    "transposed_conv": task("self.c(x).relu()", (2, 16, 5, 6), c="nn.ConvTranspose2d(16, 20, 3, 2, 1)"),
    "transposed_few": task(
        "self.c(x).relu()", (2, 6, 5, 4), c="nn.ConvTranspose2d(6, 8, 3, (2, 3), 1, 1, 2, dilation=2)"
    ),
    "transposed_depthwise": task("self.c(x).relu()", (2, 3, 9), c="nn.ConvTranspose1d(3, 3, 4, 2, 1, groups=3)"),
    "conv_pool": task("F.max_pool2d(self.c(x).tanh(), 2) + 1", IMAGE, c=CONV),
    "transposed_pool": task(
        "F.max_pool2d(self.c(x), 2).softmax(1)", (2, 16, 5, 6), c="nn.ConvTranspose2d(16, 9, 3, 2)"
    ),
    "conv_minimum": task("self.c(x).amin(1, keepdim=True).tanh()", IMAGE, c=CONV),
    "conv_mean": task("F.gelu(self.c(x)).mean((2, 3))", IMAGE, c=CONV),
    "conv_group_norm": task("self.n(self.c(x).sigmoid())", IMAGE, c=CONV, n="nn.GroupNorm(4, 20)"),
    "conv_flatten": task("self.l(self.c(x).relu().flatten(1))", (2, 3, 5, 5), c=CONV, l="nn.Linear(180, 7)"),
    "attention": task("F.scaled_dot_product_attention(x, y, z, is_causal=True)", HEADS, HEADS, HEADS),
    "grouped_attention": task(
        "F.scaled_dot_product_attention(x, y, y, z > 0, enable_gqa=True).transpose(1, 2).flatten(2)",
        (2, 4, 19, 24),
        (2, 2, 37, 24),
        (19, 37),
    ),
    "capped_attention": task("((x @ y.mT / 9).tanh() * 9 + z).softmax(-1) @ y", (2, 2, 1, 16), HEADS, (2, 1, 37)),
    "encoder": task("self.l(x)", (2, 9, 32), l="nn.TransformerEncoderLayer(32, 2, 40, batch_first=True)"),
    "lstm": task("self.r(x)", (2, 3, 5), r="nn.LSTM(5, 20, 2, batch_first=True, bidirectional=True)"),
    "gru": task("self.r(x, y)", (3, 2, 5), (1, 2, 20), r="nn.GRU(5, 20)"),
}
PROGRAMS = POINTWISE | REDUCTIONS | PRODUCTS
