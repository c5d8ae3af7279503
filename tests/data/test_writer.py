import random

import pytest

from kernelloop import Status, Task
from kernelloop.data import CurateConfig
from kernelloop.data.synthesis.lowering import LOWERINGS, NoRule
from kernelloop.data.synthesis.synth import synthesise
from kernelloop.data.synthesis.writer import Writer


def task(expression, shape=(4, 48)):
    return Task(
        "task",
        "import torch\nimport torch.nn.functional as F\n"
        f"class Model(torch.nn.Module):\n    def forward(self, x):\n        return {expression}\n"
        f"def get_inputs():\n    return [torch.randn{shape}]\ndef get_init_inputs():\n    return []\n",
    )


def test_every_rule_passes_the_judge(judge):
    tasks = [row.task for row in synthesise(CurateConfig(tasks=120, test_tasks=1, length=(3, 4)))]
    tasks.append(task("torch.logsumexp(x, 1) + torch.amin(x, 1) * x.max(1)[0] - x.min(1)[0] * x.amax(1)", (3, 48, 2)))
    traces = dict(zip(tasks, judge.trace_many(tasks), strict=True))
    left, pairs, rng = set(LOWERINGS), [], random.Random(0)
    while left:  # The fewest answers that use every rule, since verdicts are slow on a CPU.
        best = max(traces, key=lambda task: len(left & {op.name for op in traces[task].ops}))
        names = {op.name for op in traces[best].ops}
        assert left & names, f"no task uses {left}"
        left -= names
        writer = Writer(traces[best])
        pairs.append((best, writer.answer(*writer.draw(rng, 1, split_share=0.4))))
    assert any("second[grid]" in answer for _, answer in pairs)
    for (_, answer), verdict in zip(pairs, judge.judge_many(pairs), strict=True):
        assert verdict.status is Status.CORRECT, f"{verdict.message}\n{answer}"


def test_lines_keep_the_names_and_constants_of_the_trace(judge):
    writer = Writer(judge.trace(task("torch.relu(x * 0.25) - 1.5")))
    lines = "    t0 = x0 * 0.25\n    t1 = tl.maximum(t0, 0.0)\n    t2 = t1 - 1.5\n"
    schedule = writer.schedules()[0]
    assert lines in writer.answer(schedule)
    assert "[4, 48]" in writer.reasoning(schedule)
    assert "48" not in writer.answer(schedule)


def test_schedules_differ_and_a_split_never_cuts_a_live_value(judge):
    chain, gate = (Writer(judge.trace(task(text))) for text in ("torch.relu(x) * 2.0", "x * torch.sigmoid(x)"))
    assert len({chain.answer(schedule) for schedule in chain.draw(random.Random(0), 16, 0.5)}) == 12
    assert not any(schedule.split for schedule in chain.draw(random.Random(0), 16, 0) + gate.schedules())


def test_wide_rows_get_enough_warps(judge):
    writer = Writer(judge.trace(task("torch.softmax(x, 1)", (1024, 4096))))
    assert [schedule.warps for schedule in writer.schedules()] == [4, 8, 16]


@pytest.mark.parametrize(
    "expression",
    ["x.cumsum(1)", "x ** 3", "F.gelu(x, approximate='tanh')", "x.clamp(min=0.5)", "x.sum()", "x.softmax(0).sum(1)"],
)
def test_the_writer_declines_what_it_has_no_rule_for(judge, expression):
    with pytest.raises(NoRule):
        Writer(judge.trace(task(expression)))
