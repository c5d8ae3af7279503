"""Describes a Hugging Face model as a `Config`, or says why it cannot be.

transformers builds the model without its weights, and the description is read from the modules that it built. So its
defaults and its older spellings of a key all hold, and a key that a model ignores is ignored here too.
transformers and torch are imported only when a configuration is read: the judge needs neither for this package.
"""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from kernelloop.compiler.decoder import Features
from kernelloop.compiler.decoder.features import Activation
from kernelloop.core.errors import UserError, explain
from kernelloop.core.files import read_text
from kernelloop.tasks.decoder.config import Config

MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"),
    *("phi3", "olmo2", "granite", "mixtral", "qwen3_moe"),
)
"""Those whose code the description is tested against. Another's may do what its modules do not show."""
ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"], "gelu_tanh"),
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
LAYER_TYPES = ("full_attention", "sliding_attention")
MAX_HEAD_DIM = 256
MAX_GROUP = 16
MAX_EXPERTS = 1024
MAX_BYTES = 1 << 20

Count = Annotated[int, Field(gt=0, le=1 << 20)]


class _Limits(BaseModel):
    """Checked before transformers builds anything of these sizes."""

    num_hidden_layers: Annotated[int, Field(gt=0, le=256)] = 1
    hidden_size: Count = 1
    intermediate_size: Count = 1
    num_attention_heads: Count = 1
    vocab_size: Count = 1
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0


class Inexpressible(ValueError):
    """The model does something that a `Config` cannot say."""


def read_config(path: str | Path, context: int) -> Config:
    """A Hugging Face `config.json`, or the folder that holds one, for tasks of up to `context` positions."""
    path = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    name = path.absolute().parent.name if path.stem == "config" else path.stem
    try:
        model = skeleton(path)
        if context > (limit := rope_limit(model.config) or context):
            raise Inexpressible(f"its RoPE changes past {limit:,} positions, and the tasks have {context:,}")
        return describe(model, re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:40] or "model")
    except Inexpressible as error:
        raise UserError(f"{path} cannot be made into decoder tasks: {error}") from None


def skeleton(path: Path) -> Any:
    """The model of a `config.json`, on the meta device."""
    try:
        keys = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error})") from None
    if not isinstance(keys, dict):
        raise UserError(f"{path} is not a model's configuration: expected one JSON object")
    _check_keys(keys)
    try:
        _Limits.model_validate(keys)
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error)}") from None

    import torch
    import transformers

    try:
        config = transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(keys)
        _check_choices(config)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config)
    except Inexpressible:
        raise
    except Exception as error:  # Its checks raise many kinds.
        raise UserError(f"{path}: transformers cannot read it: {str(error)[:300]}") from None


def describe(model: Any, name: str = "model") -> Config:
    """The description of a transformers model, whose weights are not read."""
    config = model.config
    _check_keys(config.to_dict())
    _check_choices(config)
    layer = model.base_model.layers[0] if hasattr(model.base_model, "layers") else None
    if layer is None or model.get_output_embeddings() is None:
        raise Inexpressible(f"it is a {type(model).__name__}, and not a plain model for causal language modelling")
    attention, mlp = layer.self_attn, layer.mlp
    if len({hasattr(each.mlp, "experts") for each in model.base_model.layers}) > 1:
        raise Inexpressible("only some of its layers are mixtures of experts")
    mixture = hasattr(mlp, "experts")
    heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, attention.head_dim
    experts, top_k = (mlp.gate.num_experts, mlp.gate.top_k) if mixture else (0, 0)
    reasons = {
        f"its head_dim is {head_dim}, and not even and at most {MAX_HEAD_DIM}": head_dim % 2 or head_dim > MAX_HEAD_DIM,
        f"its {heads} heads do not divide among {kv_heads} KV heads": heads % kv_heads,
        f"more than {MAX_GROUP} heads share a KV head": heads > MAX_GROUP * kv_heads,
        f"it chooses {top_k} of {experts} experts": mixture and not 1 <= top_k <= experts <= MAX_EXPERTS,
        "its attention is not causal": not attention.is_causal,
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise Inexpressible("; ".join(found))
    window = _windows(model)
    theta, stretch, rope = _rope(model, window.get("sliding"))
    features = Features(
        activation=ACTIVATIONS[_activation(config)],
        mixture=mixture,
        renormalised=getattr(mlp.gate, "norm_topk_prob", True) if mixture else True,
        **_norms_and_biases(layer) | _multipliers(model) | window | rope,
    )
    intermediate = mlp.experts.intermediate_dim if mixture else mlp.down_proj.in_features
    sizes = len(model.base_model.layers), config.hidden_size, intermediate, heads, kv_heads, head_dim, config.vocab_size
    qk_norm = hasattr(attention, "q_norm")
    return Config(name, *sizes, float(config.rms_norm_eps), theta, stretch, qk_norm, experts, top_k, features)


def rope_limit(config: Any) -> int | None:
    """The context past which RoPE's frequencies change, if they do. One table cannot follow that."""
    limits = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else config.max_position_embeddings
        for rope in _ropes(config).values()
        if rope["rope_type"] in ("longrope", "dynamic")
    ]
    return min(limits, default=None)


