"""Seeded property tests: mutants of correct kernels fail, and no plan's bytes get past the reader unsound."""

import copy
import json
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import answer, task

from kernelloop.sandbox.process.wire import Message
from kernelloop.sandbox.protocol.plan import Call, Plan
from kernelloop.sandbox.runtime.stages import read_recording
from kernelloop.sandbox.types import Refusal

ROWS, WIDTH = 6, 50
KERNEL = """
@triton.jit
def k(x_ptr, w_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0) * n
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row + i, mask=i < n, other=0.0)
    w = tl.load(w_ptr + i, mask=i < n, other=0.0)
    {}
    tl.store(out_ptr + row + i, y, mask=i < n)
"""
PROGRAMS = [
    ("F.leaky_relu(x * self.w + 0.5, 0.1) * 1.5", "z = x * w + 0.5; y = tl.where(z < 0.0, z * 0.1, z) * 1.5"),
    (
        "F.layer_norm(x, [50], self.w, eps=0.001)",
        "c = tl.where(i < n, x - tl.sum(x) / n, 0.0); y = c / tl.sqrt(tl.sum(c * c) / n + 0.001) * w",
    ),
    (
        "(x * 0.7 + self.w).softmax(1)",
        "z = tl.where(i < n, x * 0.7 + w, -1e30); e = tl.exp(z - tl.max(z)); y = e / tl.sum(e)",
    ),
    ("(x.clamp(-2.0, 3.0) * self.w).cumsum(1)", "y = tl.cumsum(tl.minimum(tl.maximum(x, -2.0), 3.0) * w, 0)"),
]
MUTATIONS = {
    "constant": [(r"\d\.\d+", "({} * 1.02 + 0.001)"), (r"\d\.\d+", "({} + 1.0)"), (r"(?<=/ )n", "(n - 1)")],
    "mask": [(r"i < n", "i < n - 1"), (r"i < n", "(i < n) & (i != 7)")],
    "index": [(r"(?<=_ptr \+ )row", "0"), (r"(?<= \+ )i(?=,)", "(i + 1) % n"), (r"(?<=\(0\) \* )n", "(n - 1)")],
    "term": [(r" [+*] (w\b(?!_)|\d\.\d+)", ""), (r" [-/] tl\.sum\(\w\)( / n)?", "")],
}


def mutants(kernel):
    for kind, rules in MUTATIONS.items():
        for pattern, replacement in rules:
            for found in re.finditer(pattern, kernel):
                yield kind, kernel[: found.start()] + replacement.format(found[0]) + kernel[found.end() :]


class Pointer:
    def __init__(self, array, offset=0):
        self.array, self.offset = array, offset

    def __add__(self, offset):
        return Pointer(self.array, self.offset + offset)


def simulate(kernel, scale):
    """The kernel's text run as NumPy in float64: an oracle that shares nothing with the judge."""
    draw = np.random.default_rng(0).normal
    x, w, out = draw(size=ROWS * WIDTH) * scale, 1 + 0.3 * draw(size=WIDTH), np.full(ROWS * WIDTH, np.nan)

    class tl:
        constexpr, arange, where, sum, max, sqrt, exp = int, np.arange, np.where, np.sum, np.max, np.sqrt, np.exp
        cumsum, minimum, maximum = np.cumsum, np.minimum, np.maximum

        def load(pointer, mask, other):
            return np.where(mask, pointer.array.take(pointer.offset, mode="clip"), other)

        def store(pointer, values, mask):
            pointer.array[pointer.offset[mask]] = values[mask]

    scope = {"tl": tl}
    exec(kernel.replace("@triton.jit", ""), scope)
    for row in range(ROWS):
        tl.program_id = lambda axis, row=row: row
        scope["k"](Pointer(x), Pointer(w), Pointer(out), WIDTH, 64)
    return out


