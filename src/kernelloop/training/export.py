"""A trained model or adapter as a folder that is ready for the hub."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal

from kernelloop.errors import UserError
from kernelloop.files import read_text, write_atomic
from kernelloop.markdown import plain, table
from kernelloop.policy import LocalModel
from kernelloop.training.output import read_summary

Dtype = Literal["auto", "float32", "float16", "bfloat16"]

USE = """\
It expects kernelloop's prompt, which holds a task's source and its traced ops. Its kernels can be wrong, so use it
with the judge:

```sh
kernelloop write task.py --model THIS_MODEL --output kernel.py
```
"""


def export(
    name: str,
    output: Path,
    *,
    dtype: Dtype = "auto",
    shard_megabytes: int = 4000,
    licence: str | None = None,
    report: Path | None = None,
) -> None:
    """An adapter is merged into its base. `output` appears whole or not at all."""
    base = LocalModel(name).base
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is there already: choose a new or empty folder")
    card = _card(name, base, licence, report)

    import torch
    from transformers import AutoModelForCausalLM

    from kernelloop.training import models

    tokenizer = models.load_tokenizer(name)
    with models.loading(name):
        model: Any = AutoModelForCausalLM.from_pretrained(base or name, dtype=torch.float32 if base else "auto")
        if base:  # It stays float32 unless asked: 16 bits would round away updates as small as RL's.
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, name).merge_and_unload()
    models.end_with(model, tokenizer)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            draft = Path(scratch, "model")
            model = model if dtype == "auto" else model.to(getattr(torch, dtype))
            model.save_pretrained(draft, max_shard_size=f"{shard_megabytes}MB")
            tokenizer.save_pretrained(draft)
            write_atomic(draft / "README.md", card)
            for weights in draft.glob("*.safetensors"):  # They are written for their owner's eyes only.
                shutil.copymode(draft / "README.md", weights)
            draft.replace(output)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror or error}") from None


def _card(name: str, base: str | None, licence: str | None, report: Path | None) -> str:
    on_the_hub = base if base and not Path(base).exists() else None
    head = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["kernelloop", "triton"]}
    head |= {key: value for key, value in {"license": licence, "base_model": on_the_hub}.items() if value}
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in head.items()), "---", ""]
    lines += ["# A model that writes GPU kernels", "", USE]
    if base:
        lines += [f"It is a LoRA adapter merged into {plain(on_the_hub or Path(base).name)}.", ""]
    if summary := read_summary(Path(name)):
        stage = "SFT" if summary.judge_share is None else "GRPO"
        lines += [f"Its last stage was {stage}: {summary.steps:,} steps on {summary.rows:,} rows.", ""]
    return "\n".join([*lines, *(_scores(report) if report else ["No scores were given for this card."])]) + "\n"


def _scores(path: Path) -> list[str]:
    try:
        report = json.loads(read_text(path))
        how = f"{report['protocol']} protocol, {report['policy']} policy, {report['gpu'] or 'no GPU'}"
        rows = [
            (_public(model), s["tasks"], f"{s['correct']:.1%}", f"{s['speedup']:.2f}x" if s["speedup"] else "-")
            for model, s in report["models"].items()
        ]
        title = f"## Scores on {plain(_public(report['suite']))}"
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is not a report.json of kernelloop") from None
    return [title, "", f"{plain(how)}.", "", table(("model", "tasks", "correct", "mean speedup"), rows)]


def _public(name: str) -> str:
    """A card is published, so it shows no path of this machine."""
    return Path(name).name if name.startswith(("/", ".", "~")) else name
