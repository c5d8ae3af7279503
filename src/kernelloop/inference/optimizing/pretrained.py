"""A Hugging Face model, with examples for one forward pass of it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from kernelloop.core.errors import UserError, cannot
from kernelloop.inference.optimizing.model import optimize
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.optimizing.report import Report
from kernelloop.policy.checkpoint import located

IMAGE_SIZE = 224


def optimize_pretrained(
    name: str, batch: int, tokens: int, dtype: str, device: str | None, random_weights: bool, options: OptimizeOptions
) -> Report:
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda needs an NVIDIA GPU; --device cpu verifies kernels without timing them")
    model = _loaded(name, dtype, random_weights).to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    report: Any = optimize(model, (), examples_for(model, batch, tokens), **options.model_dump()).report
    return report


def examples_for(model: Any, batch: int, tokens: int) -> dict[str, Any]:
    """Keyword arguments with random values: a text's first pass, without a cache, or a batch of images."""
    config, draws = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", IMAGE_SIZE)
        shape = batch, getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size))
        return {"pixel_values": torch.randn(shape, generator=draws).to(model.device, model.dtype)}
    if model.main_input_name != "input_ids":
        raise UserError(f"this command draws no {model.main_input_name}: call kernelloop.optimize with your examples")
    text = config.get_text_config()
    if tokens > (limit := getattr(text, "max_position_embeddings", tokens)):
        raise UserError(f"--tokens is {tokens:,}, and the model has {limit:,} positions")
    ids: Tensor = torch.randint(text.vocab_size, (batch, tokens), generator=draws).to(model.device)
    decoder = {"decoder_input_ids": ids.clone()} if config.is_encoder_decoder else {}
    return {"input_ids": ids} | decoder | ({"use_cache": False} if getattr(text, "use_cache", False) else {})


def _loaded(name: str, dtype: str, random_weights: bool) -> nn.Module:
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise UserError(f"no model folder {name}")
    with cannot(f"load {name}", Exception):  # transformers and safetensors raise many kinds.
        config = transformers.AutoConfig.from_pretrained(located(name), trust_remote_code=False)
        named = (getattr(transformers, each, None) for each in config.architectures or ())
        classes = (each for each in named if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel))
        kind: Any = next(classes, None) or transformers.MODEL_MAPPING[type(config)]
        if not random_weights:
            return kind.from_pretrained(located(name), dtype=dtype).eval()
        return kind._from_config(config, dtype=config.dtype if dtype == "auto" else getattr(torch, dtype)).eval()
