"""Generation, on real models of a few thousand random weights."""

import shutil
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from kernelloop.core.errors import UserError
from kernelloop.policy import LocalModel, Sampling
from kernelloop.policy.decoding import EncodedPrompt, batches

LETTERS, CONTEXT = "abcdefgh\n", 40
TEMPLATE = "{{ messages[0].content }}\n\n"
PROMPTS = ["a", "abcabc", "hgf", "dddddddddddd", "be" * 15, "cafe", "gg", "h" * 21]


def save(path, kind="llama", seed=0, template=TEMPLATE):
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(["<end>", *LETTERS])}, []))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>"]})
    tokenizer.chat_template = template
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": CONTEXT}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), intermediate_size=32, initializer_range=0.5, **sizes
    )
    config.bos_token_id = config.eos_token_id = 0
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return model, tokenizer


def ask(prompts):
    return {f"{index:04}": [{"role": "user", "content": text}] for index, text in enumerate(prompts)}


def run(path, prompts, device="cpu", **sampling):
    parts = LocalModel(path, device).generate(ask(prompts), Sampling(**sampling))
    return [reply for _, reply in sorted(item for part in parts for item in part.items())]


def one_by_one(model, tokenizer, prompts, ending="\n"):
    """What transformers itself generates, with no batch and no padding."""
    for text in prompts:
        ids = torch.tensor([tokenizer.encode(text + ending)])
        tokens = model.generate(input_ids=ids, max_length=CONTEXT, do_sample=False, pad_token_id=0)
        yield tokenizer.decode(tokens[0, ids.shape[1] :]).removesuffix("<end>")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_padded_batch_gives_what_each_prompt_gives_alone(tmp_path, kind):
    model, tokenizer = save(tmp_path, kind)
    replies = run(tmp_path, PROMPTS)
    assert [reply.text for reply in replies] == list(one_by_one(model, tokenizer, PROMPTS))
    assert len({reply.tokens for reply in replies}) > 3
    assert all((reply.finish == "length") <= (reply.prompt_tokens + reply.tokens == CONTEXT) for reply in replies)


def test_an_adapter_is_applied(tmp_path):
    peft = pytest.importorskip("peft")
    _, tokenizer = save(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    texts = [reply.text for reply in run(tmp_path / "adapter", PROMPTS)]
    assert texts == list(one_by_one(adapted, tokenizer, PROMPTS))
    assert texts != [reply.text for reply in run(tmp_path / "base", PROMPTS)]

    before = LocalModel(tmp_path / "adapter").fingerprint
    save(tmp_path / "base", seed=1)
    assert LocalModel(tmp_path / "adapter").fingerprint != before
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UserError, match="base model is missing"):
        LocalModel(tmp_path / "adapter")


def test_samples_follow_the_models_distribution(tmp_path):
    model, tokenizer = save(tmp_path)
    with torch.no_grad():
        expected = (model(torch.tensor([tokenizer.encode("abc\n")])).logits[0, -1] / 2).softmax(-1)
    drawn = Counter(reply.text or "<end>" for reply in run(tmp_path, ["abc"] * 3000, temperature=2, max_new_tokens=1))
    shares = [drawn[tokenizer.decode([token])] / 3000 for token in range(len(tokenizer))]
    assert shares == pytest.approx(expected.tolist(), abs=0.03)
    assert drawn["<think>"] > 0


def test_a_run_that_continues_draws_what_an_unbroken_one_does(tmp_path):
    save(tmp_path)
    model, prompts, sampling = LocalModel(tmp_path, "cpu"), ask(PROMPTS * 6), Sampling(temperature=1)
    first, *rest = model.generate(prompts, sampling)
    assert rest and list(model.generate({k: p for k, p in prompts.items() if k not in first}, sampling)) == rest
    assert next(model.generate(prompts, Sampling(temperature=1, seed=1))) != first


def test_a_prompt_beyond_the_context_is_reported(tmp_path):
    save(tmp_path, "gpt2")
    fits, full, over = run(tmp_path, ["a" * (CONTEXT - 2), "a" * (CONTEXT - 1), "a" * 500])
    assert fits.tokens == 1
    assert (full.finish, over.finish, over.prompt_tokens) == ("prompt_too_long", "prompt_too_long", 501)


def test_templates(tmp_path):
    save(tmp_path / "thinks", template=TEMPLATE + "<think>")
    assert run(tmp_path / "thinks", ["a"])[0].thinking
    model, tokenizer = save(tmp_path / "none", template=None)
    (reply,) = run(tmp_path / "none", ["a"])
    assert [reply.text] == list(one_by_one(model, tokenizer, ["a"], "\n\n")) and not reply.thinking


def test_the_fingerprint_follows_the_weights_and_not_the_folder(tmp_path):
    save(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/report.json").write_text("{}")
    assert LocalModel(tmp_path / "a").fingerprint == LocalModel(tmp_path / "b").fingerprint
    save(tmp_path / "b", seed=1)
    assert LocalModel(tmp_path / "a").fingerprint != LocalModel(tmp_path / "b").fingerprint


def test_a_broken_model_gets_one_line(tmp_path):
    with pytest.raises(UserError, match="is not a model"):
        LocalModel(tmp_path)
    save(tmp_path)
    (tmp_path / "model.safetensors").write_text("torn")
    with pytest.raises(UserError, match="cannot load the model"):
        run(tmp_path, ["a"])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 99), max_size=30), st.integers(1, 8), st.integers(1, 600))
def test_batches_hold_every_row_once_within_the_budget(lengths, max_rows, budget):
    rows = [
        EncodedPrompt(str(index), [0] * length, min(50, 100 - length), False) for index, length in enumerate(lengths)
    ]
    result = batches(rows, max_rows, budget)
    assert sorted(row.key for batch in result for row in batch) == sorted(row.key for row in rows)
    for batch in result:
        tokens = len(batch) * (max(len(row.prompt) for row in batch) + max(row.room for row in batch))
        assert len(batch) == 1 or (len(batch) <= max_rows and tokens <= budget)


def test_long_prompts_go_in_smaller_batches():
    rows = [EncodedPrompt(str(index), [0] * length, 1, False) for index, length in enumerate([8192] * 4 + [2048] * 32)]
    assert [len(batch) for batch in batches(rows, 32, 10**9)] == [2, 2, 32]


@pytest.mark.gpu
def test_the_gpu_is_free_afterwards(tmp_path):
    save(tmp_path)
    run(tmp_path, PROMPTS, "cuda")  # cuBLAS keeps the workspace of its first call.
    before = torch.cuda.memory_allocated()
    replies = run(tmp_path, PROMPTS * 100, "cuda", temperature=1)
    assert len(replies) == 800 and len({reply.text for reply in replies}) > 50
    assert torch.cuda.memory_allocated() <= before
