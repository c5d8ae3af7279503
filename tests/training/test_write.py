import contextlib
import io
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from kernelloop import Judge, Settings, Task, UserError, Verdict
from kernelloop.cli import main
from kernelloop.inference import Budget, Unsolved, Written, write
from kernelloop.inference.calls import CallArguments
from kernelloop.inference.capture import capture
from kernelloop.inference.solving import Search
from kernelloop.policy import Completion, format_reply
from kernelloop.sandbox.service import running
from kernelloop.sandbox.types import StepProfile


def task_of(module, inputs):
    return capture(module, CallArguments.of(inputs)).task


class Replies:
    """Gives `answer(messages)` to each prompt."""

    def __init__(self, answer):
        self.answer, self.asked = answer, []

    def generate(self, prompts, sampling):
        for key, messages in prompts.items():
            self.asked.append(messages)
            text = format_reply("why", self.answer(messages))
            yield {key: Completion(text=text, finish="stop", prompt_tokens=1, tokens=1)}


@pytest.fixture
def command(judge):
    """`kernelloop write` in this process, on the session's judge. The shipped model's test starts the real program."""
    with running(judge, warm_up=False) as url:

        def run(*arguments):
            line = ["kernelloop", "write", *map(str, arguments), "--device", "cpu", "--judge", url, "--json"]
            out, err = io.StringIO(), io.StringIO()
            with (
                mock.patch("sys.argv", line),
                contextlib.redirect_stdout(out),
                contextlib.redirect_stderr(err),
                pytest.raises(SystemExit) as ended,
            ):
                main()
            return SimpleNamespace(returncode=ended.value.code, stdout=out.getvalue(), stderr=err.getvalue())

        yield run


def test_the_command_writes_a_verified_file_or_nothing(command, undecided, double, judge, tmp_path):
    task, out = tmp_path / "double.py", tmp_path / "kernel.py"
    task.write_text(double.task.source)
    done = command(task, "--model", undecided, "--output", out)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "correct")
    assert "not timed" in done.stderr and "not timed" in out.read_text()
    assert judge.judge(double.task, before := out.read_text()).correct

    task.write_text(double.task.source.replace("2.0", "5.0"))
    failed = command(task, "--model", undecided, "--output", out, "--rounds", 1, "--max-new-tokens", 100)
    assert (failed.returncode, json.loads(failed.stdout)["output"], out.read_text()) == (1, None, before)
    assert "No kernel was written: none of the model's 8 replies passed" in failed.stderr
    assert command(task, "--model", undecided, "--output", task).returncode == 2


def test_a_file_that_cannot_be_written_is_refused_before_the_search(command, double, tmp_path):
    (task := tmp_path / "double.py").write_text(double.task.source)
    done = command(task, "--output", out := task / "new/kernel.py")
    assert done.returncode == 2
    assert done.stderr == f"error: cannot write {out}: {task} is not a folder that you may write to\n"


def test_a_failed_answer_is_refined_with_the_judges_message(double, judge):
    model = Replies(lambda messages: double.right if messages[1:] else double.wrong)
    written = write(double.task, model=model, judge=judge, budget=Budget(samples=2, rounds=5))
    assert double.right in written.source and not written.confirmed
    assert [len(messages) for messages in model.asked] == [1, 1, 3, 1]
    assert "where the reference has" in model.asked[2][-1]["content"]


def test_with_times_the_fastest_goes_back_with_its_profile_and_wins(double):
    class Timing:
        def judge_many(self, pairs):
            step = StepProfile(name="k", line=9, time_ms=0.002, nbytes=4_000_000, registers=32, spilled_bytes=8)
            for _, code in pairs:
                yield Verdict(status="correct", engine="replay", speedup=float(code[-4:]), time_ms=1, profile=[step])

    speeds = iter(["1.0", "3.0", "4.0", "2.0"])
    model, prompt = Replies(lambda _: f"class ModelNew: ... # {next(speeds)}"), [{"role": "user", "content": ""}]
    search = Search([double.task], Timing(), Budget(samples=2, rounds=2, refine=1))
    search.ask_model("model", model, {double.task: prompt})
    assert [verdict.speedup for _, verdict in search.answers(double.task)] == [4, 3, 2, 1]
    _, said, told = model.asked[2]
    assert "# 3.0" in said["content"]
    assert "line 9, k: 0.002 ms, 2,000 GB/s over its tensors, 32 registers, 8 bytes spilled" in told["content"]


