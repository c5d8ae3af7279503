import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelloop.data.records import Judged
from kernelloop.data.select import select


def kept(rule, rows, spread=None, **options):
    """`rows` are (words of reasoning, speedup or a status); gives the positions that are kept."""
    samples = [
        Judged(
            task_id="task",
            sample=number,
            reasoning="word " * words,
            answer="",
            origin="test",
            status=outcome if isinstance(outcome, str) else "correct",
            speedup=None if isinstance(outcome, str) else outcome,
            spread=spread,
            policy="library",
            target="",
            elapsed=0,
        )
        for number, (words, outcome) in enumerate(rows)
    ]
    return [sample.sample for sample in select(samples, rule, **options)]


@pytest.mark.parametrize(
    ("rule", "rows", "expected"),
    [
        ("concur", [(20, 1.0), (10, 2.0)], [1]),
        ("concur", [(10, 1.0), (20, 2.0)], []),
        ("concur", [(10, 1.98), (20, 2.0)], [0]),
        ("concur", [(10, 1.0), (20, 6.0), (30, 7.0)], [1, 2]),
        ("concur", [(5, "wrong"), (10, 2.0)], []),
        ("concur", [(5, "judge_error"), (10, 2.0)], [1]),
        ("concur", [(5, "wrong"), (20, "correct"), (10, "correct")], [2]),
        ("fastest", [(10, 1.0), (20, 2.0), (30, 2.01)], [1]),
        ("fastest", [(20, "correct"), (10, "correct")], [1]),
        ("shortest", [(5, "wrong"), (10, 1.0), (20, 2.0)], [1]),
        ("all", [(5, "wrong"), (10, 1.0), (20, 2.0), (1, "unchecked")], [1, 2]),
    ],
)
def test_rules(rule, rows, expected):
    assert kept(rule, rows) == expected


def test_a_single_operator_keeps_its_fastest():
    assert kept("concur", [(10, 1.0), (20, 2.0)], single_operator=True) == [1]


def test_noisy_times_widen_a_tie():
    assert kept("fastest", [(10, 1.9), (20, 2.0)]) == [1]
    assert kept("fastest", [(10, 1.9), (20, 2.0)], spread=0.1) == [0]


def test_random_follows_the_seed():
    rows = [(10, 1.0), (20, 2.0), (5, "wrong")]
    draws = [kept("random", rows, seed=seed) for seed in range(20)]
    assert draws == [kept("random", rows, seed=seed) for seed in range(20)]
    assert {number for (number,) in draws} == {0, 1}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    rule=st.sampled_from(["concur", "shortest", "fastest", "random", "all"]),
    rows=st.lists(st.tuples(st.integers(0, 9), st.floats(0.1, 9) | st.sampled_from(["wrong", "correct"])), max_size=6),
)
def test_only_correct_samples_are_kept_and_once(rule, rows):
    numbers = kept(rule, rows)
    assert len(set(numbers)) == len(numbers)
    assert all(rows[number][1] != "wrong" for number in numbers)
    if rule != "concur":
        assert bool(numbers) == any(outcome != "wrong" for _, outcome in rows)
