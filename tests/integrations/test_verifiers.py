"""The real `verifiers`, with a scripted model on loopback. `make test-verifiers` has an environment for it."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from kernelloop import Verdict
from kernelloop.policy import format_reply

pytest.importorskip("verifiers")
pytestmark = pytest.mark.slow
PAGE = Path(__file__).parents[2] / "docs/integrations.md"


@pytest.fixture
def model(relu):
    """It is wrong at first, and right once it has been told why."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            told = "where the reference has" in request["messages"][-1]["content"]
            message = {"role": "assistant", "content": format_reply("So.", relu.right if told else relu.wrong)}
            choice = {"index": 0, "message": message, "finish_reason": request["model"]}
            usage = {"prompt_tokens": 10, "completion_tokens": 7, "total_tokens": 17}
            body = {"id": "a", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body | {"usage": usage}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", requests
        yield server
        server.shutdown()


def test_the_command_in_the_docs(model, url, relu, tmp_path):
    (tmp_path / "tasks").mkdir()
    shutil.copy(relu.path, tmp_path / "tasks")
    (command,) = re.findall(r"```sh\n(vf-eval .*?)\n```", PAGE.read_text(), re.DOTALL)
    command += f""" --env.taskset.task.url {url} --env.taskset.task.settings '{{"timeout": 120}}'"""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "HOME": str(tmp_path), "MODEL": "stop", "MODEL_URL": model.url, "OPENAI_API_KEY": "none"}

    done = subprocess.run(["sh", "-c", command], cwd=tmp_path, env=os.environ | variables, capture_output=True)

    assert done.returncode == 0, done.stderr.decode()
    (episode,) = map(json.loads, next(tmp_path.glob("outputs/*/traces.jsonl")).read_text().splitlines())
    (trace,) = episode["traces"]
    assert [verdict["status"] for verdict in trace["info"]["verdicts"]] == ["wrong", "correct"]
    assert (trace["rewards"]["kernel"]["score"], trace["metrics"]["correct"]) == (1, 1)
    assert trace["agent"]["runtime"]["type"] == "subprocess"


@pytest.fixture
def play(model, url, relu, tmp_path, monkeypatch):
    """One episode. The model's name is its reason for ending each reply."""
    import verifiers.v1 as vf

    from kernelloop.integrations.verifiers import KernelEnv, KernelEnvConfig

    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    client = vf.EvalClientConfig(base_url=model.url, api_key_var="OPENAI_API_KEY")

    async def episode(finish="stop", turns=1, **judging):
        taskset = {"id": "kernelloop-verifiers", "suite": str(relu.path), "task": {"url": url} | judging}
        config = KernelEnvConfig(taskset=taskset, turns=turns)
        env = KernelEnv(KernelEnvConfig.model_validate_json(config.model_dump_json()))  # As its server gets it.
        async with env.serving():
            context = vf.ModelContext(client=client, model=finish, sampling=vf.SamplingConfig())
            return await env.run_episode(next(iter(env.taskset)), context)

    return lambda **options: asyncio.run(episode(**options))


def test_a_reward_sees_tokens_and_turns_and_an_untimed_right_answer_ends_the_episode(play, model, tmp_path):
    (tmp_path / "mine.py").write_text("def pay(a): return a.tokens + 100 * a.turn")
    (trace,) = play(turns=5, reward=f"{tmp_path}/mine.py:pay").traces
    assert (trace.ok, trace.reward, len(model.requests)) == (True, 107, 2)


def test_a_cut_off_reply_earns_nothing(play):
    (trace,) = play(finish="length").traces
    assert (trace.ok, trace.reward) == (True, 0) and "cut off" in trace.info["verdicts"][0]["message"]


def test_a_failure_of_the_judge_is_an_error_and_no_reward(play, judge, monkeypatch):
    monkeypatch.setattr(judge.backend, "verdict", lambda *_: Verdict(status="judge_error", engine="interpret"))
    episode = play()
    assert not episode.ok and episode.traces[0].rewards == {"kernel": None}
    assert "failed 3 times" in episode.traces[0].errors[-1].message
