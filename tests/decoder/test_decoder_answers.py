import json
from dataclasses import replace

import pytest

from kernelloop.eval import Answers, evaluate, read_answers, summary_lines, write_report
from kernelloop.eval.types import Evaluation, Sample
from kernelloop.sandbox import Judge, Settings, Verdict
from kernelloop.sandbox.types import Baselines
from kernelloop.tasks import decoder
from kernelloop.tasks.decoder import Config, Features, Spec
from kernelloop.tasks.decoder.config import DENSE, MIXTURES, WIDE

STACK = Spec("stack", DENSE[2]).tiny()
MISTAKES = {
    "skips the last layer": ("T)[0], part,", "T)[0], part * (step < 2 * S.layers - 1),"),
    "ignores the last cached position": ("values, split, position, top", "values, split, position - 1, top"),
    "does not append": ("if split == 0:\n        append", "if split < 0:\n        append"),
}


@pytest.fixture(scope="module")
def strict():
    with Judge(Settings(device="cpu", policy="strict", timeout=300)) as judge:
        yield judge


@pytest.fixture(scope="module")
def strict_gpu():
    with Judge(Settings(device="cuda", policy="strict", timeout=300)) as judge:
        yield judge


def edited(answer, old, new):
    assert answer.count(old) == 1
    return answer.replace(old, new)


def failures(judge, specs):
    verdicts = judge.judge_many((spec.task, spec.answer) for spec in specs)
    return {spec.task.name: v.message for spec, v in zip(specs, verdicts, strict=True) if not v.correct}


def assert_mistakes_are_wrong(judge, spec):
    verdicts = judge.judge_many((spec.task, edited(spec.answer, *edit)) for edit in MISTAKES.values())
    assert {name: v.status for name, v in zip(MISTAKES, verdicts, strict=True)} == dict.fromkeys(MISTAKES, "wrong")


def test_a_reference_answer_of_each_kind_is_correct(strict):
    specs = {spec.kind: spec for spec in decoder.suite("tiny") if spec.kind not in ("layer", "stack", "stack_head")}
    assert failures(strict, [*specs.values(), Spec("stack_head", DENSE[2]).tiny()]) == {}


@pytest.mark.slow
def test_the_operators_and_blocks_have_a_models_features(strict):
    odd = Features("gelu", gated=False, qkv_bias=True, out_bias=True, mlp_bias=True, branch_scale=0.5, rotary_share=0.5)
    specs = [Spec(kind, replace(WIDE[4], features=odd), 2) for kind in ("rope", "qkv", "mlp")]
    specs += [Spec("attention_out", WIDE[2]), Spec("head", WIDE[2]), Spec("qkv", WIDE[6])]
    assert failures(strict, [spec.tiny() for spec in specs]) == {}


def test_tensor_core_tiles_in_bfloat16_with_heads_that_straddle_them(strict):
    config = Config("odd", layers=1, hidden=272, intermediate=300, heads=6, kv_heads=2, head_dim=64, vocab=1)
    assert failures(strict, [Spec("layer", config, batch=3, context=150)]) == {}


@pytest.mark.slow
def test_the_schedule_of_full_size_models_at_batch_1(strict):
    spec = Spec("step", replace(WIDE[2].tiny(), layers=1, hidden=272, head_dim=64), context=150)
    assert spec.variant.paced and spec.variant.late_merge
    assert failures(strict, [spec]) == {}


def test_mistakes_at_depth_are_wrong(strict):
    assert_mistakes_are_wrong(strict, STACK)


def test_one_resident_program_finishes_the_step(strict):
    """Programs are alike, so those that start only when the first has ended find nothing left to do."""
    assert "program_id" not in STACK.answer
    assert strict.judge(STACK.task, edited(STACK.answer, "min(resident, ", "min(1, ")).correct


