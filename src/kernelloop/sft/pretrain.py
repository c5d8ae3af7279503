"""Pre-training's settings and entry point: SFT on a stream of fresh pairs."""

import shutil
from collections.abc import Sequence
from math import ceil, floor
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from kernelloop.data.stream import PairStream
from kernelloop.sandbox.types import Device
from kernelloop.sft.ahead import AHEAD
from kernelloop.sft.config import SftConfig
from kernelloop.sft.samples import TrainingPair
from kernelloop.training import output, ownership
from kernelloop.training.config import Scratch, check_model, weights_to_load

MAX_PAIRS = 200_000_000
_OWN_BATCHES = "the stream makes its own batches"


class PretrainConfig(SftConfig):
    """SFT's keys, and those of the stream. `docs/recipes.md` explains them."""

    refused: ClassVar[dict[str, str]] = (
        SftConfig.refused
        | dict.fromkeys(["packing", "padding_free", "train_sampling_strategy", "shuffle_dataset"], _OWN_BATCHES)
        | {"num_train_epochs": "a stream has no end: set max_steps"}
    )

    draw: dict[str, Any] = Field(default_factory=dict)
    """Keys of the synthesiser that differ from curation's."""
    judged_sample: int = Field(default=300, ge=1, le=100_000)
    allow_unchecked: bool = False
    """An answer of the sample that compiles, and is too large for this judge to run, counts neither way."""
    examples: int | None = Field(default=None, ge=1, le=100_000)
    """How many of the stream's pairs the tokenizer is trained on. At least the judged sample."""
    repeats: int = Field(default=1, ge=1, le=16)
    """How often each pair is trained on, for a GPU that outruns the cores that draw."""
    block_batches: int = Field(default=8, ge=1, le=256)
    """So many batches are drawn together and sorted by length, to save padding."""
    ahead: float = Field(default=0, ge=0, le=1)
    """The share of each block that a recipe's `prepare` draws and stores, so that the GPU need not wait for it."""

    @model_validator(mode="after")
    def _fits_a_stream(self) -> Self:
        options = self.options
        if self.lora or self.renamed_copies:
            raise ValueError("lora and renamed_copies are for SFT: pre-training trains every weight, on fresh pairs")
        if self.validates:
            raise ValueError("pre-training has no validation: every batch is fresh, so its loss is a held-out loss")
        if options.get("max_steps", 0) < 1:
            raise ValueError("a stream has no end: set max_steps")
        if options["max_steps"] * self.pairs_a_step > MAX_PAIRS:
            raise ValueError(f"max_steps asks for more than the limit of {MAX_PAIRS:,} pairs")
        return self

    @property
    def pairs_a_step(self) -> int:
        return self._batch_size * self._batches_a_step

    @property
    def pairs_a_block(self) -> int:
        return self._batch_size * self.block_batches

    def blocks_after(self, step: int) -> range:
        """The blocks that later steps train on. Each of the data loader's workers has one open at a time."""
        lanes = max(1, self.options.get("dataloader_num_workers", 0))
        steps_a_lap = lanes * self.block_batches * self.repeats / self._batches_a_step
        return range(floor(step / steps_a_lap) * lanes, ceil(self.options["max_steps"] / steps_a_lap) * lanes)

    @property
    def _batch_size(self) -> int:
        return int(self.options.get("per_device_train_batch_size", 8))

    @property
    def _batches_a_step(self) -> int:
        return int(self.options.get("gradient_accumulation_steps", 1))


def pretrain(
    config: PretrainConfig,
    model: str | Scratch,
    stream: PairStream,
    examples: Sequence[TrainingPair],
    folder: Path,
    device: Device | None = None,
    title: str = "Pre-training",
) -> output.Summary:
    """Train `model` on `stream`, and save it in `folder`. Called again, it continues.

    A model from scratch gets a tokenizer that is trained on `examples`.
    """
    check_model(weights_to_load(model, folder), None)
    config.check(device)
    with ownership.claim(folder, config, model, stream.identity):
        if finished := ownership.finished(folder, config):
            return finished
        from kernelloop.sft.stream import run

        summary = run(config, weights_to_load(model, folder), stream, examples, folder, device, title)
        shutil.rmtree(folder / AHEAD, ignore_errors=True)
        return summary
