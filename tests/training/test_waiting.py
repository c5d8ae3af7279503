"""A slow answer in a batch. The verdicts are real; the test decides when each of them arrives."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from kernelloop import Settings, Status, Task
from kernelloop.core.errors import JudgeOutage
from kernelloop.rewards import RewardConfig, Scorer
from kernelloop.rewards.waiting import LEFT_BEHIND


@pytest.fixture
def held(judge, double):
    """A scorer whose judge never answers code that is marked as slow. It gives up on the batch where it would wait."""
    right, wrong = (judge.judge(double.task, code) for code in (double.right, double.wrong))

    def submit(task, answer):
        future = Future()
        if "slow" not in answer:
            future.set_result(right if answer.startswith(double.right) else wrong)
        return future

    def make(config=(), **settings):
        stand_in = SimpleNamespace(submit=submit, settings=Settings(timeout=1e-3, engine="interpret", **settings))
        return Scorer(stand_in, RewardConfig(batch_seconds=0.2, **dict(config)))

    return make


def test_a_compile_that_is_still_running_neither_holds_the_batch_nor_earns_a_zero(judge, double):
    released, verdict = threading.Event(), judge.backend.verdict
    slow = double.right + "# slow\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            judge.backend,
            "verdict",
            lambda task, code: verdict(task, code) if code != slow or released.wait(300) else None,
        )
        scorer, pairs = Scorer(judge, RewardConfig(patience=1e-4)), [(double.task, slow), (double.task, double.wrong)]
        try:
            (late, unscored), (_, zero) = scorer(pairs)
        finally:
            released.set()
        assert (late.status, unscored, zero) == (Status.JUDGE_ERROR, None, {"correct": 0.0})
        assert LEFT_BEHIND in late.message
        assert scorer(pairs)[0][0].correct


def test_a_model_cannot_count_on_going_unscored(held, double):
    scorer = held()
    for number in range(3):
        assert scorer([(double.task, f"# slow {number}"), (double.task, double.wrong)])[0][1] is None
    with pytest.raises(JudgeOutage):
        scorer([(double.task, "# slow 3"), (double.task, double.wrong)])
    scorer([(double.task, double.wrong)] * 64)
    with pytest.raises(JudgeOutage):
        scorer([(double.task, "# slow 0"), (double.task, double.wrong)])
    with pytest.raises(JudgeOutage):
        scorer([(double.task, "# slow 4")] * 4 + [(double.task, double.wrong)])
    assert scorer([(double.task, "# slow 5"), (double.task, double.wrong)])[0][1] is None


@pytest.mark.parametrize(
    ("config", "settings", "task"),
    [
        ({"patience": 1}, {}, None),
        ({"max_unscored": 0}, {}, None),
        ({}, {"baseline": "compile"}, None),
        ({}, {}, "new"),
    ],
)
def test_an_answer_is_waited_for_if_the_user_says_so_or_the_delay_may_be_its_tasks(
    held, double, config, settings, task
):
    with pytest.raises(JudgeOutage):
        held(config, **settings)([(Task(task, "") if task else double.task, "# slow"), (double.task, double.wrong)])
