import json
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOTrainer

from kernelloop import Task, UserError
from kernelloop.cli.train import grpo
from kernelloop.core.files import read_jsonl
from kernelloop.rl import GrpoConfig, train_grpo
from kernelloop.sandbox.service import running
from kernelloop.sft import SftConfig, train_sft
from kernelloop.sft.samples import read_samples
from kernelloop.sft.trainer import IGNORED, collate, tokenize
from kernelloop.training.output import last_checkpoint, read_summary

ROOT = Path(__file__).parents[2]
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


@pytest.fixture(scope="module")
def sampled(double, undecided, judge, tmp_path_factory):
    """A run on three tasks, of which the model has the answer to one, and the folder of an unbroken one."""
    others = [Task(f"times {n}", double.task.source.replace("2.0", f"{n}.0")) for n in (5, 7)]
    sizes = SMALL | {"per_device_train_batch_size": 4, "num_generations": 4, "max_steps": 6, "learning_rate": 1e-4}
    folder = tmp_path_factory.mktemp("sampled")
    rows = [{"name": task.name, "source": task.source} for task in (double.task, *others)]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = sizes | {"sampler": "pass_rate", "save_steps": 1, "model": str(undecided), "judge": {"device": "cpu"}}
    (folder / "rl.yaml").write_text(json.dumps(values | {"data": str(folder / "tasks.jsonl")}))
    with running(judge, warm_up=False) as url:

        def flags(name, *more):
            return [f"--config={folder}/rl.yaml", f"--output_dir={folder / name}", f"--judge={url}", *more]

        grpo(flags("unbroken"))
        yield folder, flags


@pytest.mark.slow
def test_a_killed_run_ends_with_the_tasks_and_weights_of_an_unbroken_one(sampled, capsys):
    folder, flags = sampled
    with subprocess.Popen([sys.executable, ROOT / "rl/grpo.py", *flags("killed")]) as process:
        while not (folder / "killed/checkpoint-4").exists():  # It is being written.
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    whole = last_checkpoint(folder / "killed")
    assert any(json.loads((whole / "rollouts.json").read_text())["sampler"])
    first = (folder / "killed/rollouts/step-000000.jsonl").stat().st_ino

    grpo(flags("killed"))

    assert f"continuing from step {whole.name.removeprefix('checkpoint-')}\n" in capsys.readouterr().err
    assert (folder / "killed/rollouts/step-000000.jsonl").stat().st_ino == first
    killed, unbroken = (
        [
            (row["task"], row["completion"])
            for path in sorted(run.glob("rollouts/*.jsonl"))
            for _, row in read_jsonl(path)
        ]
        for run in (folder / "killed", folder / "unbroken")
    )
    assert killed == unbroken
    torch.testing.assert_close(*(load_file(folder / name / "model.safetensors") for name in ("killed", "unbroken")))


def test_a_judge_that_goes_away_stops_training_with_a_checkpoint(sampled, judge, capsys, monkeypatch):
    folder, flags = sampled
    more, step = ["--save_steps=100", "--max_steps=3", "--sampler=uniform"], GRPOTrainer.training_step
    with ExitStack() as service, monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        url = service.enter_context(running(judge, warm_up=False))

        def step_then_close(trainer, *inputs):
            if trainer.state.global_step == 2:
                service.close()
            return step(trainer, *inputs)

        patch.setattr(GRPOTrainer, "training_step", step_then_close)
        grpo(flags("outage", *more, f"--judge={url}", "--judge.outage_seconds=3"))

    line = capsys.readouterr().err.splitlines()[-1]
    assert stop.value.code == 2 and line.startswith("error: training stopped: ") and url in line
    assert line.endswith(f"Step 2 is saved in {folder}/outage/checkpoint-2: the same command continues from there")
    assert not (folder / "outage/rollouts/step-000002.jsonl").exists()
    shutil.copytree(folder / "outage", folder / "damaged")
    (folder / "damaged/checkpoint-2/trainer_state.json").unlink()
    with pytest.raises(SystemExit):
        grpo(flags("damaged", *more))
    assert "checkpoint-2 has lost its step" in capsys.readouterr().err

    grpo(flags("outage", *more))
    assert [row["step"] for row in read_summary(folder / "outage").history] == [1, 2, 3]


def test_too_few_tasks_for_a_batch_are_refused(undecided, double, judge, tmp_path):
    with pytest.raises(UserError, match="needs 4 tasks, but there are 1"):
        train_grpo(GrpoConfig(**SMALL | {"num_generations": 4}), str(undecided), [double.task], judge, tmp_path)
