"""Run in PyTorch, a graph gives its task's outputs and updates."""

import random

import pytest
import torch

from kernelloop.core.errors import UserError
from kernelloop.data.synthesis import SynthesisConfig, synthesise
from kernelloop.graph import Ref, find_repeats
from kernelloop.graph.hashing import keys_of
from kernelloop.graph.listing import MAX_LISTED, trace_of
from kernelloop.graph.packing import unpack
from kernelloop.graph.run import run_graph
from kernelloop.sandbox.record.trace import trace_call
from kernelloop.tasks.suite import load_suite

ODD = [
    "return y.relu(), x.tanh(), x",
    "a = x.exp(); b = a.sin(); return a",
    "x[1:3, ::2] = y[:2, :3] * 2; return x.sum(0)",
    "row = y[2]; y.mul_(2); return row + x",
    "a = x.exp(); first, second = a.chunk(2, 1); second.neg_(); a.t()[0].zero_(); return first + 1, a, second",
    "y.diagonal(1).fill_(float('inf')); y.view(-1)[7:].add_(1); return y.clamp(max=9.0)",
    "wide = y[0].expand(4, 6); y.sub_(1); return wide * x",
    "a = x.half(); a.add_(y[:4]); b = x.clone().gt_(0); return a, b",
    "a = x.exp(); a.t_(); a.unsqueeze_(0); a[0, 1].mul_(3); return a",
    "torch.add(x, 1, alpha=2.0, out=y[:4]); return y.sum(1)",
    "torch._foreach_mul_([x, y], 2.0); return x @ y",
    "mask = x > 0; mask &= x < 1; mask |= x < -1; return F.dropout(x.clone(), 0.5, True, True) * mask",
    "x[torch.arange(2, device=x.device) * 2] += 1; x[x < 0] = 0; return x * 1",
    "x[:, 0] = 1.5; return x[:, [0, 2]], y[[1], [3]]",
    "return x.masked_fill(x > 0, float('-inf')).nan_to_num(float('nan'), neginf=-1e300 * 1e-270)",
    "return x * torch.tensor(0.1) + torch.tensor([1, 2, 3, 4, 5, 6], device=x.device) + torch.full((6,), -0.0).to(x)",
    "return (torch.fft.rfft(x) * (1 + 2j)).conj().imag, x.to(torch.bfloat16).sum(dtype=torch.float64)",
    "return x[None, None].contiguous(memory_format=torch.channels_last).unfold(3, 2, 2)",
    "return x.as_strided((2, 2), (1, 6), 3), y.t().contiguous()",
    "return torch.einsum('ij,jk->ik', x, y) + torch.randn_like(x), F.pad(x[None], (1, 2), mode='reflect')",
    "return F.gelu(x, approximate='tanh').div(2, rounding_mode='floor'), torch.max(x, 1)[1], 2 ** x.data",
]
VIEWS = [".t()", "[1:]", "[::2]", "[..., 1:-1]", ".flip(0)", ".unsqueeze(0)[0]", ".chunk(2, -1)[-1]", ".clone()"]
VIEWS += [".reshape(1, -1)", "[None, -1]", ".unbind(0)[0][None]", ".contiguous()", ".detach()", ".diagonal()[None]"]
WRITES = [".mul_(1.5)", ".relu_()", ".add_(1)", ".fill_(0.25)", ".cumsum_(0)", ".copy_(y.sum())", ".t_()"]


def assert_faithful(judge, difference, tasks):
    for each, graph, trace in zip(tasks, judge.graph_many(tasks), judge.trace_many(tasks), strict=True):
        graph = graph or judge.graph(each)
        assert difference(each, graph) == "", each.source
        assert trace_of(graph) == trace


def test_synthesised_tasks(judge, difference):
    assert_faithful(
        judge, difference, [row.task for row in synthesise(SynthesisConfig(seed=5, tasks=30, test_tasks=1))]
    )


def test_the_decoder_suite(judge, difference):
    assert_faithful(judge, difference, load_suite("decoder", size="tiny", limit=16))


def test_views_writes_and_odd_arguments(judge, difference, task):
    clash = "self.t0, self.u0 = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))"
    state = "self.register_buffer('steps', torch.zeros(2))"
    tasks = [
        *map(task, ODD),
        task("return x.exp() * self.t0 + self.u0", clash),
        task("self.steps[1].add_(1); return x * self.steps.sum()", state),
        task("self.w.data = self.w.data.clamp(-1, 1); return x * self.w", "self.w = nn.Parameter(torch.randn(6))"),
        task("return x * TABLE[1] + TABLE[0]", top="TABLE = torch.randn(2, 6)"),
    ]
    assert_faithful(judge, difference, tasks)


