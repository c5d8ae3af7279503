import copy

import pytest
import torch
import transformers

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 80,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 150,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LONG_ROPE = {"short_factor": [1.0, 1.1, 1.3, 1.7, 2.0, 3.0], "long_factor": [9.0] * 6, "partial_rotary_factor": 0.5}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "llama3", **LLAMA_3}},
    "mistral": {"sliding_window": 6, "hidden_act": "gelu", "num_attention_heads": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "gemma2": {
        **ALTERNATING,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 9,
    },
    "gemma3_text": {
        **ALTERNATING,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 16,
    },
    "phi3": {
        "hidden_size": 96,
        "head_dim": 24,
        "original_max_position_embeddings": 256,
        "rope_parameters": {"rope_type": "longrope", **LONG_ROPE},
    },
    "olmo2": {},
    "granite": {
        "embedding_multiplier": 3,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2,
    },
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
}
"""Between them they have every feature that a Hugging Face configuration can ask for."""


def pytest_generate_tests(metafunc):
    if "model_type" in metafunc.fixturenames:
        metafunc.parametrize("model_type", ARCHITECTURES)


@pytest.fixture(scope="session")
def small_model():
    """Makes a random model in which every weight matters, the biases and the norms' too."""

    def make(model_type, **changes):
        keys = copy.deepcopy(SMALL | ARCHITECTURES[model_type] | changes)
        config = transformers.AutoConfig.for_model(model_type, **keys)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        for weight in model.requires_grad_(False).parameters():
            if weight.dim() == 1:
                weight += 0.3 * torch.randn_like(weight)
            else:
                weight.normal_(std=weight.shape[-1] ** -0.5)
        return model.eval()

    return make
