import json
import shutil

import pytest
from typer.testing import CliRunner

from kernelloop import UserError
from kernelloop.cli import app
from kernelloop.pipeline.recipe import load_recipe

SMALLER = ["curate.tasks=2", "curate.test_tasks=1", "sft.max_steps=2", "grpo.max_steps=1"]
SHORTER = ["grpo.max_completion_length=8", "evaluate.max_new_tokens=8"]


def run(folder, *flags):
    overrides = [f"--set={item}" for item in SMALLER + SHORTER]
    command = ["run", "smoke", "--output", str(folder), "--device", "cpu", "--json", *overrides, *flags]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


@pytest.fixture(scope="module")
def after_sft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert run(folder, "--until", "sft") == {"version": 1, "until": "sft"}
    assert not (folder / "grpo").exists()
    return folder


def test_a_run_continues_elsewhere_from_final_files_alone(after_sft, tmp_path):
    shutil.copytree(after_sft / "sft", tmp_path / "sft")
    (tmp_path / "data").mkdir()
    for name in ("recipe.jsonl", "data/rl_tasks.jsonl", "data/test_tasks.jsonl"):
        shutil.copy(after_sft / name, tmp_path / name)

    report = run(tmp_path, "--set", "grpo.learning_rate=1e-5")  # GRPO has not begun, so it may still change.

    assert report == json.loads((tmp_path / "report.json").read_text())
    assert {name: score["statuses"] for name, score in report["models"].items()} == {
        name: {"no_code": 1} for name in ("base", "sft", "grpo")
    }
    assert (report["training"]["sft"]["steps"], report["training"]["grpo"]["reward"]) == (2, [[1, 0.0]])
    assert "groups with equal rewards" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "data/sft.jsonl").exists()
    with pytest.raises(UserError, match=r"grpo\.learning_rate was 1e-05 and is now 0\.0001"):
        run(tmp_path)


def test_a_run_whose_saved_settings_lack_optional_keys_continues(after_sft, tmp_path):
    folder = shutil.copytree(after_sft, tmp_path / "run")
    saved = json.loads((folder / "recipe.jsonl").read_text().splitlines()[-1])
    del saved["recipe"]["curate"]["tiny_share"], saved["recipe"]["curate"]["retime"]
    (folder / "recipe.jsonl").write_text(json.dumps(saved) + "\n")
    with pytest.raises(UserError, match=r"curate\.tiny_share was 0 and is now 0\.5"):
        run(folder, "--until", "sft", "--set=curate.tiny_share=0.5")
    assert run(folder, "--until", "sft") == {"version": 1, "until": "sft"}


def test_an_exported_stage_tells_its_data_and_has_a_recipe_that_loads(after_sft, tmp_path):
    CliRunner().invoke(app, ["export", str(after_sft / "sft"), "--output", str(tmp_path)], catch_exceptions=False)
    card, pairs = (tmp_path / "README.md").read_text(), len((after_sft / "data/sft.jsonl").read_text().splitlines())
    assert f"accepted {pairs} rule-generated pairs, on a CPU" in card and f"| SFT | 2 | {pairs} |" in card
    assert "learned from a rule-based writer" in card and "not held against any evaluation suite" in card
    again, first = load_recipe(str(tmp_path / "recipe.yaml")), load_recipe("smoke", SMALLER + SHORTER)
    assert (again.model, again.curate, again.sft) == (first.model, first.curate, first.sft)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.max_steps=1", r"\(sft.max_steps was 2 and is now 1\): choose another output, or delete \S+/sft$"),
        ("model.layers=3", "model.layers was 2 and is now 3"),
        ("curate.seed=1", r"delete \S+/data, \S+/sft$"),
        ("judge.policy=strict", "judge.policy was unset"),
    ],
)
def test_a_change_to_finished_work_is_refused(after_sft, override, message):
    with pytest.raises(UserError, match=message):
        run(after_sft, "--set", override)
    assert run(after_sft, "--until", "sft", "--timeout", "30") == {"version": 1, "until": "sft"}
