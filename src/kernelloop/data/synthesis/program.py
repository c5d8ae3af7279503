"""What a synthesised task computes, drawn at random and screened for degenerate cases."""

import functools
import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelloop.data.synthesis.config import SynthesisConfig
from kernelloop.data.synthesis.ops import OPS, Kind

# For each size: the least and most elements, the lengths of the axis that a task works along, of the other axes,
# and of a linear layer's input.
ELEMENTS = {"tiny": (256, 4096), "gpu": (1 << 20, 1 << 23)}
WIDTHS = {"tiny": (48, 64, 100, 128, 200, 256), "gpu": (128, 256, 384, 500, 512, 768, 1000, 1024, 2048, 4096)}
OTHERS = {"tiny": (2, 3, 4, 8, 16), "gpu": (8, 16, 24, 32, 64, 100, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)}
IN_FEATURES = {"tiny": (16, 32, 64), "gpu": (64, 128, 256)}
MAX_TINY_ROWS = 24  # the interpreter runs rows one after another

# The tails of KernelBench's level 2 that these operators can spell. With any constants they would spoil a score.
RESERVED_TAILS = {
    "add relu",
    "add swish tanh gelu clamp",
    "divide gelu",
    "divide sum multiply",
    "gelu softmax",
    "logsumexp leaky_relu leaky_relu gelu gelu",
    "mish mish",
    "multiply clamp gelu",
    "multiply leaky_relu",
    "relu divide",
    "sigmoid sum",
    "softmax",
    "subtract multiply relu",
    "swish divide clamp tanh clamp",
    "swish multiply",
}


@dataclass(frozen=True)
class Step:
    op: str
    constants: tuple[float, ...] = ()

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.constants))})" if self.constants else self.op


@dataclass(frozen=True)
class Program:
    """`shape` is the input's, but for a linear layer, where its last axis is the layer's output."""

    family: Kind
    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    dim: int
    keepdim: bool
    in_features: int
    signed: bool

    @property
    def key(self) -> str:
        """The operators and constants, whatever the shapes and the spelling."""
        return " ".join(map(str, self.steps)).replace("hardtanh", "clamp")

    @property
    def reserved(self) -> bool:
        tail = " ".join(step.op for step in self.steps[1:]).replace("hardtanh", "clamp")
        return self.family == "linear" and tail in RESERVED_TAILS


def draw(rng: random.Random, config: SynthesisConfig, family: Kind) -> Program:
    names = _names(rng, config, family)
    steps = tuple(Step(name, rng.choice(OPS[name].constants[: config.constants])) for name in names)
    varied = config.surface == "varied"
    rank = rng.choice((2, 2, 3, 4)) if varied and family != "linear" else 2
    last = not varied or any(OPS[name].last_axis_only for name in names)
    dim = rng.choice((-1, -1, 1, rank - 1)) if not last or (varied and rank == 2) else -1
    return Program(
        family,
        steps,
        _shape(rng, config.size, rank, dim),
        dim,
        keepdim=varied and rng.random() < 0.5,
        in_features=rng.choice(IN_FEATURES[config.size]),
        signed=not varied or rng.random() < 0.5,
    )


def _names(rng: random.Random, config: SynthesisConfig, family: Kind) -> list[str]:
    least, most = config.length
    length = rng.randint(max(least, 2) if family == "linear" else least, most)
    core = rng.choice(config.of_kind(family))
    names = [rng.choice(config.of_kind("pointwise")) for _ in range(length - 1)]
    if family != "linear":
        names.insert(rng.randrange(length), core)
        return names
    along_rows = config.of_kind("reduction") + config.of_kind("softmax")
    if along_rows and rng.random() < 0.25:
        names[rng.randrange(len(names))] = rng.choice(along_rows)
    return [core, *names]


def _shape(rng: random.Random, size: str, rank: int, dim: int) -> tuple[int, ...]:
    least, most = ELEMENTS[size]
    while True:
        shape = [rng.choice(OTHERS[size]) for _ in range(rank - 1)]
        rows, width = math.prod(shape), rng.choice(WIDTHS[size])
        if least <= rows * width <= most and rows >= 4 and (size != "tiny" or rows <= MAX_TINY_ROWS):
            shape.insert(dim % rank, width)
            return tuple(shape)


def sound(program: Program) -> bool:
    """Whether every step matters, and the output varies with the input without magnifying rounding errors."""
    pointwise = all(OPS[step.op].kind in ("pointwise", "linear") for step in program.steps)
    with np.errstate(all="ignore"):
        return _stable(program.steps) and _lively(
            program.steps, 64 if pointwise else program.shape[program.dim], program.signed
        )


@functools.lru_cache(maxsize=1 << 16)
def _lively(steps: tuple[Step, ...], width: int, signed: bool) -> bool:
    """On the task's own inputs, the output is neither the input nor nearly a constant."""
    x = _sample(width, signed)
    y = _run(steps, x)[-1]
    # A matmul in TF32 is held to a wider tolerance, so its tail must leave more of the signal.
    least = 0.1 if steps[0].op == "linear" else 0.01
    varies = y.std() > least * np.abs(y).mean() and np.unique(y).size >= max(4, 0.1 * y.size)
    return bool(varies and 1e-4 < np.abs(y).max() < 1e4 and not _same(x, y))


@functools.lru_cache(maxsize=1 << 16)
def _stable(steps: tuple[Step, ...]) -> bool:
    """At the scales that the judge tries, float32 stays close to float64, and no step is idle or undone."""
    x = _sample(64, True) * np.array([0.05, 1, 30], np.float32)[:, None, None]
    values = _run(steps, x.astype(np.float64))
    error = np.abs(_run(steps, x)[-1] - values[-1]).max((1, 2))
    scale = np.sqrt(np.square(values[-1]).mean((1, 2)))
    # An output far out on an exponential's tail is all rounding error, and a GPU flushes it to zero.
    if not ((error <= 5e-6 * scale) & ((scale == 0) | (scale > 1e-6))).all():
        return False
    return not any(_same(a, b) for index, a in enumerate(values) for b in values[:index])


def _run(steps: tuple[Step, ...], x: Any) -> list[Any]:
    values = [x]
    for step in steps:
        values.append(OPS[step.op].probe(values[-1], *step.constants))
    return values


def _same(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and np.abs(a - b).max() <= 1e-6 * np.abs(a).max())


@functools.cache
def _sample(width: int, signed: bool) -> Any:
    rng = np.random.RandomState(0)
    return (rng.randn(8, width) if signed else rng.rand(8, width)).astype(np.float32)
