"""A judge server of the first release, which has no route for graphs."""

import pytest

from kernelloop import Judge, Settings, Task, UserError
from kernelloop.core.journal import read_journal
from kernelloop.data import CurateConfig, curate
from kernelloop.eval import Answers, evaluate
from kernelloop.sandbox.service.server import ServiceOptions, serving

TASK = """import torch

class Model(torch.nn.Module):
    def forward(self, {name}):
        return {body}

def get_inputs():
    return [torch.randn(8, 24)]

def get_init_inputs():
    return []
"""


@pytest.fixture
def old(judge, monkeypatch):
    def without_graphs(app, _):
        app.router.routes[:] = [route for route in app.router.routes if route.path != "/graph"]

    monkeypatch.delenv("KERNELLOOP_TOKEN", raising=False)
    with serving(judge.backend, ServiceOptions(port=0), without_graphs) as url, Judge(Settings(url=url)) as client:
        yield client


def test_evaluation_still_sorts_tasks_by_family(old, tmp_path):
    task = Task("two", TASK.format(name="x", body="x.softmax(1), x + 1"))
    (sample,) = evaluate([task], {"none": Answers({})}, old, tmp_path).samples["none"]
    assert sample.family == "softmax"
    with pytest.raises(UserError, match="too old to give graphs"):
        old.graph(Task("two", TASK.format(name="x", body="x.sum(1), x + 1")))


def test_curation_still_finds_copies_and_writes_answers(old, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "xy":
        (tmp_path / f"in/{name}.py").write_text(TASK.format(name=name, body=f"{name}.relu() * 2"))
    curate(CurateConfig(imports=str(tmp_path / "in"), exclude=()), old, tmp_path / "out")
    assert [row["why"] for row in read_journal(tmp_path / "out/dropped.jsonl")] == ["duplicate"]
    assert list(read_journal(tmp_path / "out/sft.jsonl"))
