"""Evaluation from end to end, with the real judge."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from kernelloop.cli.eval import _drawn
from kernelloop.core.journal import read_journal
from kernelloop.eval import Answers, Sampling, evaluate, read_answers, score, summary_lines, write_report
from kernelloop.eval.answers import searched_answers, writers_answers
from kernelloop.policy import Completion, format_reply
from kernelloop.sandbox import Admission, Verdict
from kernelloop.sandbox.service import running
from kernelloop.tasks import Task

ROOT = Path(__file__).parents[2]
TASK = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * {}

def get_inputs():
    return [torch.randn(8, 100)]

def get_init_inputs():
    return []
"""
ANSWER = """import torch
import triton
import triton.language as tl

@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * {}, mask=i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        scale[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
        return out
"""
DOUBLE, TRIPLE = Task("double", TASK.format(2.0), "even"), Task("triple", TASK.format(3.0), "odd")


class Doubler:
    """A back end that answers every task with a doubling kernel, a reply a batch, until it is interrupted."""

    def __init__(self, fingerprint="doubler", last=None):
        self.fingerprint, self.last, self.replies = fingerprint, last, 0

    def generate(self, prompts, sampling):
        for key, (message,) in prompts.items():
            if self.replies == self.last:
                raise KeyboardInterrupt
            self.replies += 1
            text = format_reply("Double it.", ANSWER.format(2.0))
            if "# long" in message["content"]:
                yield {key: Completion(text="", finish="prompt_too_long", prompt_tokens=9000, tokens=0)}
            elif "# hard" in message["content"]:
                yield {key: Completion(text=text[:-10], finish="length", prompt_tokens=9, tokens=9)}
            else:
                yield {key: Completion(text=text, finish="stop", prompt_tokens=9, tokens=9)}


def rows(path):
    return list(read_journal(path))


def test_every_task_is_scored_and_saved(judge, tmp_path):
    others = {"long": "2.0 # long", "hard": "2.0 # hard", "broken": "undefined"}
    tasks = [DOUBLE, TRIPLE, *(Task(name, TASK.format(text)) for name, text in others.items())]
    result = evaluate(tasks, {"m": Doubler()}, judge, tmp_path, sampling=Sampling(samples=2))
    scored = score(result.samples["m"], timed=False)
    assert (scored.tasks, scored.samples, scored.pass_at, scored.cut_off) == (5, 10, {"1": 0.2, "2": 0.2}, 2)
    assert scored.statuses == {"correct": 2, "wrong": 2, "no_code": 4, "bad_task": 2}
    assert scored.gaps == {"prompt_too_long": ["long"], "bad_task": ["broken"]}

    first, *_, last = saved = rows(tmp_path / "samples.jsonl")
    assert len(saved) == 10 and DOUBLE.source.strip() in first["prompt"][0]["content"]
    assert (first["answer"], first["verdict"]["status"]) == (ANSWER.format(2.0), "correct")
    assert "Double it." in first["reply"]["text"] and "undefined" in last["verdict"]["message"]
    assert len(rows(tmp_path / "verdicts.jsonl")) == 3


def test_an_interrupted_run_does_nothing_twice(judge, tmp_path):
    def run(model):
        return evaluate([DOUBLE, TRIPLE], {"m": model}, judge, tmp_path, sampling=Sampling(samples=3))

    with pytest.raises(KeyboardInterrupt):
        run(Doubler(last=4))
    whole = run(model := Doubler())
    assert model.replies == 2

    verdicts = tmp_path / "verdicts.jsonl"
    kept, torn = verdicts.read_text().splitlines(keepends=True)
    verdicts.write_text(kept + torn[:50])
    again = run(Doubler(last=0))
    assert verdicts.read_text().startswith(kept) and len(rows(verdicts)) == 2
    assert score(again.samples["m"], timed=False) == score(whole.samples["m"], timed=False)
    assert run(Doubler(last=0)) == again and len(rows(verdicts)) == 2


