"""Search over the real compiler's schedules, under a judge whose times are a known function of the schedule."""

import json
from collections import Counter

import pytest

from kernelloop import Settings, Task, UserError, Verdict
from kernelloop.compiler import Compiler
from kernelloop.graph.packing import unpack
from kernelloop.policy import Completion
from kernelloop.sandbox.record.tracer import trace_with_graph
from kernelloop.search import Candidate, DiskArchive, tune
from kernelloop.search.writer import MAX_FAILURES


def layer(channels=8, side=128, tail="torch.softmax(y, 3)"):
    return Task(
        f"layer {channels} {side}",
        "import torch\n\nclass Model(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        self.conv = torch.nn.Conv2d({channels}, 64, 3)\n\n"
        f"    def forward(self, x, y):\n        return self.conv(x).relu(), {tail}\n\n"
        f"def get_inputs():\n    return [torch.empty(64, {channels}, {side}, {side}), torch.empty(8, 8, 64, 4096)]\n\n"
        "def get_init_inputs():\n    return []\n",
    )


TASK = layer()


class Killed(BaseException):
    pass


def is_product(unit):
    return unit.kind.startswith("conv")


def is_softmax(unit):
    return any("softmax" in step for step in unit.steps)


@pytest.fixture
def clock(monkeypatch):
    """Makes a judge for which each unit takes `cost(unit)` ms. None for any unit makes the answer wrong."""
    units, write = {}, Compiler.answer

    def answer(self, schedule=None):
        units[code := write(self, schedule)] = self.units(schedule)
        return code

    monkeypatch.setattr(Compiler, "answer", answer)

    class Clock:
        def __init__(self, cost, gpu="Test GPU", dies_after=None, **settings):
            self.cost, self.gpu, self.dies_after, self.asked = cost, gpu, dies_after, []
            self.settings = Settings(profile=True, **settings)

        def graph_many(self, tasks):
            return (unpack(trace_with_graph(task.source, False).packed_graph) for task in tasks)

        def judge_many(self, pairs):
            for _, code in pairs:
                if len(self.asked) == self.dies_after:
                    raise Killed
                self.asked.append(units.get(code, []))
                yield self.verdict({unit: self.cost(unit) for unit in self.asked[-1]})

        def verdict(self, times):
            if None in times.values() or not self.gpu:
                return Verdict(status="wrong" if None in times.values() else "correct", engine="replay")
            steps = [{"name": unit.steps[-1], "line": 1, "time_ms": ms, "nbytes": 1} for unit, ms in times.items()]
            return Verdict(status="correct", engine="replay", time_ms=sum(times.values()) or 1, profile=steps)

    return Clock


def likes(place, applies, slow=1.0, fast=0.5):
    return lambda unit: (fast if unit.choice == unit.alternatives[place] else slow) if applies(unit) else 0.001


def test_the_budget_goes_where_the_profile_says_the_time_is(clock):
    judge = clock(likes(6, is_product))
    (found,) = tune([TASK], judge, 16)
    assert found.verdict.time_ms < 0.51 and found.verdicts == len(judge.asked) == 16
    assert len({tuple(units) for units in judge.asked}) == 16
    assert len({unit.choice for units in judge.asked for unit in units if is_softmax(unit)}) == 1


def test_gains_in_two_kernels_are_joined(clock):
    def cost(unit):
        return likes(2, is_product)(unit) + likes(1, is_softmax)(unit)

    (found,) = tune([TASK], clock(cost), 12)
    assert found.verdict.time_ms < 1.1


def test_a_method_that_is_slower_at_first_is_tuned_too(clock):
    def cost(unit):
        if not is_product(unit):
            return 0.001
        own = [choice for choice in unit.alternatives if choice.method == unit.alternatives[0].method]
        return 1.0 if unit.choice not in own else 0.5 if unit.choice == own[2] else 1.3

    (found,) = tune([TASK], clock(cost), 18)
    assert found.verdict.time_ms < 0.51


def test_a_deep_model_changes_the_method_of_all_its_layers_at_once(clock):
    layers = "torch.nn.Sequential(*(torch.nn.Conv2d(32 * n, 32 * n + 32, 1) for n in range(1, 9)))"
    deep = Task("deep", layer(32).source.replace("torch.nn.Conv2d(32, 64, 3)", layers))
    (found,) = tune([deep], clock(lambda unit: 1.0 if is_product(unit) and unit.choice.tiles else 0.01), 5)
    assert {choice.method for name, choice in found.candidate.schedule.items() if "conv" in name} == {"library"}


def test_a_gain_within_the_clocks_noise_leaves_the_first_choice(clock):
    (found,) = tune([TASK], clock(likes(1, is_product, fast=0.99)), 8)
    assert (found.candidate.sample, found.candidate.parent, found.verdicts) == (0, None, 8)


