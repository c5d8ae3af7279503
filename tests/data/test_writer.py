import random

import pytest

from kernelloop import Status, Task
from kernelloop.compiler.chains.writer import Writer
from kernelloop.data import CurateConfig
from kernelloop.data.synthesis import NoRule, synthesise, write_samples
from kernelloop.tasks.synthesis.ops import OPS

NAMES = {name.replace("hardtanh", "clamp") for name in OPS}


@pytest.fixture
def writer(judge, module):
    def make(expression, shape=(4, 48)):
        task = Task("task", module(f"return {expression}", shapes=[shape]))
        return Writer(judge.graph(task), task.source, simple=True)

    return make


def operators(row):
    return {word.partition("(")[0] for word in row.program.split()} & NAMES


@pytest.mark.slow
def test_every_operator_passes_the_judge(judge):
    config = CurateConfig(tasks=2500, test_tasks=1, schedules=(1, 1), split_share=0.2, library_share=0.7)
    rows, left, pairs = list(synthesise(config)), set(NAMES), []
    while left:  # The fewest answers that use every operator, since verdicts are slow on a CPU.
        row = max(rows, key=lambda row: len(left & operators(row)))
        assert left & operators(row), f"no task uses {left}"
        rows.remove(row)
        if not judge.admit(row.task).admitted:  # Its seeds are secret, so a task on the edge can fall either way.
            continue
        left -= operators(row)
        (sample,) = write_samples(config, row.with_graph(judge.graph(row.task)))
        pairs.append((row.task, sample.answer))
    for (task, answer), verdict in zip(pairs, judge.judge_many(pairs), strict=True):
        assert verdict.status is Status.CORRECT, f"{verdict.message}\n{task.source}\n{answer}"


def test_lines_keep_the_names_and_constants_of_the_trace(writer):
    chain = writer("torch.relu(x * 0.25) - 1.5")
    schedule = chain.schedules()[0]
    assert "    t0 = x0 * 0.25\n    t1 = tl.maximum(t0, 0.0)\n    t2 = t1 - 1.5\n" in chain.answer(schedule)
    assert "[4, 48]" in chain.reasoning(schedule)
    assert "48" not in chain.answer(schedule)


def test_schedules_differ_and_are_split_only_when_asked(writer):
    chain = writer("torch.relu(x) * 2.0")
    drawn = chain.draw(random.Random(0), 16, 0.5)
    assert len({chain.answer(schedule) for schedule in drawn}) == len(drawn) > 4
    assert {len(schedule.launches) for schedule in drawn} == {1, 2}
    assert not any(schedule.split for schedule in chain.draw(random.Random(0), 16, 0))


def test_wide_rows_get_enough_warps(writer):
    schedules = writer("torch.softmax(x, 1)", (1024, 4096)).schedules()
    assert [warps for schedule in schedules for _, warps in schedule.launches] == [4, 8, 16]


@pytest.mark.parametrize(
    ("expression", "line"),
    [
        ("torch.min(x, torch.tensor(0.1))", "tl.minimum(x0, 0.1)"),
        ("torch.max(x, torch.tensor(-1, device=x.device))", "tl.maximum(x0, -1)"),
        ("x.clamp(max=torch.tensor(0.3))", "tl.minimum(x0, 0.3)"),
    ],
)
def test_a_number_in_a_tensor_is_written_as_a_number(writer, expression, line):
    chain = writer(expression)
    assert line in chain.answer(chain.schedules()[0])


@pytest.mark.parametrize(
    "expression",
    ["x.sort(1)[0]", "x ** 2.5", "x.relu(), x.tanh()", "torch.fft.rfft(x).real", "x * torch.tensor(2.5).long()"],
)
def test_the_writer_declines_what_it_has_no_rule_for(writer, expression):
    with pytest.raises(NoRule):
        writer(expression)
