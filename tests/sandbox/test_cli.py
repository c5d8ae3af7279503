"""`kernelloop judge` and `kernelloop tasks check`, as real processes."""

import json
import subprocess
import sys

import pytest

from kernelloop.sandbox.runtime import gpus

RELU, PLAIN = "tasks/relu_scale.py", "honest/plain.py"


@pytest.fixture
def command(verdicts):
    def run(*arguments):
        line = [sys.executable, "-m", "kernelloop", *map(str, arguments)]
        return subprocess.run(line, cwd=verdicts, capture_output=True, text=True, check=False)

    return run


def test_exit_status_says_whose_fault_it_is(command, tmp_path):
    right = command("judge", RELU, PLAIN, "--device", "cpu", "--json")
    verdict = json.loads(right.stdout)
    assert (right.returncode, verdict["status"], verdict["engine"], verdict["launches"]) == (
        0,
        "correct",
        "interpret",
        1,
    )
    assert [verdict[key] for key in ("time_ms", "baseline_ms", "speedup")] == [None] * 3
    (tmp_path / "huge.py").write_text("#" * 2_000_000)
    huge = command("judge", RELU, tmp_path / "huge.py")
    assert (huge.returncode, huge.stdout.split(":")[0]) == (1, "compile_error")
    no_model = command("judge", PLAIN, PLAIN)
    assert no_model.returncode == 2
    assert no_model.stdout == "bad_task: the task does not define Model, get_inputs, get_init_inputs\n"


def test_a_batch_saved_on_windows(command, verdicts, tmp_path):
    (tmp_path / "in").mkdir()
    for name, source in ("task.py", RELU), ("right.py", PLAIN), ("wrong.py", "wrong/skips_relu.py"):
        (tmp_path / "in" / name).write_text((verdicts / source).read_text(), "utf-16", newline="\r\n")
    rows = [json.dumps({"task": "in/task.py", "answer": f"in\\{name}.py", "id": 1}) for name in ("wrong", "right")]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(rows), "utf-8-sig", newline="\r\n")
    done = command("judge", "--batch", tmp_path / "rows.jsonl", "--json")
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["wrong", "correct"]


def test_tasks_check(command):
    done = command("tasks", "check", RELU, PLAIN, "--json")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(row["name"], row["admitted"]) for row in rows] == [("relu_scale", True), ("plain", False)]
    assert done.returncode == 1 and "Model" in rows[1]["reason"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([RELU, "missing.py"], "cannot read missing.py"),
        ([RELU], "TASK and ANSWER"),
        (["--batch", PLAIN], "line 1: not JSON"),
        ([RELU, PLAIN, "--timeout", "0"], "timeout"),
        pytest.param(
            [RELU, PLAIN, "--device", "cuda"],
            "needs an NVIDIA GPU",
            marks=pytest.mark.skipif(bool(gpus.find()), reason="needs a machine without a GPU"),
        ),
    ],
)
def test_bad_input_gets_one_line(command, arguments, says):
    done = command("judge", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert says in done.stderr


def test_the_command_and_the_judge_do_not_import_torch():
    probe = "import sys, kernelloop.cli; kernelloop.Judge().close(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def test_a_name_that_the_locale_cannot_spell_is_printed_escaped(command, verdicts, tmp_path, monkeypatch):
    (tmp_path / "café.py").write_text((verdicts / RELU).read_text())
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = command("tasks", "check", tmp_path, "--device", "cpu")
    assert (result.returncode, r"caf\xe9" in result.stdout) == (0, True), result.stderr
