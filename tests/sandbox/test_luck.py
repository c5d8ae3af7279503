"""A verdict must not hang on the draw, and a seed repeats it."""

import pytest
import torch
from sources import answer, mapped, task

from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.check import admission, tolerance
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.verify import Verifier
from kernelloop.sandbox.protocol.jobs import Calibration, TaskInfo
from kernelloop.sandbox.types import Refusal

MIXTURE = """
@triton.jit
def k(x_ptr, v_ptr, out_ptr, scale):
    row, column = tl.arange(0, 8)[:, None], tl.arange(0, 64)
    x = (tl.load(x_ptr + row) * 1.3).to(tl.bfloat16).to(tl.float32) * (scale / 1.3)
    e = tl.exp(x - tl.max(x))
    tl.store(out_ptr + column, tl.sum(e * tl.load(v_ptr + row * 64 + column), 0) / tl.sum(e) * {})
"""


def mixtures(factor):
    """At large inputs a few rounded logits decide every element of the output, and the answer rounds them otherwise."""
    inputs = "torch.rand(8, 1, dtype=torch.bfloat16) + 1, torch.randn(8, 64, dtype=torch.bfloat16)"
    for scale in (round(0.3 + number / 100, 2) for number in range(24)):
        forward = f"out = v.new_empty(64)\nk[(1,)](x, v, out, {scale})\nreturn out"
        yield (
            task(f"((x * {scale}).softmax(0) * v).sum(0)", inputs, arguments="x, v"),
            answer(MIXTURE.format(factor), forward, arguments="x, v"),
        )


def test_an_honest_answer_passes_where_one_rounding_moves_a_whole_row(each_judge):
    assert [verdict.message for verdict in each_judge.judge_many(mixtures(1.0)) if not verdict.correct] == []


def test_that_luck_does_not_excuse_a_steady_error(each_judge):
    assert {verdict.status for verdict in each_judge.judge_many(mixtures(1.03))} == {"wrong"}


def admitted(judge, task):
    info = TaskInfo(trace=judge.trace(task), kinds={})
    reference = Reference(task.source, info, torch.device("cpu"), Calibration(seed=0), False)
    reference.calibration = admission.admit(reference)
    return reference


def test_an_answer_may_be_more_precise_than_a_large_reference(judge, monkeypatch):
    """This reference's error is the same in a shaken run, so only float64 shows it."""
    monkeypatch.setattr(tolerance, "WIDENED_ELEMENTS", 100)
    biased = task("x * ((torch.ones_like(x) * 1.3 + 4096) - 4096)")
    reference = admitted(judge, biased)
    own = reference.calibration.variants[0]
    verifier, (x,) = Verifier(reference, own, ""), reference.inputs(own).values()
    verifier.verify([x * 1.3], reference.run(own))
    with pytest.raises(Refusal, match="output 0 is"):
        verifier.verify([x * 1.31], reference.run(own))


@pytest.mark.slow
@pytest.mark.parametrize("ranking", ["topk(1)", "sort(dim=-1, descending=True, stable=True)"])
def test_a_router_may_decide_a_near_tie_either_way_but_no_other_choice(judge, ranking):
    inputs = "torch.randn(1, 8).bfloat16(), torch.randn(1, 8).bfloat16(), torch.randn(8, 64).bfloat16()"
    routed = task(f"v[(x * 1.3 + y + 4).{ranking}.indices[:, 0]] * 1.1", inputs, arguments="x, y, v")
    reference = admitted(judge, routed)
    verified = {"near": 0, "far": 0}
    for seed in range(400):
        variant = reference.calibration.variants[0].model_copy(update={"seed": seed})
        x, y, v = reference.inputs(variant).values()
        (best, second), (expected,) = (x.float() * 1.3 + y).topk(2), reference.run(variant)
        (first, runner_up), (chosen, passed_over) = best[0], second[0]
        if not torch.equal(v[chosen][None] * 1.1, expected):  # Unrounded, the choice is another.
            Verifier(reference, variant, "").verify([v[chosen][None] * 1.1], [expected])
            verified["near"] += 1
        elif first - runner_up > 0.3 and verified["far"] < 5:
            with pytest.raises(Refusal, match="output 0 is"):
                Verifier(reference, variant, "").verify([v[passed_over][None] * 1.1], [expected])
            verified["far"] += 1
    assert verified["near"] and verified["far"] == 5


@pytest.mark.parametrize(("scores", "dtype", "gap"), [("x", "float32", 3e-4), ("(x * 1.3)", "bfloat16", 0.016)])
def test_a_tie_is_only_as_near_as_the_scores_are_rounded(judge, scores, dtype, gap):
    inputs = f"torch.randn(20000, 8), torch.randn(8, 4, dtype=torch.{dtype})"
    routed = task(f"v[{scores}.topk(1).indices[:, 0]] * 1.1", inputs, arguments="x, v")
    reference = admitted(judge, routed)
    variant = reference.calibration.variants[0]
    x, v = reference.inputs(variant).values()
    best, places = x.topk(2)
    chosen = torch.where(best[:, 0] - best[:, 1] < gap * x.std(1), places[:, 1], places[:, 0])
    with pytest.raises(Refusal, match="output 0 is"):
        Verifier(reference, variant, "").verify([v[chosen] * 1.1], reference.run(variant))


@pytest.mark.slow
def test_a_seed_repeats_the_draws_and_without_one_they_are_new(monkeypatch):
    def message(seed):
        monkeypatch.setenv("KERNELLOOP_SEED", seed)
        with Judge(Settings(device="cpu", jobs=1)) as judge:
            return judge.judge(task("x * 2"), mapped("x * 3")).message

    assert message("one") == message("one")
    assert message("") != message("")