def _check_keys(keys: dict[str, Any]) -> None:
    if (model_type := keys.get("model_type")) not in MODEL_TYPES:
        raise Inexpressible(f"its model_type is {model_type!r:.40}, and not one of {', '.join(MODEL_TYPES)}")
    if (quantisation := keys.get("quantization_config")) is not None:
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
        raise Inexpressible(
            f"it has a quantization_config ({method!r:.40}), and no such format is read. Use the unquantised model"
        )


def _check_choices(config: Any) -> None:
    if (activation := _activation(config)) not in ACTIVATIONS:
        raise Inexpressible(f"its activation is {activation!r:.40}, and not a SiLU or a GELU")
    for rope in _ropes(config).values():
        if rope["rope_type"] not in ROPE_TYPES:
            raise Inexpressible(
                f"its RoPE scaling is {rope['rope_type']!r:.40}, and not one of {', '.join(ROPE_TYPES)}"
            )
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in LAYER_TYPES:
            raise Inexpressible(f"it has layers of type {kind!r:.40}")


def _declared(config: Any, key: str, default: Any = None) -> Any:
    """A key's value, if the configuration's class has that key. It keeps unknown keys too, which nothing reads."""
    return getattr(config, key) if hasattr(type(config), key) else default


def _activation(config: Any) -> str:
    return _declared(config, "hidden_activation") or config.hidden_act


def _ropes(config: Any) -> dict[str | None, dict[str, Any]]:
    """RoPE's parameters by type of layer, or under None if all layers have the same."""
    parameters = config.rope_parameters
    by_type: dict[str | None, Any] = {kind: parameters[kind] for kind in LAYER_TYPES if kind in parameters}
    return by_type or {None: parameters}


def _norms_and_biases(layer: Any) -> dict[str, Any]:
    import torch

    parameters, attention, norm = dict(layer.named_parameters()), layer.self_attn, layer.post_attention_layernorm
    with torch.device("cpu"):
        probe = type(norm)(1).requires_grad_(False)
        probe.weight.zero_()
        unit_offset = bool(probe(torch.ones(1)))
    return {
        "qkv_bias": "self_attn.q_proj.bias" in parameters,
        "out_bias": "self_attn.o_proj.bias" in parameters,
        "mlp_bias": "mlp.down_proj.bias" in parameters,
        "pre_norm": hasattr(layer, "input_layernorm"),
        "post_norm": hasattr(layer, "post_feedforward_layernorm"),
        "unit_offset": unit_offset,
        "norm_across_heads": hasattr(attention, "q_norm") and len(attention.q_norm.weight) != attention.head_dim,
    }


