"""Sizes are printed as arithmetic on the task's own numbers, which must give their values."""

import operator
import random
import re

import pytest
import triton
from programs import task

from kernelloop import Task
from kernelloop.compiler import Compiler
from kernelloop.compiler.ir.scalars import ATOM
from kernelloop.compiler.ir.sizes import Size
from kernelloop.compiler.ir.spelling import plainly_divides, spelled
from kernelloop.compiler.schedule import cdiv


def test_a_derivation_gives_its_value():
    rng = random.Random(0)
    functions = [operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, cdiv]
    for _ in range(400):
        numbers = [rng.choice([2, 3, 4, 8, 12, 15, 64]) for _ in range(4)]
        known = [*((Size(n), n) for n in numbers), *((n, n) for n in (-1, 1, 2, 16))]
        for _ in range(12):
            (a, plain_a), (b, plain_b), function = rng.choice(known), rng.choice(known), rng.choice(functions)
            if plain_b:
                size, plain = function(a, b), function(plain_a, plain_b)
                assert size == plain
                assert eval(f"1000 - 3 * {spelled(size).within(ATOM)}", {"triton": triton}) == 1000 - 3 * plain
                assert plain % 16 == 0 or not plainly_divides(16, size)
                known.append((size, plain))


def test_equal_factors_cancel():
    channels, groups, pixels = Size(128), Size(8), Size(17) * Size(19)
    assert spelled(channels * pixels // pixels).text == "128"
    assert spelled(groups * (channels // groups) * pixels).text == "128 * 17 * 19"
    assert spelled(cdiv(pixels, 64)).text == "triton.cdiv(17 * 19, 64)"


def test_a_mask_is_left_out_only_where_that_needs_no_multiplying():
    assert plainly_divides(64, Size(128) * Size(7))
    assert plainly_divides(64, Size(16) * Size(8))
    assert plainly_divides(1024, Size(112) * Size(512) * Size(512))
    assert not plainly_divides(64, Size(24) * Size(40))
    assert not plainly_divides(64, Size(7) * Size(16) * Size(8))


@pytest.mark.parametrize(
    "source",
    [
        task("F.max_pool2d(self.f(x).relu(), 3) / 3.7", (19, 5, 47, 53), f="nn.Conv2d(5, 23, 3, padding=1)"),
        task("self.g(self.f(x))", (19, 23, 47, 53), f="nn.ConvTranspose2d(23, 21, 3, 2)", g="nn.GroupNorm(3, 21)"),
        task("torch.cat([x[:, 19:], y], 1).softmax(2).var()", (37, 41, 1031), (37, 43, 1031)),
        task("F.scaled_dot_product_attention(x, x, y, is_causal=True)", (19, 23, 331, 40), (19, 23, 331, 40)),
    ],
    ids=["conv", "transposed", "pieces", "attention"],
)
def test_an_answer_holds_no_number_that_was_worked_out(judge, source):
    graph = judge.graph(Task("task", source))
    answer = re.sub('""".*"""', "", Compiler(graph, source, policy="strict").answer())
    given = {*map(float, re.findall(r"\d+\.?\d*", source)), *(n for spec in graph.specs().values() for n in spec.shape)}
    chosen = {1e-05, 0.5, *range(9), *(2**n for n in range(31))}
    assert set(map(float, re.findall(r"(?<![\w.])\d+\.?\d*(?:e-\d+)?", answer))) <= given | chosen
