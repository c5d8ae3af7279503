"""KernelGYM's API, called as Dr. Kernel's reward client calls it: submit, poll the status, fetch the result."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelloop import Settings, Status, Verdict
from kernelloop.sandbox.service import kernelgym
from kernelloop.sandbox.service.kernelgym import GymRequest


def request(task, answer, **changes):
    fields = {"task_id": "batch_000001/ab", "reference_code": task, "kernel_code": answer, "backend": "triton"}
    tuning = {"num_correct_trials": 5, "num_perf_trials": 100, "timeout": 600, "priority": "normal", "is_valid": None}
    return fields | tuning | {"entry_point": "Model", "detect_decoy_kernel": True, "reference_backend": None} | changes


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("correct", ("completed", True, True, False, None)),
        ("wrong", ("completed", True, False, False, "CORRECTNESS_ERROR")),
        ("fallback", ("completed", True, False, True, "CORRECTNESS_ERROR")),
        ("compile_error", ("failed", False, False, False, "COMPILATION_ERROR")),
    ],
)
def test_submit_poll_and_fetch(serve, relu, answer, expected):
    client, body = serve(), request(relu.task.source, getattr(relu, answer))
    assert client.get(f"/status/{body['task_id']}").status_code == 404
    submitted = client.post("/evaluate", json=body).json()
    status, result = (client.get(f"/{route}/{body['task_id']}").json() for route in ("status", "results"))
    assert result == submitted
    assert tuple(result[key] for key in ("status", "compiled", "correctness", "decoy_kernel", "error_code")) == expected
    assert (status["status"], bool(status["error_message"])) == (expected[0], answer != "correct")
    assert (result["speedup"], result["kernel_runtime"]) == (0, -1)
    assert "num_perf_trials" in result["metadata"]["ignored"]


def test_a_request_that_met_the_judges_failure_is_judged_when_it_is_polled(serve, judge, relu, monkeypatch):
    client, body = serve(), request(relu.task.source, relu.correct, task_id="a")
    assert client.post("/evaluate", json=body | {"kernel_code": ""}).json()["status"] == "failed"
    with monkeypatch.context() as patch:
        patch.setattr(judge.backend, "verdict", lambda *_: Verdict(status=Status.JUDGE_ERROR, engine="interpret"))
        assert [client.post("/evaluate", json=body).status_code for _ in range(3)] == [503] * 3
        assert [client.get("/status/a").json()["status"] for _ in range(2)] == ["pending"] * 2
    assert client.get("/status/a").json()["status"] == "completed"
    result = client.get("/results/a").json()
    assert result["correctness"] and "num_perf_trials" in result["metadata"]["ignored"]


def test_a_request_that_found_the_queue_full_is_judged_when_it_is_polled(serve, held, until):
    client = serve(queue=1)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(client.post, "/evaluate", json=request("no task", "", task_id="first"))
        until(lambda: held.begun)
        assert client.post("/evaluate", json=request("no task", "", task_id="second")).status_code == 429
        waiting = client.get("/status/second").json()
        held.release.set()
        assert (waiting["status"], first.result().status_code) == ("pending", 200)
    assert client.get("/status/second").json()["metadata"]["verdict"]["status"] == "bad_task"


def test_postponed_requests_are_bounded(monkeypatch):
    monkeypatch.setattr(kernelgym, "POSTPONED_CHARACTERS", 25)
    ledger = kernelgym.GymLedger()
    for name in "aabcb":
        ledger.postpone(GymRequest(**request("12345", "67890", task_id=name)))
    assert list(ledger.postponed) == ["c", "b"]


def test_a_constructors_arguments_may_be_keywords(serve, relu):
    def with_scale(source, name):
        constructor = "def __init__(self, unused=0, *, scale):\n        super().__init__()\n        assert scale == 3"
        return f"{source}\nclass {name}({name}):\n    {constructor}\n"

    task = with_scale(relu.task.source, "Model") + "def get_init_inputs():\n    return [[], {'scale': 3}]\n"
    result = serve().post("/evaluate", json=request(task, with_scale(relu.correct, "ModelNew"))).json()
    assert result["correctness"], result["error_message"]


def test_a_batch_with_other_entry_points_and_settings(serve, relu):
    task, answer = relu.task.source.replace("Model", "Gate"), relu.correct.replace("ModelNew", "GateNew")
    tasks = [
        request(task, answer, task_id="renamed", entry_point="Gate"),
        request(task, "class Other: ...", task_id="absent", entry_point="Gate"),
        request("no task", answer, task_id="cuda", backend="cuda", reference_backend="torch_compile", timeout=100),
    ]
    reply = serve().post("/evaluate/batch", json={"batch_id": "b", "tasks": tasks}).json()
    assert [reply[key] for key in ("total_tasks", "completed_tasks", "failed_tasks")] == [3, 1, 2]
    found = [result["metadata"] for result in reply["results"]]
    assert [one["verdict"]["status"] for one in found] == ["correct", "no_code", "bad_task"]
    used = [tuple(one["settings"][key] for key in ("engine", "baseline", "timeout")) for one in found]
    assert used == [("interpret", "eager", 60)] * 2 + [("live", "compile", 100)]


@pytest.mark.parametrize(
    "change",
    [
        {"workflow": "kernel_simple"},
        {"run_correctness": False},
        {"backend": "hip"},
        {"entry_point": "Model; import os"},
        {"reference_backend": "tvm"},
        {"task_id": "x" * 101},
    ],
)
def test_what_cannot_be_honoured_is_refused(serve, change):
    reply = serve().post("/evaluate", json=request("task", "answer", **change))
    assert reply.status_code == 400 and reply.json()["error"].startswith(*change)


def test_times_are_milliseconds_and_coverage_is_the_kernels_share():
    verdict = Verdict(status=Status.CORRECT, engine="replay", time_ms=2, baseline_ms=3, speedup=1.5, kernel_share=0.25)
    result = GymRequest(**request("task", "answer")).result(verdict, Settings(), 0)
    assert [result[key] for key in ("kernel_runtime", "reference_runtime", "speedup")] == [2, 3, 1.5]
    keys = "custom_kernel_cuda_time_in_profiling_us", "total_kernel_run_time_in_profiling_us"
    assert [result["metadata"][key] for key in keys] == [500, 2000]


def test_the_total_of_kernels_counts_pytorchs_too(serve, relu):
    replies = [serve().post("/evaluate", json=request(relu.task.source, relu.correct)).json()]
    verdict = Verdict(status=Status.CORRECT, engine="replay", launches=1, library_calls=2)
    replies.append(GymRequest(**request("task", "answer")).result(verdict, Settings(), 0))
    counts = [[reply["metadata"][key] for key in ("num_custom_kernels", "num_total_kernels")] for reply in replies]
    assert counts == [[1, 1], [1, 3]]
