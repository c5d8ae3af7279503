"""Which tasks are admitted, and what is traced of them."""

import pytest
from defences import RELU_OF_X
from sources import answer, launch, mapped, pointwise, task

from kernelloop.core.errors import UserError
from kernelloop.tasks import Task

REFUSED = {
    "zeros": task("x - x"),
    "a constant": task("x.softmax(1).sum(1)"),
    "the input itself": task("x.clone()"),
    "another input's output": task("self.w.exp().expand_as(x)", init="self.w = nn.Parameter(torch.randn(101))"),
    "not finite": task("x.log()"),
    "does not agree with itself": task("x + torch.rand_like(x)"),
    "keeps state": task("self.calls += 1\nreturn x * self.calls", init="self.calls = 0"),
    "ill-conditioned": task("torch.sin(x * 1e7)"),
    "line 11": task("x @ x"),
    "no tensor": task("None"),
    "Python value": task("x * s", "torch.randn(4), __import__('random').random()", arguments="x, s"),
    "does not define get_inputs": Task("task", "class Model: ...\ndef get_init_inputs(): ..."),
    "not valid Python": Task("task", "def"),
    "signal 6": task("__import__('os').abort()"),
}
ADMITTED = {
    "": task("x * 2"),
    "only the variants tell the input itself": task("x.relu()", "torch.rand(37, 101)"),
    "only the variants tell zeros": task("x.clamp(max=0)", "torch.rand(37, 101)"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refused(each_judge, reason):
    admission = each_judge.admit(REFUSED[reason])
    assert not admission.admitted and reason in admission.reason, admission.reason
    assert {each_judge.judge(REFUSED[reason], text).status for text in ("", mapped(RELU_OF_X))} == {"bad_task"}


@pytest.mark.parametrize("caveat", ADMITTED)
def test_admitted(each_judge, caveat):
    admission = each_judge.admit(ADMITTED[caveat])
    assert admission.admitted and admission.reason.startswith(caveat) and bool(admission.reason) == bool(caveat)


@pytest.mark.parametrize(
    "reference",
    [
        task("x * self.scale", init="self.scale = torch.linspace(1, 2, 3)[1].item()"),
        task("x * x.max().item()"),
        task("x.t().masked_fill(m, 0.0)", "torch.randn(4, 9), torch.rand(9, 4) > 0.5", arguments="x, m"),
        task("x.t() * n", "torch.randn(4, 9), torch.randint(1, 9, (9, 4))", arguments="x, n"),
        task("x[x.sum(1).argmax()] * 2", "torch.randn(37, 101, device='cuda')"),
        task("F.dropout(x, 0.5, self.training).exp()"),
        task("x * y", "torch.randn(9), FIXED", arguments="x, y"),
        task("self.gru(x)[0]", "torch.randn(5, 3, 8)", "self.gru = nn.GRU(8, 8)"),
    ],
)
def test_unusual_references_are_admitted(each_judge, reference):
    admission = each_judge.admit(Task("task", reference.source + "FIXED = torch.randn(9)\n"))
    assert admission.admitted, admission.reason


def test_trace(judge):
    init = "self.linear, self.norm = nn.Linear(101, 8), nn.LayerNorm(8)"
    trace = judge.trace(task("self.norm(self.linear(x)).sum(1, keepdim=True) * 1.5", init=init))
    assert [str(op) for op in trace.ops] == [
        "t0 = linear(x0, linear.weight, linear.bias): float32[37, 8]",
        "t1 = layer_norm(t0, [8], norm.weight, norm.bias): float32[37, 8]",
        "t2 = sum(t1, [1], keepdim=True): float32[37, 1]",
        "t3 = mul(t2, 1.5): float32[37, 1]",
    ]
    assert (trace.library, trace.precision) == ({"matmul": 1}, "tf32")
    assert judge.trace(task("self.linear(x).t().contiguous()", init=init)).library == {}
    with pytest.raises(UserError, match="task: the reference failed: line 11"):
        judge.trace(REFUSED["line 11"])


@pytest.mark.parametrize(
    ("expression", "last"),
    [
        ("x.clamp(min=x.tanh())", "clamp(x0, t0)"),
        ("x.clamp(max=x.tanh())", "clamp(x0, max=t0)"),
        ("torch.layer_norm(x, [101], bias=x[0])", "layer_norm(x0, [101], bias=t0)"),
        ("torch.tensor(0.1)", "detach(0.1)"),
        ("torch.tensor([0.1, 0.2])", "detach(constant)"),
    ],
)
def test_a_traced_call_reads_as_what_it_does(judge, expression, last):
    assert f" = {last}: " in str(judge.trace(task(expression)).ops[-1])


def test_a_deep_net_that_forgets_its_input_is_checked_on_rescaled_weights(each_judge):
    layers = "self.layers = nn.ModuleList(nn.Linear(101, 101) for _ in range(20))"
    deep = task("for layer in self.layers: x = layer(x).relu()\nreturn x", init=layers)
    loop = f"for layer in self.layers:\n    x = layer(x)\n    out = torch.empty_like(x)\n    {launch()}\n    x = out\nreturn x"
    honest, blind = (answer(pointwise(RELU_OF_X), first + loop, layers) for first in ("", "x = torch.zeros_like(x)\n"))
    assert "only the variants tell another input's output" in each_judge.admit(deep).reason
    found = [each_judge.judge(deep, text) for text in (honest, blind)]
    assert [verdict.status for verdict in found] == ["correct", "wrong"], found
    assert "rescaled weights" in found[1].message


def test_one_unlucky_draw_of_the_weights_refuses_no_task(judge):
    """Each set of weights leaves the output at zero with a chance of 0.6, so all four do in one admission of eight."""
    init = "self.w = nn.Parameter(torch.randn(4))\nself.gate = float(torch.rand((), device='cpu') > 0.6)"
    tasks = [task(f"x * self.w * self.gate * {number + 2}", "torch.randn(4, 4)", init) for number in range(24)]
    assert [admission.reason for admission in judge.admit_many(tasks) if not admission.admitted] == []
