"""A trained model or adapter as a folder that is ready for the hub."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from kernelloop.core.errors import UserError, cannot
from kernelloop.core.files import write_atomic
from kernelloop.policy import LocalModel
from kernelloop.policy.checkpoint import loading
from kernelloop.training.card import CARD, card_files

Dtype = Literal["auto", "float32", "float16", "bfloat16"]


def export(
    name: str,
    output: Path,
    *,
    dtype: Dtype = "auto",
    shard_megabytes: int = 4000,
    licence: str | None = None,
    report: Path | Sequence[Path] | None = None,
) -> None:
    """An adapter is merged into its base. `output` appears whole or not at all."""
    found = LocalModel(name)
    name, base = found.name, found.base
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is there already: choose a new or empty folder")
    files = card_files(name, base, licence, [report] if isinstance(report, Path) else report or ())

    import torch
    from transformers import AutoModelForCausalLM, logging

    from kernelloop.training import models

    logging.disable_progress_bar()
    tokenizer = models.load_tokenizer(name)
    with loading(name):
        model: Any = AutoModelForCausalLM.from_pretrained(base or name, dtype=torch.float32 if base else "auto")
        if base:  # It stays float32 unless asked: 16 bits would round away updates as small as RL's.
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, name).merge_and_unload()
    models.end_with(model, tokenizer)
    with cannot(f"write {output}"):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            draft = Path(scratch, "model")
            model = model if dtype == "auto" else model.to(getattr(torch, dtype))
            model.save_pretrained(draft, max_shard_size=f"{shard_megabytes}MB")
            tokenizer.save_pretrained(draft)
            for file, text in files.items():
                write_atomic(draft / file, text)
            for weights in draft.glob("*.safetensors"):  # They are written for their owner's eyes only.
                shutil.copymode(draft / CARD, weights)
            draft.replace(output)
