"""SFT's settings and its entry point."""

import hashlib
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from kernelloop.sandbox.types import Device
from kernelloop.sft.samples import read_samples
from kernelloop.training import output
from kernelloop.training.config import Scratch, TrainConfig, check_model

_OWN_LABELS = "the labels are always the reply and its end token"


class SftConfig(TrainConfig):
    """Also takes every field of TRL's `SFTConfig`. A sample over `max_length` is left out, never cut."""

    trainer: ClassVar[str] = "sft"
    refused: ClassVar[dict[str, str]] = TrainConfig.refused | {
        "assistant_only_loss": _OWN_LABELS,
        "completion_only_loss": _OWN_LABELS,
        "dataset_kwargs": _OWN_LABELS,
        "dataset_text_field": _OWN_LABELS,
        "chat_template_path": "the model's own template is used",
        "packing_strategy": "the others cut samples",
        "eos_token": "the chat template decides it",
    }

    renamed_copies: int | None = Field(default=None, ge=1, le=64)
    compile_layers: bool = False
    """Compile one layer for any length, and use it for all."""


def train_sft(
    config: SftConfig, model: str | Scratch, data: Path, folder: Path, device: Device | None = None
) -> output.Summary:
    """Train `model` on the samples in `data`, and save it in `folder`. Called again, it continues."""
    check_model(model, config.lora)
    config.check(device)
    samples = read_samples(data)
    digest = hashlib.sha256(repr(samples).encode()).hexdigest()[:16]
    settings = config.model_dump(mode="json") | {"model": output.identity(model, folder), "data": digest}
    with output.claim(folder, settings):
        if finished := output.read_summary(folder):
            return finished
        from kernelloop.sft.trainer import run

        return run(config, model, samples, folder, device)
