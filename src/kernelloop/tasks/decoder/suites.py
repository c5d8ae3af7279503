"""Which tasks make up the suite, a user's suite, and the training set."""

import random
from collections.abc import Iterator
from itertools import count as numbers
from pathlib import Path
from typing import Literal

from kernelloop.core.errors import UserError
from kernelloop.tasks.decoder.config import DENSE, MIXTURES, Config, read_config
from kernelloop.tasks.decoder.spec import KINDS, NEED_EXPERTS, Spec

Size = Literal["full", "tiny"]

SHORT, LONG = 512, 4096
LOADS = ((1, SHORT), (4, LONG), (1, LONG), (4, SHORT))
"""Batches and contexts."""
H100_BYTES = 85_000_000_000
COPIES = 4
"""The judge holds a task's tensors up to this many times over."""
MAX_TRAINING_TASKS = 5000


def suite(size: Size = "full", config: str | Path | None = None, memory: float | None = None) -> list[Spec]:
    """The built-in suite, or that of a user's `config.json`, which must fit `memory` bytes, or else an H100."""
    specs = list(_built_in() if config is None else _of_model(read_config(config, LONG)))
    if size == "tiny":
        return [spec.tiny() for spec in specs]
    largest, memory = max(specs, key=lambda spec: spec.nbytes), memory or H100_BYTES
    if config is not None and COPIES * largest.nbytes > memory:
        raise UserError(
            f"{config} does not fit the card: {largest.task.name} holds {largest.nbytes / 1e9:,.1f} GB, the judge "
            f"needs room for {COPIES} times that, and the card has {memory / 1e9:.0f} GB. Lower num_hidden_layers"
        )
    return specs


def _built_in() -> Iterator[Spec]:
    """The loads go round, so that each kind and each model meets both batches and both contexts."""
    for row, kind in enumerate(KINDS):
        for column, config in enumerate(MIXTURES if kind in NEED_EXPERTS else DENSE):
            load = LOADS[(row + column) % len(LOADS)]
            for batch, context in dict.fromkeys([LOADS[0], load] if kind == "stack" else [load]):
                yield Spec(kind, config, batch, context)


def _of_model(config: Config) -> Iterator[Spec]:
    return (Spec(kind, config, *load) for kind in KINDS if kind not in NEED_EXPERTS for load in LOADS[:2])


def training(count: int, size: Size = "full", seed: int = 0) -> list[Spec]:
    """Distinct tasks of every kind, from made-up models. None has the shapes of a task of the built-in suite."""
    if not 1 <= count <= MAX_TRAINING_TASKS:
        raise UserError(f"the number of training tasks must be from 1 to {MAX_TRAINING_TASKS:,}")
    rng, kinds, serial = random.Random(seed), list(KINDS), numbers()
    specs: dict[str, Spec] = {}
    while len(specs) < count:
        number = next(serial)
        spec = _invent(rng, kinds[number % len(kinds)], f"train{number}", size)
        specs.setdefault(spec.task.digest, spec)
    return list(specs.values())


def _invent(rng: random.Random, kind: str, name: str, size: Size) -> Spec:
    """Every task has a hidden or intermediate size, a context or a number of experts: the suite has none of these."""
    tiny, batch = size == "tiny", rng.choice([1, 1, 2, 4, 8])
    hidden = rng.choice([48, 144, 160] if tiny else [512, 768, 896, 1280, 1536, 2304, 2560, 3072])
    intermediate = rng.choice([40, 56, 72, 104] if tiny else [1408, 2816, 4864, 5632, 6912, 8960])
    context = rng.choice([24, 48, 90, 150] if tiny else [256, 384, 768, 1024, 2048, 3072])
    kv_heads, group = rng.choice([1, 2] if tiny else [2, 4, 8]), rng.choice([1, 2, 3] if tiny else [1, 2, 3, 4, 7])
    config = Config(
        name,
        layers=rng.randint(2, 3 if tiny else 12),
        hidden=hidden,
        intermediate=intermediate,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=32 if tiny else rng.choice([64, 128]),
        vocab=rng.choice([100, 150] if tiny else [32_000, 49_152, 50_257]),
        eps=rng.choice([1e-5, 1e-6]),
        theta=rng.choice([1e4, 1e5, 1e6]),
        qk_norm=rng.random() < 0.3,
        experts=rng.choice([6, 10, 16]),
        top_k=rng.choice([2, 3, 4]),
    )
    return Spec(kind, config, batch, context, "float32" if tiny else "bfloat16")
