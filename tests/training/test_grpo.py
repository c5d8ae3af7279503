import json
import statistics

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelloop import Task, UserError
from kernelloop.rl import GrpoConfig, train_grpo
from kernelloop.sft import SftConfig, train_sft
from kernelloop.sft.samples import read_samples
from kernelloop.sft.trainer import IGNORED, collate, tokenize
from kernelloop.training.output import last_checkpoint

SMALL = {"per_device_train_batch_size": 16, "num_generations": 16, "max_completion_length": 100, "temperature": 0.6}


def chance(folder, sample):
    """The probability that the model writes exactly this reply."""
    batch = collate(tokenize(AutoTokenizer.from_pretrained(folder), [sample]))
    loss = AutoModelForCausalLM.from_pretrained(folder)(**batch).loss
    return (-loss * (batch["labels"] != IGNORED).sum()).exp().item()


def test_the_judges_reward_moves_the_model_to_the_right_answer(undecided, samples, double, judge, tmp_path):
    long = Task("long", double.task.source + "# " + "1" * 500)
    config = GrpoConfig(**SMALL, max_steps=12, learning_rate=4e-4)
    summary = train_grpo(config, str(undecided), [double.task, long], judge, tmp_path)

    right, wrong = read_samples(samples)[:2]
    assert chance(tmp_path, right) > chance(undecided, right)
    assert chance(tmp_path, wrong) < 0.8 * chance(undecided, wrong)
    first = summary.history[0]
    assert first["judge/equal_groups"] == 0
    assert (summary.rows, summary.too_long) == (1, 1)
    rows = [json.loads(line) for line in (tmp_path / "rollouts/step-000000.jsonl").read_text().splitlines()]
    assert statistics.fmean(row["reward"] for row in rows) == pytest.approx(first["reward"])


def test_grpo_goes_on_with_the_adapter_of_sft(undecided, samples, double, judge, tmp_path):
    sft, grpo = tmp_path / "sft", tmp_path / "grpo"
    train_sft(SftConfig(max_steps=2, learning_rate=1e-3, lora={"rank": 2}), str(undecided), samples, sft, "cpu")
    train_grpo(GrpoConfig(**SMALL, max_steps=1, learning_rate=1e-5, beta=0.01), str(sft), [double.task], judge, grpo)

    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (sft, grpo))
    torch.testing.assert_close(before, after, atol=2e-5, rtol=0)
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert json.loads((grpo / "adapter_config.json").read_text())["base_model_name_or_path"] == str(undecided)
    with pytest.raises(UserError, match="remove the key lora"):
        train_grpo(GrpoConfig(lora={}), str(sft), [double.task], judge, tmp_path / "other")


def test_an_interrupted_run_continues_at_its_step(undecided, double, judge, tmp_path, monkeypatch):
    config, submit = GrpoConfig(**SMALL, max_steps=3, save_seconds=1e-6), judge.submit

    def interrupt(task, answer):
        if last_checkpoint(tmp_path):
            raise KeyboardInterrupt
        return submit(task, answer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(judge, "submit", interrupt)
        train_grpo(config, str(undecided), [double.task], judge, tmp_path)
    first = (tmp_path / "rollouts/step-000000.jsonl").stat().st_ino

    summary = train_grpo(config, str(undecided), [double.task], judge, tmp_path)
    assert [row["step"] for row in summary.history] == [1, 2, 3]
    assert (tmp_path / "rollouts/step-000000.jsonl").stat().st_ino == first


def test_too_few_tasks_for_a_batch_are_refused(undecided, double, judge, tmp_path):
    with pytest.raises(UserError, match="needs 4 tasks, but there are 1"):
        train_grpo(GrpoConfig(**SMALL | {"num_generations": 4}), str(undecided), [double.task], judge, tmp_path)
