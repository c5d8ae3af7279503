"""Further cases of the faults that `tests/reported` shows: tolerances, variants, ties, gradients and products."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import answer, mapped, task

from kernelloop.sandbox.check import compare, fused, variation
from kernelloop.sandbox.check.scale import scale_of
from kernelloop.sandbox.record.tensors import copy_strided, distinct_elements, span_bytes, spec_of


def rowwise(body, out="torch.empty_like(x)", arguments="x"):
    """One program a row. `body` has the row as `v` in float32, its columns as `c`, and the row's output at `o`."""
    kernel = f"""
@triton.jit
def k(x_ptr, out_ptr, stride, N: tl.constexpr, B: tl.constexpr):
    c = tl.arange(0, B)
    v = tl.load(x_ptr + tl.program_id(0) * N + c, c < N, 0.0).to(tl.float32)
    o = out_ptr + tl.program_id(0) * stride
    {"; ".join(body) if isinstance(body, list) else f"tl.store(o + c, {body}, c < N)"}
"""
    launch = "k[(len(x),)](x, out, out.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]))"
    return answer(kernel, f"out = {out}\n{launch}\nreturn out", arguments=arguments)


def product(expression):
    kernel = f"""
@triton.jit
def k(a_ptr, b_ptr, out_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(a_ptr + at), tl.load(b_ptr + at)
    ah, bh = a.to(tl.bfloat16), b.to(tl.bfloat16)
    al, bl = (a - ah).to(tl.bfloat16), (b - bh).to(tl.bfloat16)
    tl.store(out_ptr + at, {expression})
"""
    return answer(
        kernel, "out = torch.empty_like(a, dtype=torch.float32)\nk[(1,)](a, b, out)\nreturn out", arguments="a, b"
    )


def best_two(first, second):
    body = [f"i = {first}", "w = tl.where(c == i, -1e9, v)", "tl.store(o, i)", f"tl.store(o + 1, {second})"]
    return rowwise(body, "torch.empty(len(x), 2, dtype=torch.int64, device=x.device)")


def mean_of_squares(divisor):
    return rowwise([f"tl.store(o, tl.sum(v * v) / {divisor})"], "x.new_empty(1)")


def last_argmax(name):
    return f"tl.max(tl.where({name} == tl.max({name}), c, 0))"


