"""SFT's entry point."""

from collections.abc import Callable
from pathlib import Path

from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.types import Device
from kernelloop.sft.config import SftConfig
from kernelloop.sft.samples import read_samples
from kernelloop.sft.validation import split
from kernelloop.training import launch, output, ownership
from kernelloop.training.config import Scratch, check_model, weights_to_load
from kernelloop.training.inputs import LazyJudge
from kernelloop.training.provenance import Provenance


def train_sft(
    config: SftConfig,
    model: str | Scratch,
    data: Path,
    folder: Path,
    device: Device | None = None,
    judge: Callable[[], Judge] | None = None,
) -> output.Summary:
    """Train `model` on the samples in `data`, and save it in `folder`. Called again, it continues.

    `judge` gives the judge for validation, and is called only if one is needed. By default, one is started.
    """
    check_model(weights_to_load(model, folder), config.lora)
    config.check(device)
    samples = read_samples(data)
    # Saved runs hold a hash of this very text.
    text = ", ".join(f"Sample(prompt={sample.prompt!r}, reply={sample.reply!r})" for sample in samples)
    trained, held = split(samples, data, config) if config.validates else (samples, None)
    with LazyJudge(launch.spare_gpus(Settings(device=device))) as own:
        judges = held and held.prompts and launch.is_main_rank() and not ownership.finished(folder, config)
        started = (judge or own)() if judges else None
        taken = len(samples) - len(trained)
        with ownership.claim(folder, config, model, f"[{text}]", held_out=taken, made_by=Provenance.now(started)):
            if finished := ownership.finished(folder, config):
                return finished
            from kernelloop.sft.trainer import run

            return run(config, weights_to_load(model, folder), trained, folder, device, held, started)
