"""The model that comes with the package."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelloop import Task
from kernelloop.inference import Budget, write
from kernelloop.policy import SHIPPED, build_prompt, extract
from kernelloop.policy.checkpoint import located
from kernelloop.sft import SftConfig, train_sft
from kernelloop.training.export import export

FOLDER = Path(located(SHIPPED))
TASK = Path(__file__).parents[1] / "verdicts" / "tasks" / "relu_scale.py"
FEW_AT_A_TIME = Budget(samples=2, rounds=12, refine=0)  # Without a GPU, the first correct answer ends the search.


def test_it_is_small_and_has_a_card():
    sizes = {file.name: file.stat().st_size for file in FOLDER.iterdir()}
    assert sum(sizes.values()) <= 24 << 20 and max(sizes.values()) < 16 << 20
    assert "rule-based writer" in (FOLDER / "README.md").read_text()


def test_plain_transformers_gets_a_correct_kernel_from_it(judge):
    task, tokenizer = Task.load(TASK), AutoTokenizer.from_pretrained(FOLDER)
    prompt = build_prompt(task, judge.trace(task), policy="library", target=judge.target)
    given = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32).generate(**given, max_new_tokens=512)
    assert tokens[0, -1] == tokenizer.eos_token_id
    assert judge.judge(task, extract(tokenizer.decode(tokens[0, given["input_ids"].size(1) :])).code).correct


@pytest.mark.slow
def test_the_command_uses_it_unless_a_server_is_named(command, judge, tmp_path):
    done = command(TASK, "--output", kernel := tmp_path / "kernel.py", "--proposer", SHIPPED)
    assert json.loads(done.stdout)["origin"] == SHIPPED
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "correct"), done.stderr
    assert judge.judge(Task.load(TASK), kernel.read_text()).correct
    refused = command(TASK, "--output", kernel, "--model-url", "http://127.0.0.1:1/v1")
    assert refused.returncode == 2 and "--model-url needs --model" in refused.stderr


@pytest.mark.parametrize("module", [nn.Sequential(nn.LayerNorm(256), nn.GELU()), nn.LayerNorm(256)])
def test_it_answers_a_module(judge, module):
    weight = nn.init.normal_(next(module.parameters()))
    written = write(module, [torch.randn(16, 256)], model=SHIPPED, judge=judge, budget=FEW_AT_A_TIME)
    assert written.verdict.correct and torch.equal(next(written.load(module).parameters()), weight)


def test_blanks_at_the_ends_of_lines_change_nothing(judge):
    task = Task.load(TASK)
    padded = Task(task.name, task.source.replace("\n", " \t \n"))
    with_blanks, without = (write(each, model=SHIPPED, judge=judge, budget=FEW_AT_A_TIME) for each in (padded, task))
    assert with_blanks.source == without.source


def test_exporting_it_keeps_its_card(tmp_path):
    export(SHIPPED, tmp_path, shard_megabytes=15)
    for name in "README.md", "recipe.yaml", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors":
        assert (tmp_path / name).read_bytes() == (FOLDER / name).read_bytes()


def test_training_can_start_from_it(samples, tmp_path):
    assert train_sft(SftConfig(max_steps=1), SHIPPED, samples, tmp_path, "cpu").steps == 1
    assert AutoTokenizer.from_pretrained(tmp_path).get_vocab() == AutoTokenizer.from_pretrained(FOLDER).get_vocab()
