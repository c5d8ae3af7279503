"""Folders that the release wrote, under today's code."""

import json
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelloop import UserError
from kernelloop.cli import app
from kernelloop.core.config import load_config
from kernelloop.core.journal import read_journal
from kernelloop.data import CurateConfig, curate, read_tasks
from kernelloop.eval import Sample
from kernelloop.pipeline import load_recipe
from kernelloop.pipeline.inspection import inspect_run
from kernelloop.policy import build_prompt
from kernelloop.rl import train_grpo
from kernelloop.sandbox.service import running
from kernelloop.sft import train_sft


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("runs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture(scope="module")
def run_smoke(judge):
    with running(judge, warm_up=False) as url:

        def run(folder, *flags):
            command = ["run", "smoke", "--output", str(folder), "--device", "cpu", "--judge", url, "--json", *flags]
            return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)

        yield run


def contents(folder, *patterns):
    found = {path: path.read_bytes() for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    assert found
    return found


def test_a_finished_run_opens_whole_and_nothing_is_trained_or_generated_again(stored, run_smoke):
    folder = stored / "finished"
    report = json.loads((folder / "report.json").read_text())
    kept = contents(folder, "data/*", "sft/*", "grpo/**/*", "eval/replies.jsonl")
    samples = [Sample.model_validate(row) for row in read_journal(folder / "eval/samples.jsonl")]

    today = run_smoke(folder)

    assert contents(folder, "data/*", "sft/*", "grpo/**/*", "eval/replies.jsonl") == kept
    assert set(report) <= set(today) and today["training"] == report["training"]
    for name, score in report["models"].items():
        assert score.keys() <= today["models"][name].keys() and today["models"][name]["statuses"] == score["statuses"]
    again = [Sample.model_validate(row) for row in read_journal(folder / "eval/samples.jsonl")]
    assert [(sample.prompt, sample.reply) for sample in again] == [(sample.prompt, sample.reply) for sample in samples]


def test_its_models_get_the_prompt_that_they_were_trained_on(stored, judge):
    tasks = {task.name: task for task in read_tasks(stored / "finished/data/rl_tasks.jsonl")}
    pairs = list(read_journal(stored / "finished/data/sft.jsonl"))
    assert len(pairs) == 8
    for pair, trace in zip(pairs, judge.trace_many(tasks[pair["task_id"]] for pair in pairs), strict=True):
        assert build_prompt(tasks[pair["task_id"]], trace, policy="library", target=judge.target) == pair["prompt"]


def test_each_stage_alone_knows_its_folder_as_finished(stored, judge):
    folder, recipe = stored / "finished", load_recipe("smoke")
    data, exports = folder / "data", ("sft.jsonl", "rl_tasks.jsonl", "test_tasks.jsonl", "judged.jsonl")
    kept = contents(data, *exports)
    curate(load_config(CurateConfig, data / "curate.yaml"), judge, data)
    assert contents(data, *exports) == kept and not (data / "rejected.jsonl").exists()

    assert train_sft(recipe.sft, recipe.model, data / "sft.jsonl", folder / "sft", "cpu").steps == 160
    tasks = read_tasks(data / "rl_tasks.jsonl")
    assert train_grpo(recipe.grpo, str(folder / "sft"), tasks, judge, folder / "grpo").steps == 2


def test_a_run_that_stopped_after_sft_is_finished_and_keeps_its_pairs_and_weights(stored, run_smoke):
    folder = stored / "after-sft"
    kept = contents(folder, "data/*", "sft/*")
    report = run_smoke(folder)
    assert contents(folder, "data/*", "sft/*") == kept
    assert (list(report["models"]), report["training"]["grpo"]["steps"]) == (["base", "sft", "grpo"], 2)
    assert report["training"]["grpo"]["correct"][0][1] > 0


@pytest.mark.parametrize(("name", "state", "steps"), [("finished", "finished", 2), ("mid-grpo", "stopped", 1)])
def test_inspect_reads_its_runs_and_writes_nothing(stored, name, state, steps):
    kept = contents(stored / name, "**/*")
    found = json.loads(CliRunner().invoke(app, ["inspect", str(stored / name), "--json"]).stdout)
    data, sft, grpo, *_ = found["stages"]
    assert (found["state"], data["counts"]["pairs"], sft["steps"], grpo["steps"]) == (state, 8, 160, steps)
    assert len(grpo["curves"]["reward"]) == steps and grpo["time"]["waiting for the judge"] > 0
    assert grpo["answers"]["training"]["families"]["pointwise"]["answers"] == 8 * steps
    assert contents(stored / name, "**/*") == kept


@pytest.mark.slow
def test_a_finished_run_is_extended_from_its_weights(stored, run_smoke):
    folder = stored / "finished"
    kept, before = contents(folder, "sft/*", "grpo/rollouts/*"), json.loads((folder / "grpo/training.json").read_text())
    with pytest.raises(UserError, match=r"sft\.max_steps was 160 and is now 200"):  # GRPO stands on it.
        run_smoke(folder, "--set=sft.max_steps=200")

    with pytest.raises(UserError, match=r'"ours" and is now "kevin".*set grpo\.allow_change'):
        run_smoke(folder, "--set=grpo.max_steps=3", "--set=grpo.reward=kevin")

    run_smoke(folder, "--until=grpo", "--set=grpo.max_steps=3")
    assert inspect_run(folder).state == "stopped"  # Its report is still of the shorter run.

    after = json.loads((folder / "grpo/training.json").read_text())
    assert after["history"][:2] == before["history"] and after["steps"] == len(after["history"]) == 3
    assert after["judge_seconds"] > before["judge_seconds"] and after["history"][2]["judge/correct"] > 0
    assert contents(folder, "sft/*", "grpo/rollouts/step-00000[01].jsonl") == kept


def test_a_run_that_was_killed_in_grpo_continues_from_its_checkpoint(stored, run_smoke):
    folder, flags = stored / "mid-grpo", ["--until=grpo", "--set=grpo.save_steps=1"]
    kept = contents(folder, "sft/*", "grpo/rollouts/step-000000.jsonl")
    (first,) = json.loads((folder / "grpo/checkpoint-1/trainer_state.json").read_text())["log_history"]
    with pytest.raises(UserError, match=r"grpo\.temperature was 1\.2 and is now 0\.7"):
        run_smoke(folder, *flags)

    run_smoke(folder, *flags, "--set=grpo.temperature=1.2")

    history = json.loads((folder / "grpo/training.json").read_text())["history"]
    assert history[0] == first and [row["step"] for row in history] == [1, 2]
    assert contents(folder, "sft/*", "grpo/rollouts/step-000000.jsonl") == kept
    assert (folder / "grpo/model.safetensors").read_bytes() != (folder / "sft/model.safetensors").read_bytes()