PRODUCT = task("a @ b", "torch.rand(32, 32), torch.rand(32, 32)", arguments="a, b")
HALF_DOT = "tl.dot(a.to(tl.float16), b.to(tl.float16))"
COARSE = "(3 * torch.randn(64, 32)).round().add(0.5).div(3)"
SWISH_SLOPE = "tl.sigmoid(x) * (1 + x * (1 - tl.sigmoid(x)))"
# For each kind: the task, an honest answer, a wrong twin, and what its message says.
TWINS = {
    "one mask value": (
        task("(2 * x).index_fill(0, torch.tensor([0], device=x.device), -1e9)", "torch.randn(500)"),
        mapped("tl.where(i == 0, -1e9, 2 * x)"),
        mapped("tl.where(i == 0, -1e9, 2.1 * x)"),
        "where the reference has",
    ),
    "most values masked, at the type's limit": (
        task("x.tanh().masked_fill(x < 1, torch.finfo(x.dtype).min)"),
        mapped("tl.where(x < 1, -3.4028234663852886e38, libdevice.tanh(x))"),
        mapped("tl.where(x < 1, -3.4028234663852886e38, 1.0)"),
        "where the reference has",
    ),
    "an infinity must be met": (
        task("x.masked_fill(x < 0, -torch.inf)"),
        mapped("tl.where(x < 0, float('-inf'), x)"),
        mapped("tl.where(x < 0, 0.0, x)"),
        "where the reference has -inf",
    ),
    "a bfloat16 scalar": (
        task("x.square().mean(1)", "torch.randn(1, 512).bfloat16()"),
        mean_of_squares(512),
        mean_of_squares(530),
        "the bound for a bfloat16 result",
    ),
    "a float32 output beside a bfloat16 one": (
        task("x.exp(), y * 3", "torch.randn(500), torch.randn(500).bfloat16()", arguments="x, y"),
        *(
            mapped(
                exp,
                top="@triton.jit\ndef triple(p, q):\n    i = tl.arange(0, 512)\n    tl.store(q + i, 3 * tl.load(p + i, i < 500), i < 500)\n",
                after="z = torch.empty_like(y)\ntriple[(1,)](y, z)\nreturn out, z",
                arguments="x, y",
            )
            for exp in ("tl.exp(x)", "tl.exp(x).to(tl.bfloat16)")
        ),
        "float32",
    ),
    "exact halves in bfloat16": (
        task("(x * 8).round()", "torch.randn(37, 101).bfloat16()"),
        mapped("libdevice.rint(x.to(tl.float32) * 8)"),
        mapped("libdevice.round(x.to(tl.float32) * 8)"),
        "where the reference has",
    ),
    "halves that a division makes may fall either way": (
        task(
            "(x.float() / x.float().abs().amax(1, True).clamp(1e-6) * 127).round().char()",
            "torch.randn(64, 256).bfloat16()",
        ),
        rowwise(
            "libdevice.rint(v * (127 / tl.maximum(tl.max(tl.abs(v)), 1e-6)))", "torch.empty_like(x, dtype=torch.int8)"
        ),
        rowwise("v * (127 / tl.maximum(tl.max(tl.abs(v)), 1e-6))", "torch.empty_like(x, dtype=torch.int8)"),
        "elements differ.",
    ),
    "an epsilon outside the root, on one row": (
        task("F.rms_norm(x, (256,), eps=1e-5)", "torch.randn(1, 256).half()"),
        rowwise("v * tl.rsqrt(tl.sum(v * v) / N + 1e-5)"),
        rowwise("v / (tl.sqrt(tl.sum(v * v) / N) + 1e-5)"),
        "",
    ),
    "ties broken the other way, but no index twice": (
        task("x.topk(2).indices", COARSE),
        best_two(last_argmax("v"), last_argmax("w")),
        best_two("tl.argmax(v, 0)", "tl.argmax(tl.where(v == tl.max(w), 1, 0), 0)"),
        "elements differ",
    ),
    "a running product that overflows in another order": (
        task("x.cumprod(1)", "torch.rand(8, 256)"),
        rowwise(
            "tl.where(c < 2, tl.cumprod(v, 0), tl.cumprod(tl.where(c < 2, 1, v), 0) * tl.sum(tl.where(c == 1, tl.cumprod(v, 0), 0)))"
        ),
        rowwise("tl.cumsum(v, 0)"),
        "where the reference has",
    ),
    "autograd.grad": (
        task("x = x.detach().requires_grad_()\nreturn torch.autograd.grad(F.silu(x).sum(), x)[0]"),
        mapped(SWISH_SLOPE),
        mapped("0 * x"),
        "where the reference has",
    ),
    "func.grad": (
        task("x + torch.func.grad(lambda v: F.silu(v).sum())(x)"),
        mapped(f"x + {SWISH_SLOPE}"),
        mapped("x + 0.0"),
        "where the reference has",
    ),
    "the gradient of a weight": (
        task(
            "return torch.autograd.grad((self.w * x.square()).sum(), self.w)[0]",
            init="self.w = nn.Parameter(torch.randn(37, 101))",
        ),
        mapped("x * x"),
        mapped("x * 0"),
        "where the reference has",
    ),
    "overlapping windows": (
        task("x * 2", "torch.randn(200).unfold(0, 16, 4)"),
        mapped("x * 2", "x = x.contiguous()"),
        mapped("x * 2").replace("torch.empty_like(x)", "x.new_empty(x.shape)"),
        "its strides are [4, 1]",
    ),
    "a product split in three": (
        PRODUCT,
        product("tl.dot(ah, bh) + tl.dot(ah, bl) + tl.dot(al, bh)"),
        product(f"{HALF_DOT} + 0 * tl.dot(ah, bl) + 0 * tl.dot(al, bh)"),
        "narrower than this float32 task",
    ),
    "operands that are given in bfloat16": (
        task(
            "a.float() @ b.float()", "torch.randn(32, 32).bfloat16(), torch.randn(32, 32).bfloat16()", arguments="a, b"
        ),
        product("tl.dot(a, b)"),
        product("tl.dot(a, b) * 1.005"),
        "tf32",
    ),
}


@pytest.fixture(scope="module")
def twins(each_judge):
    return {name: [each_judge.submit(case[0], text) for text in case[1:3]] for name, case in TWINS.items()}


