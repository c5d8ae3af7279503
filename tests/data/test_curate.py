import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelloop import UserError
from kernelloop.config import load_config
from kernelloop.data import CurateConfig, curate, read_tasks
from kernelloop.policy import extract

ROOT = Path(__file__).parents[2]
CONFIG = CurateConfig(tasks=3, test_tasks=2, schedules=(2, 2), select="all", families=("pointwise",), surface="plain")
EXPORTS = ("sft.jsonl", "rl_tasks.jsonl", "test_tasks.jsonl", "funnel.json")


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def command(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)


@pytest.fixture(scope="module")
def finished(judge, tmp_path_factory):
    folder = tmp_path_factory.mktemp("curated")
    curate(CONFIG, judge, folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_exports(finished, judge):
    tasks = {task.name: task for task in read_tasks(finished / "rl_tasks.jsonl")}
    pairs = rows(finished / "sft.jsonl")
    assert (len(pairs), len(tasks), len(read_tasks(finished / "test_tasks.jsonl"))) == (6, 3, 2)
    assert set(rows(finished / "test_tasks.jsonl")[0]) == {"version", "name", "source", "group"}
    assert json.loads((finished / "funnel.json").read_text())["statuses"] == {"correct": 6}
    for pair in pairs:
        assert pair["origin"] == "rule-generated"
        assert tasks[pair["task_id"]].source.strip() in pair["prompt"][-1]["content"]
    reply = extract(pairs[0]["completion"])
    assert reply.reasoning
    assert judge.judge(tasks[pairs[0]["task_id"]], reply.code).correct


def test_a_run_continues_from_torn_files(finished, folder, judge):
    for name in EXPORTS:
        (folder / name).unlink()
    for name in ("tasks.jsonl", "samples.jsonl", "admissions.jsonl", "judged.jsonl"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    curate(CONFIG, judge, folder)
    for name in (*EXPORTS, "tasks.jsonl", "samples.jsonl", "admissions.jsonl"):
        assert (folder / name).read_text() == (finished / name).read_text()
    assert rows(folder / "judged.jsonl")[:5] == rows(finished / "judged.jsonl")[:5]
    assert len(rows(folder / "judged.jsonl")) == 6


def test_the_time_budget_counts_earlier_runs(folder, judge, capsys):
    (folder / "judged.jsonl").write_text(
        "".join(json.dumps(row | {"elapsed": 1000.0}) + "\n" for row in rows(folder / "judged.jsonl")[:5])
    )
    curate(CONFIG.model_copy(update={"judge_seconds": 999}), judge, folder)
    assert "going on with 5 of 6 samples" in capsys.readouterr().err
    assert len(rows(folder / "sft.jsonl")) == 5
    curate(CONFIG.model_copy(update={"judge_seconds": 2000}), judge, folder)
    assert len(rows(folder / "sft.jsonl")) == 6


def test_only_accepted_answers_and_admitted_tasks_are_exported(folder):
    judged, admissions = rows(folder / "judged.jsonl"), rows(folder / "admissions.jsonl")
    (folder / "admissions.jsonl").write_text(
        f"{json.dumps(admissions[0] | {'admitted': False})}\n{json.dumps(admissions[1])}"
    )
    (folder / "judged.jsonl").write_text(f"{json.dumps(judged[0] | {'status': 'wrong'})}\n{json.dumps(judged[1])}")
    curate(CONFIG, None, folder, ("select", "export"))
    assert [row["schedule"] for row in rows(folder / "sft.jsonl")] == [judged[1]["schedule"]]
    assert [task.name for task in read_tasks(folder / "test_tasks.jsonl")] == [admissions[1]["name"]]

    (folder / "judged.jsonl").write_text(json.dumps(judged[0] | {"status": "unchecked"}))
    with pytest.raises(UserError, match=r"1 unchecked.*need a GPU"):
        curate(CONFIG, None, folder, ("select", "export"))


def test_other_settings_may_not_reuse_a_folder(finished, folder):
    with pytest.raises(UserError, match="curated with seed: 0"):
        curate(CONFIG.model_copy(update={"seed": 1}), None, folder)
    assert (folder / "curate.yaml").read_text() == (finished / "curate.yaml").read_text()


def test_stages_run_alone_from_the_command_line(folder):
    chosen = command("-m", "kernelloop", "curate", "select", "--output", folder, "--set", "select=concur")
    assert "No GPU times" in chosen.stderr
    exported = command("data/curate.py", "export", "--output", folder, "--json")
    assert json.loads(exported.stdout)["pairs"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["select"], "run the stage 'tasks' first"), (["--set", "taks=3"], "unknown key"), (["--config", "no"], "cannot")],
)
def test_bad_input_gets_one_line(tmp_path, arguments, message):
    result = command("-m", "kernelloop", "curate", "--output", tmp_path / "out", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n", "holds no tasks"), ('{"name": "a"}', "line 1: source"), ('\n{"name": 1, "source": ""}', "line 2: .*Model")],
)
def test_a_bad_task_file_names_its_line(tmp_path, text, message):
    (tmp_path / "tasks.jsonl").write_text(text)
    with pytest.raises(UserError, match=message):
        read_tasks(tmp_path / "tasks.jsonl")


def test_a_task_file_saved_on_windows_reads_the_same(finished, tmp_path):
    lines = [json.dumps(row | {"version": "1", "note": "mine"}) for row in rows(finished / "test_tasks.jsonl")]
    (tmp_path / "tasks.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert read_tasks(tmp_path / "tasks.jsonl") == read_tasks(finished / "test_tasks.jsonl")


@pytest.mark.parametrize("path", sorted(ROOT.glob("data/*.yaml")), ids=lambda path: path.name)
def test_shipped_settings_parse(path):
    assert load_config(CurateConfig, path).size == path.stem


def test_importing_does_not_load_torch():
    assert command("-c", "import sys, kernelloop.data; print('torch' in sys.modules)").stdout == "False\n"
