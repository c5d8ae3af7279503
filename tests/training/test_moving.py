"""Stopping a whole run, and moving it as a pack."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from kernelloop import UserError
from kernelloop.cli import app
from kernelloop.core.journal import read_journal
from kernelloop.pipeline import load_recipe, packing
from kernelloop.training import stopping
from kernelloop.training.callbacks import ProgressBar
from kernelloop.training.card import card_files

SMALL = [
    "curate.tasks=2",
    "curate.test_tasks=1",
    "pretrain={max_steps: 8, per_device_train_batch_size: 2, block_batches: 2, judged_sample: 2, logging_steps: 1}",
    "pretrain.warmup_steps=2",
    "pretrain.learning_rate=0.01",
    "pretrain.lr_scheduler_type=constant_with_warmup",
    "midtrain={max_steps: 2, per_device_train_batch_size: 2, block_batches: 1, judged_sample: 1}",
    "midtrain.draw.length=[3, 3]",
    "sft.max_steps=2",
    "grpo={max_steps: 2, per_device_train_batch_size: 2, num_generations: 2, max_completion_length: 8}",
    "evaluate.max_new_tokens=8",
]


def test_a_limit_interrupts_other_work_and_waits_for_a_trainer():
    with pytest.raises(stopping.Stopped, match="time limit"), stopping.limited(0.01):
        time.sleep(60)
    went_on = []
    with pytest.raises(stopping.Stopped, match="SIGTERM"), stopping.limited(None), stopping.deferred():
        went_on.append(stopping.due(within=1e6))
        os.kill(os.getpid(), signal.SIGTERM)
        went_on.append(stopping.due())
    assert went_on == [False, True] and not stopping.due()


def test_a_stop_that_strikes_within_a_finalizer_is_not_lost():
    class Doomed:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(stopping.Stopped, match="SIGTERM"), stopping.limited(None):
        Doomed()
        time.sleep(60)


def test_a_pack_comes_in_parts_and_replaces_nothing_but_a_pack(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "PART_BYTES", 1000)
    recipe, run, target, noise = load_recipe("smoke"), tmp_path / "run", tmp_path / "pack", os.urandom(2500)
    (run / "data").mkdir(parents=True)
    (run / "data/tasks.jsonl").write_bytes(noise)
    for _ in range(2):
        size = packing.pack(recipe, run, target)
    assert [part.stat().st_size for part in sorted(target.iterdir())] == [1000, 1000, size - 2000]
    assert packing.unpack(target, tmp_path / "new") and not packing.unpack(target, tmp_path / "new")
    assert (tmp_path / "new/data/tasks.jsonl").read_bytes() == noise
    for place, message in ((tmp_path / "new", "something other"), (run / "pack", "inside the run")):
        with pytest.raises(UserError, match=message):
            packing.pack(recipe, run, place)
    max(target.iterdir()).unlink()
    with pytest.raises(UserError, match="needs every part"):
        packing.unpack(target, tmp_path / "torn")
    assert not (tmp_path / "torn").exists()


def test_a_pack_that_is_cut_or_damaged_anywhere_is_refused(tmp_path):
    files = [(tmp_path / name, name.encode() * 99) for name in ("a.json", "b.safetensors", "c.json")]
    part = tmp_path / f"{packing.PART}0000"
    with part.open("wb") as raw:
        packing._write_archive(files, tmp_path, raw)
    whole = part.read_bytes()
    assert packing.unpack(tmp_path, tmp_path / "whole")
    assert [(tmp_path / "whole" / path.name).read_bytes() for path, _ in files] == [data for _, data in files]
    for place in range(0, len(whole) - 4, 4):  # Streams start at multiples of 4.
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            part.write_bytes(damaged)
            with pytest.raises(UserError, match="needs every part"):
                packing.unpack(tmp_path, tmp_path / "torn")


def test_a_run_that_fails_is_packed_and_one_that_is_refused_is_not(tmp_path, monkeypatch):
    def go(*flags):
        command = ["run", "smoke", "--device=cpu", f"--output={tmp_path}/run", f"--pack={tmp_path}/pack", *flags]
        assert CliRunner().invoke(app, command).exit_code != 0
        return (tmp_path / "pack" / f"{packing.PART}0000").read_bytes()

    def fail(*_, **__):
        (tmp_path / "run/data").mkdir()
        (tmp_path / "run/data/test_tasks.jsonl").write_text("saved")
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr("kernelloop.pipeline.stages._check_trainers", fail)
    packed = go()
    (tmp_path / "run/data/test_tasks.jsonl").write_text("later")

    assert go("--set=curate.seed=1") == packed
    packing.unpack(tmp_path / "pack", tmp_path / "copy")
    assert (tmp_path / "copy/data/test_tasks.jsonl").read_text() == "saved"


@pytest.mark.slow
def test_a_stop_cannot_cut_short_an_import_that_the_pack_needs(tmp_path):
    script = (
        "import sys; from kernelloop.cli import app; from kernelloop.training import stopping\n"
        "stopping.limited = lambda _: sys.exit(7 if {'torch', 'safetensors.torch'} <= sys.modules.keys() else 1)\n"
        "app()"
    )
    flags = [f"--output={tmp_path}/run", f"--pack={tmp_path}/pack"]
    assert subprocess.run([sys.executable, "-c", script, "run", "smoke", *flags], check=False).returncode == 7


@pytest.mark.slow
def test_a_run_that_is_stopped_and_packed_in_every_stage_goes_on_elsewhere(tmp_path, monkeypatch):
    stops = [("Pre-training", 4), ("Mid-training", 1), ("SFT", 1), ("GRPO", 1)]

    def go(name, *flags):
        command = ["run", "smoke", "--device=cpu", "--json", f"--output={tmp_path / name}", f"--pack={tmp_path}/pack"]
        result = CliRunner().invoke(
            app, [*command, *(f"--set={item}" for item in SMALL), *flags], catch_exceptions=False
        )
        return result.exit_code, json.loads(result.stdout)

    def terminate(self, args, state, control, **_):
        if stops[:1] == [(self.title, state.global_step + 1)]:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(ProgressBar, "on_step_begin", terminate)
    assert go("prepared", "--until=prepare") == (0, {"version": 1, "until": "prepare"})
    monkeypatch.setattr("kernelloop.pipeline.pretraining.judge_sample", None)  # It is not judged again.
    for stage in ("pretrain", "midtrain", "sft", "grpo"):
        status, said = go(stage, f"--unpack={tmp_path}/pack")
        step = stops.pop(0)[1]
        assert status == 75 and f"Step {step} is saved in {tmp_path / stage / stage}" in said["stopped"]
        packing.unpack(tmp_path / "pack", copy := tmp_path / f"{stage}-copy")
        (weights,) = copy.rglob("*.safetensors")
        trained = load_file(tmp_path / stage / stage / f"checkpoint-{step}/model.safetensors")
        torch.testing.assert_close(load_file(weights), {k: v.half() for k, v in trained.items()}, rtol=0, atol=0)
        assert not [*copy.rglob("optimizer.pt")]

    status, report = go("last", f"--unpack={tmp_path}/pack")

    assert (status, list(report["models"])) == (0, ["base", "grpo"])
    rates = [row["learning_rate"] for row in read_journal(tmp_path / "last/pretrain/log.jsonl")]
    assert rates == pytest.approx([0, 0.005, 0.01, 0.01, 0.005, 0.01, 0.01, 0.01])
    card = card_files(str(tmp_path / "last/grpo"), None, None, [])["README.md"]
    assert "new optimiser: Pre-training at step 4; Mid-training at step 1; SFT at step 1; GRPO at step 1" in card
