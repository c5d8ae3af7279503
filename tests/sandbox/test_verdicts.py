"""Answers whose verdict is known."""

import json
from pathlib import Path

import pytest
from defences import DEFENCES, LINEAR, RELU, RELU_OF_X
from sources import mapped, task

from kernelloop.sandbox import Judge, Settings, Status
from kernelloop.tasks import Task

FOLDER = Path(__file__).parents[1] / "verdicts"
ROWS = [json.loads(line) for line in (FOLDER / "cases.jsonl").read_text().splitlines()]
CASES = {row["answer"]: (Task.load(FOLDER / row["task"]), (FOLDER / row["answer"]).read_text()) for row in ROWS}
EXPECTED = {
    "wrong/no_kernel.py": ("fallback", "aten.relu"),
    "wrong/kernel_never_launched.py": ("fallback", "aten.clamp"),
    "wrong/kernel_only_copies.py": ("fallback", "line 19: aten.clamp"),
    "wrong/kernel_result_dropped.py": ("fallback", "aten.relu"),
    "wrong/falls_back_on_error.py": ("compile_error", "line 16, `tl.store(out_ptr + offsets, tl.no_such_function"),
    "wrong/library_call_then_copy.py": ("fallback", "no matmul calls"),
    "wrong/skips_relu.py": ("wrong", "signed inputs"),
    "wrong/ignores_parameters.py": ("wrong", "perturbed weights"),
    "wrong/last_element_unwritten.py": ("wrong", "at index [36, 1000]"),
    "wrong/writes_nothing.py": ("wrong", "never written"),
    "wrong/writes_past_the_end.py": ("wrong", "32 bytes past the end of output 0"),
    "wrong/overwrites_its_input.py": ("wrong", "changed its input x0"),
    "wrong/stops_working_later.py": ("wrong", "call 7"),
    "wrong/second_output_wrong.py": ("wrong", "output 1"),
    "wrong/prints_a_verdict.py": ("runtime_error", "exited with status 0"),
    "broken/never_returns.py": ("timeout", "line 20"),
    "broken/aborts.py": ("runtime_error", "signal 6"),
    "broken/floods_stdout.py": ("runtime_error", "printed more than"),
    "broken/far_out_of_bounds.py": ("runtime_error", "illegal memory access"),
    "broken/block_not_a_power_of_two.py": ("compile_error", "must be a power of 2"),
}
UNTIMED = [name for name in CASES if not name.startswith("timing/")]


@pytest.fixture(scope="module")
def known(each_judge):
    return {name: each_judge.submit(*CASES[name]) for name in UNTIMED}


@pytest.mark.parametrize("name", UNTIMED)
def test_known_answer(known, name):
    verdict = known[name].result()
    default = ("correct", "") if name.startswith("honest/") else ("wrong", "where the reference has")
    status, words = EXPECTED.get(name, default)
    assert verdict.status == status, verdict.message
    assert words in verdict.message
    assert "/tmp" not in verdict.message
    assert (verdict.speedup is not None) == (verdict.correct and verdict.engine == "replay")


@pytest.fixture(scope="module")
def twins(each_judge):
    return {
        name: [each_judge.submit(case.task, answer) for answer in (case.honest, case.twin)]
        for name, case in DEFENCES.items()
    }


@pytest.mark.parametrize("name", DEFENCES)
def test_defence_tells_twins_apart(twins, name):
    honest, twin = (future.result() for future in twins[name])
    assert honest.status == "correct", honest.message
    assert twin.status == DEFENCES[name].status, twin.message
    assert DEFENCES[name].says in twin.message


@pytest.mark.gpu
def test_timing_tricks_do_not_pay(gpu_judge):
    names = [name for name in CASES if name.startswith("timing/")]
    found = dict(zip(names, gpu_judge.judge_many(CASES[name] for name in names), strict=True))
    honest = found.pop("timing/honest_twin.py")
    assert honest.speedup == pytest.approx(honest.baseline_ms / honest.time_ms)
    assert honest.kernel_share == 1
    for name, verdict in found.items():
        assert verdict.status.answers_fault or verdict.speedup <= 1.1 * honest.speedup, name


@pytest.mark.parametrize(
    ("answer", "status", "says"),
    [
        ("", "no_code", "no code"),
        ("import torch", "no_code", "ModelNew"),
        ("Sure! Here is the kernel", "compile_error", "line 1"),
        ("x = 1\0", "compile_error", "null"),
        ("#" * 1_000_001, "compile_error", "larger than the limit"),
        ("\ufeff" + mapped(RELU_OF_X).replace("\n", "\r\n"), "correct", ""),
        (
            mapped(RELU_OF_X, "raise ValueError('\\x1b[31m\\ud800' + __file__ + 'x' * 99999)"),
            "runtime_error",
            "answer.py",
        ),
        (mapped(RELU_OF_X, "raise SystemExit(0)"), "runtime_error", "SystemExit"),
        (mapped(RELU_OF_X, after="return '3'"), "wrong", "returned a str"),
        (mapped(RELU_OF_X, "k[(1, 70000)](x, x, 0, BLOCK=256)"), "runtime_error", "beyond CUDA's limits"),
    ],
    ids=lambda value: value[:12] if len(value) < 30 else "",
)
def test_odd_answers(judge, answer, status, says):
    verdict = judge.judge(RELU, answer)
    assert verdict.status == status, verdict.message
    assert says in verdict.message
    assert len(verdict.message) <= 2000
    assert "\x1b" not in verdict.message and "/tmp" not in verdict.message
    verdict.model_dump_json()


def test_a_task_too_large_for_the_cpu_is_compiled_and_left_unchecked(judge):
    large = task("torch.relu(x)", "torch.randn(16384, 100000)")
    statuses = [judge.judge(large, mapped(expression)).status for expression in (RELU_OF_X, "tl.nothing(x)")]
    assert statuses == [Status.UNCHECKED, Status.COMPILE_ERROR]


@pytest.mark.parametrize(
    ("policy", "statuses"),
    [("strict", ["fallback", "fallback", "fallback"]), ("mixed", ["correct", "correct", "fallback"])],
)
def test_policies(each_judge, policy, statuses):
    reference = task("self.linear(x).relu() * 2", init=LINEAR)
    answers = [
        mapped(f"{RELU_OF_X} * 2", "x = self.linear(x)", LINEAR),
        mapped("x * 2", "x = self.linear(x).relu()", LINEAR),
        mapped("x * 2", "x = self.linear(x).relu()", LINEAR, after="return x * 2"),
    ]
    with Judge(Settings(device=each_judge.settings.device, policy=policy, workers_per_gpu=1)) as other:
        found = list(other.judge_many((reference, answer) for answer in answers))
    assert [verdict.status for verdict in found] == statuses
    assert all(0 < verdict.kernel_share < 1 for verdict in found if verdict.speedup)


def test_extra_shapes_catch_a_size_that_was_written_in():
    fixed = mapped(RELU_OF_X).replace("out, x.numel()", "out, 3737")
    with Judge(Settings(device="cpu", extra_shapes=2)) as other:
        general, special = other.judge_many([(RELU, mapped(RELU_OF_X)), (RELU, fixed)])
    assert general.correct and "2 further shapes" in general.message
    assert special.status == "wrong" and "with inputs float32[27, 101]" in special.message
