import threading

import pytest

from kernelloop import Task, UserError
from kernelloop.data import CurateConfig, curate
from kernelloop.eval import evaluate
from kernelloop.policy import ModelSpec, format_reply
from kernelloop.training import scratch
from kernelloop.training.config import Scratch


@pytest.fixture
def teach(judge, module, tmp_path):
    (tmp_path / "double.py").write_text(module("return x * 2"))

    def run(stages=("tasks", "generate", "judge", "select", "export"), **teacher):
        config = CurateConfig(imports=str(tmp_path / "double.py"), exclude=(), teacher={"model": "m"} | teacher)
        curate(config, judge, tmp_path / "out", stages)
        return tmp_path / "out"

    return run


def test_a_failed_answer_goes_back_with_the_judges_message(teach, server, kernel, rows):
    server.script = lambda request: format_reply("why", kernel("x * 2" if request["messages"][1:] else "x * 3"))
    folder = teach(url=server.url, samples=1, turns=3)
    _, said, told = server.requests[-1]["messages"]
    assert len(server.requests) == 2
    assert "x * 3" in said["content"] and "why" not in said["content"]
    assert "where the reference has" in told["content"]
    (pair,) = rows(folder / "sft.jsonl")
    assert (pair["origin"], pair["author"], pair["turn"], pair["prompt"][1:]) == ("model-written", "m", 1, [said, told])


def test_the_budget_counts_earlier_runs_and_nothing_is_asked_twice(teach, server, kernel, rows):
    server.script = lambda _: format_reply("why", kernel("x * 2"))  # 110 tokens a reply.
    counts = []
    for budget in (200, 200, 10_000):
        folder = teach(url=server.url, samples=4, concurrency=1, token_budget=budget)
        counts.append(len(server.requests))
    assert counts == [2, 2, 4]
    assert sorted(row["sample"] for row in rows(folder / "samples.jsonl")) == [0, 1, 2, 3]


def test_answers_are_judged_while_the_teacher_writes(teach, server, kernel, tmp_path):
    judged, early = tmp_path / "out" / "judged.jsonl", []

    def script(_):
        if len(server.requests) == 2:
            early.append(any(judged.stat().st_size or threading.Event().wait(0.1) for _ in range(1200)))
        return format_reply("why", kernel("x * 2"))

    server.script = script
    teach(url=server.url, samples=2, concurrency=1)
    assert early == [True]


def test_a_server_that_goes_away_loses_nothing(teach, server, kernel, rows, tmp_path):
    server.script = lambda _: format_reply("why", kernel("x * 2")) if len(server.requests) != 3 else None
    with pytest.raises(UserError, match="cannot reach"):
        teach(url=server.url, samples=3, concurrency=1, retries=0)
    assert len(rows(tmp_path / "out" / "samples.jsonl")) == 2
    assert len(rows(teach(url=server.url, samples=3) / "judged.jsonl")) == 3
    assert len(server.requests) == 4


def test_a_local_model_teaches(teach, rows, tmp_path):
    shape = Scratch(layers=1, width=16, heads=2, context=2048)
    scratch.create(shape, scratch.train_tokenizer(["import torch"], shape), tmp_path / "model", 0)
    folder = teach(("tasks", "generate", "judge"), model=str(tmp_path / "model"), samples=2, max_new_tokens=4)
    assert [(row["origin"], row["status"]) for row in rows(folder / "judged.jsonl")] == [
        ("model-written", "no_code")
    ] * 2


def test_a_served_model_is_evaluated_too(server, judge, module, kernel, tmp_path):
    server.script = lambda request: format_reply("why", kernel("x * 2" if request["model"] == "good" else "x * 3"))
    models = {name: ModelSpec(model=name, url=server.url) for name in ("good", "bad")}
    for _ in range(2):
        result = evaluate([Task("double", module("return x * 2"))], models, judge, tmp_path)
    assert [samples[0].verdict.status for samples in result.samples.values()] == ["correct", "wrong"]
    assert len(server.requests) == 2