def test_the_full_size_stack_compiles_to_one_launch(strict):
    spec = Spec("stack", DENSE[0])
    verdict = strict.judge(spec.task, spec.answer)
    assert (verdict.status, verdict.launches) == ("unchecked", 1), verdict.message


@pytest.mark.slow
def test_only_an_answer_whose_launches_do_not_grow_is_looped(strict, tmp_path):
    tasks = [STACK.task, Spec("swiglu", DENSE[0]).tiny().task]
    by_layer = edited(STACK.answer, 'launch_per = "step"', 'launch_per = "layer"')
    models = {"reference": read_answers("reference", tasks), "layers": Answers({tasks[0].name: {"a": by_layer}})}
    report = write_report(tmp_path, evaluate(tasks, models, strict, tmp_path))
    assert [(model["correct"], model["looped"]) for model in report["models"].values()] == [(1, 1), (0.5, 0)]
    best = [model["best"][task.name] for model in report["models"].values() for task in tasks]
    assert [(row["launches"], row["looped"]) for row in best] == [(1, True), (1, None), (3, False), (0, None)]
    rows = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    assert [row["looped"] for row in rows] == [True, None, False, None]
    assert "1, looped" in (tmp_path / "report.html").read_text()
    assert "100.0% of the looped rung looped" in summary_lines(report)[1]


def test_times_become_a_share_of_bandwidth_and_three_speedups(tmp_path):
    task = Spec("gemv", DENSE[0]).task  # 8,192 x 2,048 weights of 2 bytes.
    others = Baselines(eager_ms=0.08, graph_ms=0.04, compile_ms=None, copy_tb_s=2)
    verdict = Verdict(status="correct", engine="replay", time_ms=0.02, baseline_ms=0.04, speedup=2, baselines=others)
    samples = {"m": [Sample(model="m", task=task.name, group=task.group, sample=0, answer="", verdict=verdict)]}
    report = write_report(tmp_path, Evaluation("decoder", [task], samples, Settings(), "a GPU", None))
    best = report["models"]["m"]["best"][task.name]
    assert (best["over_eager"], best["over_graph"], best["over_compile"]) == (4, 2, None)
    assert best["bandwidth_share"] == pytest.approx(0.83886, rel=1e-4)
    assert "83.9%" in (tmp_path / "report.html").read_text()


def test_a_step_moves_only_the_experts_that_it_chooses():
    mixtral = Spec("moe", MIXTURES[1])
    assert mixtral.traffic == 2 * 3 * 14_336 * 4096 * 2
    assert replace(mixtral, batch=2).traffic == 1.75 * mixtral.traffic


@pytest.mark.gpu
def test_all_baselines_are_measured():
    spec = Spec("stack", replace(DENSE[0], layers=2))
    with Judge(Settings(device="cuda", all_baselines=True, workers_per_gpu=1)) as judge:
        verdict = judge.judge(spec.task, spec.answer)
    assert verdict.baselines and all(dict(verdict.baselines).values()), verdict.message


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [Spec("stack", DENSE[0]), Spec("stack", DENSE[2], context=4096)], ids=["1b", "0.6b"])
def test_mistakes_at_depth_are_wrong_in_bfloat16(strict_gpu, spec):
    assert failures(strict_gpu, [spec]) == {}
    assert_mistakes_are_wrong(strict_gpu, spec)


@pytest.mark.gpu
def test_more_programs_than_fit_on_the_gpu_finish(strict_gpu):
    spec = Spec("stack", replace(DENSE[0], layers=2))
    assert strict_gpu.judge(spec.task, edited(spec.answer, "min(resident, last - first, E.end // 2)", "50_000")).correct


@pytest.mark.gpu
def test_every_reference_answer_is_correct_at_full_size(strict_gpu):
    assert failures(strict_gpu, decoder.suite()) == {}


@pytest.mark.gpu
def test_every_wide_reference_answer_is_correct_at_full_size(strict_gpu):
    assert failures(strict_gpu, decoder.wide()) == {}
