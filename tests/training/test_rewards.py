import json
import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelloop import Settings, Status, Task, UserError, Verdict
from kernelloop.cli.train import score
from kernelloop.eval.decoder import against_baselines
from kernelloop.policy import feedback, format_reply
from kernelloop.rewards import PRESETS, Attempt, JudgeReward, RewardConfig, Scorer, reward
from kernelloop.rewards.groups import Rollout, advantages, metrics, tied
from kernelloop.rl import GrpoConfig
from kernelloop.sandbox.types import Baselines
from kernelloop.tasks import decoder

END = 1
OTHERS = Baselines(eager_ms=2.0, graph_ms=1.0, compile_ms=0.68, copy_tb_s=6.0)
ROOT = Path(__file__).parents[2]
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


def timed(speedup, **fields):
    return verdict(speedup=speedup, baseline_ms=1.0, time_ms=1 / speedup, **fields)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("autotriton", [0, 1, 1, 1, 1]),
        ("kevin", [0, 1.3, 0.8, 1.8, 5.3]),
        ("drkernel", [0, 2, 1.75, 2.75, 4.25]),
        ("cuda_agent", [-1, 1, 1, 2, 3]),
    ],
)
def test_published_rewards_against_their_formulas(preset, expected):
    verdicts = [verdict(Status.WRONG, speedup=9.0), verdict(), *(timed(s, kernel_share=0.25) for s in (0.5, 1.5, 5))]
    config = RewardConfig.model_validate(str(ROOT / f"rewards/{preset}.yaml"))
    assert [reward(v.model_copy(update={"baselines": OTHERS}), config) for v in verdicts] == pytest.approx(expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_under_every_preset_a_failure_of_the_judge_is_unscored_and_all_others_tie_below_correct(preset):
    earned = {status: reward(verdict(status, speedup=0.01), RewardConfig(preset=preset)) for status in Status}
    assert (earned.pop(Status.BAD_TASK), earned.pop(Status.JUDGE_ERROR)) == (None, None)
    correct = earned.pop(Status.CORRECT)
    (failed,) = set(earned.values())
    assert failed < correct


def test_cuda_agents_reward_has_the_judge_time_torch_compile():
    assert GrpoConfig(reward="cuda_agent").judge_settings(Settings(device="cpu")).all_baselines
    assert not GrpoConfig().judge_settings(Settings(device="cpu")).all_baselines


def test_a_decoder_task_also_pays_for_its_share_of_bandwidth():
    spec = next(spec for spec in decoder.suite() if spec.kind == "stack")
    half = 2 * spec.traffic / 3e9  # Milliseconds at half of 3 TB/s.
    at_half = verdict(speedup=1.0, baseline_ms=half, time_ms=half)
    assert reward(Attempt(at_half, spec.task)) == pytest.approx(1 + 0.5 * 0.5)
    assert reward(Attempt(at_half, Task("plain", spec.task.source))) == 1.0
    measured = at_half.model_copy(update={"baselines": OTHERS})
    share = against_baselines(spec, measured)["bandwidth_share"]
    assert (share, reward(Attempt(measured, spec.task))) == pytest.approx((0.25, 1 + 0.5 * 0.25))
    noisy = verdict(speedup=1.03, baseline_ms=half, time_ms=half / 1.03)
    assert reward(Attempt(noisy, spec.task)) == reward(Attempt(at_half, spec.task))


def test_a_reward_of_the_users_own():
    config = GrpoConfig(reward=f"{ROOT}/rewards/fewer_launches.py:reward")
    config.check("cpu")
    assert [reward(timed(2.0, launches=n), config.reward) for n in (1, 4)] == [3.0, 2.25]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def pay(attempt): return None", "returned None"),
        ("def pay(attempt): return {'a': float('nan')}", "expected a finite number"),
        ("def pay(attempt): return 1 / attempt.verdict.time_ms", "verdict of wrong, raised TypeError"),
        ("def other(attempt): return 1", "has no function 'pay'"),
        ("def pay(", "SyntaxError"),
    ],
)
def test_a_broken_reward_is_refused_before_training(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        GrpoConfig(reward=f"{tmp_path}/mine.py:pay").check("cpu")


def taking(micros, task):
    return Attempt(verdict(time_ms=micros / 1000, baseline_ms=0.01, speedup=10 / micros), task)


def test_noise_on_the_edge_of_a_step_splits_rewards_unless_they_are_tied(double):
    rng, edge = random.Random(0), 1.1**0.5
    pairs = [[taking(10 / edge + rng.gauss(0, 0.15), double.task) for _ in range(2)] for _ in range(400)]
    configs = RewardConfig(tie=0, tie_us=0), RewardConfig()
    rounded, with_ties = ([len({reward(a) for a in tied(pair, each)}) == 1 for pair in pairs] for each in configs)
    assert sum(rounded) < 240 and sum(with_ties) >= 380


def test_ties_join_only_close_answers_to_one_task(double):
    attempts = [taking(micros, double.task) for micros in (6, 5.4, 5, 5.2, 100, 102, 105)] + [taking(5, Task("b", ""))]
    found = [1000 * attempt.verdict.time_ms for attempt in tied(attempts)]
    assert found == pytest.approx([6, 5.2, 5.2, 5.2, 100, 100, 105, 5])


def test_a_later_batch_is_judged_only_where_it_is_new_or_may_have_failed_by_chance(judge, double):
    asked = []
    scorer = Scorer(
        SimpleNamespace(
            settings=judge.settings, submit=lambda task, answer: asked.append(answer) or judge.submit(task, answer)
        )
    )
    crash = double.right.replace("return y", "raise MemoryError")
    other = Task("other", double.task.source.replace("2.0", "7.0"))
    first = scorer([(double.task, code) for code in (double.right, double.wrong, crash)])
    second = scorer([(double.task, code) for code in (double.right, double.wrong, crash)] + [(other, double.right)])
    assert asked == [double.right, double.wrong, crash, crash, double.right]
    assert second[:2] == first[:2] and second[3][0].status == "wrong"


def test_advantages_worked_out_on_paper():
    # Returns at a discount of 0.5: [1, 2, 2], [1.5, 1, 0] and [0.25, 0.5, 1].
    found = advantages([[0, 1, 2], [1, 1, 0], [0, 0, 1]], 0.5)
    assert found == [[0.125, 1.25, 1.5], [0.875, -0.25, -1.5], [-1.0, -1.0, 0.0]]


def test_an_unscored_turn_is_worth_the_average_and_never_zero():
    # The last turn averages 2, so the first turn's returns are 1, 0.5 and 1.5.
    assert advantages([[0, None], [0, 1], [0, 3]], 0.5) == [[0.0, None], [-0.75, -2.0], [0.75, 2.0]]
    assert advantages([[1, None], [None, None]], 0.5) == [[0.0, None], [None, None]]


@settings(derandomize=True)
@given(st.lists(st.lists(st.none() | st.floats(-1, 9), min_size=3, max_size=3), min_size=2), st.floats(0, 1))
def test_each_turns_advantages_sum_to_zero_so_trl_leaves_them_as_they_are(rewards, discount):
    for turn in zip(*advantages(rewards, discount), strict=True):
        assert sum(value or 0 for value in turn) == pytest.approx(0, abs=1e-9)


def test_triton_earns_nothing_where_cuda_was_asked_for(judge, double):
    ((found, parts),) = Scorer(judge, language="cuda")([(double.task, double.right)])
    assert (found.status, parts) == ("unsupported", {"correct": 0.0})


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
    counting = SimpleNamespace(
        settings=judge.settings, submit=lambda task, answer: asked.append(answer) or judge.submit(task, answer)
    )
    function = JudgeReward(counting, [double.task], group_size=2, end_tokens={END}, folder=tmp_path)
    right, wrong = format_reply("a", double.right), format_reply("a", double.wrong)
    unfinished = right.replace("</think>", "")
    replies = [right, format_reply("other words", double.right), right, wrong, unfinished, right]

    rewards, logged = call(function, double.task, replies, [END] * 5 + [7])

    assert rewards == [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]
    assert asked == [double.right, double.wrong, ""]
    assert (logged["judge/correct"], logged["judge/wrong"], logged["judge/no_code"]) == (3 / 6, 1 / 6, 2 / 6)
    assert logged["judge/equal_groups"] == 2 / 3
    assert (logged["judge/cut_off"], logged["judge/reward/correct"], logged["judge/reward/speed"]) == (1 / 6, 0.5, 0)
    assert "judge/speedup" not in logged
    rows = [json.loads(line) for line in (tmp_path / "step-000003.jsonl").read_text().splitlines()]
    assert [(row["group"], row["reward"], row["verdict"]["status"]) for row in rows[2:4]] == [
        (1, 1.0, "correct"),
        (1, 0.0, "wrong"),
    ]
    assert rows[3]["completion"][0]["content"] == wrong


def test_a_reward_sees_each_reply_though_equal_answers_share_a_verdict(judge, double, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def pay(a): return {'chars': len(a.reply), 'tokens': a.tokens, 'turn': a.turn, 'cut': a.cut_off}"
    )
    scorer = Scorer(judge, RewardConfig(preset=f"{tmp_path}/mine.py:pay"))
    function = JudgeReward(scorer, [double.task], group_size=3, end_tokens={END})
    replies = [format_reply(words, double.right) for words in ("a", "many more words", "b")]

    scored = function.score([double.task.digest] * 3, [[END], [5, 5, END], [5, 5]], replies, turn=2)

    assert [rollout.parts for rollout, _ in scored] == [
        {"chars": len(reply), "tokens": tokens, "turn": 2, "cut": cut}
        for reply, tokens, cut in zip(replies, (1, 3, 2), (0, 0, 1), strict=True)
    ]
    assert "cut off at the token limit" in scored[2][0].verdict.message
    assert "cut off at the token limit" in feedback(scored[2][0].verdict)


def test_the_made_up_attempts_are_ones_that_could_happen(tmp_path):
    source = "def pay(a): return (a.verdict.kernel_share / a.verdict.launches if a.verdict.correct else 0) / a.tokens"
    (tmp_path / "mine.py").write_text(source)
    assert GrpoConfig(reward=f"{tmp_path}/mine.py:pay").check("cpu") is None


@pytest.mark.parametrize("columns", [{}, {"task": ["double"]}])
def test_a_data_set_without_digests_is_told_so(judge, double, columns):
    with pytest.raises(UserError, match="needs a column 'task' with the digest"):
        JudgeReward(judge, [double.task], group_size=1)(completions=[""], completion_ids=[[END]], **columns)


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
    function = JudgeReward(Scorer(judge, RewardConfig(batch_seconds=1e-6)), [double.task], group_size=2)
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
