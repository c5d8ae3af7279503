"""Generates from a model's folder or name. All that can be refused is refused before its weights load."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from kernelloop.compiler.decoder import Weights
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.inference.generation.model import LoopedModel, check_tunable, description, find_device
from kernelloop.inference.generation.request import Continuation, Decoding, Prompt, check_fit, context_for, encode
from kernelloop.policy.checkpoint import CONFIG, located
from kernelloop.tasks.decoder.reading import Inexpressible, skeleton

Precision = Literal["bfloat16", "float16", "float32"]


def generate(
    model: str | Path,
    prompts: str | Sequence[Prompt],
    *,
    weights: Weights = "float",
    dtype: Precision | None = None,
    device: str | None = None,
    tune: bool = False,
    streamer: Callable[[Any], Any] | None = None,
    **options: Any,
) -> list[Continuation]:
    """Loads a model, and continues the prompts as `LoopedModel.generate` does.

    `dtype` is by default the checkpoint's on a GPU, and float32 on a CPU. `streamer` makes one from the tokenizer.
    With `tune`, `LoopedModel.tune` runs first.
    """
    name, where, decoding = located(model), find_device(device), validate(Decoding, options, "options")
    if tune:
        check_tunable(where)
    try:
        empty = skeleton(_config_file(name))
    except Inexpressible as error:
        raise UserError(f"the looped kernel cannot run {model}: {error}") from None
    precision = getattr(torch, dtype) if dtype else torch.float32 if where.type == "cpu" else empty.dtype
    config = description(empty.to(precision), weights)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    tokenizer = _load(transformers.AutoTokenizer, name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes when the files are missing.
        raise UserError(f"{model} has no tokenizer")
    context = context_for(encode(prompts, tokenizer, empty.config, decoding), decoding)
    tables = (1 if config.features.tied else 2) * config.vocab * config.hidden * precision.itemsize
    held = config.weight_bytes(precision.itemsize) + tables
    check_fit({"weights": held, "cache": config.cache_bytes(len(prompts), context, precision.itemsize)}, where)
    loaded, report = _load(
        transformers.AutoModelForCausalLM, name, dtype=precision, attn_implementation="sdpa", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{model} lacks {len(missing)} of its weights, such as {missing[0]}")
    try:
        looped = LoopedModel(loaded, tokenizer, weights=weights, device=where)
    except torch.OutOfMemoryError:
        raise UserError(f"{model} does not fit: the GPU ran out of memory while its weights loaded") from None
    if tune:
        looped.tune(prompts, **options)
    return looped.generate(prompts, streamer=streamer and streamer(tokenizer), **options)


def _config_file(name: str) -> Path:
    if Path(name).is_dir():
        if not (Path(name) / CONFIG).is_file():
            raise UserError(f"{name} has no {CONFIG}. If it is an adapter, merge it with `kernelloop export`")
        return Path(name) / CONFIG
    if Path(name).exists():
        raise UserError(f"{name} is a file: give the folder that holds the model")
    try:
        return Path(transformers.utils.cached_file(name, CONFIG) or "")
    except (OSError, ValueError):
        raise UserError(f"{name} is neither a folder nor a model that the Hugging Face hub serves") from None


def _load(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # transformers and safetensors raise many kinds, which all mean this to the user.
        what = "tokenizer" if kind is transformers.AutoTokenizer else "weights"
        raise UserError(f"cannot load the {what} of {name}: {str(error)[:300]}") from None
