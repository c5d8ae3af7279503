"""Backward tasks: their values against autograd's, and their graphs against their values."""

import pytest
import torch
from typer.testing import CliRunner

from kernelloop import Task, UserError
from kernelloop.cli import app
from kernelloop.graph.packing import unpack
from kernelloop.graph.run import run_graph
from kernelloop.sandbox.record.tensors import leaves, map_tensors, output_leaves, weights_of
from kernelloop.sandbox.record.tracer import trace_with_graph
from kernelloop.tasks.backward import backward_task

IMAGE, VOLUME = "torch.randn(2, 4, 9, 8), 2.0", "torch.randn(2, 4, 5, 6, 7), 2.0"
LABELS = "torch.randn(4, 6), torch.tensor([1, -100, 5, 0])"
CASES = [
    ("return self.f(x).relu() @ y", "self.f = nn.Linear(6, 6)"),
    ("return self.f(x), x.argmax(1), y.detach(), x.tanh()", "self.f = nn.LayerNorm(6)"),
    ("return {'b': self.f(x), 'a': [x.max(1)[0], None], 'c': 3}", "self.f = nn.RMSNorm(6)"),
    ("y[0] = x[0].sigmoid() |> return y.softmax(0)", "self.unused = nn.Linear(2, 2)"),
    ("return self.f(x)", "self.f = nn.Linear(6, 2); self.f.weight.requires_grad_(False)"),
    ("return x['a'].mul_(y) * x['b'][0]", "pass", "{'a': torch.randn(3), 'b': [torch.randn(3)]}, 2.0"),
    ("return F.cross_entropy(x, y)", "pass", LABELS),
    ("return self.f(y.abs() % 7)", "self.f = nn.Embedding(7, 3)", LABELS),
    ("return self.f(x) * y", "self.f = nn.Conv2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2)", IMAGE),
    ("return self.f(x)", "self.f = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2)", IMAGE),
    ("return self.f(x)", "self.f = nn.ConvTranspose1d(4, 2, 3, 1, 0, 1, dilation=2)", "torch.randn(2, 4, 9), 1"),
    ("return self.f(x)", "self.f = nn.Sequential(nn.BatchNorm2d(4), nn.PReLU(4), nn.GroupNorm(2, 4))", IMAGE),
    ("return F.max_pool2d(x.round(), 3, 2, 1, (1, 2), True) + x.sum()", "pass", IMAGE),
    ("return F.max_pool2d(x + (x.round() - x).detach(), 2, 1)", "pass", IMAGE),
    ("return F.max_pool3d(x, 2), F.avg_pool3d(x, (2, 3, 2), 1, 1)", "pass", VOLUME),
    ("return F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 4, 3, 1, True, False)", "pass", IMAGE),
    ("return F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_max_pool2d(x, (1, 4))", "pass", IMAGE),
    ("return F.interpolate(F.softshrink(x), scale_factor=(2, 3)), F.hardshrink(x)", "pass", IMAGE),
    ("return F.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True)", "pass", IMAGE),
]


def traced(task):
    return unpack(trace_with_graph(task.source, False).packed_graph)


def load(task):
    names = {}
    exec(task.source, names)
    return names["Model"](*names["get_init_inputs"]()).eval(), names["get_inputs"]()


def by_autograd(model, arguments, grads):
    arguments = map_tensors(lambda x: x.clone().requires_grad_(x.is_floating_point()), arguments)
    outputs = [y for y in output_leaves(model(*map_tensors(torch.clone, arguments))) if y.is_floating_point()]
    sum((y * grad).sum() for y, grad in zip(outputs, grads, strict=True)).backward()
    wanted = [x for x in (*leaves(arguments), *model.parameters()) if x.requires_grad]
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in wanted]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0] + case[1])
def test_the_task_and_its_graph_give_autograds_gradients(task, case):
    forward = task(*case)
    backward = backward_task(forward, traced(forward))
    torch.manual_seed(0)
    (original, _), (model, arguments) = load(forward), load(backward)
    original.load_state_dict(model.state_dict())
    before, wanted = map_tensors(torch.clone, arguments), by_autograd(original, arguments[:2], arguments[2:])
    with torch.no_grad():
        torch.testing.assert_close(list(model(*arguments)), wanted)
    torch.testing.assert_close(arguments, before)

    graph = traced(backward)
    assert not [node.target for node in graph.nodes if "backward" in node.target or "native" in node.target]
    weights = {name: weight.tensor for name, weight in weights_of(model).items()}
    torch.testing.assert_close(run_graph(graph, leaves(arguments), weights).outputs, wanted, atol=1e-4, rtol=1e-4)


def test_a_task_without_a_graph_has_one_too_and_wrt_narrows_it(task):
    forward = task("return self.f(x.mul_(2)) @ y", "self.f = nn.Linear(6, 6)")
    trace = trace_with_graph(forward.source, False).info.trace
    model, arguments = load(backward_task(forward, trace, wrt=["f.bias", "x1"]))
    original = load(forward)[0]
    original.load_state_dict(model.state_dict())
    torch.testing.assert_close(list(model(*arguments)), by_autograd(original, arguments[:2], arguments[2:])[1::2])


def test_names_that_the_task_uses_are_left_to_it():
    forward = Task(
        "names",
        "from torch import nn, randn\nForward = 3  # é Model\n\nclass Model(nn.Module):\n"
        "    def __init__(self):\n        'é'; super(Model, self).__init__()\n\n"
        "    def forward(self, output, grad_output):\n        return output * grad_output * Forward\n\n"
        "get_inputs = lambda: [randn(3), randn(3)]\nget_init_inputs = list\n",
    )
    backward = backward_task(forward, traced(forward))
    model, (a, b, grad) = load(backward)
    torch.testing.assert_close(model(a, b, grad), (3 * b * grad, 3 * a * grad))
    assert "# é Model" in backward.source


@pytest.mark.parametrize(
    ("case", "wrt", "message"),
    [
        (("return x.argmax(0)",), None, "none of its outputs is floating"),
        (("return x.float()", "pass", "torch.arange(3), 2"), None, "no floating input or weight to"),
        (("return x * 2",), ["x7"], "no floating input or weight 'x7'; it has x0, x1"),
    ],
)
def test_what_has_no_gradient_is_refused(task, case, wrt, message):
    with pytest.raises(UserError, match=message):
        backward_task(task(*case), traced(task(*case)), wrt=wrt)


@pytest.mark.slow
def test_the_command_writes_a_task_that_the_judge_admits(task, tmp_path, judge):
    def run(forward, output):
        (tmp_path / "task.py").write_text(task(forward, "self.f = nn.LayerNorm(6)").source)
        line = ["tasks", "backward", str(tmp_path / "task.py"), "--output", str(tmp_path / output), "--device", "cpu"]
        return CliRunner().invoke(app, line)

    assert run("return self.f(x @ y).relu()", "new/grad.py").exit_code == 0
    assert judge.admit(Task.load(tmp_path / "new/grad.py")).admitted
    assert "is the task itself" in str(run("return x * y[0]", "task.py").exception)
    assert "cannot differentiate" in str(run("return x.detach() * 2", "none.py").exception)
    assert not (tmp_path / "none.py").exists()
