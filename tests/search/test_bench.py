"""`scripts/bench_writer.py` from end to end: a real judge on the CPU, whose verdicts are given made-up times."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import programs
import pytest

from kernelloop.sandbox.backend import Local

SCRIPT = Path(__file__).parents[2] / "scripts/bench_writer.py"
RESULTS = {"softmax": "x.softmax(1)", "deep": "x" + ".sin()" * 41, "declined": "x.cummax(1).values", "broken": "y"}


@pytest.fixture
def suite(tmp_path):
    (folder := tmp_path / "tasks").mkdir()
    for name, result in RESULTS.items():
        (folder / f"{name}.py").write_text(programs.task(result, (8, 2048)))
    return folder


@pytest.mark.slow
def test_every_table_is_filled_and_a_second_run_judges_nothing(suite, tmp_path, monkeypatch, capsys):
    asked, start, judge = [], Local.__init__, Local.verdict

    def with_gpu(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.gpu = "Test GPU"

    def timed(self, task, answer):
        asked.append(answer)
        self.gpu, time_ms = None, 1 / (1 + list(dict.fromkeys(asked)).index(answer))
        return judge(self, task, answer).model_copy(update={"time_ms": time_ms, "speedup": 1 / time_ms})

    monkeypatch.setattr(Local, "__init__", with_gpu)
    monkeypatch.setattr(Local, "verdict", timed)
    main, output = runpy.run_path(SCRIPT)["main"], tmp_path / "output"
    main(str(suite), output, search=4, budget=3, max_autotune=4, workers=1)
    rows = [*map(json.loads, (output / "results.jsonl").read_text().splitlines())]
    found = {(row["table"], Path(row["task"]).stem): row for row in rows}
    assert [row["status"] for row in rows].count("correct") == 6 and len(found) == 10
    assert found["search", "softmax"]["speedup"] > found["first choice", "softmax"]["speedup"]
    assert [found["search", name]["verdicts"] for name in ("softmax", "deep")] == [3, 1]
    assert len((output / "trials.jsonl").read_text().splitlines()) == 4 and "| rows |" in capsys.readouterr().out
    asked.clear()
    main(str(suite), output, search=4, budget=3, max_autotune=4, workers=1)
    assert not asked


@pytest.mark.slow
def test_it_prints_its_table_when_the_time_is_up(suite, tmp_path):
    command = [sys.executable, SCRIPT, suite, tmp_path / "output", "--seconds", "0", "--device", "cpu"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "| first choice |" in ended.stdout and "0 of 4" in ended.stdout and not ended.stderr
