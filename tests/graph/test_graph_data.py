"""A graph as data: what survives JSON, what is refused, and what the first release stored."""

import json
import math
import random
import subprocess
import sys
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelloop import UserError
from kernelloop.data.synthesis import NoRule, SynthesisConfig, Writer, synthesise, write_samples
from kernelloop.graph import Graph, Node, Ref, TorchName, find_repeats
from kernelloop.graph.hashing import keys_of
from kernelloop.graph.listing import trace_of
from kernelloop.graph.packing import MAX_BYTES, pack, unpack
from kernelloop.graph.run import run_graph
from kernelloop.graph.types import MAX_NODES
from kernelloop.graph.upgrade import graph_from_trace

SPEC = {"dtype": "float32", "shape": [2, 3], "stride": [3, 1]}
NODE = {"target": "aten.relu.default", "args": {"self": {"ref": "x0"}}, "results": {"t0": SPEC}}
GRAPH = {"inputs": {"x0": SPEC}, "weights": {}, "nodes": [NODE], "outputs": [{"ref": "t0"}]}
GRAPH |= {"library": {}, "precision": "float32"}
SINGLE = st.one_of(
    *(st.none(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.complex_numbers(), st.text()),
    st.sampled_from([Ref("x0"), TorchName("bfloat16"), "x0", "inf", -0.0, 1.0, 1, math.nan, -math.inf]),
)


def received(**changes):
    return unpack(zlib.compress(json.dumps({"graph": GRAPH | changes}).encode()))


def with_node(**changes):
    return {"nodes": [NODE | changes]}


def test_importing_it_leaves_torch_alone():
    modules = ", ".join(f"kernelloop.graph.{name}" for name in ("hashing", "listing", "ops", "packing", "views"))
    code = f"import sys, {modules}, kernelloop.compiler.chains.writer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@settings(derandomize=True, deadline=None, database=None)
@given(SINGLE | st.lists(SINGLE, max_size=4).map(tuple))
def test_arguments_survive_strict_json(value):
    graph = Graph(**GRAPH | {"nodes": [Node(**NODE | {"args": {"value": value}})]})
    strict = json.dumps(graph.model_dump(mode="json"), allow_nan=False)
    for back in Graph.model_validate_json(strict), unpack(pack(graph)):
        assert repr(back.nodes[0].args["value"]) == repr(value)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (with_node(args={"self": {"ref": "t0"}}), "reads 't0', which nothing before it makes"),
        (with_node(args={"tensors": [{"ref": "x0"}, {"ref": "x9"}]}), "reads 'x9'"),
        (with_node(results={"x0": SPEC}), "two tensors are named 'x0'"),
        (with_node(writes={"x1": "u0"}), "must write to its own arguments"),
        (with_node(target="os.system('x')"), "target"),
        (with_node(args={"self": [[1]]}), "not an argument"),
        (with_node(args={"self": "a" * 1001}), "too large"),
        (with_node(args={"self": 2**64}), "too large"),
        (with_node(args={"self": {"float": "big"}}), "not an argument"),
        (with_node(args={"self": [0] * 100_001}), "limit of 100,000 items"),
        (with_node(results={"t0": SPEC | {"stride": [1]}}), "one stride for each"),
        (with_node(results={"t0": SPEC | {"shape": [-1, 3]}}), "no tensor can have"),
        (with_node(results={"t0": SPEC | {"shape": [2**40, 2**40]}}), "no tensor can have"),
        (with_node(results={"t0": SPEC | {"dtype": "load"}}), "unknown dtype"),
        ({"outputs": [{"ref": "t1"}]}, "not one of its tensors"),
        ({"outputs": [3]}, "not one of its tensors"),
        ({"outputs": []}, "outputs"),
        ({"updates": {"t0": {"ref": "t0"}}}, "no input or weight"),
        ({"updates": {"x0": {"ref": "t0"}}} | with_node(results={"t0": SPEC | {"dtype": "int8"}}), "of int8"),
        ({"constants": {"c0": {"spec": SPEC, "values": [1.0]}}}, "one number for each element"),
        ({"nodes": [{"target": "a.b.c", "args": {}, "results": {}}] * (MAX_NODES + 1)}, "at most 50000"),
        ({"version": 2}, "version"),
    ],
)
def test_a_broken_graph_is_refused_with_the_reason(changes, reason):
    assert isinstance(received(), Graph)
    assert reason in received(**changes)


def test_bytes_that_are_no_graph():
    assert unpack(b"junk") == "its graph is damaged"
    assert "not valid" in unpack(pack(received())[:-20])
    assert "limit of 32 MiB" in unpack(zlib.compress(b" " * (MAX_BYTES + 1), 1))


def test_whatever_validates_can_be_read(judge, task):
    """Parts of a real graph, swapped at random."""
    each = task("y[1] = (x ** torch.tensor(2.0)).sum(0); torch._foreach_neg_([x]); return F.silu(y).mean(1), x.t()")
    text, rng, valid = judge.graph(each).model_dump_json(), random.Random(0), 0

    def places(tree):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield tree, key
            if isinstance(value, dict | list):
                yield from places(value)

    for _ in range(300):
        (tree, key), (other, its_key) = rng.sample(list(places(fields := json.loads(text))), 2)
        tree[key] = json.loads(json.dumps(other[its_key]))
        if isinstance(graph := received(**fields), Graph):
            valid += 1
            assert trace_of(graph).outputs and keys_of(graph).matching and find_repeats(graph) == []
    assert 10 < valid < 200


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (with_node(target="aten.relu_.default"), "writes to a tensor that its node does not declare"),
        (with_node(target="aten.from_file.default"), "not an ATen op that a graph may run"),
        (with_node(target="mine.relu.default"), "not an ATen op that a graph may run"),
        (with_node(args={"self": {"torch": "load"}}), "no dtype or memory format"),
        (with_node(target="aten.t.default"), "against what its node declares"),
        ({"inputs": {"x0": SPEC | {"dtype": "float16"}}}, r"x0 must be float16\[2, 3\]"),
        ({"weights": {"gain": SPEC}}, "needs the weight gain"),
    ],
)
def test_what_cannot_be_run_says_why(changes, reason):
    with pytest.raises(UserError, match=reason):
        run_graph(received(**changes), [torch.ones(2, 3)])


def test_a_stored_trace_gives_the_same_function_and_answers(judge, difference):
    config = SynthesisConfig(seed=5, tasks=30, test_tasks=1)
    rows = [row for row in synthesise(config) if not row.program.startswith("decoder")]
    for row, trace in zip(rows, judge.trace_many(row.task for row in rows), strict=True):
        old, new = row.model_copy(update={"trace": trace}), row.with_graph(judge.graph(row.task))
        assert difference(row.task, graph_from_trace(trace)) == "", row.source
        assert write_samples(config, old) == write_samples(config, new)


def test_the_writer_declines_what_only_the_graph_shows(judge, task):
    reasons = {
        "return x.relu_()": "changing x0 in place",
        "a = x.exp(); b = a.sin(); return a": "an output that the last op does not make",
        "a = x.exp(); a[:].view(-1)[3:].neg_(); return a.sin()": "no rule for slice_scatter",
    }
    for body, reason in reasons.items():
        with pytest.raises(NoRule, match=reason):
            Writer(judge.graph(task(body)), task(body).source)
