import json
import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelloop import Status, Task, UserError, Verdict
from kernelloop.cli.train import score
from kernelloop.policy import format_reply
from kernelloop.rewards import JudgeReward, RewardConfig, reward
from kernelloop.rewards.adapter import Rollout, metrics

END = 1
speedups = st.floats(1e-9, 1e9)


def verdict(status=Status.CORRECT, **fields):
    return Verdict(status=status, engine="replay", **fields)


@pytest.mark.parametrize("status", Status)
def test_only_correct_earns_and_only_the_judges_failures_are_unscored(status):
    expected = {"correct": 1.9, "bad_task": None, "judge_error": None}.get(status, 0.0)
    assert reward(verdict(status, speedup=100.0)) == expected


def test_values_worked_out_on_paper():
    assert reward(verdict()) == 1.0
    assert [reward(verdict(speedup=s)) for s in (0.96, 0.99, 1.0, 1.01, 1.04)] == [1.0] * 5
    assert reward(verdict(speedup=2.0)) == pytest.approx(1 + 0.9 * 7 * math.log(1.1) / math.log(8))
    assert reward(verdict(speedup=0.001)) == pytest.approx(0.1)


@pytest.mark.parametrize(
    "fields", [{"speedup": s} for s in (0.0, math.inf, math.nan)] + [{"speedup": 9, "below_floor": True}]
)
def test_a_time_that_cannot_be_true_earns_no_bonus(fields):
    assert reward(verdict(**fields)) == 1.0


@settings(derandomize=True)
@given(speedups, speedups, st.floats(0, 0.999), st.floats(1.01, 100), st.floats(0.001, 1))
def test_faster_never_earns_less_and_correct_always_beats_wrong(a, b, weight, cap, step):
    config = RewardConfig(speed_weight=weight, max_speedup=cap, step=step)
    slow, fast = (reward(verdict(speedup=speedup), config) for speedup in sorted([a, b]))
    assert 0 < slow <= fast <= 1 + weight


def call(function, task, replies, last_tokens=None):
    logged = {}
    rewards = function(
        completions=[[{"role": "assistant", "content": reply}] for reply in replies],
        completion_ids=[[token] for token in last_tokens or [END] * len(replies)],
        task=[task.digest] * len(replies),
        trainer_state=SimpleNamespace(global_step=3),
        log_metric=logged.__setitem__,
    )
    return rewards, logged


def test_a_batch_is_judged_logged_and_kept(judge, double, tmp_path):
    asked = []
    counting = SimpleNamespace(submit=lambda task, answer: asked.append(answer) or judge.submit(task, answer))
    function = JudgeReward(counting, [double.task], group_size=2, end_tokens={END}, folder=tmp_path)
    right, wrong = format_reply("a", double.right), format_reply("a", double.wrong)
    unfinished = right.replace("</think>", "")
    replies = [right, format_reply("other words", double.right), right, wrong, unfinished, right]

    rewards, logged = call(function, double.task, replies, [END] * 5 + [7])

    assert rewards == [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]
    assert asked == [double.right, double.wrong, ""]
    assert (logged["judge/correct"], logged["judge/wrong"], logged["judge/no_code"]) == (3 / 6, 1 / 6, 2 / 6)
    assert logged["judge/equal_groups"] == 2 / 3
    assert "judge/speedup" not in logged
    rows = [json.loads(line) for line in (tmp_path / "step-000003.jsonl").read_text().splitlines()]
    assert [(row["group"], row["reward"], row["verdict"]["status"]) for row in rows[2:4]] == [
        (1, 1.0, "correct"),
        (1, 0.0, "wrong"),
    ]
    assert rows[3]["completion"][0]["content"] == wrong


def test_think_tags_that_trl_strips_still_keep_code_in_reasoning_from_earning(judge, double):
    text = format_reply("a", double.right).replace("</think>", "")
    function = JudgeReward(judge, [double.task], group_size=2, end_tokens={END}, decode=lambda ids: text)
    assert call(function, double.task, [text.removeprefix("<think>")] * 2)[0] == [0.0, 0.0]


def test_one_bad_task_is_unscored_and_many_stop_training(judge, double):
    broken = Task("broken", double.task.source.replace("x * 2.0", "x.missing()"))
    function = JudgeReward(judge, [broken], group_size=8)
    replies = [format_reply("a", double.right)] * 8
    assert call(function, broken, replies)[0] == [None] * 8
    with pytest.raises(UserError, match=r"16 of the last 16 answers could not be judged.*broken: bad_task"):
        call(function, broken, replies)


def test_an_answer_cannot_choose_to_be_unscored_by_giving_no_code(judge, double):
    assert call(JudgeReward(judge, [double.task], group_size=2), double.task, ["", "\x00\ud800"])[0] == [0.0, 0.0]


def test_a_missed_deadline_stops_training_and_is_never_a_reward(judge, double):
    function = JudgeReward(judge, [double.task], RewardConfig(batch_seconds=1e-6), group_size=2)
    with pytest.raises(UserError, match="left 1 of 1 answers open"):
        call(function, double.task, [format_reply("a", double.right + "# never seen before\n")] * 2)


def test_the_logged_speedup_is_the_geometric_mean_of_correct_answers():
    verdicts = [
        verdict(speedup=1.0),
        verdict(speedup=4.0),
        verdict(Status.WRONG, speedup=99.0),
        verdict(Status.BAD_TASK),
    ]
    found = metrics([Rollout("t", "", 0, v, reward(v)) for v in verdicts], group_size=2)
    assert found["speedup"] == pytest.approx(2.0)
    assert found["equal_groups"] == 0.5


def test_the_script_scores_a_file_of_verdicts(tmp_path, capsys):
    verdicts = [verdict(speedup=8.5), verdict(Status.WRONG), verdict(Status.BAD_TASK)]
    (tmp_path / "v.jsonl").write_text("\n".join(v.model_dump_json() for v in verdicts))
    score([str(tmp_path / "v.jsonl")])
    assert capsys.readouterr().out.split() == ["1.9", "0.0", "null"]
