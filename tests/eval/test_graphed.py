"""The sampler for small Llamas, against `transformers`. Without a GPU, Triton's interpreter runs its kernel."""

import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget

from kernelloop.policy import Sampling, decoding, graphed
from kernelloop.policy.rows import EncodedPrompt

PROMPTS = [[3], [5, 9, 2, 7], [5, 9, 2, 7], [*range(1, 24)] * 6, [8, 8]]
ROOMS = [12, 3, 10, 5, 1]


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=24, intermediate_size=48, initializer_range=0.3, **sizes | changes)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def check(device):
    model, heard = llama().to(device), {}
    replies = graphed.Batch(model, PROMPTS, ROOMS, (), 0.0, torch.float32).replies(ended=heard.__setitem__)
    for prompt, room, reply in zip(PROMPTS, ROOMS, replies, strict=True):
        ids = torch.tensor([prompt], device=device)
        whole = model.generate(ids, max_new_tokens=room, do_sample=False, eos_token_id=99, pad_token_id=0)
        assert reply == whole[0, len(prompt) :].tolist()
    assert heard == dict(enumerate(replies))
    end, count = replies[0][4], replies[0].index(replies[0][4]) + 1
    assert graphed.Batch(model, PROMPTS[:1], [12], {end}, 0.0, torch.float32).replies() == [replies[0][:count]]

    drawn = graphed.Batch(model, [[5, 9]] * 16, [1] * 16, {0}, 2.0, torch.float32).replies(seeded(device))
    noise = torch.empty(16, 24, device=device).exponential_(generator=seeded(device))
    chances = (model(torch.tensor([[5, 9]], device=device)).logits[0, -1] / 2).softmax(-1)
    assert drawn == (chances / noise).argmax(-1, keepdim=True).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_on_a_cpu_it_draws_what_transformers_does(temperature, monkeypatch):
    rows = [EncodedPrompt(str(place), *row, False) for place, row in enumerate(zip(PROMPTS, ROOMS, strict=True))]
    sample = functools.partial(decoding._sample, llama(), rows, {0}, Sampling(temperature=temperature))
    with mock.patch.object(decoding, "_PaddedBatch", None):
        replies = sample()
    monkeypatch.setattr(graphed, "suits", lambda _: False)
    assert replies == sample() and len({*map(len, replies)}) > 2


def seeded(device):
    return torch.Generator(device).manual_seed(1)


@pytest.mark.slow
def test_it_gives_the_tokens_of_transformers():
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
def test_it_gives_the_tokens_of_transformers_from_a_cuda_graph():
    check("cuda")
    model = llama(hidden_size=384, num_attention_heads=6, num_key_value_heads=6).cuda()
    assert [*map(len, graphed.sample(model, PROMPTS, ROOMS, (), 1.0))] == ROOMS


def test_its_kernel_compiles_for_a_gpu():
    kinds = ["*bf16"] * 3 + ["*fp32"] * 2 + ["*i64"] * 3 + ["*bf16", "i32"] + ["constexpr"] * 4
    signature = dict(zip(graphed.attend_kernel.arg_names, kinds, strict=True))
    sizes = {"HEADS": 6, "SHARED": 6, "WIDTH": 64, "BLOCK": 128}
    source = triton.compiler.ASTSource(graphed.attend_kernel, signature, sizes)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"hidden_size": 48},
        {"quantization_config": {"quant_method": "gptq"}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ],
)
def test_a_model_that_computes_something_else_is_left_to_transformers(changes):
    assert graphed.suits(llama()) and not graphed.suits(llama(**changes))


if __name__ == "__main__":
    graphed.STEPS_BETWEEN_LOOKS = 4
    check("cpu")
