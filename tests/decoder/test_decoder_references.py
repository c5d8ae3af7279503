"""The tasks' references against transformers' own modules, with the same weights."""

import functools
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.minimax import modeling_minimax as minimax
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

from kernelloop.inference.generation.weights import stack_weights
from kernelloop.tasks.decoder import Spec
from kernelloop.tasks.decoder.config import DENSE, MIXTURES
from kernelloop.tasks.decoder.reading import describe

close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def build(spec):
    names = {}
    exec(spec.task.source, names)
    return names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()


def sizes(config):
    return {
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden,
        "intermediate_size": config.intermediate,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab,
        "rms_norm_eps": config.eps,
    }


def in_transformers(ours, config):
    rope = {"rope_type": "default", "rope_theta": config.theta}
    if config.stretch:
        keys = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        rope |= {"rope_type": "llama3", **dict(zip(keys, config.stretch, strict=True))}
    kind = transformers.Qwen3Config if config.qk_norm else transformers.LlamaConfig
    theirs = transformers.AutoModelForCausalLM.from_config(
        kind(**sizes(config), rope_parameters=rope, max_position_embeddings=131_072)
    )
    weights = {"model.norm": ours.head_norm, "lm_head": ours.head, "model.embed_tokens": ours.head}
    for i in range(config.layers):
        groups = ours.qkv[i].view(config.kv_heads, -1, config.head_dim, config.hidden)
        q, k, v = (part.reshape(-1, config.hidden) for part in (groups[:, :-2], groups[:, -2], groups[:, -1]))
        gate, up = ours.gate_up[i].chunk(2)
        layer = {"input_layernorm": ours.attention_norm[i], "post_attention_layernorm": ours.mlp_norm[i]}
        layer |= {f"self_attn.{name}_proj": part for name, part in zip("qkvo", (q, k, v, ours.out[i]), strict=True)}
        layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": ours.down[i]}
        if config.qk_norm:
            layer |= {"self_attn.q_norm": ours.qk_gains[i, 0], "self_attn.k_norm": ours.qk_gains[i, 1]}
        weights |= {f"model.layers.{i}.{name}": part for name, part in layer.items()}
    theirs.load_state_dict({f"{name}.weight": part for name, part in weights.items()})
    return theirs.eval()


@pytest.mark.parametrize("config", DENSE, ids=lambda config: config.name)
def test_the_stack_gives_the_logits_and_the_cache_of_transformers(config):
    spec = Spec("stack_head", config, batch=4, context=4096).tiny()
    ours, (x, keys, values, position) = build(spec)
    ours.qkv += 0.05 * torch.randn_like(ours.qkv)  # So that no key equals a query.
    theirs, old_keys, old_values = in_transformers(ours, spec.config), keys.clone(), values.clone()
    logits = ours(x, keys, values, position)
    for row, length in enumerate(position.tolist()):
        cache = transformers.DynamicCache()
        for i in range(spec.layers):
            cache.update(old_keys[i, row, None, :, :length], old_values[i, row, None, :, :length], i)
        close(logits[row], theirs(inputs_embeds=x[row, None, None], past_key_values=cache).logits[0, 0])
        for i, layer in enumerate(cache.layers):
            close(keys[i, row, :, : length + 1], layer.keys[0])
            close(values[i, row, :, : length + 1], layer.values[0])
        assert torch.equal(keys[:, row, :, length + 1 :], old_keys[:, row, :, length + 1 :])


def test_the_step_of_each_type_gives_the_logits_of_transformers(small_model, model_type):
    theirs, tokens = small_model(model_type), torch.randint(150, (2, 12))
    config = describe(theirs)
    ours, (_, keys, values, _) = build(Spec("step", config, batch=2, context=16, dtype="float32"))
    weights = stack_weights(theirs, config, torch.device("cpu"))
    rows = torch.arange(weights["qkv"].shape[1]).view(-1, config.head_dim)
    parts = rows.split([config.heads, config.kv_heads, config.kv_heads])
    by_group = torch.cat([part.view(config.kv_heads, -1) for part in parts], 1).flatten()
    for name, weight in ours.named_parameters():
        weight.copy_(weights[name][:, by_group] if name.startswith("qkv") else weights[name].view(weight.shape))
    logits = [ours(tokens[:, index], keys, values, torch.tensor([index] * 2))[0] for index in range(12)]
    close(torch.stack(logits, 1), theirs(tokens).logits)


@pytest.mark.parametrize("config", DENSE[1:], ids=lambda config: config.name)
def test_the_blocks_in_a_row_are_the_stack(config):
    spec = Spec("stack_head", replace(config.tiny(), layers=1), batch=4, context=64, dtype="float32")
    whole, (x, keys, values, position) = build(spec)

    def block(kind, **weights):
        model = build(replace(spec, kind=kind))[0]
        model.load_state_dict(weights)
        return model

    gains = {"qk_gains": whole.qk_gains[0]} if config.qk_norm else {}
    cache = keys[0].clone(), values[0].clone(), position
    q = block("qkv", norm=whole.attention_norm[0], qkv=whole.qkv[0], rope=whole.rope, **gains)(x, *cache)
    y = block("attention_out", out=whole.out[0])(x, q, *cache)
    y = block("mlp", norm=whole.mlp_norm[0], gate_up=whole.gate_up[0], down=whole.down[0])(y)
    logits, tokens = block("head", norm=whole.head_norm, head=whole.head)(y)
    expected = whole(x, keys, values, position)
    close(logits, expected)
    assert torch.equal(tokens, expected.argmax(-1))


def test_the_mixture_is_that_of_qwen3():
    spec = Spec("moe", MIXTURES[0], batch=4).tiny()
    ours, (x, _) = build(spec)
    mixture = {"num_experts": spec.config.experts, "num_experts_per_tok": spec.config.top_k, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(
        **sizes(spec.config), **mixture, moe_intermediate_size=spec.config.intermediate, experts_implementation="eager"
    )
    theirs, router = qwen3_moe.Qwen3MoeSparseMoeBlock(config), torch.randn(spec.config.experts, x.shape[1]) / 8
    theirs.load_state_dict(
        {"gate.weight": router, "experts.gate_up_proj": ours.gate_up, "experts.down_proj": ours.down}
    )
    close(ours(x, x @ router.T), theirs(x[:, None])[:, 0])
    close(build(replace(spec, kind="routing"))[0](x @ router.T), theirs.gate(x)[1:])


def test_the_recurrence_is_minimax_lightning_attention_without_its_norm_and_gate():
    spec = Spec("recurrent", replace(DENSE[0].tiny(), layers=1), batch=4, dtype="float32")
    ours, (x, state) = build(spec)
    theirs = minimax.MiniMaxLightningAttention(transformers.MiniMaxConfig(**sizes(spec.config)), layer_idx=0)
    theirs.norm = torch.nn.Identity()
    theirs.output_gate.weight.zero_()  # Which halves the output.
    theirs.out_proj.weight.copy_(2 * ours.out[0] * spec.config.head_dim**-0.5)
    theirs.qkv_proj.weight.copy_(ours.qkv[0])
    theirs.slope_rate.copy_(-ours.decay[0, :, None, None].log())
    ours.down.zero_()
    cache = minimax.MiniMaxCache()
    cache.set_linear_cache(0, state[0].clone())
    normed = torch.nn.functional.rms_norm(x, x.shape[1:], ours.attention_norm[0], spec.config.eps)
    mixed, new_state = theirs(normed[:, None], None, None, cache)
    close(ours(x, state), x + mixed[:, 0])
    close(state[0], new_state)
