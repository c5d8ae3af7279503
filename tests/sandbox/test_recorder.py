"""The recorder: long plans, compiler shortcuts, and the ways in which real answers reach their kernels."""

import json
import random

import pytest
import torch
import triton
import triton.language as tl
from defences import RELU, RELU_OF_X
from pydantic import ValidationError
from sources import launch, mapped
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from kernelloop.sandbox.protocol.plan import Plan
from kernelloop.sandbox.record import compiling, meta

LONG = f"out = torch.empty_like(x)\nfor _ in range(3600):\n    out[:1].copy_(x[:1])\n{launch()}\n"

CASES = {
    "a long call is still repeated on the same inputs": (
        RELU,
        mapped(
            RELU_OF_X,
            "if self.last is x:\n    return self.out",
            "self.last = None",
            after=f"{LONG}self.last, self.out = x, out\nreturn out",
        ),
        "wrong",
        "same input tensors as the call before, call 16",
    ),
}


@pytest.fixture(scope="module")
def found(each_judge):
    return {name: each_judge.submit(*case[:2]) for name, case in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_verdict(found, name):
    verdict, (status, says) = found[name].result(), CASES[name][2:]
    assert verdict.status == status and says in verdict.message, verdict.message


def view(storage, offset=0):
    return {"storage": storage, "dtype": "float32", "offset": offset, "shape": [4], "stride": [1]}


def plan_text(*repeats):
    storages = [{"nbytes": 64, "role": "input", "name": "x0"}] + [{"nbytes": 64, "role": "scratch"}] * 3
    clone = {"kind": "call", "op": "clone.default", "args": [{"tensor": 0}], "kwargs": {}, "results": [{"tensor": 1}]}
    forward = [clone | {"tensors": [view(0), view(1)], "line": 7}, *repeats]
    return json.dumps({"storages": storages, "kernels": [], "prepare": [], "forward": forward, "outputs": [view(1)]})


def test_repeats_are_unpacked_and_packed_again():
    draw = random.Random(0)
    repeats = [[0, draw.randrange(4), draw.randrange(13), draw.randrange(1, 4), draw.randrange(13)] for _ in range(50)]
    plan = Plan.model_validate_json(plan_text(*repeats))
    for step, repeat in zip(plan.forward[1:], repeats, strict=True):
        assert (step.op, step.line) == ("clone.default", 7)
        assert [number for part in step.tensors for number in (part.storage, part.offset)] == repeat[1:]
    assert json.loads(plan.model_dump_json())["forward"][1:] == repeats
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize(
    "repeat", [[], [1, 0, 0, 1, 0], [0, 0, 0], [0, 0, 0, 1, 13], [0, 0, 0, 4, 0], [0, 1, 0, 0, 0], [0, 0, -1, 1, 0]]
)
def test_a_repeat_is_held_to_the_rules_of_a_step(repeat):
    with pytest.raises(ValidationError):
        Plan.model_validate_json(plan_text(repeat))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("batch_first", [False, True])
def test_an_rnns_results_are_laid_out_as_pytorch_lays_them_out(kind, batch_first):
    rnn, x, h = kind(3, 4, 2, batch_first=batch_first, bidirectional=True), torch.ones(5, 6, 3), torch.ones(4, 1, 4)
    h = h.repeat(1, x.shape[0 if batch_first else 1], 1).to("meta")
    func, state = (torch.ops.aten.lstm.input, [h, h]) if kind is torch.nn.LSTM else (torch.ops.aten.gru.input, h)
    args = (x.to("meta"), state, [*rnn.to("meta").parameters()], True, 2, 0.0, False, True, batch_first)
    assert [*map(meta.layout_of, meta.run(func, args, {}))] == [*map(meta.layout_of, func(*args))]


@triton.jit
def common_math(pointer):
    x = tl.load(pointer + tl.arange(0, 32))
    tl.store(pointer + tl.arange(0, 32), tl.rsqrt(x) + tl.log(x) + tl.sin(x) + tl.erf(x) + libdevice.tanh(x))


def test_the_compilers_shortcuts_leave_the_binary_as_it_is(tmp_path, monkeypatch):
    def binary():
        return triton.compile(ASTSource(common_math, {"pointer": "*fp32"}), GPUTarget("cuda", 90, 32)).asm["cubin"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiling.shortcuts():
        quick = binary()
    assert (tmp_path / "libdevice.ll").exists()
    assert quick == binary()