def _multipliers(model: Any) -> dict[str, Any]:
    import torch

    config, embedding, attention = model.config, model.get_input_embeddings(), model.base_model.layers[0].self_attn
    rounded = torch.tensor(getattr(embedding, "scalar_embed_scale", 1.0), dtype=embedding.weight.dtype, device="cpu")
    divisor = _declared(config, "logits_scaling", 1)
    scales = {
        "embedding_scale": (float(rounded) * _declared(config, "embedding_multiplier", 1), 1),
        "branch_scale": (_declared(config, "residual_multiplier", 1), 1),
        "logit_scale": (divisor and 1 / divisor, 1),
        "score_scale": (attention.scaling, attention.head_dim**-0.5),
        "score_cap": (_declared(config, "attn_logit_softcapping"), None),
        "logit_cap": (_declared(config, "final_logit_softcapping"), None),
    }
    if config.model_type == "gemma3_text":  # Its configuration has the key, but its attention does not apply it.
        del scales["score_cap"]
    found: dict[str, Any] = {name: float(value) for name, (value, usual) in scales.items() if value != usual}
    for name, value in found.items():
        if not 0 < value < math.inf:
            raise Inexpressible(f"its {name} is {value}, and not a positive number")
    return found | {"tied": model.get_output_embeddings().weight is embedding.weight}


def _windows(model: Any) -> dict[str, Any]:
    """With the shortest pattern of layers that repeats."""
    common = getattr(model.config, "sliding_window", None) if hasattr(type(model.config), "sliding_window") else None
    windows = [getattr(layer.self_attn, "sliding_window", common) for layer in model.base_model.layers]
    window = next((window for window in windows if window is not None), None)
    if window is None:
        return {}
    if window < 1:
        raise Inexpressible(f"its sliding window is {window}")
    slides = [own is not None for own in windows]
    period = next(period for period in range(1, len(slides) + 1) if slides[period:] == slides[: len(slides) - period])
    return {"window": window, "sliding": tuple(slides[:period])}


def _rope(model: Any, sliding: tuple[bool, ...] | None) -> tuple[float, Any, dict[str, Any]]:
    """The base, Llama 3's scaling, and the features. Any other scaling is read from the frequencies that it gives."""
    import torch

    ropes, head_dim, features = _ropes(model.config), model.base_model.layers[0].self_attn.head_dim, dict[str, Any]()
    kind = None if None in ropes else LAYER_TYPES[sliding is not None and all(sliding)]
    if kind == "full_attention" and sliding and (local := ropes["sliding_attention"]) != ropes[kind]:
        if local["rope_type"] != "default" or ropes[kind]["rope_type"] not in ("default", "linear", "llama3"):
            raise Inexpressible("its two types of layer scale RoPE in different ways")
        features["local_theta"] = float(local["rope_theta"])
    rope, prefix = ropes[kind], f"{kind}_" if kind else ""
    with torch.device("cpu"):
        rotary = type(model.base_model.rotary_emb)(model.config)
    frequencies, scale = getattr(rotary, f"{prefix}inv_freq").tolist(), getattr(rotary, f"{prefix}attention_scaling")
    theta, half = float(rope["rope_theta"]), len(frequencies)
    if not 0 < 2 * half <= head_dim or not all(0 < frequency < math.inf for frequency in frequencies):
        raise Inexpressible("its RoPE has no usable frequencies")
    if 2 * half < head_dim:
        share = 2 * half / head_dim
        features["rotary_share"] = share if int(head_dim * share) == 2 * half else math.nextafter(share, 1)
    if scale != 1:
        features["rope_scale"] = float(scale)
    if rope["rope_type"] == "llama3":
        factors = (float(rope[key]) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        return theta, (*factors, rope["original_max_position_embeddings"]), features
    slowdown = tuple(float(f"{theta ** (-i / half) / frequency:.6g}") for i, frequency in enumerate(frequencies))
    if not all(math.isclose(each, slowdown[0], rel_tol=1e-5) for each in slowdown):
        features["slowdown"] = slowdown
    elif slowdown[0] != 1:
        features["slowdown"] = slowdown[:1]
    return theta, None, features
