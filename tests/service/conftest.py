import contextlib
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from kernelloop import Task
from kernelloop.sandbox.service import running

VERDICTS = Path(__file__).parents[1] / "verdicts"


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("KERNELLOOP_TOKEN", raising=False)


@pytest.fixture(scope="session")
def relu():
    """A task, and answers to it by the status that they earn."""
    files = {
        "correct": "honest/plain",
        "wrong": "wrong/skips_relu",
        "fallback": "wrong/no_kernel",
        "compile_error": "broken/block_not_a_power_of_two",
        "timeout": "broken/never_returns",
    }
    answers = {status: (VERDICTS / f"{name}.py").read_text() for status, name in files.items()}
    return SimpleNamespace(task=Task.load(VERDICTS / "tasks/relu_scale.py"), folder=VERDICTS, **answers)


@pytest.fixture
def serve(judge):
    """Starts a service, and gives a plain HTTP client of it."""
    with contextlib.ExitStack() as stack:

        def start(served=judge, **options):
            url = stack.enter_context(running(served, **options))
            return stack.enter_context(httpx.Client(base_url=url, timeout=300, trust_env=False))

        yield start


@pytest.fixture
def held(judge, monkeypatch):
    """The judge, whose verdicts wait until `release` is set. `begun` lists the answers that have reached it."""
    gate, verdict = SimpleNamespace(release=threading.Event(), begun=[]), judge.backend.verdict

    def waiting(task, answer):
        gate.begun.append(answer)
        gate.release.wait()
        return verdict(task, answer)

    monkeypatch.setattr(judge.backend, "verdict", waiting)
    yield gate
    gate.release.set()


@pytest.fixture(scope="session")
def until():
    def wait(condition):
        deadline = time.monotonic() + 240
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return found

    return wait


@pytest.fixture
def dead_url():
    """A port that is this test's own, and where nothing listens."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{taken.getsockname()[1]}"


@pytest.fixture
def start():
    """Starts `python -m ...`, and ends it after the test."""
    started = []

    def run(*arguments, **options):
        started.append(subprocess.Popen([sys.executable, "-m", *map(str, arguments)], text=True, **options))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    files = SimpleNamespace(cert=str(folder / "cert.pem"), key=str(folder / "key.pem"))
    line = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=judge -addext subjectAltName=IP:127.0.0.1"
    try:
        subprocess.run([*line.split(), "-out", files.cert, "-keyout", files.key], check=True, capture_output=True)
    except FileNotFoundError:
        pytest.skip("needs openssl")
    return files
