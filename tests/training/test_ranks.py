import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from kernelloop import Settings, UserError
from kernelloop.rl import GrpoConfig
from kernelloop.sandbox.runtime import gpus
from kernelloop.training import launch
from kernelloop.training.output import read_summary

ROOT = Path(__file__).parents[2]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]


@pytest.fixture(scope="module")
def two_ranks(undecided, samples, double, tmp_path_factory):
    """Each way of training on two ranks, with a judge on the first alone that goes away after one step."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "double.py").write_text(double.task.source)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = [Path(__file__).with_name("two_ranks.py"), undecided, samples, folder / "double.py", folder]
    subprocess.run([*ACCELERATE, "--multi_gpu", f"--main_process_port={port}", *script], check=True, timeout=1500)
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", ["ddp", "ddp_lora", "fsdp", "fsdp_lora"])
@pytest.mark.slow
def test_two_ranks_share_a_judge_stop_together_at_an_outage_and_continue(two_ranks, undecided, name):
    folder, (first, second) = two_ranks
    assert first[name] == second[name]
    assert first[name]["sharded"] == name.startswith("fsdp")
    assert f"the judge is away. Step 1 is saved in {folder / name}/checkpoint-1" in first[name]["outage"]
    assert first[name]["optimiser_steps"] == [2]
    assert [row["step"] for row in read_summary(folder / name).history if "loss" in row] == [1, 2]

    rows = [json.loads(line) for line in (folder / name / "rollouts/step-000001.jsonl").read_text().splitlines()]
    assert [row["group"] for row in rows if row["turn"] == 0] == [0] * 8  # One group spans both ranks.
    weights = load_file(folder / name / ("adapter_model.safetensors" if "lora" in name else "model.safetensors"))
    weights.pop("lm_head.weight", None)
    assert sum(w.double().abs().sum().item() for w in weights.values()) == pytest.approx(first[name]["sum"], rel=1e-9)


@pytest.mark.slow
def test_sharding_changes_nothing_that_is_learned(two_ranks, undecided):
    start, ddp, fsdp = (
        load_file(f / "model.safetensors") for f in (undecided, two_ranks[0] / "ddp", two_ranks[0] / "fsdp")
    )
    for name in start:
        assert (ddp[name] - fsdp[name]).norm() < 0.1 * (ddp[name] - start[name]).norm()


@pytest.mark.slow
def test_sharded_sft_saves_a_whole_model(two_ranks, undecided):
    start, end = (load_file(folder / "model.safetensors") for folder in (undecided, two_ranks[0] / "sft"))
    assert {name: w.shape for name, w in start.items()} == {name: w.shape for name, w in end.items()}
    assert all(not torch.equal(end[name], start[name].bfloat16()) for name in start)


@pytest.mark.parametrize("name", ["sft", "ddp_lora"])
@pytest.mark.slow
def test_ranks_validate_together_and_count_each_answer_once(two_ranks, name):
    folder = two_ranks[0] / name
    (reply,) = map(json.loads, (folder / "validation/step-000002.jsonl").read_text().splitlines())
    assert read_summary(folder).history[-1]["eval_reward"] == reply["reward"]
    best, last = (load_file(next(place.glob("*model.safetensors"))) for place in (folder / "best", folder))
    assert best.keys() == last.keys()


def test_a_launch_that_silently_starts_one_process_is_refused(tmp_path):
    command = [*ACCELERATE, "--cpu", ROOT / "sft/train.py", "--config", ROOT / "sft/smoke.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "error: accelerate launch started one process where several were asked for" in done.stderr
    assert done.returncode and not list(tmp_path.iterdir())


def test_a_deadline_that_the_other_ranks_would_not_wait_for_is_refused(monkeypatch):
    GrpoConfig(reward={"batch_seconds": 2000})
    monkeypatch.setenv("WORLD_SIZE", "2")
    GrpoConfig(reward={"batch_seconds": 2000}, ddp_timeout=2400)
    with pytest.raises(ValueError, match="wait 1800 s for the judge: raise ddp_timeout"):
        GrpoConfig(reward={"batch_seconds": 2000})


@pytest.mark.parametrize(
    ("cards", "ranks", "given", "taken"),
    [
        (6, 4, {}, (4, 5)),
        (2, 1, {}, (1,)),
        (4, 4, {}, None),
        (6, 4, {"gpus": (0,)}, (0,)),
        (2, 1, {"device": "cpu"}, None),
    ],
)
def test_the_judge_takes_the_gpus_that_the_ranks_leave(cards, ranks, given, taken, monkeypatch):
    monkeypatch.setattr(gpus, "find", lambda: [SimpleNamespace(name="H100")] * cards)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert GrpoConfig().judge_settings(Settings(**given)).gpus == taken


@pytest.mark.parametrize(
    ("settings", "shared"), [({"gpus": (0, 1)}, [0]), ({"gpus": (1,)}, []), ({"gpus": (0,), "url": "http://a"}, [])]
)
def test_a_shared_gpu_is_noticed(settings, shared):
    assert launch.shared_gpus(Settings(**settings)) == shared


def test_fsdp_in_one_process_is_refused():
    with pytest.raises(UserError, match="fsdp needs several processes"):
        GrpoConfig(fsdp=True).check("cpu")