def test_replies_of_another_model_task_or_sampling_are_not_reused(judge, tmp_path):
    def generated(task=DOUBLE, fingerprint="a", **sampling):
        evaluate([task], {"m": (model := Doubler(fingerprint))}, judge, tmp_path, sampling=Sampling(**sampling))
        return model.replies

    assert (generated(), generated()) == (1, 0)
    assert generated(fingerprint="b") == generated(Task("double", DOUBLE.source + "# edited")) == 1
    assert generated(seed=1) == generated(temperature=0.8) == generated(max_new_tokens=5) == 1
    assert generated(samples=3) == 2


def test_an_edited_answer_or_task_is_judged_again(judge, tmp_path):
    def status(task, factor):
        answers = Answers({"t": {"t.py": ANSWER.format(factor)}})
        (sample,) = evaluate([Task("t", task.source)], {"a": answers}, judge, tmp_path).samples["a"]
        return sample.verdict.status

    assert [status(DOUBLE, 2.0), status(DOUBLE, 3.0), status(TRIPLE, 2.0)] == ["correct", "wrong", "wrong"]


@pytest.mark.parametrize("stages", [["verdict"], ["trace", "admit"]])
def test_a_failure_of_the_judge_is_named_as_one_and_tried_again(judge, tmp_path, monkeypatch, stages):
    def status():
        return evaluate([DOUBLE], {"m": Doubler()}, judge, tmp_path).samples["m"][0].verdict.status

    failures = {
        "verdict": Verdict(status="judge_error", engine="interpret"),
        "trace": "no space left",
        "admit": Admission(name="double", admitted=False, reason="no space left", judge_failed=True),
    }
    with monkeypatch.context() as patch:
        for stage in stages:
            patch.setattr(judge.backend, stage, lambda *_, stage=stage: failures[stage])
        assert status() == "judge_error"
    assert status() == "correct"


def test_saved_verdicts_outlast_the_size_of_the_cache_but_not_the_judges_code_or_checks(judge, tmp_path, monkeypatch):
    def saved(**changes):
        monkeypatch.setattr(judge, "settings", judge.settings.model_copy(update=changes))
        evaluate([DOUBLE], {"a": Answers({"double": {"a.py": ""}})}, judge, tmp_path)
        return len(rows(tmp_path / "verdicts.jsonl"))

    assert (saved(), saved(cache_mb=1), saved(sanitize=True)) == (1, 1, 2)
    monkeypatch.setattr("kernelloop.search.disk.code_digest", lambda: "edited")
    assert saved() == 3


