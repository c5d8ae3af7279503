"""Each identity, on drawn layers: the rewritten computation equals the reference in float64, under any schedule."""

import math
import random

import pytest
import torch
from evaluation import evaluate
from programs import task

from kernelloop import Task
from kernelloop.compiler.ir import ops
from kernelloop.compiler.lower import lower
from kernelloop.compiler.plan.steps import AnswerPlan
from kernelloop.compiler.rewrite import simplify
from kernelloop.graph.run import run_graph

DRAWS = 12
ANY_CALL = {"matmul": math.inf, "convolution": math.inf}


def convolution(rng, rank, strides=(1, 2, 3), groups=1, transposed=None):
    def each(*values):
        return tuple(rng.choice(values) for _ in range(rank))

    transposed = rng.random() < 0.5 if transposed is None else transposed
    settings = f"{each(2, 3)}, {each(*strides)}, {each(0, 1)}, dilation={each(1, 1, 2)}, groups={groups}"
    layer = f"nn.Conv{'Transpose' if transposed else ''}{rank}d(4, 6, {settings}, bias={rng.random() < 0.7})"
    return layer, (3, 4, *(each(7, 8) if transposed else each(22, 25)))


def affine(rng, value):
    return rng.choice([value, f"({value} * 2 - 1)", f"(3 - {value} / y)", f"(-{value} + y)", f"({value} * y + 1)"])


def summed_linear(rng):
    dims = rng.choice([0, 1, 2, (0, 2), (0, 1), (0, 1, 2)])
    forward = f"{affine(rng, 'self.f(x)')}.{rng.choice(['sum', 'mean'])}({dims})"
    return task(forward, (3, 5, 7), rng.choice([(9,), (1,)]), f="nn.Linear(7, 9)")


def summed_conv(rng):
    rank = rng.choice([1, 2, 2])
    layer, shape = convolution(rng, rank)
    dims = tuple(sorted(rng.sample(range(rank + 2), rng.randint(1, rank + 1))))
    forward = f"{affine(rng, 'self.f(x)')}.{rng.choice(['sum', 'mean'])}({dims})"
    return task(forward, shape, (6, *[1] * rank), f=layer)


def pooled_conv(rng):
    rank, transposed = rng.choice([1, 2]), rng.random() < 0.5
    layer, shape = convolution(rng, rank, (1, 2), 1 if transposed else rng.choice([1, 2]), transposed)
    forward = f"F.avg_pool{rank}d({affine(rng, 'self.f(x)')}, {rng.choice([3, 4])}, 4)"
    return task(forward, shape, (6, *[1] * rank), f=layer)


def pooled_linear(rng):
    scaled = rng.choice(["self.f(x)", "(self.f(x) * 3 + y)"])
    forward = f"F.avg_pool1d({scaled}[:, None], {rng.randint(2, 5)}, {rng.randint(2, 4)})"
    return task(forward, (5, 7), (19,), f="nn.Linear(7, 19)")


def scaled(rng):
    if rng.random() < 0.3:
        return task("h = self.n(self.f(x)); h * y + h", (40, 7), (6,), f="nn.Linear(7, 6)", n="nn.BatchNorm1d(6)")
    layer, shape = convolution(rng, 2, groups=rng.choice([1, 2]))
    return task(affine(rng, "self.n(self.f(x))"), shape, (6, 1, 1), f=layer, n="nn.BatchNorm2d(6)")


def check(graph, rng):
    """Returns what `simplify` found."""
    torch.manual_seed(0)
    sources = {name: torch.rand(spec.shape) + 0.5 for name, spec in graph.weights.items() if "float" in spec.dtype}
    weights = {name: sources.get(name, torch.tensor(0)) for name in graph.weights}
    inputs = {name: torch.randn(spec.shape) for name, spec in graph.inputs.items()}
    plain, found = lower(graph), simplify(lower(graph))
    exact = evaluate(plain, weights | inputs)
    for wanted, got in zip(run_graph(graph, list(inputs.values()), weights).outputs, exact, strict=True):
        torch.testing.assert_close(got.float(), wanted, rtol=1e-3, atol=1e-3 * float(wanted.abs().max()))
    specs = [graph.specs()[output.name] for output in graph.outputs]
    units = AnswerPlan(found.program, specs, ANY_CALL, {}).units
    planned = AnswerPlan(found.program, specs, ANY_CALL, {unit.name: rng.choice(unit.alternatives) for unit in units})
    for computation in found.program, planned.program:
        torch.testing.assert_close(evaluate(computation, weights | inputs), exact, rtol=1e-9, atol=1e-8)
    return found


@pytest.mark.parametrize(
    ("draw", "identity"),
    [
        (summed_linear, "sum_first"),
        (summed_conv, "sum_first"),
        (pooled_conv, "sum_first"),
        (pooled_linear, "sum_first"),
        (scaled, "fold_scale"),
    ],
)
def test_an_identity_holds(judge, draw, identity):
    rng = random.Random(draw.__name__)
    graphs = judge.graph_many([Task("drawn", draw(rng)) for _ in range(DRAWS)])
    used = [identity in check(graph, rng).notes for graph in graphs]
    assert sum(used) >= DRAWS // 2


def test_a_product_that_is_needed_whole_is_not_computed_twice(judge):
    graph = judge.graph(Task("both", task("h = self.f(x); h, h.sum(1)", (5, 7), f="nn.Linear(7, 9)")))
    assert not check(graph, random.Random(0)).notes


@pytest.mark.parametrize(
    ("mask", "causal"),
    [
        ("torch.ones(9, 9, device=x.device).triu(1) == 1", True),
        ("i[None] > i[:, None]", True),
        ("(i[None] > i[:, None]) | (i[None] < i[:, None] - 3)", True),
        ("i[None] > i[:, None] + 1", False),
        ("i[None] < i[:, None]", False),
        ("(i[None] > i[:, None]) & (i[None] > 4)", False),
    ],
)
def test_attention_skips_only_the_keys_that_are_hidden(judge, mask, causal):
    forward = f"i = torch.arange(9, device=x.device); (x @ x.mT).masked_fill({mask}, -math.inf).softmax(-1) @ x"
    found = check(judge.graph(Task("masked", task(forward, (2, 9, 4)))), random.Random(0))
    assert [each.op for each in found.program.tensors() if isinstance(each.op, ops.FlashAttention)] == [
        ops.FlashAttention(causal)
    ]


@pytest.mark.parametrize("forward", ["x.var(1)", "x.logsumexp(1)", "x.mean()", "x.t().contiguous().std(0)"])
def test_a_reduction_in_two_stages_equals_one(judge, forward):
    graph = judge.graph(Task("long", task(forward, (2, 40011))))
    check(graph, random.Random(0))
    plan = AnswerPlan(lower(graph), [graph.specs()[graph.outputs[0].name]], {}, {})
    assert any(getattr(each.op, "chunk", 0) for each in plan.program.tensors())
