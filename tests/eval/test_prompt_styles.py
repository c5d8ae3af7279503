"""The prompt style `graph`: what it shows, and that an answer to it alone is complete."""

import json

import pytest

from kernelloop import Task, UserError
from kernelloop.data.synthesis import Writer
from kernelloop.graph.canonical import as_shown
from kernelloop.policy import build_prompt
from kernelloop.policy.checkpoint import STYLE_KEY, saved_style
from kernelloop.policy.prompt import prompt_for, style_of, style_of_prompt


def task_of(init, forward, inputs="torch.randn(4, 8)"):
    return Task(
        "secret",
        f"import torch\nfrom torch import nn\n\nclass Model(nn.Module):\n    def __init__(self, n):\n"
        f"        super().__init__()\n        {init}\n\n    def forward(self, x, *rest):\n        {forward}\n\n"
        f"def get_inputs():\n    return [{inputs}]\n\ndef get_init_inputs():\n    return [8]\n",
    )


def shown(task, judge):
    (message,) = prompt = prompt_for(task, judge.trace(task), judge, style="graph")
    assert style_of_prompt(prompt) == "graph"
    return message["content"].split("\n")


def test_it_shows_the_whole_graph_and_nothing_of_the_text(judge):
    init = "self.idle, self.proj = nn.Linear(n, 2, False), nn.Linear(n, n, False)"
    forward = "rest[0].add_(torch.tensor([1.0, 2.0])); y = self.proj(x); return y.sum(1, keepdim=True), y * 0.5"
    assert shown(task_of(init, forward, "torch.randn(8, 4).t(), torch.randn(2)"), judge) == [
        "Write ModelNew for this graph with fast Triton kernels, in one Python block.",
        "It takes and ignores any constructor arguments, and holds each weight under the name that it has here.",
        "PyTorch may only allocate, view, copy and call: 1 matmul.",
        "Precision: float32, TF32 allowed. GPU: sm_90 with 132 SMs.",
        "x0: float32[4, 8], strides [1, 4]",
        "x1: float32[2]",
        "w1: float32[8, 8]",
        "c0: float32[2] = [1.0, 2.0]",
        "t1 = add(x1, c0): float32[2]",
        "t2 = linear(x0, w1): float32[4, 8]",
        "t3 = sum(t2, [1], keepdim=True): float32[4, 1]",
        "t4 = mul(t2, 0.5): float32[4, 8]",
        "x1.copy_(t1)",
        "return t3, t4",
    ]


def test_a_region_that_repeats_stands_once(judge):
    init = "self.scales, self.shifts = nn.Parameter(torch.randn(7, n)), nn.ParameterList([*torch.randn(7, n)])"
    forward = "for i in range(7): x = (x * self.scales[i] + self.shifts[i]).tanh()\n        return -x"
    assert shown(task_of(init, forward), judge)[-7:] == [
        "for i in range(7):",
        "    t0 = select(w7, 0, i): float32[8]",
        "    t1 = mul(t3[i - 1] if i else x0, t0): float32[4, 8]",
        "    t2 = add(t1, [w0, w1, w2, w3, w4, w5, w6][i]): float32[4, 8]",
        "    t3 = tanh(t2): float32[4, 8]",
        "t28 = neg(t3[-1]): float32[4, 8]",
        "return t28",
    ]


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        # Of one size, but a buffer, an attribute, parameters and one that is never read.
        (
            "self.register_buffer('b', torch.rand(n)); self.a = torch.arange(8.0)"
            "; self.idle = nn.Parameter(torch.rand(n)); self.norm = nn.LayerNorm(n)",
            "return (self.norm(x) - self.b) * self.a",
        ),
        # The task's own names are numbers too, but other ones.
        ("self.w1, self.w2 = nn.Parameter(torch.rand(n)), nn.Parameter(torch.rand(n))", "return x * self.w2 + self.w1"),
    ],
)
def test_an_answer_written_from_the_graph_alone_passes_on_the_real_task(judge, init, forward):
    task = task_of(init, forward, "torch.randn(4, 8), 3")
    writer = Writer(*as_shown("graph", judge.graph(task), task.source))
    answer = writer.answer(writer.schedules()[0])
    assert "def __init__(self, *args, **kwargs)" in answer and "self.norm" not in answer
    assert judge.judge(task, answer).correct


def test_the_default_is_the_source_and_so_is_a_task_without_a_graph(judge):
    task = task_of("pass", "y = x.clone(); y.view(torch.int32).add_(1); return y")
    trace = judge.trace(task)
    source = build_prompt(task, trace, policy="library", target=judge.target)
    assert prompt_for(task, trace, judge) == prompt_for(task, trace, judge, style="graph") == source
    assert style_of_prompt(source) == style_of(object()) == "source"


def test_a_style_of_a_later_version_is_refused(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({STYLE_KEY: "sketch"}))
    with pytest.raises(UserError, match="no prompt style 'sketch'"):
        saved_style(tmp_path)
