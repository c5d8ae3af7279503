"""The model that comes with the package."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelloop import Task, UserError
from kernelloop.inference import Budget, write
from kernelloop.policy import SHIPPED, LocalModel, Sampling, extract
from kernelloop.policy.checkpoint import SHIPPED_KEY, located
from kernelloop.policy.prompt import prompt_for
from kernelloop.sft import SftConfig, train_sft
from kernelloop.tasks import decoder
from kernelloop.training.export import export

FOLDER = Path(located(SHIPPED))
TASK = Path(__file__).parents[1] / "verdicts" / "tasks" / "relu_scale.py"
ONE_ROW = {"per_device_train_batch_size": 1}
FEW_AT_A_TIME = Budget(samples=2, rounds=12, refine=0)  # Without a GPU, the first correct answer ends the search.


def test_it_is_small_and_has_a_card():
    sizes = {file.name: file.stat().st_size for file in FOLDER.iterdir()}
    assert sum(sizes.values()) <= 36 << 20 and max(sizes.values()) < 16 << 20
    assert "rule-based writer" in (FOLDER / "README.md").read_text()


def test_plain_transformers_gets_a_correct_kernel_from_it(judge):
    task, tokenizer = Task.load(TASK), AutoTokenizer.from_pretrained(FOLDER)
    prompt = prompt_for(task, judge.trace(task), judge, style=LocalModel(SHIPPED).prompt_style)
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


@pytest.mark.slow
def test_blanks_at_the_ends_of_lines_change_nothing(judge):
    task = Task.load(TASK)
    padded = Task(task.name, task.source.replace("\n", " \t \n"))
    with_blanks, without = (write(each, model=SHIPPED, judge=judge, budget=FEW_AT_A_TIME) for each in (padded, task))
    assert with_blanks.source == without.source


@pytest.mark.slow
def test_it_answers_a_block_of_a_decoder(judge):
    task = next(spec.task for spec in decoder.suite("tiny") if spec.kind == "mlp")
    prompt = prompt_for(task, judge.trace(task), judge, style="graph")
    (batch,) = LocalModel(SHIPPED).generate({"mlp": prompt}, Sampling(max_new_tokens=2048))
    assert judge.judge(task, extract(batch["mlp"].text).code).correct


def test_exporting_it_keeps_its_card(tmp_path):
    export(SHIPPED, tmp_path, shard_megabytes=15)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        file.name: file.read_bytes() for file in FOLDER.iterdir()
    }


def test_training_can_start_from_it_and_is_refused_once_it_has_been_replaced(samples, tmp_path):
    def train(steps):
        return train_sft(SftConfig(max_steps=steps, lora={"rank": 2}, **ONE_ROW), SHIPPED, samples, tmp_path, "cpu")

    assert (train(1).steps, train(2).steps, LocalModel(tmp_path).base) == (1, 2, str(FOLDER.resolve()))
    assert AutoTokenizer.from_pretrained(tmp_path).get_vocab() == AutoTokenizer.from_pretrained(FOLDER).get_vocab()

    settings = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    del settings[SHIPPED_KEY]  # As the first release saved it.
    file.write_text(json.dumps(settings))
    for use in (lambda: LocalModel(tmp_path), lambda: train(3)):
        with pytest.raises(UserError, match="trained from an earlier shipped model"):
            use()
    assert train(2).steps == 2