@pytest.mark.parametrize("dies_after", [0, 1, 5])
def test_a_killed_search_continues_and_judges_nothing_twice(clock, tmp_path, dies_after):
    cost = likes(3, is_product)
    killed, again, idle, more = clock(cost, dies_after=dies_after), clock(cost), clock(cost), clock(cost)
    with pytest.raises(Killed):
        list(tune([TASK], killed, 12, tmp_path))
    (file,) = (tmp_path / "test-gpu").glob("*.jsonl")
    with file.open("a") as torn:
        torn.write('{"version": 1, "task": "la')
    (found,) = tune([TASK], again, 12, tmp_path)
    assert found.verdict.time_ms < 0.51
    assert set(Counter(map(tuple, killed.asked + again.asked)).values()) == {1} and found.verdicts == 12
    assert list(tune([TASK], idle, 12, tmp_path)) == [found] and not idle.asked
    assert next(tune([TASK], more, 20, tmp_path)).verdicts == 20 and len(more.asked) == 8
    rows = [row for row in map(json.loads, file.read_text().splitlines()) if row["verdict"]]
    keys = {(row["author"], row["sample"], row["round"]) for row in rows}
    assert len(keys) == 20 and {row["origin"] for row in rows} == {"rule-generated"}
    assert all(tuple(row["parent"]) in keys and row["parent"][2] < row["round"] for row in rows if row["round"] > 1)


def test_a_search_starts_from_what_won_on_similar_sizes_and_on_that_gpu_only(clock, tmp_path):
    (won,) = tune([TASK], clock(likes(5, is_product)), 16, tmp_path)
    (winner,) = (choice for name, choice in won.candidate.schedule.items() if name.startswith("conv"))

    def second_choice(task, **how):
        judge = clock(lambda unit: 1.0, **how)
        list(tune([task], judge, 2, tmp_path))
        return next(unit.choice for unit in judge.asked[1] if is_product(unit))

    assert second_choice(layer(side=100), gpu="Other GPU") != winner
    assert second_choice(layer(side=100)) == winner


def test_without_a_gpu_it_stops_at_the_first_correct_answer_and_says_so(clock, capsys):
    assert next(tune([TASK], clock(lambda unit: 1.0, gpu=None), 32)).verdicts == 1
    assert "No GPU, so no times" in capsys.readouterr().err
    (mended,) = tune([TASK], clock(likes(1, is_product, slow=None), gpu=None), 32)
    assert mended.verdict.correct and mended.verdict.time_ms is None and mended.verdicts > 1


@pytest.mark.parametrize("gpu", [None, "Test GPU"])
def test_a_task_that_nothing_passes_is_given_up_with_its_first_choice(clock, gpu):
    (found,) = tune([TASK], clock(lambda unit: None, gpu=gpu), 32)
    assert (found.verdict.status, found.candidate.sample, found.verdicts) == ("wrong", 0, MAX_FAILURES)


def test_a_declined_task_keeps_its_place_and_its_reason(clock):
    declined, found = tune([layer(tail="torch.linalg.eigvalsh(y[..., :64])"), TASK], clock(lambda unit: 1.0), 1)
    assert declined.candidate is None and "eig" in declined.declined
    assert (found.task, found.verdicts) == (TASK, 1)


@pytest.mark.parametrize("broken", [0, 1])
def test_a_fault_of_the_compiler_costs_one_schedule_or_one_task(clock, monkeypatch, broken):
    def reasoning(self, schedule):
        (unit,) = filter(is_product, self.units(schedule))
        return str(1 / (unit.choice != unit.alternatives[broken]))

    monkeypatch.setattr(Compiler, "reasoning", reasoning)
    (found,) = tune([TASK], clock(lambda unit: 1.0), 4)
    assert (found.verdicts, "ZeroDivisionError" in found.declined) == ((4, False) if broken else (0, True))


def test_another_judge_keeps_a_models_answers_but_no_verdict(clock, tmp_path):
    first, other = clock(lambda unit: 1.0), clock(lambda unit: 1.0, sanitize=True)
    graphs = dict(zip([TASK], first.graph_many([TASK]), strict=True))
    list(tune([TASK], first, 2, tmp_path))
    reply = Completion(text="text", finish="stop", prompt_tokens=1, tokens=1)
    archive = DiskArchive(tmp_path, first, graphs)
    archive.add([written := Candidate(TASK, "model", 0, 0, "why", "code", reply=reply)])
    archive.judge()
    assert len(list(DiskArchive(tmp_path, first, graphs).scored())) == 3
    later = DiskArchive(tmp_path, other, graphs)
    assert (later.candidates, list(later.scored())) == ([written], [])


def test_bad_budgets_and_archives_are_named(clock, tmp_path):
    judge = clock(lambda unit: 1.0)
    with pytest.raises(UserError, match="a budget is from 1 to"):
        list(tune([TASK], judge, 0))
    (tmp_path / "test-gpu").mkdir()
    (tmp_path / "test-gpu/winners.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(UserError, match="later release"):
        list(tune([TASK], judge, 1, tmp_path))
    with pytest.raises(UserError, match="is a file"):
        list(tune([TASK], judge, 1, tmp_path / "test-gpu/winners.jsonl"))
