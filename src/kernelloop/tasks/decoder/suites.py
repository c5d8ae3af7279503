"""Which tasks make up the built-in suites, and a user's suite."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from kernelloop.compiler.decoder import Weights
from kernelloop.core.errors import UserError
from kernelloop.tasks.decoder.config import DENSE, MIXTURES, WIDE, Config
from kernelloop.tasks.decoder.reading import read_config
from kernelloop.tasks.decoder.spec import KINDS, NEED_EXPERTS, WHOLE_STEP, Spec

Size = Literal["full", "tiny"]

SHORT, LONG = 512, 4096
LOADS = ((1, SHORT), (4, LONG), (1, LONG), (4, SHORT))
"""Batches and contexts."""
H100_BYTES = 85_000_000_000
COPIES = 4
"""The judge holds a task's tensors up to this many times over."""
QUANTISED: tuple[Weights, ...] = ("int8", "int4")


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


def wide(size: Size = "full") -> list[Spec]:
    """Every rung for each further architecture, and whole steps, stacks of experts, and quantised stacks."""
    specs = []
    for config in WIDE:
        long = LONG if (config.features.window or 0) < LONG else 2 * LONG  # So that the window hides something.
        operator, block = _telling_kinds(config)
        specs += [Spec(operator, config, 4, long), Spec(block, config, 1, long), Spec("layer", config, 4, long)]
        specs += [Spec("stack", config, 1, long), Spec(WHOLE_STEP, config, 1, SHORT)]
    specs += [Spec(WHOLE_STEP, config, batch) for config, batch in zip(DENSE, (1, 1, 8), strict=True)]
    for weights in QUANTISED:
        specs += [Spec("stack", DENSE[0].quantised(weights), 4), Spec(WHOLE_STEP, DENSE[1].quantised(weights))]
        specs.append(Spec("stack", WIDE[-2].quantised(weights)))
    return [spec.tiny() for spec in specs] if size == "tiny" else specs


def _telling_kinds(config: Config) -> tuple[str, str]:
    """The operator and the block in which a model's features show most."""
    features = config.features
    if features.mixture:
        return "routing", "moe"
    if features.qkv_bias or features.rotary_share or features.norm_across_heads:
        return "rope", "qkv"
    return "attention", "mlp" if features.local_theta else "attention_out"


def _built_in() -> Iterator[Spec]:
    """The loads go round, so that each kind and each model meets both batches and both contexts."""
    for row, kind in enumerate(KINDS):
        for column, config in enumerate(MIXTURES if kind in NEED_EXPERTS else DENSE):
            load = LOADS[(row + column) % len(LOADS)]
            for batch, context in dict.fromkeys([LOADS[0], load] if kind == "stack" else [load]):
                yield Spec(kind, config, batch, context)


def _of_model(config: Config) -> Iterator[Spec]:
    """Without the kinds that the model's sizes rule out."""
    lacking = set() if config.experts else set(NEED_EXPERTS)
    if config.head_dim not in (32, 64, 128, 256):
        lacking.add("recurrent")
    if config.hidden % 16:
        lacking.add("int4_gemv")
    return (Spec(kind, config, *load) for kind in KINDS if kind not in lacking for load in LOADS[:2])
