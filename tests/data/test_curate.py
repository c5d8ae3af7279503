import json
import shutil
from pathlib import Path

import datasets
import pytest

from kernelloop import UserError
from kernelloop.core.config import load_config
from kernelloop.core.journal import Journal
from kernelloop.data import CurateConfig, curate, read_tasks
from kernelloop.pipeline import load_recipe, run
from kernelloop.policy import extract
from kernelloop.sandbox import Admission, Verdict
from kernelloop.sandbox.service import running
from kernelloop.sft.samples import read_samples

ROOT = Path(__file__).parents[2]
CONFIG = CurateConfig(tasks=3, test_tasks=2, schedules=(2, 2), select="all", families=("pointwise",), surface="plain")
EXPORTS = ("sft.jsonl", "rl_tasks.jsonl", "test_tasks.jsonl", "funnel.json")


@pytest.fixture(scope="module")
def finished(judge, tmp_path_factory):
    folder = tmp_path_factory.mktemp("curated")
    curate(CONFIG, judge, folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_exports(finished, judge, rows):
    tasks = {task.name: task for task in read_tasks(finished / "rl_tasks.jsonl")}
    pairs = rows(finished / "sft.jsonl")
    assert (len(pairs), len(tasks), len(read_tasks(finished / "test_tasks.jsonl"))) == (6, 3, 2)
    assert [(row["samples"], row["pass_rate"]) for row in rows(finished / "rl_tasks.jsonl")] == [(2, 1.0)] * 3
    assert {row["name"] for row in rows(finished / "admissions.jsonl")} == {
        r["name"] for r in rows(finished / "tasks.jsonl")
    }
    assert json.loads((finished / "funnel.json").read_text())["statuses"] == {"correct": 6}
    for pair in pairs:
        assert pair["origin"] == "rule-generated"
        assert tasks[pair["task_id"]].source.strip() in pair["prompt"][-1]["content"]
    reply = extract(pairs[0]["completion"])
    assert reply.reasoning
    assert judge.judge(tasks[pairs[0]["task_id"]], reply.code).correct


def test_a_run_continues_from_torn_files(finished, folder, judge, rows):
    for name in EXPORTS:
        (folder / name).unlink()
    for name in ("tasks.jsonl", "samples.jsonl", "admissions.jsonl", "judged.jsonl"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    curate(CONFIG, judge, folder)
    for name in (*EXPORTS, "tasks.jsonl", "samples.jsonl"):
        assert (folder / name).read_text() == (finished / name).read_text()
    assert rows(folder / "judged.jsonl")[:5] == rows(finished / "judged.jsonl")[:5]
    assert len(rows(folder / "judged.jsonl")) == 6


def test_only_tasks_that_lack_a_sample_are_answered_again(folder, capsys):
    whole = (folder / "samples.jsonl").read_text().splitlines(keepends=True)
    (folder / "samples.jsonl").write_text("".join(whole[1:]))
    curate(CONFIG, None, folder, ["generate"])
    assert "Writing: 1/1" in capsys.readouterr().err
    assert (folder / "samples.jsonl").read_text() == "".join([*whole[1:], whole[0]])


def test_the_time_budget_counts_earlier_runs(folder, judge, capsys, rows):
    (folder / "judged.jsonl").write_text(
        "".join(json.dumps(row | {"elapsed": 1000.0}) + "\n" for row in rows(folder / "judged.jsonl")[:5])
    )
    curate(CONFIG.model_copy(update={"judge_seconds": 999}), judge, folder)
    assert "going on with 5 of 6 samples" in capsys.readouterr().err
    assert len(rows(folder / "sft.jsonl")) == 5
    curate(CONFIG.model_copy(update={"judge_seconds": 2000}), judge, folder)
    assert len(rows(folder / "sft.jsonl")) == 6


@pytest.mark.parametrize(("retime", "again"), [(True, 6), (False, 1)])
def test_what_a_gpu_judges_again_after_a_cpu_has_used_up_its_time(folder, judge, rows, monkeypatch, retime, again):
    first, *others = (row | {"elapsed": 1000.0} for row in rows(folder / "judged.jsonl"))
    (folder / "judged.jsonl").write_text("\n".join(map(json.dumps, [first | {"status": "unchecked"}, *others])) + "\n")
    monkeypatch.setattr(judge, "gpu", "a GPU")
    curate(CONFIG.model_copy(update={"judge_seconds": 999, "retime": retime}), judge, folder)
    assert sum(row["elapsed"] < 999 for row in rows(folder / "judged.jsonl")) == again
    assert len(rows(folder / "sft.jsonl")) == 6


def test_only_accepted_answers_and_admitted_tasks_are_exported(folder, rows):
    judged, admissions = rows(folder / "judged.jsonl"), rows(folder / "admissions.jsonl")
    admissions.sort(key=lambda row: row["name"])  # The test tasks come first.
    admissions[0]["admitted"] = False
    (folder / "admissions.jsonl").write_text("\n".join(map(json.dumps, admissions)))
    (folder / "judged.jsonl").write_text(f"{json.dumps(judged[0] | {'status': 'wrong'})}\n{json.dumps(judged[1])}")
    curate(CONFIG, None, folder, ("select", "export"))
    assert [row["schedule"] for row in rows(folder / "sft.jsonl")] == [judged[1]["schedule"]]
    assert [task.name for task in read_tasks(folder / "test_tasks.jsonl")] == [admissions[1]["name"]]

    (folder / "judged.jsonl").write_text(json.dumps(judged[0] | {"status": "unchecked"}))
    with pytest.raises(UserError, match=r"1 unchecked.*need a GPU"):
        curate(CONFIG, None, folder, ("select", "export"))


def test_what_the_judge_failed_on_is_told_and_a_recipe_tries_it_again(folder, judge, rows, monkeypatch, capsys):
    def funnel():
        found = json.loads((data / "funnel.json").read_text())
        return [found[key] for key in ("judge_failed", "refused", "pairs", "test_tasks")]

    data, admit = folder.rename(folder.with_name("data")), judge.backend.admit
    unlucky = read_tasks(data / "test_tasks.jsonl")[0].name
    (data / "admissions.jsonl").unlink()
    (data / "judged.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(data / "judged.jsonl")[1:]))
    with monkeypatch.context() as patch:
        failed = Admission(name=unlucky, admitted=False, judge_failed=True)
        patch.setattr(judge.backend, "admit", lambda task: failed if task.name == unlucky else admit(task))
        patch.setattr(judge.backend, "verdict", lambda *_: Verdict(status="judge_error", engine="interpret"))
        curate(CONFIG, judge, data)
    assert funnel() == [2, 0, 5, 1] and "the judge failed on 2" in capsys.readouterr().err

    with running(judge, warm_up=False) as url:
        recipe = load_recipe("smoke", [f"judge.url={url}"]).model_copy(update={"curate": CONFIG})
        run(recipe, data.parent, until="curate")
    assert funnel() == [0, 0, 6, 2]


def test_other_settings_may_not_reuse_a_folder(finished, folder):
    with pytest.raises(UserError, match="curated with seed: 0"):
        curate(CONFIG.model_copy(update={"seed": 1}), None, folder)
    assert (folder / "curate.yaml").read_text() == (finished / "curate.yaml").read_text()


def test_stages_run_alone_from_the_command_line(folder, command):
    chosen = command("select", "--output", folder, "--rule", "concur")
    assert "No GPU times" in chosen.stderr
    exported = command("export", "--output", folder, "--json", script=["data/curate.py"])
    assert json.loads(exported.stdout)["pairs"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["select"], "run the stage 'tasks' first"), (["--set", "taks=3"], "unknown key"), (["--config", "no"], "cannot")],
)
def test_bad_input_gets_one_line(command, tmp_path, arguments, message):
    result = command("--output", tmp_path / "out", *arguments)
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


def test_a_task_file_saved_on_windows_reads_the_same(finished, tmp_path, rows):
    lines = [json.dumps(row | {"version": "1", "note": "mine"}) for row in rows(finished / "test_tasks.jsonl")]
    (tmp_path / "tasks.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert read_tasks(tmp_path / "tasks.jsonl") == read_tasks(finished / "test_tasks.jsonl")


@pytest.mark.parametrize("path", sorted(ROOT.glob("data/*.yaml")), ids=lambda path: path.name)
def test_shipped_settings_parse(path):
    assert load_config(CurateConfig, path) != CurateConfig()


def test_importing_loads_no_heavy_library(command):
    code = "import sys, kernelloop.data; print({'torch', 'openai', 'pyarrow', 'matplotlib'} & set(sys.modules))"
    assert command(code, script=["-c"]).stdout == "set()\n"


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_the_data_set_loads_and_is_split_by_task(folder, tmp_path, form):
    changes = {"format": form, "validation_share": 0.4, "plots": form == "jsonl"}
    curate(CONFIG.model_copy(update=changes), None, folder, ["export"])
    pairs, tasks = (datasets.load_dataset(str(folder), *name, cache_dir=tmp_path / "cache") for name in ([], ["tasks"]))
    assert (pairs.num_rows, tasks.num_rows) == ({"train": 4, "validation": 2}, {"train": 2, "test": 2})
    assert not set(pairs["validation"]["task_id"]) & {*pairs["train"]["task_id"], *tasks["train"]["name"]}
    assert [sample.prompt for sample in read_samples(folder / "sft.jsonl")] == list(pairs["train"]["prompt"])
    card = (folder / "README.md").read_text()
    assert all(text in card for text in ("| rule-generated |", "| pairs kept | 6 |", "no GPU times", f"sft.{form}"))
    for plot in ("correctness.png", "speedup.png") if changes["plots"] else ():
        assert f"({plot})" in card
        assert (folder / plot).read_bytes().startswith(b"\x89PNG")


def test_every_stage_reads_and_writes_parquet(finished, folder, judge, rows):
    config = CONFIG.model_copy(update={"format": "parquet"})
    (folder / "judged.jsonl").write_bytes((folder / "judged.jsonl").read_bytes()[:-20])
    for stage in ("tasks", "generate", "judge", "select", "export"):
        curate(config, judge, folder, [stage])
        assert not {"tasks", "samples", "judged", "selected"} & {path.stem for path in folder.glob("*.jsonl")}
    assert (folder / "sft.jsonl").read_text() == (finished / "sft.jsonl").read_text()


def test_a_stages_file_may_be_saved_on_windows_or_damaged(finished, folder, judge, rows, capsys):
    for name in ("tasks.jsonl", "samples.jsonl", "judged.jsonl", "curate.yaml"):
        text = ("oops\n" if name == "samples.jsonl" else "") + (folder / name).read_text()
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode("utf-16" if "ju" in name else "utf-8-sig"))
    curate(CONFIG, judge, folder)
    assert capsys.readouterr().err.count("samples.jsonl, line 1: not JSON") == 1
    assert [row["text"] for row in rows(folder / "rejected.jsonl")] == ["oops"]
    assert all((folder / name).read_text() == (finished / name).read_text() for name in EXPORTS)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"rl_pass_rate": (0.1, 0.9)}, [(0.5, 6000, "medium")]),
        ({"rl_reasoning_tokens": (8500, 1e9)}, [(1, 9000, "hard")]),
    ],
)
def test_rl_tasks_are_rated_and_filtered(folder, rows, filters, expected):
    judged = sorted(rows(folder / "judged.jsonl"), key=lambda row: (row["task_id"], row["sample"]))
    for row, tokens in zip(judged, (10, 20, 5000, 7000, 9000, 9000), strict=True):
        row |= {"reasoning_tokens": tokens, "status": "wrong" if tokens == 7000 else "correct"}
    (folder / "judged.jsonl").write_text("".join(json.dumps(row) + "\n" for row in judged))
    curate(CONFIG.model_copy(update=filters), None, folder, ["select", "export"])
    found = rows(folder / "rl_tasks.jsonl")
    assert [(row["pass_rate"], row["reasoning_tokens"], row["difficulty"]) for row in found] == expected


def test_a_folder_that_is_in_use_or_not_ours_is_left_alone(folder, tmp_path):
    with Journal(folder / ".running"), pytest.raises(UserError, match="another run"):
        curate(CONFIG, None, folder, ["export"])
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match=r"holds a README\.md"):
        curate(CONFIG, None, tmp_path, ["export"])


def test_training_tasks_may_repeat_each_other_but_not_a_test_task(judge, tmp_path, rows):
    chains = {"families": ("pointwise",), "ops": ("add", "multiply", "tanh"), "length": (2, 2), "surface": "plain"}
    curate(CurateConfig(tasks=24, test_tasks=2, dedupe="tests", exclude=[], **chains), judge, tmp_path, ["tasks"])
    graphs = {"train": [], "test": []}
    for row in rows(tmp_path / "tasks.jsonl"):
        graphs[row["split"]].append(tuple(op["name"] for op in row["trace"]["ops"]))
    assert len(graphs["test"]) == 2 and not set(graphs["test"]) & set(graphs["train"])
    assert len(set(graphs["train"])) < len(graphs["train"])
    assert {row["why"] for row in rows(tmp_path / "dropped.jsonl")} == {"matches evaluation"}