@pytest.mark.parametrize("name", TWINS)
def test_twins_are_told_apart(twins, name):
    honest, wrong = (future.result() for future in twins[name])
    assert honest.correct, honest.message
    assert wrong.status == "wrong", wrong.message
    assert TWINS[name][3] in wrong.message


def test_a_setting_allows_narrow_products(judge):
    with judge.variant(narrow_products=True) as lenient:
        assert lenient.judge(PRODUCT, product(HALF_DOT)).correct
    assert judge.judge(PRODUCT, product(HALF_DOT)).status == "wrong"


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 990), st.sampled_from([-1e4, 1e4, -1e9, -3e38, -math.inf]), st.booleans(), st.integers(0, 99))
def test_masks_do_not_move_the_scale(count, mask, added, seed):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(seed))
    masked = torch.cat([values[:count] * added + mask, values[count:]])
    found = scale_of(masked)
    assert found.typical == pytest.approx(float(values[count:].square().mean().sqrt()), rel=1e-4)
    assert found.infinite == math.isinf(mask)


@pytest.mark.parametrize("size", [3, 100, 10_000])
def test_large_values_are_no_masks(size):
    values = (1e5 * torch.randn(size, generator=torch.Generator().manual_seed(size))).abs()
    assert scale_of(values).typical == pytest.approx(float(values.square().mean().sqrt()), rel=1e-4)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3))
def test_any_strides_are_copied_and_varied_once(layout):
    shape, stride = [size for size, _ in layout], [step for _, step in layout]
    source = torch.arange(1.0, 100.0).as_strided(shape, stride)
    copy = copy_strided(torch.zeros(span_bytes(spec_of(source)) // 4).as_strided(shape, stride), source)
    assert torch.equal(copy, source)
    if len(source.unique()) in (distinct_elements(copy).numel(), span_bytes(spec_of(source)) // 4):
        distinct_elements(copy).mul_(2)
        assert torch.equal(copy, 2 * source)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_fused_checks_agree_with_pytorch(dtype):
    expected = torch.randn(5_000_001, device="cuda").to(dtype)
    got = expected * (1 + 0.01 * torch.randn_like(expected))
    got[-1], got[7], expected[9], got[9], expected[11] = math.nan, math.inf, -math.inf, -math.inf, math.inf
    ours, theirs = (measure(got, expected, 1.0, 0.02) for measure in (fused.difference, compare.chunked_difference))
    assert ours == pytest.approx(theirs, rel=1e-2)
    assert fused.difference(got[:9], expected[:9], 1.0, 1.0)[0] == 1
    for heaviest, signed in (0.0, True), (200.0, True), (200.0, False):
        x = torch.rand(1_000_000, device="cuda").add_(0.1).to(dtype)
        copies = x.clone(), x.clone()
        for scramble, copy in zip((fused.scramble, variation.scramble), copies, strict=True):
            scramble(copy, 13_000.0, 30.0, heaviest, signed)
            factors = (copy / x).float()
            assert float((factors < 0).float().mean()) == pytest.approx(0.5 * signed, abs=0.1)
            assert float(factors.abs().median()) == pytest.approx(30, rel=0.3)
            assert float(factors.abs().max()) <= 30.5 * max(heaviest, 1)


@pytest.mark.gpu
def test_a_fingerprint_changes_with_any_bit_and_with_order():
    x = torch.randn(5_000_001, device="cuda")
    changed = [x.clone() for _ in range(4)]
    changed[1].view(torch.int32)[-1] ^= 1
    changed[2][[3, 4099]] *= -1
    changed[3][[5, 6]] = x[[6, 5]]
    same, *others = (fused.fingerprints(changed, 12345 << 20) == fused.fingerprints([x], 12345 << 20)).tolist()
    assert same and not any(others)


def test_the_fused_checks_compile():
    assert fused.compiled(fused._fingerprint, ("*fp16", "*i64", "i64", "i64"), (9, 0)).asm["cubin"]
    assert fused.compiled(fused._scramble, ("*bf16", "i64", "fp32", "fp32", "fp32", "i64"), (9, 0)).asm["cubin"]
    assert fused.compiled(fused._difference, ("*fp32", "*fp32", "*fp64", "i64", "fp32", "fp32"), (8, 0)).asm["cubin"]
