"""SFT's entry point."""

from pathlib import Path

from kernelloop.sandbox.types import Device
from kernelloop.sft.config import SftConfig
from kernelloop.sft.samples import read_samples
from kernelloop.training import output
from kernelloop.training.config import Scratch, check_model


def train_sft(
    config: SftConfig, model: str | Scratch, data: Path, folder: Path, device: Device | None = None
) -> output.Summary:
    """Train `model` on the samples in `data`, and save it in `folder`. Called again, it continues."""
    check_model(model, config.lora)
    config.check(device)
    samples = read_samples(data)
    # Saved runs hold a hash of this very text.
    text = ", ".join(f"Sample(prompt={sample.prompt!r}, reply={sample.reply!r})" for sample in samples)
    with output.claim(folder, config, model, f"[{text}]"):
        if finished := output.read_summary(folder):
            return finished
        from kernelloop.sft.trainer import run

        return run(config, model, samples, folder, device)