@pytest.fixture
def folder(tmp_path):
    files = {f"tasks/{task.name}.py": task.source for task in (DOUBLE, TRIPLE)}
    files["answers/double.py"] = ANSWER.format(1.0).replace("return out", "return out * 2.0")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_command_and_its_script(folder, judge):
    def run(*command):
        shared = ["--suite", "tasks", "--answers", "answers", "--output", "out", "--device", "cpu"]
        done = subprocess.run([sys.executable, *command, *shared], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, json.loads((folder / "out/report.json").read_text())

    with running(judge, warm_up=False) as url:
        out, report = run("-m", "kernelloop", "eval", "--json", "--judge", url)
    assert json.loads(out) == report
    assert (report["policy"], report["engine"], report["gpu"]) == ("library", "interpret", None)
    assert report["models"]["answers"]["statuses"] == {"no_code": 1, "fallback": 1}

    out, report = run(ROOT / "eval/run.py", "--policy", "mixed")
    assert (report["policy"], report["models"]["answers"]["correct"]) == ("mixed", 0.5)
    assert "50.0% correct on 2 tasks" in out and "1 of 2 tasks had no answer" in out
    assert "def scale(" in (folder / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either --model or --answers"),
        ("--answers answers --model answers", "is given as --model and as --answers"),
        ("--answers answers --turns 2", "--turns is for --model"),
        ("--model m --turns 0", "turns: expected a number from 1"),
        ("--answers reference", "no reference answers"),
        ("--answers nowhere", "no folder of answers"),
        ("--answers answers --samples 2", "--samples is for --model"),
        ("--answers answers --suite nowhere", "no suite nowhere"),
        ("--answers answers --levels one", "--levels takes numbers"),
        ("--answers answers --output tasks/double.py", "is a file"),
        ("--answers answers --model-url http://localhost:1", "--model-url is for --model"),
        ("--model m --model-url nowhere", "expected an address"),
        ("--model m --model-url http://localhost:1 --vllm", "does not go with a server"),
        ("--model ./nowhere", "no model folder"),
        ("--model tasks", "is not a model"),
        ("--model tasks --samples 4 --temperature 0", "all samples are the same"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(folder, monkeypatch, capsys, arguments, message):
    from kernelloop.cli import main

    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.argv", f"kernelloop eval --suite tasks --output out {arguments}".split())
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (folder / "out").exists()


def test_the_command_starts_without_torch():
    code = "import sys, kernelloop.cli.eval; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_kernelbench_run_folder_gets_its_results_and_keeps_any_of_its_own(judge, tmp_path):
    tasks = [Task(f"level1/{n}_scale", TASK.format(n), "level1") for n in (2, 3, 10)]
    for problem, sample, factor in (2, 0, 9), (2, 7, 2), (3, 0, "tl.missing"):
        (tmp_path / f"level_1_problem_{problem}_sample_{sample}_kernel.py").write_text(ANSWER.format(factor))
    results, models = tmp_path / "eval_results.json", {"run": read_answers(tmp_path, tasks)}

    evaluate(tasks, models, judge, tmp_path)

    keys, found = ("sample_id", "compiled", "correctness", "runtime"), json.loads(results.read_text())
    assert {problem: [tuple(map(row.get, keys)) for row in rows] for problem, rows in found.items()} == {
        "2": [(0, True, False, -1), (7, True, True, -1)],
        "3": [(0, False, False, -1)],
        "10": [(0, False, False, -1)],
    }
    results.write_text("{}")
    evaluate(tasks, models, judge, tmp_path)
    assert results.read_text() == "{}"
    assert json.loads((tmp_path / "kernelbench/1_run_level1/eval_results.json").read_text()) == found


def test_tasks_are_scored_by_family_and_difficulty(judge, tmp_path):
    tasks = [DOUBLE, Task("product", TASK.format("x.softmax(1) @ x.T")), Task("rows", TASK.format("x.sum(1, True)"))]
    report = write_report(tmp_path, evaluate(tasks, {"m": Doubler()}, judge, tmp_path))["models"]["m"]
    assert {name: part["correct"] for name, part in report["families"].items()} == {
        "matmul": 0,
        "pointwise": 1,
        "reduction": 0,
    }
    assert {name: part["tasks"] for name, part in report["difficulties"].items()} == {"1 op": 1, "2 to 4 ops": 2}
    assert "by family" in (tmp_path / "report.html").read_text()


def test_the_writer_is_scored_with_what_it_cannot_answer(judge, tmp_path):
    tasks = [TRIPLE, Task("masked", TASK.format("x[x > 0].sum()"))]
    answers = {"writer": writers_answers(tasks, judge), "search": searched_answers(tasks, judge, 4, tmp_path / "kept")}
    result = evaluate(tasks, answers, judge, tmp_path)
    report = write_report(tmp_path, result)
    for name in answers:
        scored = score(result.samples[name], timed=False)
        assert (scored.correct, scored.gaps) == (0.5, {"missing": ["masked"]})
        assert "looks at tensor values" in (reason := report["models"][name]["declined"]["masked"])
    assert summary_lines(report).count(f"    declined masked: {reason}") == 2
    assert "the writer declines it: " in (tmp_path / "report.html").read_text()


def test_a_draw_takes_so_many_of_each_group_and_a_larger_one_holds_it():
    tasks = [Task(f"{group}/{number}", "", group) for group, size in {"a": 6, "b": 1}.items() for number in range(size)]
    drawn = [[task.name for task in _drawn(tasks, count)] for count in (1, 3)]
    assert drawn == [["a/2", "b/0"], ["a/1", "a/2", "a/3", "b/0"]]
