"""Stacks a transformers model's weights by layer for the kernel, and leaves the model with views of the stacks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from kernelloop.compiler.decoder import DecoderVariant
from kernelloop.compiler.decoder.variant import MATRICES
from kernelloop.inference.generation.quantise import Dequantised, quantise
from kernelloop.inference.generation.request import free_memory
from kernelloop.tasks.decoder import Config
from kernelloop.tasks.decoder.reading import Inexpressible

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def sources(layer: nn.Module, variant: DecoderVariant) -> dict[str, list[str]]:
    """For each stack, the names of a layer's parameters whose rows it holds, in order."""
    after_attention = "attention_post_norm" if variant.post_norm else "mlp_norm"
    spellings = {
        "attention_norm": ["input_layernorm.weight"],
        "qkv": [f"self_attn.{name}_proj.weight" for name in ("q", "k", "v", "qkv")],
        "qkv_bias": [f"self_attn.{name}_proj.bias" for name in "qkv"],
        "qk_gains": ["self_attn.q_norm.weight", "self_attn.k_norm.weight"],
        "out": ["self_attn.o_proj.weight"],
        "out_bias": ["self_attn.o_proj.bias"],
        "mlp_norm": ["pre_feedforward_layernorm.weight"],
        "router": ["mlp.gate.weight"],
        "gate_up": [*(f"mlp.{name}_proj.weight" for name in ("gate", "up", "gate_up")), "mlp.experts.gate_up_proj"],
        "gate_up_bias": ["mlp.gate_proj.bias", "mlp.up_proj.bias"],
        "down": ["mlp.down_proj.weight", "mlp.experts.down_proj"],
        "down_bias": ["mlp.down_proj.bias"],
        "mlp_post_norm": ["post_feedforward_layernorm.weight"],
    } | {after_attention: ["post_attention_layernorm.weight"]}
    present = dict(layer.named_parameters())
    if unknown := sorted(present.keys() - {name for names in spellings.values() for name in names}):
        raise Inexpressible(f"its layers have a weight {unknown[0]}, as after quantising or with an unmerged adapter")
    found = {stack: [name for name in names if name in present] for stack, names in spellings.items()}
    return {stack: names for stack, names in found.items() if names}


def check_weights(model: Any, config: Config) -> None:
    """Refuses a model whose weights cannot be stacked. It reads none of them."""
    variant, layers = config.variant(), model.base_model.layers
    if any(sources(layer, variant) != sources(layers[0], variant) for layer in layers):
        raise Inexpressible("its layers do not all have the same weights")
    for table in model.get_input_embeddings(), model.get_output_embeddings():
        if [name for name, _ in table.named_parameters()] != ["weight"]:
            raise Inexpressible("its embedding or its LM head is not a plain matrix")
    if (dtypes := {weight.dtype for weight in model.parameters()}) not in [{dtype} for dtype in DTYPES]:
        found = " and ".join(sorted(map(str, dtypes)))
        raise Inexpressible(f"its weights are {found}, and not all one of bfloat16, float16 and float32")
    widths = config.hidden, config.intermediate, config.heads * config.head_dim
    if variant.bits and (odd := [width for width in widths if width % 8]):
        raise Inexpressible(f"a matrix of {odd[0]} columns cannot be quantised: that takes a multiple of 8")


@torch.no_grad()
def stack_weights(model: Any, config: Config, device: torch.device) -> dict[str, Tensor]:
    """The kernel's weights on `device`, to which the model moves too. Each old weight is freed once it is copied."""
    variant, layers = config.variant(), model.base_model.layers
    if device.type == "cuda" and free_memory(device) < config.weight_bytes(model.dtype.itemsize):
        model.cpu()  # There is no room for a stack beside the weights that it replaces.
        torch.cuda.empty_cache()
    stacks: dict[str, Tensor] = {}
    for name, parts in sources(layers[0], variant).items():
        bits = variant.bits if name in MATRICES else None
        for index, layer in enumerate(layers):
            weights = [layer.get_parameter(part) for part in parts]
            joined = torch.cat([weight.to(device) for weight in weights])
            stored = dict(zip((name, f"{name}_scale"), quantise(joined, bits), strict=True)) if bits else {name: joined}
            for key, value in stored.items():
                if index == 0:
                    stacks[key] = value.new_empty(len(layers), *value.shape)
                stacks[key][index] = value
            views = (stacks[key][index].split([len(weight) for weight in weights]) for key in stored)
            for part, *own in zip(parts, *views, strict=True):
                _repoint(layer, part, *own)
        if device.type == "cuda":
            torch.cuda.empty_cache()
    model.to(device)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for table in embedding, head:
        table.data = table.data.contiguous()
    return stacks | {"embedding": embedding.data, "head": head.data, "head_norm": model.base_model.norm.weight.data}


def _repoint(layer: nn.Module, name: str, view: Tensor, scales: Tensor | None = None) -> None:
    weight = layer.get_parameter(name)
    if scales is None:
        weight.data = view
    else:
        owner, _, attribute = name.rpartition(".")
        weight.data = scales.new_empty(0)
        parametrize.register_parametrization(
            layer.get_submodule(owner), attribute, Dequantised(view, scales), unsafe=True
        )
