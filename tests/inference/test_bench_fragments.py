"""`scripts/bench_fragments.py` from end to end, with the shipped model and a real judge on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import programs
import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/bench_fragments.py"


@pytest.mark.slow
def test_each_task_gets_its_own_answer_and_a_second_run_asks_nothing(tmp_path):
    (suite := tmp_path / "tasks").mkdir()
    for name, result in {"sigmoid": "x.sigmoid()", "tanh": "x.tanh()", "broken": "y"}.items():
        (suite / f"{name}.py").write_text(programs.task(result, (8, 256)))
    line = [sys.executable, SCRIPT, suite, tmp_path / "out", "--device", "cpu", "--samples", "2"]
    first, second = (subprocess.run(line, capture_output=True, text=True, check=True).stdout for _ in range(2))
    assert json.loads(second) == {"tasks": 3, "solved": 2, "in_fragments": 0, "unjudged": 0}
    assert first.endswith(second) and len(first.splitlines()) == 4
    assert sorted(path.stem for path in (tmp_path / "out/answers").iterdir()) == ["sigmoid", "tanh"]
