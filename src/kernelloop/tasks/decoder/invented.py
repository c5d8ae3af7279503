"""The training set: tasks from made-up models, none of which has the shapes of a task of the built-in suite."""

import random
from collections.abc import Collection
from dataclasses import replace
from itertools import count as numbers
from typing import Any

from kernelloop.compiler.decoder import Features
from kernelloop.core.errors import UserError
from kernelloop.tasks.decoder.config import DENSE, WIDE, Config
from kernelloop.tasks.decoder.spec import KINDS, WHOLE_STEP, Spec
from kernelloop.tasks.decoder.suites import Size

MAX_TRAINING_TASKS = 5000
CHANCE = 0.25
"""Of each feature."""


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
            spec = replace(spec, config=replace(spec.config, features=_draw_features(rng, spec)))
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


def _draw_features(rng: random.Random, spec: Spec) -> Features:
    """Each by itself, so that combinations turn up which no real model has."""
    window: dict[str, Any] = {"window": rng.choice([spec.context // 2, spec.context // 3 + 1])}
    alternating = window | {"sliding": rng.choice([(True, False), (False, True), (True, False, True)])}
    choices: list[list[dict[str, Any]]] = [
        [{"activation": "gelu"}, {"activation": "gelu_tanh"}],
        [{"qkv_bias": True}, {"qkv_bias": True, "out_bias": True}],
        [{"post_norm": True}, {"post_norm": True, "pre_norm": False}],
        [{"unit_offset": True}],
        [{"norm_across_heads": spec.config.qk_norm}],
        [{"score_scale": rng.choice([0.0625, 0.1, 0.15])}],
        [{"score_cap": rng.choice([5.0, 20.0])}],
        [{"logit_cap": rng.choice([15.0, 30.0])}],
        [window, alternating, alternating | {"local_theta": 5000.0}],
        [{"rotary_share": rng.choice([0.25, 0.5, 0.75])}],
        [{"slowdown": (rng.choice([2.0, 4.0, 8.0]),)}],
        [{"embedding_scale": rng.choice([12.0, 32.0])}],
        [{"branch_scale": rng.choice([0.25, 0.5])}],
        [{"logit_scale": rng.choice([0.125, 0.5])}],
        [{"tied": True}],
        [{"mixture": True}, {"mixture": True, "renormalised": False}, {"gated": False}, {"mlp_bias": True}],
        [{"weights": "int8"}, {"weights": "int4"}],
    ]
    drawn: dict[str, Any] = {}
    for options in choices:
        if rng.random() < CHANCE:
            drawn |= rng.choice(options)
    return Features(**drawn)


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
