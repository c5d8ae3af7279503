"""`curate --import RUN`, and the faults of other imports."""

import json
import tarfile
from pathlib import Path

import pytest

from kernelloop import Task, UserError
from kernelloop.core.config import load_config
from kernelloop.data import CurateConfig, curate, read_tasks
from kernelloop.data.config import Import
from kernelloop.data.importers import read_import
from kernelloop.data.records import Judged, write_run_tasks
from kernelloop.data.tables import Rejects
from kernelloop.policy import extract, format_reply
from kernelloop.policy.prompt import fence


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rollout(task, code, status="correct", speedup=None, reasoning="Fuse.", **more):
    verdict = {"status": status, "engine": "replay", "speedup": speedup}
    return {"version": 1, "task": task, "completion": format_reply(reasoning, code), "verdict": verdict, **more}


def read(path, **keys):
    return list(read_import(Import(path=str(path), **keys), Rejects(Path(path).parent / "rejected.jsonl")))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parents[1] / "released/runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_a_run_yields_its_fastest_verified_answers_and_repairs(judge, module, kernel, rows, tmp_path):
    run, out = tmp_path / "grpo", tmp_path / "out"
    write_run_tasks(run, [Task("double", module("return x * 2")), Task("unsolved", module("return x * 5"))])
    fast, slow, wrong = kernel("x + x"), kernel("x * 2"), kernel("x * 3")
    first = [
        rollout("double", slow, speedup=1.1, reasoning="Hm."),
        rollout("double", fast, speedup=2.0, reasoning="Adding is faster."),
        rollout("double", kernel("x * 4"), speedup=9.0),  # The run's word is not taken for it.
        rollout("double", kernel("2 * x"), speedup=8.0, cut_off=True),
        rollout("unsolved", wrong, "wrong"),
    ]
    write(run / "rollouts/step-000000.jsonl", first)
    curate(CurateConfig(imports=str(run), exclude=[], test_share=0.9), judge, out)

    messages = {row["answer"]: row["message"] for row in rows(out / "judged.jsonl") if row["status"] == "wrong"}
    double, unsolved, repair, taught = rows(out / "sft.jsonl")
    assert (extract(double["completion"]), double["origin"]) == (("Adding is faster.", fast), "model-written")
    assert double["speedup"] is None and unsolved["origin"] == "rule-generated"
    for pair, plain, mistake in (repair, double, kernel("x * 4")), (taught, unsolved, wrong):
        task, said, told = pair["prompt"]
        assert ([task], said["content"], pair["completion"]) == (plain["prompt"], fence(mistake), plain["completion"])
        assert messages[mistake] in told["content"]
    assert json.loads((out / "funnel.json").read_text())["repair_pairs"] == 2

    write(run / "rollouts/step-000001.jsonl", [rollout("double", kernel("2.0 * x"), speedup=3.0), *first])
    curate(load_config(CurateConfig, out / "curate.yaml").model_copy(update={"repairs": 0}), judge, out)
    assert len(rows(out / "judged.jsonl")) == 7
    assert [extract(row["completion"]).code for row in rows(out / "sft.jsonl")][:-1] == [kernel("2.0 * x")]


def test_only_a_few_answers_of_a_long_run_are_kept(module, kernel, tmp_path):
    write_run_tasks(tmp_path, [Task("a", module("return x * 2"))])
    right = [rollout("a", kernel(f"x * 2 + 0 * {n}"), speedup=1 + n % 50) for n in range(50)] * 2
    wrong = [rollout("a", kernel(f"x * {n}"), "wrong") for n in range(3, 50)]
    write(tmp_path / "rollouts/step-000000.jsonl", [*right, {"task": "a"}, *wrong, rollout("a", "x", "timeout")])
    (found,) = read_import(Import(path=str(tmp_path)), rejects := Rejects(tmp_path / "rejected.jsonl"))
    assert [attempt.verdict.speedup for attempt in found.attempts[:4]] == [50, 49, 48, None]
    assert [attempt.code for attempt in found.attempts[3:]] == [kernel(f"x * {n}") for n in range(49, 41, -1)]
    assert len(rejects) == 1


@pytest.mark.parametrize(
    ("name", "tasks"),
    [("finished", "rl"), ("finished/grpo", "rl"), ("mid-grpo/grpo", "rl"), ("finished/eval", "test")],
)
def test_folders_of_the_first_release_are_read(stored, rows, name, tasks):
    known = {row["name"]: row["source"] for row in rows(stored / name.split("/")[0] / f"data/{tasks}_tasks.jsonl")}
    found = read(stored / name)
    assert found and any(each.attempts for each in found)
    for each in found:
        assert each.task.source == known[each.task.name.split("/")[1].rpartition("-")[0]]
        assert each.task.licence == "Apache-2.0"