def test_random_writes_through_random_views(difference, task):
    """Traced in this process, which is many times as quick."""
    rng = random.Random(0)
    for _ in range(150):
        lines, names = [], ["x", "y"]
        for number in range(rng.randint(3, 10)):
            lines.append(f"v{number} = {rng.choice(names)}{rng.choice(VIEWS)}")
            names.append(f"v{number}")
            if rng.random() < 0.5:
                lines.append(rng.choice(names[2:]) + rng.choice(WRITES))
        each = task(f"{'; '.join(lines)}; return {', '.join(rng.sample(names, 3))}")
        exec(each.source, scope := {})
        graph = unpack(trace_call(scope["Model"](), {}, scope["get_inputs"](), False).packed_graph)
        if isinstance(graph, str):
            assert "t_ changes the shape or strides of its caller's tensor" in graph, each.name
        else:
            assert difference(each, graph) == "", each.name


def test_batch_norm_in_training_updates_its_statistics(judge, difference, task):
    each = task("return self.norm(x)", "self.norm = nn.BatchNorm1d(6)")
    with judge.variant(protocol="kernelbench") as training:
        graph = training.graph(each)
    assert set(graph.updates) == {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}
    assert difference(each, graph, training=True) == ""


def test_a_reference_that_differentiates(judge, difference, task):
    each = task("x = x.detach().requires_grad_(); return torch.autograd.grad(F.silu(x @ y)[1:].square().sum(), x)[0]")
    assert difference(each, judge.graph(each), autograd=True) == ""


def test_what_a_trace_cannot_tell_apart(judge, task):
    for pair in (
        ("return x.relu()", "return x.relu_()"),
        ("a, b = x.exp(), x.sin(); return a, b", "a, b = x.exp(), x.sin(); return b, a"),
    ):
        tasks = list(map(task, pair))
        (first, second), traces = judge.graph_many(tasks), list(judge.trace_many(tasks))
        assert traces[0] == traces[1] and first.nodes == second.nodes
        assert (first.outputs, first.updates) != (second.outputs, second.updates)
        assert keys_of(first).matching == keys_of(second).matching and keys_of(first).exact != keys_of(second).exact


def test_a_write_to_a_cache(judge, task):
    each = task("y[2] = x.sum(0); return torch.cat([x, y], dim=-2)")
    graph = judge.graph(each)
    assert [node.name for node in graph.nodes] == ["sum", "select", "copy", "select_scatter", "cat"]
    assert graph.nodes[-1].args == {"tensors": (Ref("x0"), graph.updates["x1"]), "dim": -2}
    assert str(judge.trace(each).ops[-1]) == "t3 = cat([x0, x1], dim=-2): float32[10, 6]"


@pytest.mark.parametrize("reads", ["x.sum().item()", "x[0].tolist()[0]", "len(x[x > 0])"])
def test_a_graph_that_holds_for_one_draw_says_so(judge, task, reads):
    graph = judge.graph(task(f"return x * {reads}"))
    assert graph.data_dependent
    with pytest.raises(UserError, match="holds only for the data"):
        run_graph(graph, [torch.randn(4, 6), torch.randn(6, 6)])
    assert not judge.graph(task("return x * int(torch.tensor(x.shape).prod())")).data_dependent


def test_repeats(judge, task):
    layers = "self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(5))"
    stack = task("x = x.exp() |> for layer in self.layers: x = x + layer(x).relu().relu() |> return x.sum()", layers)
    steps = task("h = y[0] * 0 |> for i in range(4): h = torch.tanh(x[i] + h @ y); y[i] = h |> return h")
    changing = task("for i in range(5): x = torch.tanh(x * (i + 1.5)) |> return x")
    found = [find_repeats(graph) for graph in judge.graph_many([stack, steps, changing])]
    assert [[tuple(repeat) for repeat in repeats] for repeats in found] == [
        [(1, 4, 5, ("t4",))],
        [(2, 7, 4, ("t5", "u0"))],
        [],
    ]


def test_a_long_graph_is_whole_and_its_trace_is_cut(judge, task):
    each = task("for _ in range(700): x = x.t().t()[:] + 1 |> return x")
    graph = judge.graph(each)
    assert len(graph.nodes) > MAX_LISTED == len(judge.trace(each).ops)
    assert torch.equal(run_graph(graph, [torch.zeros(4, 6), torch.zeros(6, 6)]).outputs[0], torch.full((4, 6), 700.0))
    assert [repeat.rounds for repeat in find_repeats(graph)] == [700]


def test_past_the_limit_there_is_a_trace_and_a_reason(task, monkeypatch):
    monkeypatch.setattr("kernelloop.graph.builder.MAX_NODES", MAX_LISTED + 10)
    exec(task("for _ in range(2100): x = x + 1 |> return x.t()").source, scope := {})
    info, packed = trace_call(scope["Model"](), {}, scope["get_inputs"](), False)
    assert unpack(packed) == "its graph has more than the limit of 2,010 nodes"
    assert (len(info.trace.ops), info.trace.outputs[0].stride) == (MAX_LISTED, (1, 6))


def test_a_task_without_a_graph_is_still_judged(judge, task):
    each = task("x.view(torch.int32).bitwise_and_(2**31 - 1); return x @ y")
    with pytest.raises(UserError, match="it writes through the view that view gives"):
        judge.graph(each)
    assert list(judge.graph_many([each])) == [None]
    assert judge.admit(each).admitted
