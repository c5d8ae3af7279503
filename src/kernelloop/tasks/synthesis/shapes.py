"""The sizes of tensors."""

import math
import random

from kernelloop.tasks.synthesis.types import Shape, Size

# The least and most elements of a task's largest activation.
ELEMENTS = {"tiny": (256, 1 << 14), "gpu": (1 << 20, 1 << 23), "large": (1 << 18, 1 << 27), "huge": (1 << 24, 1 << 32)}
REAL_SIZES = ("large", "huge")
"""At these, convolutions are more often like those of real networks."""
MAX_WORK = 1 << 39
"""Multiplications in a block, or in a `large` chain's convolution."""
IN_FEATURES = {
    "tiny": (16, 32, 64),
    "gpu": (64, 128, 256),
    "large": (64, 256, 1024, 4096, 16384),
    "huge": (1024, 4096, 16384, 65536),
}
FAN_IN = {
    "tiny": (8, 16, 24, 33, 48, 64, 100),
    "gpu": (32, 64, 100, 128, 256, 384, 511, 512, 768, 1024, 2048, 4096),
    "large": (16, 32, 64, 100, 256, 511, 768, 1024, 2048, 4096, 8192, 14336, 32768, 131072),
    "huge": (32, 64, 256, 768, 1024, 2048, 3001, 4096, 4096, 8192, 8192, 11008, 16384, 32768, 65537, 262144, 1048576),
}
IN_CHANNELS = {
    "tiny": (1, 2, 3, 4, 6, 8),
    "gpu": (1, 3, 3, 4, 8, 12, 16, 24, 32, 48, 64, 128),
    "large": (1, 3, 3, 4, 8, 8, 16, 24, 32, 64, 128, 256, 512),
    "huge": (1, 3, 3, 4, 8, 8, 16, 16, 24, 32, 32, 48, 64, 64, 128, 256),
}

# Round shapes take the length of the axis that a task works along, and those of the others, from these.
WIDTHS = {
    "tiny": (48, 64, 100, 128, 200, 256),
    "gpu": (128, 256, 384, 500, 512, 768, 1000, 1024, 2048, 4096),
    "large": (16, 64, 256, 768, 1000, 4096, 16384, 50257, 262144, 1048576, 4194304),
    "huge": (64, 1024, 4096, 16384, 65536, 262144, 1048576),
}
OTHERS = {
    "tiny": (2, 3, 4, 8, 16),
    "gpu": (8, 16, 24, 32, 64, 100, 128, 256, 512, 1024, 2048, 4096, 8192, 16384),
    "large": (2, 4, 8, 16, 32, 64, 100, 256, 1024, 4096, 16384, 65536, 262144),
    "huge": (16, 64, 128, 256, 1024, 4096, 16384, 65536),
}
MAX_TINY_ROWS, MAX_TINY_ELEMENTS = 24, 4096


def round_shape(rng: random.Random, size: Size, rank: int, dim: int) -> Shape:
    least, most = ELEMENTS[size]
    while True:
        shape = [rng.choice(OTHERS[size]) for _ in range(rank - 1)]
        rows, width = math.prod(shape), rng.choice(WIDTHS[size])
        small = rows <= MAX_TINY_ROWS and rows * width <= MAX_TINY_ELEMENTS
        if least <= rows * width <= most and rows >= 4 and (size != "tiny" or small):
            shape.insert(dim % rank, width)
            return tuple(shape)


def any_shape(rng: random.Random, size: Size, rank: int, image: bool) -> Shape:
    """An image has a modest batch and channels, and often sides of one length."""
    least, most = ELEMENTS[size]
    while True:
        total = least * (most / least) ** rng.random() ** (0.5 if size == "tiny" and rank > 3 else 1)
        shares = [rng.uniform(1, 4) for _ in range(rank)]
        if image and rank > 2:
            batch, channels = rng.uniform(0.03, 0.3), rng.uniform(0.12, 0.33)
            shares = [batch, channels, *((1 - batch - channels) * share / sum(shares[2:]) for share in shares[2:])]
        shape = [_near(rng, total ** (share / sum(shares))) for share in shares]
        if image and rank > 3 and rng.random() < 0.6:
            shape[-2:] = [_near(rng, math.sqrt(shape[-1] * shape[-2]))] * 2
        if least <= math.prod(shape) <= most:
            return tuple(shape)


def _near(rng: random.Random, length: float) -> int:
    """Mostly a round number, and else an awkward one."""
    power, decimal = 2 ** round(math.log2(length)), 10 ** int(math.log10(length))
    rounded = (power, power * 3 // 4, round(length / decimal) * decimal, power + rng.choice((-1, 1)), round(length))
    return max(int(rng.choices(rounded, (60, 12, 8, 10, 10))[0]), 2)
