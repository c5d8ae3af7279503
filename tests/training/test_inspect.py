"""`kernelloop inspect`. `tests/released` has it read the folders of format 1."""

import json
import subprocess
import sys

import pytest
from trl import GRPOTrainer
from typer.testing import CliRunner

from kernelloop import Status, Task, UserError, Verdict
from kernelloop.cli import app
from kernelloop.pipeline.inspection import inspect_run
from kernelloop.rl import GrpoConfig, train_grpo

HOSTILE = "<script>alert(1)</script> [bold red]x \x1b[2J"


def test_a_run_is_read_while_it_lasts_and_agrees_with_its_own_summary(undecided, double, judge, tmp_path, monkeypatch):
    tasks = [
        Task("double", double.task.source, "easy"),
        Task("times 7", double.task.source.replace("2.0", "7.0"), "hard"),
    ]
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 100, "temperature": 0.6}
    seen, step = [], GRPOTrainer.training_step
    monkeypatch.setattr(GRPOTrainer, "training_step", lambda *given: seen.append(inspect_run(tmp_path)) or step(*given))
    config = GrpoConfig(**sizes, max_steps=2, eval_strategy="steps", eval_steps=1)

    summary = train_grpo(
        config, str(undecided), tasks, judge, tmp_path, held_out=[Task("new", double.task.source + "\n", "easy")]
    )

    assert [(health.state, health.stages[0].steps, health.stages[0].saved_step) for health in seen] == [
        ("running", 0, 0),
        ("running", 1, 0),
    ]
    assert seen[1].stages[0].curves["reward"] == [(1, summary.history[0]["reward"])]
    (stage,) = inspect_run(tmp_path).stages
    rollouts, validation = stage.answers["training"], stage.answers["latest validation"]
    assert (stage.state, rollouts.answers, rollouts.never_solved) == ("finished", 16, {"times 7": 8})
    correct = sum(row.get("judge/correct", 0) for row in summary.history)
    assert {name: family.correct for name, family in rollouts.families.items()} == {"easy": correct, "hard": 0}
    assert list(validation.families) == ["easy"] and [step for step, _ in stage.curves["eval_reward"]] == [1, 2]
    assert stage.time.keys() >= {"generating", "waiting for the judge", "validating"}
    assert sum(stage.time.values()) == pytest.approx(summary.seconds)
    assert inspect_run(tmp_path, last=1).stages[0].answers["training"].answers == 8


@pytest.fixture
def written(tmp_path):
    """A run on a GPU that diverged and was killed, with a torn log and a damaged line among its rollouts."""

    def row(task, status, message="", **figures):
        verdict = Verdict(status=status, message=message, engine="replay", **figures)
        return {"task": task, "group": 0, "completion": HOSTILE, "verdict": verdict.model_dump(mode="json")}

    rows = [row(HOSTILE, Status.WRONG, f"{n} of 64 values differ, by up to {n}.5e-3 {HOSTILE}") for n in range(3)]
    rows += [row("a", Status.CORRECT, speedup=speedup) for speedup in (2.0, 32.0)]
    rows += [row("b", Status.CORRECT, speedup=3.0, below_floor=True), row("broken", Status.BAD_TASK)]
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rollouts/step-000000.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "{]\n")
    (tmp_path / "settings.jsonl").write_text('{"version": 1, "settings": {"reward": {}, "max_steps": 9}}\n')
    (tmp_path / "log.jsonl").write_text('{"step": 1, "loss": null, "reward": 0.5, "seconds": 4}\n{"step": 2, "lo')
    return tmp_path


def test_errors_are_grouped_and_doubtful_speedups_are_named(written):
    (stage,) = inspect_run(written).stages
    stats = stage.answers["training"]
    assert [(error.status, error.count, error.example.line) for error in stats.errors] == [
        ("wrong", 3, 3),
        ("bad_task", 1, 7),
    ]
    assert [(suspect.example.task, suspect.speedup) for suspect in stats.suspect_speedups] == [("a", 32), ("b", 3)]
    assert stats.families["other"].speedup == pytest.approx(8) and list(stats.never_solved) == [HOSTILE]
    assert (stage.state, stage.steps, stats.unreadable) == ("stopped", 1, 1)
    assert "loss was not finite" in stage.warnings[0]


def test_a_damaged_log_is_named_and_the_rest_is_shown_with_the_clocks_limit(written):
    (written / "settings.jsonl").write_text('{"version": 1, "settings": {"max_steps": 900, "max_seconds": 10}}\n')
    (written / "log.jsonl").write_text('oops\n{"step": "a"}\n{"step": 1, "loss": 2.0, "seconds": 4}\n')
    shown = CliRunner().invoke(app, ["inspect", str(written)], catch_exceptions=False).stdout
    assert "2 lines of the log could not be read, first log.jsonl:1" in shown and "about 6 s to go" in shown


def test_what_a_model_wrote_stays_text_and_torch_is_not_imported(written):
    command = [sys.executable, "-X", "importtime", "-m", "kernelloop", "inspect", written, "--html", written / "a.html"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    page = (written / "a.html").read_text()
    assert "[bold red]x" in done.stdout and "\x1b" not in done.stdout
    assert "&lt;script&gt;" in page and "<script" not in page and "<polyline" in page
    assert "torch" not in {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.parametrize(("name", "message"), [("nowhere", "is not there"), (".", "holds no run")])
def test_a_folder_that_is_no_run_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, ["inspect", str(tmp_path / name)], catch_exceptions=False)
