import json

import pytest

from kernelloop.data import CurateConfig, curate
from kernelloop.graph.hashing import keys_of
from kernelloop.tasks import Task

STACK = "self.layers = nn.Sequential(*(m for _ in range({}) for m in (nn.Linear(24, 24), nn.GELU())))"
TWO = ((8, 24), (8, 24))


@pytest.fixture
def graph(judge, module):
    return lambda *parts, **options: keys_of(judge.graph(Task("task", module(*parts, **options))))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            ("return F.relu(self.fc(x)) / 24**0.5", "self.fc = nn.Linear(24, 5)"),
            (
                "return self.net(x.flatten(1)).div_(3.0)",
                "self.net = nn.Sequential(nn.Linear(6, 7), nn.ReLU(True))",
                ((4, 2, 3),),
            ),
        ),
        (
            ("a = x.tanh(); b = y.exp(); return (a + b).sum(1)", "", TWO),
            ("b = x.exp(); a = y.tanh(); return torch.add(b, a).sum(dim=-1, keepdim=True)", "", ((3, 5), (3, 5))),
        ),
        (("return F.silu(x).clamp(-1, 1)",), ("return F.hardtanh(torch.multiply(torch.sigmoid(x), x))",)),
    ],
)
def test_a_renamed_resized_or_respelled_copy_is_the_same(graph, first, second):
    assert graph(*first) == graph(*second)


def test_other_operators_or_wiring_are_not(graph):
    bodies = ("x.tanh().exp() * y", "x.exp().tanh() * y", "x.tanh() * y.exp()", "x.tanh().exp() * x", "x.tanh() - y")
    assert len({graph(f"return {body}", shapes=TWO).matching for body in bodies}) == len(bodies)


def test_another_axis_matches_but_is_no_duplicate(graph):
    rows, columns = graph("return x.softmax(1).view(-1)"), graph("return x.softmax(0)")
    assert (rows.matching, rows.operators) == (columns.matching, 1)
    assert rows.exact != columns.exact


def test_a_deeper_stack_matches(graph):
    shallow, deep = (graph("return self.layers(x)", STACK.format(depth)) for depth in (3, 7))
    assert set(shallow.matching) & set(deep.matching)


def test_keys_that_the_first_release_stored_still_match(graph):
    assert graph("a = x.exp(); a[0].relu_(); return F.silu(a).sum(1) * 2").matching == ("e3ebd7650a97635624ffb270",)
    long = graph("for _ in range(700): x = (x + 1).t()[:].t().relu()\n        return x.sum(0)")
    assert set(long.matching) > {"003bebbdb8767d091023b6d8", "18e75eef2dc12542bddc8550"}


def test_a_half_finished_folder_without_graphs_continues_alike(judge, tmp_path, rows):
    chains = {"families": ("pointwise",), "ops": ("add", "multiply", "tanh"), "length": (2, 2), "surface": "plain"}
    config, stages = CurateConfig(tasks=12, test_tasks=2, dedupe="all", exclude=[], **chains), ["tasks", "generate"]
    curate(config, judge, tmp_path, stages)
    whole = {name: rows(tmp_path / name) for name in ("tasks.jsonl", "dropped.jsonl", "samples.jsonl")}
    kept = whole["tasks.jsonl"]
    assert {"duplicate", "matches evaluation"} == {row["why"] for row in whole["dropped.jsonl"]}
    assert all(0 < len(row["graph"]) < len(json.dumps(row)) / 2 for row in kept)

    for name in whole:
        (tmp_path / name).unlink()
    old = [{key: value for key, value in row.items() if key != "graph"} for row in kept[:-1]]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in old))
    curate(config, judge, tmp_path, stages[:1])
    curate(config, None, tmp_path, stages[1:])
    assert {name: rows(tmp_path / name) for name in whole} == whole | {"tasks.jsonl": [*old, kept[-1]]}
