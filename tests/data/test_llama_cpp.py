"""A real teacher. It needs `llama-server` on the PATH, and in KERNELLOOP_TEST_GGUF the file that to_gguf.py writes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest

from kernelloop import UserError
from kernelloop.policy import RemoteModel, Sampling, Server

GGUF, KEY = os.environ.get("KERNELLOOP_TEST_GGUF"), "sk-llama-0123456789"
pytestmark = pytest.mark.skipif(not (GGUF and shutil.which("llama-server")), reason=__doc__)


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --no-webui -c 4096 -np 2 -t 1 --api-key {KEY}".split()
    with subprocess.Popen(["llama-server", "-m", GGUF, *options], stderr=subprocess.DEVNULL) as process:
        try:
            client = httpx.Client(transport=httpx.HTTPTransport(retries=8))
            while client.get(f"http://127.0.0.1:{port}/health").status_code != 200:
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def ask(url, text, tokens):
    model = RemoteModel(Server(url=url, model="smol"))
    (batch,) = model.generate({"only": [{"role": "user", "content": text}]}, Sampling(max_new_tokens=tokens))
    return batch["only"]


def test_whole_cut_off_and_refused_replies(url, monkeypatch):
    whole = ask(url, "What is the capital of France?", 100)
    assert (whole.finish, "Paris" in whole.text) == ("stop", True)
    cut = ask(url, "Tell a long story.", 5)
    assert (cut.finish, cut.tokens) == ("length", 5)
    assert ask(url, "word " * 3000, 5).finish == "prompt_too_long"
    monkeypatch.setenv("OPENAI_API_KEY", "sk-another-key")
    with pytest.raises(UserError, match=r"401.*check OPENAI_API_KEY"):
        ask(url, "Hello", 5)


def test_a_killed_curation_keeps_each_reply_once_and_sends_failures_back(url, tmp_path, rows):
    settings = "tasks=2 test_tasks=1 surface=plain families=[pointwise] exclude=[] "
    settings += "teacher.samples=2 teacher.turns=2 teacher.max_new_tokens=24 teacher.concurrency=2"
    line = [sys.executable, "-m", "kernelloop", "curate", "--output", tmp_path, "--device", "cpu", "--teacher", "smol"]
    line += ["--teacher-url", url, *(f"--set={each}" for each in settings.split())]
    samples = tmp_path / "samples.jsonl"
    with subprocess.Popen(line) as first:
        while first.poll() is None and not (samples.exists() and samples.read_text().endswith("\n")):
            time.sleep(0.02)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    before = samples.read_text()

    second = subprocess.run(line, capture_output=True, text=True)

    assert "no pair is left to train on" in second.stderr  # 24 tokens hold no kernel.
    assert samples.read_text().startswith(before)
    found = rows(samples)
    assert len({(row["task_id"], row["sample"], row["turn"]) for row in found}) == len(found) == 8
    assert all(row["origin"] == "model-written" and len(row["history"]) == 2 * row["turn"] for row in found)
    assert len(rows(tmp_path / "judged.jsonl")) == 8
    assert all(KEY.encode() not in path.read_bytes() for path in tmp_path.iterdir()) and KEY not in second.stderr
