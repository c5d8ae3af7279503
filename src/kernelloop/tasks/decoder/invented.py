"""The training set: tasks from made-up models, none of which has the shapes of a task of the built-in suite."""

import random
from collections.abc import Collection
from dataclasses import replace
from itertools import count as numbers
from typing import Any

from kernelloop.compiler.decoder import Features
from kernelloop.core.errors import UserError
from kernelloop.tasks.decoder.config import DENSE, MIXTURES, WIDE, Config
from kernelloop.tasks.decoder.spec import KINDS, WHOLE_STEP, Spec
from kernelloop.tasks.decoder.suites import Size

MAX_TRAINING_TASKS = 5000
CHANCES = {"tiny": (0.25,), "full": (0.0, 0.1, 0.25, 0.4)}
"""Of each feature. A model has one of these, so at full size plain models are as common as rich ones."""
MAX_BYTES = 4 << 30
"""Of a task whose features are drawn."""


def training(
    count: int, size: Size = "full", seed: int = 0, *, features: bool = False, leave_out: Collection[str] = ()
) -> list[Spec]:
    """Distinct tasks of every kind. The models are like Llama, unless their `features` are drawn too.

    `leave_out` names models of the built-in suites, each in full or by how its name starts. No drawn model then has
    all that sets one of those apart from Llama.
    """
    if not 1 <= count <= MAX_TRAINING_TASKS:
        raise UserError(f"the number of training tasks must be from 1 to {MAX_TRAINING_TASKS:,}")
    rng, kinds, serial = random.Random(seed), [*KINDS, WHOLE_STEP] if features else list(KINDS), numbers()
    specs: dict[str, Spec] = {}
    while len(specs) < count:
        number = next(serial)
        spec = one_task(rng, kinds[number % len(kinds)], f"train{number}", size, features, leave_out)
        specs.setdefault(spec.task.digest, spec)
    return list(specs.values())


def one_task(rng: random.Random, kind: str, name: str, size: Size, features: bool, leave_out: Collection[str]) -> Spec:
    """A task of one kind, from a model named `name`, as `training` draws it."""
    barred = [_combination(config) for each in leave_out for config in _named(each)]
    if frozenset() in barred and not features:
        raise UserError("to leave Llama's architecture out, features must be drawn")
    while True:
        spec = _invent(rng, kind, name, size)
        if features:
            spec = _resized(rng, spec) if size == "full" else spec
            drawn = _draw_features(rng, spec, rng.choice(CHANCES[size]))
            spec = replace(spec, config=replace(spec.config, features=drawn))
            if spec.nbytes > MAX_BYTES:
                continue
        own = _combination(spec.config)
        if not any(other <= own if other else not own for other in barred):
            return spec


def _named(name: str) -> list[Config]:
    if found := [config for config in (*DENSE, *WIDE) if name and config.name.startswith(name)]:
        return found
    known = ", ".join(config.name for config in (*DENSE, *WIDE))
    raise UserError(f"cannot leave out {name!r:.40}: the architectures are {known}")


def _combination(config: Config) -> frozenset[str]:
    return config.features.combination | ({"qk_norm"} if config.qk_norm else set())


def _draw_features(rng: random.Random, spec: Spec, chance: float) -> Features:
    """Each by itself, so that combinations turn up which no real model has.

    An answer repeats their numbers. Those vary widely, so that a model learns to copy them and not to recall them.
    """

    def between(low: float, high: float) -> float:
        return float(f"{low * (high / low) ** rng.random():.{rng.choice([1, 2, 2, 3, 5])}g}")

    span = rng.randint(spec.context // 4, spec.context - 1)
    window: dict[str, Any] = {"window": rng.choice([span, 1 << span.bit_length() - 1])}
    mostly = (*[True] * rng.randint(1, min(spec.config.layers - 1, 7)), False)
    alternating = window | {"sliding": rng.choice([mostly, mostly, (True, False), (False, True), (True, False, True)])}
    choices: list[list[dict[str, Any]]] = [
        [{"activation": "gelu"}, {"activation": "gelu_tanh"}],
        [{"qkv_bias": True}, {"qkv_bias": True, "out_bias": True}],
        [{"post_norm": True}, {"post_norm": True, "pre_norm": False}],
        [{"unit_offset": True}],
        [{"norm_across_heads": spec.config.qk_norm}],
        [{"score_scale": between(0.01, 0.2)}],
        [{"score_cap": between(5, 60)}],
        [{"logit_cap": between(15, 50)}],
        [window, alternating, alternating | {"local_theta": 5000.0}],
        [{"rotary_share": rng.choice([0.25, 0.5, 0.75])}],
        [{"slowdown": (rng.choice([2.0, 4.0, 8.0]),)}],
        [{"embedding_scale": between(8, 70)}],
        [{"branch_scale": between(0.2, 0.7)}],
        [{"logit_scale": between(0.06, 0.7)}],
        [{"tied": True}],
        [{"mixture": True}, {"mixture": True, "renormalised": False}, {"gated": False}, {"mlp_bias": True}],
        [{"weights": "int8"}, {"weights": "int4"}],
    ]
    drawn: dict[str, Any] = {}
    for options in choices:
        if rng.random() < chance:
            drawn |= rng.choice(options)
    return Features(**drawn)


def _resized(rng: random.Random, spec: Spec) -> Spec:
    """With sizes as varied as real models' are. Its widths, context and experts are still none of the suites'."""

    def unlike(name: str, sizes: range) -> int:
        taken = {getattr(config, name) for config in (*DENSE, *MIXTURES, *WIDE)}
        return rng.choice([size for size in sizes if size not in taken])

    head_dim, group = rng.choice([64, 64, 96, 128, 128, 256]), rng.choice([1, 2, 2, 3, 4, 4, 7, 8])
    kv_heads = rng.choice([count for count in (1, 2, 4, 8, 8, 16, 32) if count * group * head_dim <= 4096])
    if spec.kind == "recurrent":  # Its answer holds a head's state in one tile.
        head_dim = 1 << head_dim.bit_length() - 1
    experts = unlike("experts", rng.choice([range(4, 17), range(16, 161, 2)]))
    config = replace(
        spec.config,
        layers=rng.randint(2, rng.choice([4, 6, 8, 8, 40])),  # Tracing takes time for each.
        hidden=unlike("hidden", range(512, 5121, 128)),
        intermediate=unlike("intermediate", range(512, rng.choice([4096, 20_000]), 128)),
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=rng.randrange(30_000, 270_000, rng.choice([1, 64, 128])),
        experts=experts,
        top_k=rng.randint(2, min(experts - 1, 9)),
    )
    context = rng.choice([size for size in range(256, 8192, 128) if size not in (512, 4096)])
    return replace(spec, config=config, context=context)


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