@pytest.mark.parametrize(("speedup", "origins"), [(None, []), (1.0, []), (3.0, ["rule-generated"])])
def test_an_evaluation_gives_every_turn_and_only_faster_ready_answers(module, kernel, tmp_path, speedup, origins):
    def turn(code, status, speedup=None, history=()):
        reply = {"text": format_reply("Hm.", code), "finish": "stop", "prompt_tokens": 1, "tokens": 1}
        return {"reply": reply, "answer": code, "history": history} | rollout("a", code, status, speedup)

    write_run_tasks(tmp_path, [Task("a", module("return x * 2"))])
    told = [{"role": "assistant", "content": "x * 3"}, {"role": "user", "content": "Wrong."}]
    turns = [turn(kernel("x * 3"), "wrong"), turn(kernel("x * 2"), "correct", speedup and 2.0, told)]
    ready = turn(kernel("x + x"), "correct", speedup) | {"model": "writer", "file": "rule-generated", "reply": None}
    write(tmp_path / "samples.jsonl", [ready, turns[1] | {"model": "runs/sft", "turns": turns}])
    (found,) = read(tmp_path)
    *others, fixed, mistake = found.attempts
    assert [attempt.origin for attempt in others] == origins
    assert (fixed.author, fixed.reasoning, fixed.history, mistake.code) == ("sft", "Hm.", told, kernel("x * 3"))


def test_what_evaluation_added_to_an_answer_is_not_taken_for_the_models_text(module, kernel, tmp_path):
    write_run_tasks(tmp_path, [Task("a", module("return x * 2"))])
    code = kernel("x * 2")
    reply = {"text": format_reply("Hm.", code), "finish": "stop", "prompt_tokens": 1, "tokens": 1}
    row = {"model": "m", "reply": reply, "answer": f"{code}\n# Added by kernelloop\n"}
    write(tmp_path / "samples.jsonl", [rollout("a", code) | row])
    assert [attempt.code for attempt in read(tmp_path)[0].attempts] == [code]


def test_a_run_without_its_tasks_or_answers_says_what_to_do(stored, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/rollouts").symlink_to(stored / "finished/grpo/rollouts")
    with pytest.raises(UserError, match="--run-tasks SUITE"):
        read(tmp_path / "run")
    assert len(read(tmp_path / "run", tasks=str(stored / "finished/data/rl_tasks.jsonl"))) == 4
    for folder in ("after-sft", "finished/sft"):
        with pytest.raises(UserError, match="holds no rollouts"):
            read(stored / folder)
    with pytest.raises(UserError, match="import the run's own folder"):
        read(stored / "finished/grpo/rollouts/step-000000.jsonl")


@pytest.mark.parametrize("order", [("modules", "answers.jsonl"), ("answers.jsonl", "modules")])
def test_answers_stay_whichever_import_comes_first(judge, module, kernel, rows, tmp_path, order):
    (tmp_path / "modules").mkdir()
    same, resized = module("return x * 2"), module("return x.abs() + 1", shapes=[(4, 8)])
    (tmp_path / "modules/same.py").write_text(same)
    (tmp_path / "modules/resized.py").write_text(module("return x.abs() + 1"))
    answers = {same: kernel("x * 2"), resized: kernel("tl.abs(x) + 1")}
    write(tmp_path / "answers.jsonl", [{"code": task, "answer": answer} for task, answer in answers.items()])
    curate(CurateConfig(imports=[str(tmp_path / name) for name in order], exclude=[]), judge, tmp_path / "out")
    imported = [row for row in rows(tmp_path / "out/sft.jsonl") if row["origin"] == "imported"]
    assert {extract(row["completion"]).code for row in imported} == {*answers.values()}


def test_a_cuda_answer_is_exported_under_a_prompt_that_asks_for_cuda(judge, module, kernel, rows, tmp_path):
    write(tmp_path / "a.jsonl", [{"code": module("return x * 2"), "answer": f"# No load_inline()\n{kernel('x * 2')}"}])
    config, out = CurateConfig(imports=str(tmp_path / "a.jsonl"), exclude=[]), tmp_path / "out"
    curate(config, judge, out)
    (triton,) = rows(out / "selected.jsonl")
    cuda = Judged(**triton | {"sample": 1, "answer": "ops = cpp_extension.load_inline(\n    'ops', '', source)\n"})
    write(out / "selected.jsonl", [triton, cuda.model_dump(mode="json")])
    curate(config, None, out, ["export"])
    asked = [row["prompt"][0]["content"].partition("\n")[0] for row in rows(out / "sft.jsonl")]
    assert [("Triton" in line, "CUDA C++" in line) for line in asked] == [(True, False), (False, True)]


def test_kernelbook_rows_that_use_its_harness_are_judged(judge, module, kernel, tmp_path):
    head = "from _paritybench_helpers import (_mock_config,\n    _mock_layer, patch_functional)\n"
    init, given = "self.k, self.act = config.k, act()", "[[], {'config': _mock_config(k=3), 'act': _mock_layer}]"
    task = module("return self.act(x) * self.k", init, name="Net", arguments=", config, act", given=given)
    answer = kernel("tl.maximum(x, 0) * 3", "NetNew", ", config, act")
    write(tmp_path / "a.jsonl", [{"python_code": head + task, "triton_code": head + answer, "entry_point": "Net"}])
    (found,) = read(tmp_path / "a.jsonl")
    assert judge.judge(found.task.task, found.answers[0].code).correct


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_named_as_such_and_stays_whole(judge, module, tmp_path, indent):
    text = json.dumps([{"name": "a", "source": module("return x * 2")}] * 2, indent=indent)
    for name in ("a.jsonl", "samples.jsonl"):
        (tmp_path / name).write_text(text)
    for attempt in (read, read_tasks, lambda _: curate(CurateConfig(), judge, tmp_path)):
        with pytest.raises(UserError, match="is a JSON array, not JSON Lines"):
            attempt(tmp_path / "a.jsonl")
    assert (tmp_path / "samples.jsonl").read_text() == text