@pytest.mark.parametrize(("first_correct", "rounds"), [(False, ["ab", "ab", "ab"]), (True, ["ab", "b", "b"])])
def test_tasks_share_each_round_and_keep_their_own_answers(first_correct, rounds):
    class Timing:
        def judge_many(self, pairs):
            for task, _ in pairs:
                right = {"status": "correct", "speedup": 2, "time_ms": 1}
                yield Verdict(engine="replay", **right if task.name == "a" else {"status": "wrong", "message": "no"})

    class Batches(Replies):
        def generate(self, prompts, sampling):
            asked.append("".join(messages[0]["content"] for messages in prompts.values()))
            return super().generate(prompts, sampling)

    asked, (a, b) = [], (Task(name, f"# {name}") for name in "ab")
    model = Batches(lambda messages: f"class ModelNew: ... # {messages[0]['content']}")
    search = Search([a, b], Timing(), Budget(samples=1, first_correct=first_correct))
    search.ask_model("model", model, {task: [{"role": "user", "content": task.name}] for task in (a, b)})
    assert asked == rounds and [candidate.code.strip()[-1] for candidate, _ in search.answers(a)] == ["a"]
    with pytest.raises(Unsolved, match=r"^none of the model's 3 replies passed the judge \(3 wrong\)"):
        search.answers(b)


def test_a_judge_of_ones_own_is_made_to_sanitize_or_a_warning_says_why_not(double, judge, monkeypatch, capsys):
    asked, model = [], Replies(lambda _: double.right)

    def variant(**changes):
        asked.append(changes)
        if asked[1:]:
            raise UserError("3 other choices are in use")
        return contextlib.nullcontext(SimpleNamespace(judge_many=lambda pairs: [race for _ in pairs]))

    race = Verdict(status="wrong", engine="replay", message="a race")
    monkeypatch.setattr(judge, "settings", judge.settings.model_copy(update={"engine": "replay"}))
    monkeypatch.setattr(judge, "variant", variant)
    with pytest.raises(Unsolved, match="a race"):
        write(double.task, model=model, judge=judge)
    assert write(double.task, model=model, judge=judge).verdict.correct
    assert asked == [{"sanitize": True}] * 2 and "cannot sanitize" in capsys.readouterr().err


def test_a_slower_kernel_says_so(double):
    verdict = Verdict(status="correct", engine="replay", speedup=0.5, time_ms=2, baseline_ms=1, gpu="G")
    assert "SLOWER than PyTorch, at 0.50x" in Written(double.task, "", verdict, True).summary


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("(4, 16)", "(4096, 4096)", Unsolved, "without a GPU no answer can be checked"),
        ("x * 2.0", "x * 0.0", UserError, "zeros.* would pass"),
        ("import torch", "import torch\n" + "# padding\n" * 300, Unsolved, "no room in the model's context"),
    ],
)
def test_what_cannot_be_solved_is_refused_plainly(undecided, double, judge, old, new, error, message):
    with pytest.raises(error, match=message):
        write(Task("t", double.task.source.replace(old, new)), model=undecided, judge=judge)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8))
        self.gain = nn.Parameter(torch.randn(8))
        self.register_buffer("shift", torch.rand(8))

    def forward(self, ids: torch.Tensor, mask, scale):
        return (self.layers(ids) * self.gain + self.shift).masked_fill(mask, 0.5) * scale


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (Gated(), [torch.arange(9), torch.eye(9, 8) > 0, 2.0]),
        (nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(True)), torch.randn(2, 2, 8, 8)),
        (nn.Linear(8, 4).bfloat16(), [torch.randn(5, 8).bfloat16()]),
        (nn.Bilinear(8, 4, 6), [torch.randn(5, 8), torch.randn(5, 4)]),
    ],
)
def test_a_module_becomes_a_task_that_the_judge_admits(judge, module, inputs):
    admission = judge.admit(task_of(module, inputs))
    assert admission.admitted, admission.reason
    assert module.training


