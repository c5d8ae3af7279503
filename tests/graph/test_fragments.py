import random

import pytest
import torch

from kernelloop.graph.fragments import cut, layout_of
from kernelloop.graph.packing import unpack
from kernelloop.graph.run import run_graph
from kernelloop.inference.calls import Function
from kernelloop.inference.standalone import runtime
from kernelloop.inference.standalone.piecewise import FragmentAnswer, joined
from kernelloop.sandbox.record.tensors import spec_of
from kernelloop.sandbox.record.trace import trace_call
from kernelloop.tasks.printing import print_task

STEPS = [
    lambda a, b: a @ b,
    lambda a, b: a.t(),
    lambda a, b: (a + 1).relu_(),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
    lambda a, b: a.masked_fill(torch.ones(4, 4, dtype=torch.bool).triu(1), -torch.inf).softmax(-1),
    lambda a, b: a.half().add_(b).float(),
    lambda a, b: a - a.max(1, keepdim=True).values * torch.tensor(0.5),
    lambda a, b: torch.div(a[::2].repeat(2, 1), 0.3, rounding_mode="floor"),
]


def graph_of(function, inputs):
    return unpack(trace_call(Function(function), {}, inputs, False).packed_graph)


@pytest.mark.parametrize("seed", range(16))
def test_printed_fragments_join_to_the_whole(seed):
    def program(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(10):
            values.append(rng.choice(STEPS)(rng.choice(values[-3:]), rng.choice(values)))
        return values[-1] + 1, rng.choice(values)

    torch.manual_seed(seed)
    graph = graph_of(program, inputs := [torch.randn(4, 4), torch.randn(4, 4)])
    fragments = cut(graph, 3)
    answers = {
        each.digest: FragmentAnswer(f"{print_task(each.graph, {}).source}\nModelNew = Model", {}, "copies=False")
        for each in fragments
    }
    whole = runtime.load_source(f"from {runtime.__name__} import *\n{joined(graph, fragments, answers)}")
    torch.testing.assert_close(whole.build_kernels({})({}, *inputs), tuple(run_graph(graph, inputs).outputs))
    for each in fragments:
        drawn = runtime.load_source(answers[each.digest].code).get_inputs()
        assert [layout_of(spec_of(tensor)) for tensor in drawn] == [*map(layout_of, each.graph.inputs.values())]


def test_copies_share_a_digest_unless_a_constant_differs():
    def stack(x, w):
        for slope in 0.1, 0.1, 0.2:
            x = torch.nn.functional.leaky_relu(x @ w, slope)
        return (x @ w.t()).softmax(-1) @ w

    first, second, third, attention = cut(graph_of(stack, [torch.randn(4, 4), torch.randn(4, 4)]))
    assert first.digest == second.digest != third.digest
    assert (first.name, attention.name) == ("matmul_leaky_relu", "matmul_softmax")
