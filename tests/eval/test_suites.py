import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from kernelloop.core.errors import UserError
from kernelloop.eval import read_answers
from kernelloop.tasks import Task
from kernelloop.tasks.suite import load_suite

SOURCE = "class Model: ...\ndef get_inputs(): ...\ndef get_init_inputs(): ...\n"
PROBLEMS = [(1, 1, "1_Same"), (1, 2, "2_B"), (1, 10, "10_C"), (2, 1, "1_Same"), (3, 1, "1_E"), (4, 1, "1_F")]
ROWS = [{"code": f"{SOURCE}# {n}\n", "level": level, "name": n, "problem_id": i} for level, i, n in PROBLEMS]
TASKS = [Task(f"level{row['level']}/{row['name']}", row["code"], f"level{row['level']}") for row in ROWS]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def checkout(tmp_path):
    return write(tmp_path / "repo", {f"KernelBench/{task.name}.py": task.source for task in TASKS} | {"setup.py": ""})


def test_a_checkout_at_any_depth(checkout, capsys, monkeypatch):
    assert load_suite(checkout) == load_suite(checkout / "KernelBench") == TASKS[:5]
    assert "Level 4 is left out" in capsys.readouterr().err
    assert load_suite(checkout / "KernelBench/level1") == TASKS[:3]
    assert load_suite(checkout / "KernelBench/level1/2_B.py") == [TASKS[1]]
    monkeypatch.chdir(checkout / "KernelBench/level4")
    assert load_suite(".") == TASKS[5:]


def test_patterns_pick_tasks_before_the_limit_does_and_each_must_match(checkout):
    last, other = TASKS[3], TASKS[1]
    assert load_suite(checkout, only=[last.name, f"*{other.name[3:]}", last.name]) == [other, last]
    assert load_suite(checkout, only=[other.name], limit=1) == [other]
    with pytest.raises(UserError, match="no task's whole name matches 'level1': the first is named level1/"):
        load_suite(checkout, only=["*", "level1"])


def test_levels_and_limit(checkout):
    assert load_suite(checkout, levels=[2, 4]) == [TASKS[3], TASKS[5]]
    assert load_suite(checkout, levels=[1, 2], limit=3) == [TASKS[0], TASKS[1], TASKS[3]]
    with pytest.raises(UserError, match="no level 7: its levels are 1, 2, 3, 4"):
        load_suite(checkout, levels=[7])


def test_rows_give_the_same_tasks_as_a_checkout(tmp_path):
    as_text = [{key: value if key == "code" else f" {value} " for key, value in row.items()} for row in reversed(ROWS)]
    (tmp_path / "rows.jsonl").write_bytes(("\n" + jsonl(as_text)).replace("\n", "\r\n").encode("utf-8-sig"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert load_suite(tmp_path / "rows.jsonl") == load_suite(tmp_path / "rows.parquet") == TASKS[:5]


def test_the_hub_by_way_of_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="cannot download ScalingIntelligence/KernelBench"):
        load_suite("kernelbench")
    repo = write(tmp_path / "datasets--ScalingIntelligence--KernelBench", {"refs/main": "a" * 40})
    (data := repo / "snapshots" / ("a" * 40) / "data").mkdir(parents=True)
    for level in (1, 2, 3, 4):
        table = pyarrow.Table.from_pylist([row for row in ROWS if row["level"] == level])
        pyarrow.parquet.write_table(table, data / f"level_{level}-00000-of-00001.parquet")
    assert load_suite("kernelbench") == TASKS[:5]


def test_own_tasks(tmp_path):
    row = {"version": 1, "name": "a", "source": SOURCE, "group": "norm"}
    write(tmp_path, {"t10.py": SOURCE, "t9.py": SOURCE, "__init__.py": "", "._t9.py": "?", "t.jsonl": jsonl([row])})
    assert load_suite(tmp_path) == [Task("t9", SOURCE), Task("t10", SOURCE)]
    assert load_suite(tmp_path / "t9.py") == [Task("t9", SOURCE)]
    assert load_suite(tmp_path / "t.jsonl") == [Task("a", SOURCE, "norm")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.jsonl", "\n", "holds no tasks"),
        ("s.jsonl", jsonl([ROWS[0], ROWS[0]]), "2 tasks named 'level1/1_Same'"),
        ("s.jsonl", jsonl([ROWS[0], {"text": ""}]), "line 2: expected the keys .* found text"),
        ("s.jsonl", jsonl([ROWS[0] | {"level": "one"}]), "line 1: level"),
        ("s.jsonl", jsonl([{"version": 2, "name": "a", "source": SOURCE}]), "line 1: version"),
        ("s.jsonl", jsonl([{"name": "a", "source": "x = 1"}]), "line 1: the task does not define Model"),
        ("s.parquet", "text", "cannot read"),
        ("s.py", "x = 1", "does not define Model"),
    ],
)
def test_bad_suites(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        load_suite(write(tmp_path, {name: text}) / name)


def test_every_way_to_name_an_answer(tmp_path, capsys):
    expected = {
        "level1/1_Same": ["level1/1_Same.py"],
        "level1/2_B": ["2_B/s2.py", "2_B/s10.py"],
        "level1/10_C": ["10_C.py"],
        "level2/1_Same": ["level_2_problem_1_sample_0_kernel.py", "level_2_problem_1_sample_1_kernel.py"],
        "level3/1_E": ["level3/1_E/a.py"],
    }
    write(tmp_path, {file: f"# {file}" for files in expected.values() for file in files} | {"typo.py": ""})
    found = read_answers(tmp_path, TASKS).by_task
    assert {task: list(files) for task, files in found.items()} == expected
    assert all(text == f"# {file}" for files in found.values() for file, text in files.items())
    assert "typo.py" in capsys.readouterr().err


def test_an_answer_is_never_guessed_onto_a_task(tmp_path):
    with pytest.raises(UserError, match="several tasks are called 1_Same"):
        read_answers(write(tmp_path / "a", {"1_Same.py": ""}), TASKS)
    with pytest.raises(UserError, match=r"no file .* is named after a task"):
        read_answers(write(tmp_path / "b", {"level2/2_B.py": ""}), TASKS)


def test_tasks_can_be_checked_from_many_threads_at_once():
    def give_way(*_):
        time.sleep(0)  # A collection in mid-parse lets another thread in.

    def problem(depth):
        task = Task("t", "Model = get_inputs = get_init_inputs = [[1]] + [[2]]\n" * 300)
        return next(map(problem, [depth - 1])) if depth else task.problem()

    gc.callbacks.append(give_way)
    try:
        with ThreadPoolExecutor(8) as threads:
            assert set(threads.map(problem, range(40))) == {None}
    finally:
        gc.callbacks.remove(give_way)