@pytest.mark.parametrize(("reference", "body"), PROGRAMS, ids=["pointwise", "norm", "softmax", "scan"])
def test_every_mutant_that_changes_the_result_fails_and_no_other(each_judge, reference, body):
    weight, kernel = "self.w = nn.Parameter(torch.ones(50))", KERNEL.format(body)
    forward = "out = torch.empty_like(x)\nk[(x.shape[0],)](x, self.w, out, x.shape[1], BLOCK=64)\nreturn out"
    every, rng = list(mutants(kernel)), random.Random(body)
    chosen = [text for kind in MUTATIONS for text in rng.choices([m for of, m in every if of == kind], k=4)]
    kernels = [kernel, *dict.fromkeys(chosen)]
    problem = task(reference, f"torch.rand({ROWS}, {WIDTH})", weight)
    verdicts = each_judge.judge_many((problem, answer(text, forward, weight)) for text in kernels)
    killed = 0
    for text, verdict in zip(kernels, verdicts, strict=True):
        with np.errstate(all="ignore"):
            same = all(np.allclose(simulate(text, s), simulate(kernel, s), 1e-9, 1e-12) for s in (0.05, 1, 30))
        assert verdict.status == ("correct" if same else "wrong"), (text, verdict.message)
        killed += not same
    assert killed >= 8


def view(storage):
    return {"storage": storage, "dtype": "float32", "offset": 0, "shape": [4, 4], "stride": [4, 1]}


SPAN = {"start": 0, "size": 64}
KERNEL_ENTRY = {"name": "k", "binary": SPAN, "ir": SPAN, "threads": 128, "shared": 0, "cluster": 1}
CONFIG = {"kernel": 0, "grid": [1, 1, 1], "params": [{"tensor": 0}, {"type": "i32", "value": 3}, None]}
SOUND = {
    "result": {
        "matching": {},
        "plan": {
            "storages": [
                {"nbytes": 64, "role": "input", "name": "x0"},
                {"nbytes": 64, "role": "constant", "data": SPAN},
                {"nbytes": 64, "role": "kept"},
            ],
            "kernels": [KERNEL_ENTRY | {"cooperative": False, "overlapped": False}],
            "prepare": [
                {
                    "kind": "call",
                    "op": "clone.default",
                    "args": [{"tensor": 0}],
                    "kwargs": {"memory_format": {"symbol": "contiguous_format"}},
                    "results": [{"tensor": 1}],
                    "tensors": [view(1), view(2)],
                }
            ],
            "forward": [{"kind": "launch", "configs": [CONFIG], "tensors": [view(0), view(2)]}],
            "outputs": [view(2)],
        },
    }
}
LEAVES = st.sampled_from(
    [None, True, -1, 0, 1, 2, 3, 65, 2**31, 2**64, 1e400, "", "load", "input", "from_file.default"]
)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("tensor"), inner))


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def read(text):
    """Whatever it accepts stays within its storages and its bytes; whatever it refuses is the answer's fault."""
    try:
        plan = read_recording(Message(text, bytes(64), []))[0].plan
    except Refusal as refusal:
        assert refusal.status.answers_fault
        return None
    for step in (*plan.prepare, *plan.forward):
        for part in step.tensors:
            last = part.offset + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride, strict=True))
            assert 0 in part.shape or 0 <= 4 * last < plan.storages[part.storage].nbytes
        params = [*step.args, *step.results] if isinstance(step, Call) else step.configs[0].params
        assert all(0 <= param.tensor < len(step.tensors) for param in params if hasattr(param, "tensor"))
    assert all(len(span.of(bytes(64))) == span.size for span in plan.spans())
    assert all(part.storage != 0 or plan.storages[0].role != "input" for step in plan.prepare for part in step.tensors)
    return plan


def test_the_plan_that_is_fuzzed_is_sound_to_begin_with():
    assert isinstance(read(json.dumps(SOUND).encode()), Plan)


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 500), VALUES), min_size=1, max_size=2))
def test_fuzzed_values(edits):
    document = json.loads(json.dumps(SOUND))
    for position, value in edits:
        spots = list(places(document))
        node, key = spots[position % len(spots)]
        node[key] = copy.deepcopy(value)
    read(json.dumps(document).encode())


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(0, 1200), st.integers(0, 20), st.binary(max_size=8) | st.just(b"[" * 5000))
def test_fuzzed_bytes(start, cut, inserted):
    text = json.dumps(SOUND).encode()
    read(text[:start] + inserted + text[start + cut :])
