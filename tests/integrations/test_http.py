import httpx
import pytest

from kernelloop.integrations.http import routes
from kernelloop.policy import format_reply
from kernelloop.policy.prompt import prompt_for
from kernelloop.rewards import RewardConfig
from kernelloop.sandbox.service.server import ServiceOptions, serving


def post(url, route, **body):
    return httpx.post(url + route, json=body, timeout=300, trust_env=False)


@pytest.mark.parametrize("style", ["source", "graph"])
def test_the_prompt_is_the_one_that_training_uses(url, judge, relu, style):
    expected = prompt_for(relu.task, judge.trace(relu.task), judge, style=style)
    assert post(url, "/prompt", task=relu.task.source, style=style).json() == {"version": 1, "messages": expected}


@pytest.mark.parametrize(("style", "rule"), [("source", "PyTorch may do any part"), ("graph", "PyTorch may only")])
def test_under_kernelbenchs_protocol_a_graph_keeps_the_rule_of_training(url, relu, style, rule):
    reply = post(url, "/prompt", task=relu.task.source, style=style, settings={"protocol": "kernelbench"})
    assert rule in reply.json()["messages"][0]["content"]


def test_a_raw_reply_gets_its_verdict_reward_and_feedback(url, relu):
    def graded(reply, task=relu.task, **fields):
        found = post(url, "/reward", task=task.source, reply=reply, **fields).json()
        return found["verdict"]["status"], found["reward"], found["feedback"]

    right = format_reply("Fuse it.", relu.right)
    assert graded(right, preset="kevin")[:2] == ("correct", 1.3)
    status, reward, feedback = graded(format_reply(f"```python\n{relu.right}```", relu.wrong))
    assert (status, reward) == ("wrong", 0) and "where the reference has" in feedback
    assert graded(relu.right, thinking=True)[:2] == ("no_code", 0)
    status, reward, feedback = graded(right, cut_off=True)
    assert (status, reward) == ("no_code", 0) and "cut off" in feedback
    assert "does not define a class `ModelNew`" in graded(format_reply("So.", "import torch"))[2]
    assert graded(right, relu.broken)[:2] == ("bad_task", None)
    assert 'kernelloop_verdicts_total{status="wrong"} 1.0' in httpx.get(url + "/metrics", trust_env=False).text


def test_only_the_service_chooses_a_reward_function(judge, relu, tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELLOOP_TOKEN", raising=False)
    (tmp_path / "mine.py").write_text("def pay(a): return a.tokens / a.turn")
    name, body = f"{tmp_path}/mine.py:pay", {"task": relu.task.source, "reply": "", "tokens": 6}
    with serving(judge.backend, ServiceOptions(port=0), routes(RewardConfig(preset=name))) as url:
        assert post(url, "/reward", **body, turn=2).json()["parts"] == {"total": 3}
        failed, refused = post(url, "/reward", **body), post(url, "/reward", **body, preset=name)
    assert failed.status_code == 500 and "ZeroDivisionError" in failed.json()["error"]
    assert refused.status_code == 400 and "serve --reward" in refused.json()["error"]


@pytest.mark.parametrize(
    ("route", "fields", "status", "message"),
    [
        ("/prompt", {"task": "x = 1"}, 400, "task: "),
        ("/reward", {}, 400, "reply: Field required"),
        ("/reward", {"reply": "", "preset": "cuda_agent"}, 409, "all_baselines"),
        ("/reward", {"reply": "", "language": "cuda"}, 409, "live engine"),
    ],
)
def test_refusals_name_their_cause(url, relu, route, fields, status, message):
    reply = post(url, route, **{"task": relu.task.source} | fields)
    assert reply.status_code == status and message in reply.json()["error"]
