"""`kernelloop generate`, from a folder."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from kernelloop.cli import app
from kernelloop.core.errors import UserError
from kernelloop.inference.generation import LoopedModel

TEMPLATE = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w2{% endif %}"
HUGE = {"num_hidden_layers": 256, "hidden_size": 65_536, "intermediate_size": 262_144}


@pytest.fixture(scope="module")
def saved(small_model, tmp_path_factory):
    """A model whose words are `w0`, `w1` and so on, each with an escape character after it from `w10` on."""
    model, folder = small_model("olmo2", num_hidden_layers=1), tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({f"w{n}" if n < 10 else f"w{n}\x1b": n for n in range(150)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    model.save_pretrained(folder)
    return model, folder


def run(folder, *options):
    command = ["generate", str(folder), "--device", "cpu", "--max-new-tokens", "2", *options]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def greedy(model, prompt):
    return model.generate(torch.tensor([prompt]), max_new_tokens=2)[0, len(prompt) :].tolist()


def test_json_has_the_tokens_of_transformers_and_their_text(saved):
    model, folder = saved
    row = json.loads(run(folder, "--prompt", "w5 w6", "--json"))
    assert row["token_ids"] == greedy(model, [5, 6])
    assert row["text"] == transformers.AutoTokenizer.from_pretrained(folder).decode(row["token_ids"])
    assert row["tokens_per_second"] > 0
    stopped = json.loads(run(folder, "--prompt", "w5 w6", "--json", "--stop-token-id", str(row["token_ids"][0])))
    assert (stopped["token_ids"], stopped["stopped"]) == (row["token_ids"][:1], True)


def test_a_chat_is_streamed_as_plain_text(saved):
    model, folder = saved
    expected, shown = greedy(model, [1, 5, 2]), run(folder, "--prompt", "w5", "--chat")
    assert max(expected) >= 10 and "\x1b" not in shown
    assert shown.split() == [f"w{token}" for token in expected]


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, [], "quantization_config .'gptq'"),
        ({"hidden_act": "relu"}, [], "activation is 'relu'"),
        ({"model_type": "gpt2"}, [], "model_type is 'gpt2'"),
        (HUGE, [], r"does not fit: it needs [\d,.]+ GB of weights"),
        ({"max_position_embeddings": 3}, [], "the prompt has 3 tokens, and the model's context is 3$"),
        ({"max_position_embeddings": 4}, [], "at most 1 new tokens"),
        ({"intermediate_size": 75}, ["--weights", "int4"], "75 columns cannot be quantised"),
        ({}, ["--prompt", ""], "prompt 2 has no tokens"),
        ({}, ["--prompt", "w1"] * 8, "from 1 to 8 prompts"),
        ({}, ["--tune"], "needs a GPU"),
        ({}, ["--top-p", "0"], "top_p"),
        ({}, ["--temperature", "nan"], "temperature"),
        ({}, ["--stop-token-id", "150"], "outside the model's vocabulary"),
        ({}, [], "cannot load the weights"),
    ],
)
def test_bad_input_is_refused_before_weights_load(saved, tmp_path, change, options, reason):
    shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((saved[1] / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=reason):
        run(tmp_path, "--prompt", "w1 w2 w3", *options)


def test_a_checkpoint_that_lacks_a_weight_is_refused(saved, tmp_path):
    shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
    weights = {name: weight for name, weight in saved[0].state_dict().items() if "q_norm" not in name}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks 1 of its weights, such as .*q_norm"):
        run(tmp_path, "--prompt", "w1")


def test_a_folder_without_a_tokenizer_is_refused(small_model, tmp_path):
    small_model("gemma2").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has no tokenizer"):
        run(tmp_path, "--prompt", "w1")


def test_a_loaded_model_that_cannot_be_stacked_is_refused(small_model):
    quantised, mixed = small_model("qwen3"), small_model("qwen3")
    LoopedModel(quantised, weights="int8")
    mixed.model.norm.double()
    for model, reason in (quantised, "as after quantising"), (mixed, "float64"), (mixed.model, "Qwen3Model"):
        with pytest.raises(UserError, match=reason):
            LoopedModel(model)


def test_the_command_line_imports_neither_torch_nor_transformers():
    code = "import kernelloop.cli, sys; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
