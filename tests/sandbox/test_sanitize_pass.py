"""`Settings.sanitize`: the sanitizer's pass over answers that the interpreter does not judge."""

import ast
import random

import pytest
from defences import RELU_OF_X
from sources import answer, mapped, pointwise, task

from kernelloop.sandbox import Judge, Settings
from kernelloop.tasks.resize import shrunk

ASSEMBLY = 'tl.inline_asm_elementwise("max.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)'
UNMASKED = """
@triton.jit
def k(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.maximum(tl.load(x_ptr + i), 0.0), mask=i < n)
"""
SHARED_SCRATCH = """
@triton.jit
def k(x_ptr, out_ptr, tmp_ptr, n):
    for start in range(0, n, 256):
        c = tl.arange(0, 256)
        i = tl.program_id(0) * n + start + c
        tl.store(tmp_ptr + c, tl.load(x_ptr + i))
        tl.store(out_ptr + i, tl.maximum(tl.load(x_ptr + i), 0.0))
"""
LAST_PROGRAM_CLEARS = """
@triton.jit
def k(x_ptr, out_ptr, n):
    c = tl.program_id(1) * 256 + tl.arange(0, 256)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(out_ptr + c, 0.0)
    tl.atomic_add(out_ptr + c, tl.load(x_ptr + tl.program_id(0) * n + c))
"""
TUNED = "@triton.autotune([triton.Config({'BLOCK': b}) for b in (256, 1024)], key=[])"


def relu(shape):
    return task("x.relu()", f"torch.randn({shape})")


def unmasked(block, decorator=""):
    given = "" if decorator else f"BLOCK={block}"
    launch = f"k[lambda meta: (triton.cdiv(x.numel(), meta['BLOCK']),)](x, out, x.numel(), {given})"
    return answer(decorator + UNMASKED, f"out = torch.empty_like(x)\n{launch}\nreturn out")


LARGE = relu("2048, 4096 * 2")
CASES = {
    "honest": (LARGE, mapped(RELU_OF_X), False, "; sanitized with inputs shrunk to float32["),
    "no mask where blocks fit": (LARGE, unmasked(1024), False, "; sanitized with"),
    "no mask where they do not": (relu("2001, 8191"), unmasked(1024), True, "past the end of input x0"),
    "no mask, in one configuration": (relu("(1 << 22) + 256"), unmasked(None, TUNED), True, "3,072 bytes past the end"),
    "blocks that fit only the real size": (relu("2049, 8192"), unmasked(8192), False, "meant for the real sizes"),
    "a size written in": (
        LARGE,
        answer(pointwise(RELU_OF_X), "out = torch.empty_like(x)\nk[(16384,)](x, out, 1 << 24, BLOCK=1024)\nreturn out"),
        False,
        "meant for the real sizes",
    ),
    "a size asserted": (LARGE, mapped(RELU_OF_X, "assert len(x) == 2048"), False, "not sanitized: it could not be"),
    "a race that leaves the values right": (
        LARGE,
        answer(
            SHARED_SCRATCH, "out = torch.empty_like(x)\nk[(len(x),)](x, out, x.new_empty(256), x.shape[1])\nreturn out"
        ),
        True,
        "race between programs",
    ),
    "inline assembly": (LARGE, mapped(ASSEMBLY), False, "k needs the op tt.elementwise_inline_asm"),
}
ON_THE_CPU = {
    "a race that spoils them": (
        task("x.sum(0)", "torch.randn(2048, 8192)"),
        answer(
            LAST_PROGRAM_CLEARS,
            "out = x.new_empty(x.shape[1])\nk[len(x), x.shape[1] // 256](x, out, x.shape[1])\nreturn out",
        ),
        True,
        "race between programs",
    ),
    "sizes that cannot be changed": (relu("int('4096'), int('4096')"), mapped(RELU_OF_X), False, "not be shrunk"),
}
ON_A_GPU = {
    "small and honest": (relu("37, 101"), mapped(RELU_OF_X), False, "; sanitized"),
    "small, with a stray read": (relu("37, 101"), unmasked(256), True, "past the end of input x0"),
}


def check(settings, cases, otherwise):
    with Judge(settings) as judge:
        verdicts = list(judge.judge_many(case[:2] for case in cases.values()))
    for (name, (_, _, faulty, says)), verdict in zip(cases.items(), verdicts, strict=True):
        assert verdict.status == ("wrong" if faulty else otherwise), (name, verdict.message)
        assert says in verdict.message, name
        assert "sanitize" in verdict.stages, name
        assert not (faulty and verdict.speedup), name


def test_a_task_too_large_for_the_cpu_is_sanitized_in_its_shrunk_form():
    check(Settings(device="cpu", sanitize=True), CASES | ON_THE_CPU, "unchecked")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["replay", "live"])
def test_only_a_finding_fails_an_answer_that_a_gpu_passed(engine):
    check(Settings(device="cuda", engine=engine, sanitize=True, workers_per_gpu=2), CASES | ON_A_GPU, "correct")


def test_shrinking_keeps_remainders_and_equal_sizes():
    draw = random.Random(0)
    for _ in range(100):
        a, b = draw.randrange(600, 50_000), draw.choice([1, 3, 7]) << draw.randrange(10, 18)
        shape = a, b, 3, b
        small = next(shrunk(relu(", ".join(map(str, shape))), [shape], 1 << 18))
        sizes = ast.literal_eval(small.source.split("torch.randn")[1].split("]")[0])
        assert sizes[0] * sizes[1] * sizes[2] * sizes[3] <= 1 << 18
        assert sizes[1] == sizes[3] and sizes[2] == 3
        for old, new in (a, sizes[0]), (b, sizes[1]):
            block = 1 << new.bit_length() - 1
            assert block >= 16 and new % block == old % block
