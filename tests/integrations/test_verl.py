"""The calls are those of veRL's reward managers: by keyword, from threads, with rows that came through Parquet."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pytest

from kernelloop import UserError, Verdict
from kernelloop.core.errors import JudgeOutage
from kernelloop.integrations.verl import compute_score, rows
from kernelloop.policy import format_reply


def test_rows_and_scores(judge, url, relu, capsys):
    (row,) = pyarrow.Table.from_pylist(rows([relu.broken, relu.task], judge)).to_pylist()
    assert "Leaving out 1 of 2 tasks" in capsys.readouterr().err
    assert relu.task.source.strip() in row["prompt"][0]["content"]

    def score(code, task=row["reward_model"]["ground_truth"]):
        extra = row["extra_info"] | {"num_turns": 2, "rollout_reward_scores": {}}
        given = {"data_source": row["data_source"], "solution_str": format_reply("So.", code), "ground_truth": task}
        return compute_score(**given, extra_info=extra, reward_router_address="unused", judge=url, reward="kevin")

    with ThreadPoolExecutor() as threads:
        found = [*threads.map(score, [relu.right, relu.wrong]), score(relu.right, relu.broken.source)]
    assert found == [
        {"score": 1.3, "acc": 1.0, "speedup": 0.0, "status": "correct"},
        {"score": 0.0, "acc": 0.0, "speedup": 0.0, "status": "wrong"},
        {"score": 0.0, "acc": 0.0, "speedup": 0.0, "status": "bad_task"},
    ]


def test_a_failure_of_the_judge_is_never_a_score(judge, url, relu, monkeypatch):
    statuses = iter(["judge_error", "correct", *["judge_error"] * 3])
    monkeypatch.setattr(judge.backend, "verdict", lambda *_: Verdict(status=next(statuses), engine="interpret"))
    assert compute_score("k", relu.right, relu.task.source, judge=url)["score"] == 1
    with pytest.raises(JudgeOutage, match="failed 3 times"):
        compute_score("k", relu.right, relu.task.source, judge=url)


def test_a_wrong_setup_is_named(relu):
    with pytest.raises(UserError, match=r"set reward_kwargs\.judge"):
        compute_score("k", "", relu.task.source)
    with pytest.raises(UserError, match="ground_truth must be a task's source"):
        compute_score("k", "", "42", judge={})
    with pytest.raises(UserError, match="unknown key 'devise'"):
        compute_score("k", "", relu.task.source, judge={"devise": "cpu"})