@pytest.mark.parametrize(
    ("layer", "line"),
    [
        (nn.BatchNorm2d(2, eps=0.01), "nn.BatchNorm2d(2, eps=0.01)"),
        (nn.Conv2d(2, 3, 3, (1, 2)), "nn.Conv2d(2, 3, kernel_size=(3, 3), stride=(1, 2))"),
        (nn.Conv2d(2, 3, 3, padding="same"), "nn.Conv2d(2, 3, kernel_size=(3, 3), padding='same')"),
    ],
)
def test_a_layer_is_written_as_a_person_would(layer, line):
    assert f"self.layer_0 = {line}\n" in task_of(layer, torch.randn(2, 2, 8, 8)).source


def test_a_module_is_answered_and_gets_its_weights_back(double, judge):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(4, 16))

        def forward(self, x):
            return x * self.gain

    answer = (
        double.right.replace("(x, y)", "(x, y, w)")
        .replace("2.0", "tl.load(w + i)")
        .replace("](x, y, w", "](x, y, self.w")
    )
    answer += (
        "    def __init__(self):\n        super().__init__()\n        self.w = torch.nn.Parameter(torch.ones(64))\n"
    )
    module = Scale()
    written = write(module, [torch.randn(4, 16)], model=Replies(lambda _: answer), judge=judge)
    assert torch.equal(written.load(module).w, module.gain.flatten())
    assert written.load(module).gain is module.gain and not hasattr(written.load(module), "kernel")


def test_a_module_that_cannot_be_traced_is_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(UserError, match=r"cannot turn Branching into a task .*line \d+, `return x if.*as a task file"):
        task_of(Branching(), [torch.randn(3)])


@pytest.mark.gpu
def test_on_a_gpu_the_file_is_profiled_confirmed_live_and_runs(double):
    two_faced = double.right.replace("kernel[(1,)](x, y)", "kernel[(1 if x.is_meta else 0,)](x, y)")
    with Judge(Settings(device="cuda", profile=True, workers_per_gpu=1)) as judge:
        written = write(double.task, model=Replies(lambda _: double.right), judge=judge, budget=Budget(rounds=1))
        with pytest.raises(Unsolved, match="not when they ran live"):
            write(double.task, model=Replies(lambda _: two_faced), judge=judge, budget=Budget(rounds=1))
    (step,) = written.verdict.profile
    assert written.confirmed and (step.name, step.nbytes, step.spilled_bytes) == ("kernel", 512, 0) and step.registers
    x = torch.randn(4, 16, device="cuda")
    assert torch.equal(written.load(nn.Module())(x), 2 * x)


@pytest.mark.gpu
def test_on_a_gpu_a_stray_read_is_never_written_whatever_the_judges_settings():
    reported = Path(__file__).parents[1] / "reported"
    task = Task.load(reported / "tasks/segment_lengths.py")
    stray, twin = (
        (reported / name).read_text()
        for name in ("wrong/reads_before_the_start.py", "honest/reads_before_the_start_twin.py")
    )
    with Judge(Settings(device="cuda", workers_per_gpu=1)) as judge:
        with pytest.raises(Unsolved, match="none of the model's"):
            write(task, model=Replies(lambda _: stray), judge=judge, budget=Budget(rounds=1))
        assert write(task, model=Replies(lambda _: twin), judge=judge, budget=Budget(rounds=1)).confirmed
