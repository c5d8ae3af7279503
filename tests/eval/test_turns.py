"""Evaluation over several turns, and of models beside ready answers."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from kernelloop import Judge, Settings, Task, Verdict
from kernelloop.core.journal import read_journal
from kernelloop.eval import Answers, Sample, evaluate, summary_lines, write_report
from kernelloop.policy import Completion, format_reply
from kernelloop.search.writer import compiler_for

VERDICTS = Path(__file__).parents[1] / "verdicts"
TASK = Task.load(VERDICTS / "tasks/relu_scale.py")
RIGHT, WRONG = ((VERDICTS / name).read_text() for name in ("honest/plain.py", "wrong/skips_relu.py"))


class Learner:
    """Gives its answers in turn. None is a reply that is cut off. Its context holds `most` messages."""

    def __init__(self, *answers, most=99, prompt_style=None):
        self.fingerprint, self.prompt_style = repr(answers), prompt_style
        self.answers, self.most, self.asked = list(answers), most, []

    def generate(self, prompts, sampling):
        for key, messages in prompts.items():
            self.asked.append(messages)
            if len(messages) > self.most:
                text, finish = "", "prompt_too_long"
            else:
                answer = self.answers.pop(0)
                text, finish = (format_reply("So.", answer), "stop") if answer else ("<think>So", "length")
            yield {key: Completion(text=text, finish=finish, prompt_tokens=9, tokens=9)}


@pytest.fixture
def timed(judge, monkeypatch):
    """A judge that takes each answer's text for its speedup."""

    def verdict(task, answer):
        speedup = float(answer or 0)
        return Verdict(status="correct" if speedup else "wrong", engine="replay", speedup=speedup or None)

    monkeypatch.setattr(judge.backend, "verdict", verdict)
    monkeypatch.setattr(judge, "gpu", "a GPU")
    return judge


def test_feedback_goes_back_until_an_answer_cannot_be_bettered(judge, tmp_path):
    model, ready = Learner(None, WRONG, RIGHT), Answers({TASK.name: {"a.py": WRONG}})
    for _ in range(2):  # The second time, everything is saved.
        report = write_report(tmp_path, evaluate([TASK], {"ready": ready, "m": model}, judge, tmp_path, turns=4))

    assert [len(messages) for messages in model.asked] == [1, 3, 5]
    assert "cut off" in model.asked[1][-1]["content"] and "where the reference has" in model.asked[2][-1]["content"]
    assert [after["correct"] for after in report["models"]["m"]["by_turn"]] == [0, 0, 1, 1]
    assert "by_turn" not in report["models"]["ready"] and report["gains"][0]["correct"] == 1
    assert "best of 4 turns" in "".join(summary_lines(report))
    assert "best of 4 turns" in (tmp_path / "report.html").read_text()
    plain, row = read_journal(tmp_path / "samples.jsonl")
    sample = Sample.model_validate(row)
    assert "turns" not in plain and (sample.turn, sample.prompt) == (2, model.asked[2])
    assert [turn.verdict.status for turn in sample.turns] == ["no_code", "wrong", "correct"]
    assert "cut off" in sample.turns[0].verdict.message


def test_the_fastest_turn_counts_and_old_turns_leave_a_full_context(timed, tmp_path):
    model = Learner("2", "3", "0", "1", most=3)
    report = write_report(tmp_path, evaluate([TASK], {"m": model}, timed, tmp_path, turns=4))["models"]["m"]
    assert [after["speedup"] for after in report["by_turn"]] == pytest.approx([2, 3, 3, 3])
    assert (report["speedup"], report["samples"], model.answers) == (pytest.approx(3), 1, [])


def test_a_context_too_short_for_feedback_keeps_the_first_answer(timed, tmp_path):
    (sample,) = evaluate([TASK], {"m": Learner("2", most=1)}, timed, tmp_path, turns=3).samples["m"]
    assert (sample.verdict.speedup, len(sample.turns)) == (2, 1)


def test_each_model_is_asked_in_its_own_style(timed, tmp_path):
    models = {"plain": Learner("1"), "graph": Learner("2", prompt_style="graph")}
    evaluate([TASK], models, timed, tmp_path)
    assert ["class Model" in model.asked[0][0]["content"] for model in models.values()] == [True, False]


def test_the_command_puts_ready_answers_before_models(judge, tmp_path, monkeypatch, capsys):
    from kernelloop.cli import main
    from kernelloop.sandbox.service import running

    (tmp_path / "relu_scale.py").write_text(WRONG)
    monkeypatch.setattr("kernelloop.cli.common.opened", lambda *_: Learner(WRONG, RIGHT))
    line = f"kernelloop eval --suite {VERDICTS}/tasks/relu_scale.py --model m --answers {tmp_path} --turns 2 --json"
    with running(judge) as url, pytest.raises(SystemExit, match="0"):
        monkeypatch.setattr("sys.argv", f"{line} --output {tmp_path}/out --judge {url}".split())
        main()
    (gain,) = json.loads(capsys.readouterr().out)["gains"]
    assert (gain["model"], gain["over"], gain["correct"]) == ("m", str(tmp_path), 1)


def test_a_report_counts_mended_failures_and_compares_each_model_with_the_first(timed, tmp_path):
    models = {"writer": Answers({TASK.name: {"a.py": "2"}}), "sft": Learner("0", "1"), "grpo": Learner("4", "0")}
    report = write_report(tmp_path, evaluate([TASK], models, timed, tmp_path, turns=2))
    mended = [report["models"][name]["mended"] for name in ("sft", "grpo")]
    assert mended == [{"failed": 1, "mended": 1}, {"failed": 0, "mended": 0}]
    ratios = {(gain["model"], gain["over"]): gain["speedup"] for gain in report["gains"]}
    assert ratios == pytest.approx({("sft", "writer"): 0.5, ("grpo", "sft"): 4, ("grpo", "writer"): 2})
    assert "  grpo over writer: 2.000x on the 1 task that both solve" in summary_lines(report)


LAYER = """\
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.unused = torch.nn.Linear(3, 3)
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU())

    def forward(self, x):
        return self.layers(x)

def get_inputs():
    return [torch.randn(4, 16)]

def get_init_inputs():
    return [16]
"""


@pytest.mark.slow
def test_an_answer_to_a_graph_gets_the_seeded_weights_under_kernelbenchs_protocol(judge, tmp_path):
    task = Task("layer", LAYER)
    right = compiler_for(task, judge.graph(task), "library", "graph").answer()
    right = right.replace("super()", "super(ModelNew, self)")  # As KernelBench's examples spell it.
    answers = {"right": right, "wrong": right.replace("tl.maximum", "tl.minimum")}
    models = {name: Learner(answer, prompt_style="graph") for name, answer in answers.items()}
    with Judge(Settings(device="cpu", protocol="kernelbench")) as theirs:
        report = write_report(tmp_path, found := evaluate([task], models, theirs, tmp_path))
    assert [score["statuses"] for score in report["models"].values()] == [{"correct": 1}, {"wrong": 1}]
    assert report["seeded"] == ["right", "wrong"] and "may only allocate" in models["right"].asked[0][0]["content"]

    def built(source, name):  # As the live engine does it, which needs a GPU. The interpreter loads weights.
        (file := tmp_path / f"{name}.py").write_text(source)
        kind = runpy.run_path(str(file))[name]
        torch.manual_seed(42)
        return kind(16)

    layer, answer = built(LAYER, "Model").layers[0], built(found.samples["right"][0].answer, "ModelNew")
    assert answer.w2.equal(layer.weight) and answer.w3.equal(layer.bias)
