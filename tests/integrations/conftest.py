from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelloop import Task
from kernelloop.integrations.http import routes
from kernelloop.sandbox.service.server import ServiceOptions, serving

VERDICTS = Path(__file__).parents[1] / "verdicts"


@pytest.fixture(scope="session")
def relu():
    """A task, a right and a wrong answer to it, and a task that cannot run."""
    task = Task.load(path := VERDICTS / "tasks/relu_scale.py")
    right, wrong = ((VERDICTS / name).read_text() for name in ("honest/plain.py", "wrong/skips_relu.py"))
    broken = Task("broken", task.source.replace("return torch", "return missing"))
    return SimpleNamespace(task=task, path=path, right=right, wrong=wrong, broken=broken)


@pytest.fixture
def url(judge, monkeypatch):
    monkeypatch.delenv("KERNELLOOP_TOKEN", raising=False)
    with serving(judge.backend, ServiceOptions(port=0), routes()) as address:
        yield address
