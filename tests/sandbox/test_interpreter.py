"""The interpreter on real IR, without a judge: fp8, and races against a plain model of them."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernelloop.sandbox.interpreter import machine
from kernelloop.sandbox.interpreter.arithmetic import cast, from_bits, to_bits
from kernelloop.sandbox.interpreter.memory import Memory, Race, address_of
from kernelloop.sandbox.interpreter.parse import parse
from kernelloop.sandbox.interpreter.pointers import ANYWHERE, origins
from kernelloop.sandbox.interpreter.races import RaceDetector


class Arrays:
    """NumPy arrays as a kernel's buffers."""

    def __init__(self, arrays):
        self.arrays = arrays

    def bytes(self, number):
        return self.arrays[number].reshape(-1).view(np.uint8)

    def name(self, number):
        return f"array {number}"


def module_of(kernel, *types):
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
    return parse(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ttir"])


def run(module, programs, *arrays):
    memory, grid = Memory(Arrays(arrays)), (programs, 1, 1)
    races = RaceDetector(module, memory, {op: {ANYWHERE} for op in origins(module)}, grid, 128)
    pointers = [np.array([address_of(number)]) for number in range(len(arrays))]
    machine.Machine(module, memory, grid, math.inf, races).run(pointers, range(programs))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@triton.jit
def scripted(script, cells):
    """Each program follows its three rows of (kind, cell, value). The kinds are load, store, atomic and nothing."""
    for step in range(3):
        row = script + (tl.program_id(0) * 3 + step) * 3
        kind, cell, value = tl.load(row), cells + tl.load(row + 1), tl.load(row + 2)
        tl.store(row + 2, tl.load(cell, mask=kind == 0), mask=kind == 0)
        tl.store(cell, value, mask=kind == 1)
        tl.atomic_add(cell, value, mask=kind == 2)


def test_races_are_those_of_the_definition_however_programs_are_batched(monkeypatch):
    module, draw, outcomes = module_of(scripted, "*i32", "*i32"), random.Random(0), set()
    for _ in range(40):
        kinds = draw.choices(range(4), [3, 1, 1, 3], k=15)
        script = np.array([(kind, draw.randrange(8), 1 + place) for place, kind in enumerate(kinds)], np.int32)
        expected = any(
            i // 3 != j // 3 and a[1] == b[1] and 3 not in (a[0], b[0]) and (a[0] != b[0] or a[0] == 1)
            for (i, a), (j, b) in itertools.combinations(enumerate(script.tolist()), 2)
        )
        outcomes.add(expected)
        for batch in 1, 2, 5:
            monkeypatch.setattr(machine, "BATCH_ELEMENTS", batch)
            try:
                run(module, 5, script.copy(), np.zeros(8, np.int32))
            except Race:
                assert expected, script
            else:
                assert not expected, script
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("element", "values", "rounded"),
    [
        ("f8E4M3FN", [17, 19, 470, -np.inf, 2**-10, 3 * 2**-10, np.nan], [16, 20, 448, -448, 0, 2**-8, np.nan]),
        ("f8E5M2", [9, 11, 1e6, -np.inf, 2**-17, np.nan], [8, 12, 57344, -57344, 0, np.nan]),
    ],
)
def test_fp8_rounds_to_even_and_saturates(element, values, rounded):
    np.testing.assert_array_equal(cast(np.array(values, np.float32), element), np.array(rounded, np.float32))
    bits = np.arange(256, dtype=np.uint8)
    numbers = bits[~np.isnan(from_bits(bits, element))]
    np.testing.assert_array_equal(to_bits(from_bits(numbers, element), element), numbers)


@triton.jit
def fp8_product(a, b, out):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    left = tl.load(a + i, mask=i < 1000, other=0.0)
    tl.store(out + i, tl.dot(left, tl.load(b + i).to(tl.float8e4nv)).to(tl.float8e5))


def test_fp8_is_loaded_multiplied_and_stored():
    a, b = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
    a, out = a.to(torch.float8_e4m3fn), np.zeros((32, 32), np.uint8)
    run(module_of(fp8_product, "*fp8e4nv", "*fp32", "*fp8e5"), 1, a.view(torch.uint8).numpy(), b.numpy(), out)
    left = a.float() * (torch.arange(1024).view(32, 32) < 1000)
    expected = (left @ b.to(torch.float8_e4m3fn).float()).to(torch.float8_e5m2)
    assert torch.equal(torch.from_numpy(out).view(torch.float8_e5m2).float(), expected.float())
