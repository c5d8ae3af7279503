import copy
import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelloop import UserError
from kernelloop.cli.train import sft
from kernelloop.policy import extract
from kernelloop.sft import SftConfig, train_sft
from kernelloop.sft.samples import read_samples
from kernelloop.training.callbacks import ClockCallback
from kernelloop.training.config import Scratch
from kernelloop.training.muon import Muon
from kernelloop.training.output import checkpoints, last_checkpoint, read_summary

ROOT = Path(__file__).parents[2]


def test_plain_transformers_loads_the_model_and_it_stops_after_an_answer(undecided, samples, double):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(undecided), AutoTokenizer.from_pretrained(undecided)
    inputs = tokenizer.apply_chat_template(
        read_samples(samples)[0].prompt, add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**inputs, max_new_tokens=200)[0, inputs["input_ids"].size(1) :]
    assert reply[-1] == tokenizer.eos_token_id
    assert extract(tokenizer.decode(reply[:-1])) in [("Scale it.", double.right), ("Scale it.", double.wrong)]
    assert model.config.use_cache


def test_long_samples_are_counted_and_weights_can_be_saved_in_bfloat16(undecided, samples, tmp_path):
    data = tmp_path / "sft.jsonl"
    data.write_text(samples.read_text() + json.dumps({"prompt": "a", "completion": "1" * 600}))
    summary = train_sft(SftConfig(max_steps=1, save_dtype="bfloat16"), str(undecided), data, tmp_path / "out", "cpu")
    assert (summary.rows, summary.too_long) == (4, 1)
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    assert not checkpoints(tmp_path / "out")
    with pytest.raises(UserError, match="every sample is over the limit of 20 tokens"):
        train_sft(SftConfig(max_length=20), str(undecided), data, tmp_path / "short", "cpu")


@pytest.mark.slow
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(samples, tmp_path, capsys):
    def flags(name):
        places = [
            "--config",
            str(ROOT / "sft/smoke.yaml"),
            "--data",
            str(samples),
            "--output_dir",
            str(tmp_path / name),
        ]
        return [*places, "--max_steps=40", "--per_device_train_batch_size=1", "--save_steps=3", "--device=cpu"]

    folder = tmp_path / "killed"
    with subprocess.Popen([sys.executable, ROOT / "sft/train.py", *flags("killed")]) as process:
        while last_checkpoint(folder) is None:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    whole = last_checkpoint(folder).name.removeprefix("checkpoint-")
    (folder / "checkpoint-39").mkdir(exist_ok=True)
    (folder / "checkpoint-39/model.safetensors").write_text("torn")

    sft(flags("killed"))
    assert f"continuing from step {whole}\n" in capsys.readouterr().err
    sft(flags("unbroken"))
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("killed", "unbroken")))
    assert read_summary(folder).steps == 40


def test_a_folder_with_other_work_is_left_alone(undecided, samples, tiny, tmp_path):
    before = (undecided / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match=r"other settings \(learning_rate was 0.02 and is now unset\)"):
        train_sft(SftConfig(), tiny, samples, undecided)
    assert (undecided / "model.safetensors").read_bytes() == before

    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(UserError, match="did not train there"):
        train_sft(SftConfig(), tiny, samples, tmp_path)
    assert (tmp_path / "checkpoint-500").exists()


def test_a_spent_budget_ends_training_with_a_saved_model(undecided, samples, tmp_path):
    summary = train_sft(SftConfig(max_steps=1000, max_seconds=1e-6), str(undecided), samples, tmp_path, "cpu")
    assert (summary.steps, len(summary.history)) == (1, 1)
    assert (tmp_path / "model.safetensors").exists()


def test_after_the_warm_up_the_learning_rate_follows_the_clock_if_that_is_ahead():
    scheduler = SimpleNamespace(lr_lambdas=[lambda step: step])
    clock = ClockCallback(SftConfig(max_seconds=100), spent=60, stride=1)
    args = SimpleNamespace(get_warmup_steps=lambda _: 10)
    clock.on_train_begin(args, SimpleNamespace(max_steps=1000), None, lr_scheduler=scheduler)
    assert [scheduler.lr_lambdas[0](step) for step in (5, 10, 599, 700)] == [5, 600, 600, 700]


def test_muon_agrees_with_torchs_own_optimisers(undecided):
    ours = AutoModelForCausalLM.from_pretrained(undecided)
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    args = SimpleNamespace(learning_rate=0.01, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8, weight_decay=0.0)
    inner = [weight for name, weight in theirs.named_parameters() if "proj" in name]
    rest = [weight for name, weight in theirs.named_parameters() if "proj" not in name]
    optimisers = [
        Muon(ours, args),
        torch.optim.Muon(inner, 0.01, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, weight_decay=0.0),
    ]
    random = torch.Generator().manual_seed(0)
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn(a.shape, generator=random)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for a, b, origin in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (a - b).norm() < 0.05 * (b - origin).norm()  # Torch's works in bfloat16.


def test_compiled_layers_share_one_graph_for_every_length_and_learn_the_same(tmp_path):
    data, graphs, weights = tmp_path / "sft.jsonl", [], []
    data.write_text("".join(json.dumps({"prompt": "a", "completion": "1" * n}) + "\n" for n in range(5, 11)))

    def counting(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for compiled in (False, True):
        config = SftConfig(max_steps=3, per_device_train_batch_size=2, learning_rate=1e-2, compile_layers=compiled)
        with torch.compiler.set_stance(force_backend=counting):
            train_sft(config, Scratch(layers=3, width=32, heads=2), data, tmp_path / str(compiled), "cpu")
        assert len(graphs) == compiled
        weights.append(load_file(tmp_path / str(compiled) / "model.safetensors"))
    torch.testing.assert_close(*weights)
