"""Which writer answers in curation, and the pairs for pre-training."""

import re

import pytest
import torch

from kernelloop import Task
from kernelloop.data import CurateConfig, curate
from kernelloop.data.records import TaskRow
from kernelloop.data.synthesis import NoRule, SynthesisConfig, fresh_pairs, synthesise, write_samples
from kernelloop.graph.fragments import OPERATORS_FOR_A_MODEL, cut
from kernelloop.graph.hashing import keys_of
from kernelloop.tasks.synthesis.splits import draw_fresh

NARROW = {"families": ["pointwise"], "ops": ["relu", "sigmoid", "abs", "add"], "surface": "plain", "constants": 2}


def test_fresh_pairs_follow_from_their_indices_and_hold_no_test_program():
    config, state = CurateConfig(length=(2, 2), tasks=1, test_tasks=3, **NARROW), torch.get_rng_state()
    pairs = list(fresh_pairs(config, stop=40))
    assert [pair.index for pair in pairs] == list(range(40))
    assert list(fresh_pairs(config, 31, 3, 40)) == pairs[31::3]
    assert torch.equal(state, torch.get_rng_state())

    def forward(source):
        return source.partition("def forward")[2].partition("\n\n")[0]

    tested = {forward(row.source) for row in synthesise(config) if row.split == "test"}
    assert len(tested) == 3 and not tested & {forward(pair.task.source) for pair in pairs}


def test_a_task_that_pytorch_cannot_trace_does_not_end_the_stream(capsys):
    config = CurateConfig(families=["scan"], ops=["cumprod"], length=(1, 1), size="huge", seed=3)
    indices = [pair.index for pair in fresh_pairs(config, 38, stop=41)]
    assert indices == [38, 40]  # The other's row is so long that PyTorch's rule for its shape overflows.
    assert "passing over fresh_39_scan" in capsys.readouterr().err


@pytest.mark.slow
def test_fresh_blocks_have_the_judges_graphs_and_pass_it(judge):
    families = ("branches", "transformer", "conv_block")
    pairs = list(fresh_pairs(CurateConfig(families=families, backward_share=0.5, half_share=0.3), stop=4))
    assert len(pairs) == 4 and {pair.task.group.endswith("_backward") for pair in pairs} == {True, False}
    assert list(judge.graph_many(pair.task for pair in pairs)) == [pair.graph for pair in pairs]
    verdicts = list(judge.judge_many((pair.task, pair.answer) for pair in pairs))
    assert [verdict.message for verdict in verdicts if verdict.status.answers_fault] == []
    assert sum(verdict.correct for verdict in verdicts) >= 3  # Admission refuses a few draws.


@pytest.mark.slow
def test_modules_formulas_and_the_fragments_of_networks_have_the_judges_graphs_and_pass_it(judge):
    families = ("module", "network", "expression")
    pairs = list(
        fresh_pairs(SynthesisConfig(families=families, fragment_shares={"network": 1}, half_share=0.3), stop=12)
    )
    assert {pair.task.group for pair in pairs} == set(families)
    assert list(judge.graph_many(pair.task for pair in pairs)) == [pair.graph for pair in pairs]
    verdicts = list(judge.judge_many((pair.task, pair.answer) for pair in pairs))
    assert [verdict.message for verdict in verdicts if verdict.status.answers_fault] == []
    assert sum(verdict.correct for verdict in verdicts) >= 12


def test_a_stream_may_have_the_fragments_that_write_asks_a_model_about():
    whole = list(fresh_pairs(SynthesisConfig(families=["network"]), stop=4))
    parts = list(fresh_pairs(SynthesisConfig(families=["network"], fragment_shares={"network": 1}), stop=4))
    assert len(parts) > len(whole) == 4
    for part in parts:
        cuts = cut(whole[part.index].graph, OPERATORS_FOR_A_MODEL)
        assert keys_of(part.graph).matching[0] in {keys_of(each.graph).matching[0] for each in cuts}
    with pytest.raises(ValueError, match="fragment_shares is for a stream"):
        CurateConfig(fragment_shares={"network": 1})


def test_a_norm_is_drawn_in_many_spellings():
    config = SynthesisConfig(families=["module"], surface="plain")
    text = "".join(draw_fresh(config, index)[0].source for index in range(200))
    spellings = (r"unit \* self\.gain", r"self\.gain \* unit", r"1\.0 \+ self\.gain", r"x / torch\.sqrt", "nn.RMSNorm")
    assert [spelling for spelling in spellings if not re.search(spelling, text)] == []


def test_the_compiler_answers_an_import_that_is_no_chain_unless_chains_are_asked_for(judge, module):
    task = Task("two", module("return x.relu(), x.sum(1)", shapes=[(64, 1024)]))
    row = TaskRow(name=task.name, source=task.source, split="train", program="", operators=2)
    row = row.with_graph(judge.graph(task))
    samples = write_samples(CurateConfig(schedules=(2, 2)), row)
    assert len({sample.answer for sample in samples}) == len({sample.schedule for sample in samples}) == 2
    assert judge.judge(task, samples[1].answer).correct
    with pytest.raises(NoRule):
        write_samples(CurateConfig(writer="chains"), row)


@pytest.mark.slow
def test_searchs_best_becomes_the_pair(judge, tmp_path, rows, monkeypatch):
    config = CurateConfig(writer="search", tasks=2, test_tasks=1, families=["branches"])
    monkeypatch.setattr("kernelloop.search.writer.TASKS_AT_A_TIME", 1)
    curate(config.model_copy(update={"judge_seconds": 1e-9}), judge, tmp_path, ["tasks", "generate"])
    assert len(rows(tmp_path / "samples.jsonl")) == 1
    for _ in range(2):
        curate(config, judge, tmp_path)
    samples = rows(tmp_path / "samples.jsonl")
    assert [(row["author"], row["origin"]) for row in samples] == [("search", "rule-generated")] * 2
    archived = [row for file in (tmp_path / "archive/cpu").glob("*.jsonl") for row in rows(file) if row["verdict"]]
    assert {(row["code"], row["reasoning"]) for row in archived} == {
        (row["answer"], row["reasoning"]) for row in samples
    }
    assert len(rows(tmp_path / "sft.jsonl")) == 2
