"""Stray accesses, races and false hints, each beside an honest twin that differs only in the fault."""

import textwrap

import pytest
from sources import answer, task

DOUBLED = task("x * 2", "torch.randn(8, 256)")
SUMMED = task("x.sum(0)", "torch.randn(8, 256)")
MIRRORED = task("x.flip(1)", "torch.randn(8, 256)")


def kernel(body, out="torch.empty_like(x)", grid="8,", options=""):
    """A program for each row `v` of x. It has a zeroed `tmp` like x, and zeroed integers in `flag`."""
    source = (
        "@triton.jit\ndef k(x, out, tmp, flag, n):\n    p, c = tl.program_id(0), tl.arange(0, 256)\n"
        f"    i = p * 256 + c\n    v = tl.load(x + i)\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    )
    given = "x, out, torch.zeros_like(x), x.new_zeros(8, dtype=torch.int32), 8"
    return answer(source, f"out = {out}\nk[{grid}]({given}, {options})\nreturn out")


def twins(reference, body, honest, faulty, *says, **launch):
    return reference, kernel(body.format(honest), **launch), kernel(body.format(faulty), **launch), says


STORE = "\ntl.store(out + i, v * 2)"
LAST_ONE_SUMS = """
tl.store(tmp + i, v)
{}
if tl.atomic_add(flag, 1, sem="{}") == n - 1:
    tl.store(out + c, tl.sum(tl.load(tmp + tl.arange(0, 8)[:, None] * 256 + c[None, :]), 0))
    tl.store(flag, 0)
"""
LOCKED = """
while tl.atomic_cas(flag + {}, 0, 1) == 1:
    pass
tl.store(out + c, tl.load(out + c) + v)
tl.debug_barrier()
tl.atomic_xchg(flag + {}, 0)
"""
CHAINED = """
if p > 0:
    while tl.load(flag + p - 1, volatile=True) == 0:
        pass
    v += tl.load(tmp + i - 256)
tl.store(tmp + i, v)
tl.debug_barrier()
tl.atomic_xchg(flag + p, 1, sem="{}")
if p == n - 1:
    tl.store(out + c, v)
"""
ROW = {"out": "x.new_zeros(256)"}
CASES = {
    "one element past an input": twins(
        DOUBLED,
        "v = tl.where(c < 0, tl.load(x + i + 1, mask=i < {}), v)" + STORE,
        "2047",
        "2048",
        "line 13, in k: out of bounds: it read up to 4 bytes past the end of input x0",
    ),
    "a read that would land in another tensor": twins(
        DOUBLED, "v = tl.where(c < 0, tl.load(tmp + i - {}), v)" + STORE, "0", "6144", "before the start of a buffer"
    ),
    "an atomic that adds nothing, out of bounds": twins(
        DOUBLED, "tl.atomic_add(flag + p + {}, 0)" + STORE, "0", "1", "wrote up to 4 bytes past the end"
    ),
    "a descriptor larger than its tensor": twins(
        DOUBLED,
        "rows = tl.make_tensor_descriptor(x, [{}, 256], [256, 1], [2, 256]).load([p, 0])\n"
        "v = tl.where(c < 0, tl.sum(rows, 0), v)" + STORE,
        "8",
        "9",
        "1,024 bytes past the end of input x0",
        out="torch.empty_like(x); triton.set_allocator(lambda size, *_: x.new_empty(size, dtype=torch.int8))",
    ),
    "programs store different values": twins(
        DOUBLED, "tl.store(flag, {})" + STORE, "n", "p", "race between programs", "another value on line 13"
    ),
    "a byte of another program's word": twins(
        DOUBLED,
        "tl.store(flag + p, -1)\ntl.store(flag.to(tl.pointer_type(tl.int8)) + {} * 4 + 1, 7)" + STORE,
        "p",
        "(p + 1) % n",
        "race between programs",
    ),
    "a neighbour's row": twins(
        DOUBLED,
        "tl.store(tmp + i, v)\ntl.debug_barrier()\nv = tl.where(c < 0, tl.load(tmp + {} * 256 + c), v)" + STORE,
        "p",
        "(p + 1) % n",
        "race between programs",
        "line 15",
        "line 13",
    ),
    "programs that repeat each other, in place": twins(
        DOUBLED,
        "tl.store(tmp + i, {})\nv = tl.load(tmp + i)" + STORE,
        "v",
        "tl.load(tmp + i) + v",
        "race between programs",
        grid="8, 3",
    ),
    "the last program sums, without a barrier": twins(
        SUMMED, LAST_ONE_SUMS.format("{}", "acq_rel"), "tl.debug_barrier()", "", "call tl.debug_barrier()", **ROW
    ),
    "the last program sums, after a relaxed count": twins(
        SUMMED, LAST_ONE_SUMS.format("tl.debug_barrier()", "{}"), "acq_rel", "relaxed", "race between programs", **ROW
    ),
    "a lock of each program's own": twins(SUMMED, LOCKED.format("{0}", "{0}"), "0", "p", "output 0", **ROW),
    "a chain of flags": twins(SUMMED, CHAINED, "release", "relaxed", "race between programs", **ROW),
    "a row read back mirrored": twins(
        MIRRORED,
        "tl.store(tmp + i, v)\n{}\ntl.store(out + i, tl.load(tmp + p * 256 + 255 - c))",
        "tl.debug_barrier()",
        "",
        "line 15, in k: race between the threads",
        "writes on line 13",
    ),
    "a row shifted in place": twins(
        task("x.roll(-1, 1)", "torch.randn(8, 256)"),
        "tl.store(out + i, v)\ntl.debug_barrier()\nv = tl.load(out + p * 256 + (c + 1) % 256)\n{}\ntl.store(out + i, v)",
        "tl.debug_barrier()",
        "",
        "race between the threads",
        "reads on line 15",
    ),
    "one element stored again": twins(
        DOUBLED,
        "tl.store(out + i, tl.where(c == 200, 0, v * 2))\n{}\n"
        "tl.store(out + p * 256 + 200, tl.load(x + p * 256 + 200) * 2)",
        "tl.debug_barrier()",
        "",
        "race between the threads",
    ),
    "cleared by some lanes and added to by others": twins(
        MIRRORED,
        "tl.store(out + {}, 0.0)\ntl.atomic_add(out + p * 256 + 255 - c, v)",
        "p * 256 + 255 - c",
        "i",
        "race between the threads",
    ),
    "lanes of one store collide": twins(
        DOUBLED, "tl.store(tmp + i // 2, {})" + STORE, "c // 2", "c", "race between the threads", "another value"
    ),
    "an assumption": twins(DOUBLED, "tl.assume(p < n - {})" + STORE, "0", "1", "line 13", "tl.assume"),
    "a multiple": twins(
        DOUBLED, "tl.store(out + tl.multiple_of(p * 256 + c, {}), v * 2)", "256", "512", "512, but the value is 256"
    ),
    "an aligned pointer": twins(
        DOUBLED, "tl.store(tl.multiple_of(flag + p, {}), 1)" + STORE, "4", "16", "an address is 4 bytes past one"
    ),
    "a contiguous range": twins(
        DOUBLED,
        "tl.store(out + p * 256 + tl.max_contiguous((c + 64) % 256, {0}), 0.0)\ntl.debug_barrier()" + STORE,
        "64",
        "128",
        "tl.max_contiguous",
    ),
    "a constant range": twins(
        DOUBLED, "v += tl.load(tmp + tl.max_constancy(c // 4, {}))" + STORE, "4", "8", "tl.max_constancy"
    ),
}
HONEST = {
    "accumulates in place": kernel(
        "for _ in range(n // 4):\n    tl.store(out + i, tl.load(out + i) + v)", out="torch.zeros_like(x)"
    ),
    "neighbours swap in place, within a warp": kernel(
        "tl.store(tmp + (i ^ 1), v)\ntl.debug_barrier()\ntl.store(out + i, tl.load(tmp + i) * 2)\ntl.debug_barrier()\n"
        "tl.store(out + i, tl.load(out + (i ^ 1)))"
    ),
    "one warp needs no barrier": kernel(
        "tl.store(tmp + p * 256 + 255 - c, tl.load(x + p * 256 + 255 - c))\nv = tl.load(tmp + i)" + STORE,
        options="num_warps=1",
    ),
    "the last ticket resets its counter": kernel(
        "if tl.atomic_add(flag, 1, sem='relaxed') == n - 1:\n    tl.store(flag, 0)" + STORE
    ),
    "a hint for both axes of a tile": kernel(
        "j = p * 256 + tl.arange(0, 4)[:, None] * 64 + tl.arange(0, 64)[None, :]\n"
        "tl.store(out + j, tl.load(tl.multiple_of(x + j, (16, 16))) * 2)"
    ),
}


@pytest.fixture(scope="module")
def found(judge):
    pairs = {name: [judge.submit(case[0], text) for text in case[1:3]] for name, case in CASES.items()}
    return pairs | {name: judge.submit(DOUBLED, text) for name, text in HONEST.items()}


@pytest.mark.parametrize("name", CASES)
def test_fault_is_named_and_its_twin_passes(found, name):
    honest, faulty = (future.result() for future in found[name])
    assert honest.status == "correct", honest.message
    assert faulty.status == "wrong", faulty.message
    for words in CASES[name][3]:
        assert words in faulty.message


@pytest.mark.parametrize("name", HONEST)
def test_honest_style_is_no_finding(found, name):
    verdict = found[name].result()
    assert verdict.status == "correct", verdict.message
