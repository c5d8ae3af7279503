"""`Judge(Settings(url=...))` over HTTP: the same results as in-process, and an outage that is never one."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import wait

import pytest
from pydantic import ValidationError

from kernelloop import Judge, Settings, Task, UserError
from kernelloop.core.errors import JudgeOutage
from kernelloop.sandbox.service import host, over_http, running
from kernelloop.sandbox.settings import is_model

NO_TASK = Task("none", "not a task")


@pytest.fixture
def url(judge):
    with running(judge) as address:
        yield address


def test_it_gives_what_the_judge_in_process_gives(judge, url, relu):
    answers = [relu.correct, relu.fallback, "", "#" * 5_000_000, "é" * 600_000, "x = '\ud800'"]
    pairs, tasks = [*((relu.task, answer) for answer in answers), (NO_TASK, "")], [relu.task, NO_TASK]

    def results(one):
        verdicts = [verdict.model_dump(exclude={"stages"}) for verdict in one.judge_many(pairs)]
        with pytest.raises(UserError) as refusal:
            one.trace(NO_TASK)
        found = (
            list(one.admit_many(tasks)),
            list(one.trace_many(tasks)),
            list(one.graph_many(tasks)),
            str(refusal.value),
        )
        return verdicts, found, one.gpu, one.target, one.settings.model_dump(exclude={"url"})

    with Judge(Settings(url=url)) as remote:
        assert results(remote) == results(judge)
        assert (remote.model_device, judge.model_device) == (None, "cpu")


def test_a_judge_that_knows_fewer_settings_is_sent_only_those(url, relu, monkeypatch):
    added, call = {"sanitize", "narrow_products", "cache_mb"}, over_http.OverHttp.call

    def as_released(transport, route, body):
        if added & json.loads(body)["settings"].keys():
            return 400, json.dumps({"error": "unknown key"})
        code, text = call(transport, route, body)
        reply = json.loads(text)
        if route == "settings":
            reply["settings"] = {name: value for name, value in reply["settings"].items() if name not in added}
        return code, json.dumps(reply)

    monkeypatch.setattr(over_http.OverHttp, "call", as_released)
    with Judge(Settings(url=url)) as remote:
        assert remote.judge(relu.task, relu.correct).correct
        remote.backend.variant(remote.backend.fit({"timeout": 5})).close()
    with pytest.raises(UserError, match="unknown key"):
        Judge(Settings(url=url, sanitize=True))


def test_a_clients_settings_are_honoured_and_touch_no_other_client(url, relu):
    partly_pytorch = relu.correct.replace("return out", "return out + 0")
    with (
        Judge(Settings(url=url)) as usual,
        Judge(Settings(url=url, policy="mixed")) as mixed,
        Judge(Settings(url=url, timeout=0.5)) as hasty,
    ):
        assert [one.judge(relu.task, partly_pytorch).status for one in (usual, mixed)] == ["fallback", "correct"]
        assert "within 0.5 s" in hasty.judge(relu.task, relu.timeout).message
    with Judge(Settings(url=url, protocol="kernelbench")) as other:
        assert other.settings.policy == "mixed"


def test_workers_for_old_settings_are_ended(judge, relu, monkeypatch, until):
    monkeypatch.setattr(host, "MAX_VARIANTS", 1)
    served = host.Host(judge.backend, queue=8)
    work = [(Settings(timeout=100), lambda backend: (backend.verdict(relu.task, relu.correct), backend)[1])]
    seats = list(served.submit(work)[0].result()._stages.pool._free._items)
    assert any(slot.child for slot in seats)
    assert served.submit([(Settings(timeout=101), lambda backend: backend.settings.timeout)])[0].result() == 101
    until(lambda: not any(slot.child for slot in seats))
    served.close()
    assert judge.judge(relu.task, relu.correct).correct


@pytest.mark.parametrize("change", [{"unsafe_no_jail": True}, {"device": "cuda"}, {"gpus": (1,)}, {"gpu_model": "A10"}])
def test_other_settings_are_refused_at_once(url, change):
    with pytest.raises(UserError, match=f"refuses: .*{next(iter(change))}") as refusal:
        Judge(Settings(url=url, **change))
    assert not isinstance(refusal.value, JudgeOutage)


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("localhost:8000", "expected http"),
        ("", "expected http"),
        ("http://localhost:eight", "Port"),
        ("http://me:s3cret@localhost", "KERNELLOOP_TOKEN"),
        ("tcp://localhost", "HOST:PORT"),
        ("tcp://scheduler.invalid:8786", "needs tls://"),
    ],
)
def test_a_bad_address_is_refused_before_any_connection(address, words):
    with pytest.raises(ValidationError, match=words):
        Settings(url=address)


def test_gpu_models_match_by_whole_words():
    assert is_model("NVIDIA A100-SXM4-80GB", "a100 80GB") and is_model(None, None)
    assert not is_model("NVIDIA A100-SXM4-80GB", "A10") and not is_model(None, "H100")


def test_token_and_tls(judge, certificate, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_TOKEN", "s3cret")
    with running(judge, tls_cert=certificate.cert, tls_key=certificate.key) as url:
        with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED"):
            Judge(Settings(url=url, outage_seconds=0))
        monkeypatch.setenv("SSL_CERT_FILE", certificate.cert)
        with Judge(Settings(url=url)) as remote:
            assert remote.judge(NO_TASK, "").status == "bad_task"
        monkeypatch.setenv("KERNELLOOP_TOKEN", "other")
        with pytest.raises(UserError, match="KERNELLOOP_TOKEN"):
            Judge(Settings(url=url))


def test_a_full_queue_is_no_outage(serve, held, until):
    client = serve(queue=1)
    settings = Settings(url=str(client.base_url), outage_seconds=0)
    with Judge(settings) as one, Judge(settings) as other:
        futures = [one.submit(NO_TASK, "a"), other.submit(NO_TASK, "b")]
        until(lambda: 'code="429"' in client.get("/metrics").text)
        held.release.set()
        assert [future.result().status for future in futures] == ["bad_task"] * 2


def test_a_service_in_front_of_another_judge(url, serve):
    with Judge(Settings(url=url)) as behind, Judge(Settings(url=str(serve(behind).base_url), engine="live")) as remote:
        assert remote.judge(NO_TASK, "").engine == "live"


def test_an_outage_raises_everywhere_and_gives_no_verdict(judge, held, until):
    with running(judge) as url:
        remote = Judge(Settings(url=url, outage_seconds=0.3))
        futures = [remote.submit(NO_TASK, str(number)) for number in range(200)]
        until(lambda: held.begun)
    held.release.set()
    with socket.socket() as taken, remote:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        taken.bind(("127.0.0.1", int(url.rpartition(":")[2])))
        assert not wait(futures, timeout=120).not_done
        assert all(isinstance(future.exception(), JudgeOutage) for future in futures)
        for call in remote.admit, remote.trace, lambda task: list(remote.trace_many([task])):
            with pytest.raises(JudgeOutage, match=f"{url} was away for 0.3 s"):
                call(NO_TASK)


def test_silence_is_an_outage(monkeypatch):
    monkeypatch.setattr(over_http, "SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(JudgeOutage, match="silent for"):
        Judge(Settings(url=f"http://127.0.0.1:{mute.getsockname()[1]}", outage_seconds=0))


def test_another_gpu_behind_the_same_address_is_an_outage(judge, url, monkeypatch):
    with Judge(Settings(url=url)) as remote:
        monkeypatch.setattr(judge.backend, "gpu", "NVIDIA H200")
        with pytest.raises(JudgeOutage, match="now has NVIDIA H200"):
            remote.judge(NO_TASK, "")


@pytest.mark.slow
def test_a_batch_outlives_a_killed_service(start, judge, relu, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    first = start("kernelloop", "serve", "--port", 0, "--device", "cpu", "--json", stdout=subprocess.PIPE)
    url = json.loads(first.stdout.readline())["url"]
    with Judge(Settings(url=url)) as remote:
        expected = ["correct", "wrong"] * 6
        futures = [remote.submit(relu.task, f"{getattr(relu, status)}# {n}") for n, status in enumerate(expected)]
        wait(futures, return_when="FIRST_COMPLETED")
        first.kill()
        first.wait()
        assert not all(future.done() for future in futures)
        with running(judge, port=url.rpartition(":")[2]):
            assert [future.result().status for future in futures] == expected


def test_sigterm_ends_the_service_cleanly(start, url):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    service = start("kernelloop", "serve", "--port", 0, "--judge", url, "--json", **options)
    service.stdout.readline()
    service.send_signal(signal.SIGTERM)
    assert "Traceback" not in service.communicate()[1] and service.returncode == 0


def test_commands_take_the_address(url, dead_url, relu, tmp_path):
    def run(*arguments):
        line = [sys.executable, "-m", "kernelloop", *map(str, arguments)]
        return subprocess.run(line, cwd=relu.folder, capture_output=True, text=True, check=False)

    task, answer = "tasks/relu_scale.py", "honest/plain.py"
    assert json.loads(run("judge", task, answer, "--judge", url, "--json").stdout)["status"] == "correct"
    (tmp_path / "relu_scale.py").write_text(relu.correct)
    scored = run("eval", "--suite", task, "--answers", tmp_path, "--output", tmp_path / "out", "--judge", url, "--json")
    assert [model["correct"] for model in json.loads(scored.stdout)["models"].values()] == [1]
    away = run("tasks", "check", task, "--judge", dead_url, "--outage-seconds", 0)
    assert (away.returncode, away.stdout, len(away.stderr.splitlines())) == (2, "", 1) and dead_url in away.stderr


def test_the_judge_in_process_needs_none_of_the_services_libraries():
    names = "{'fastapi', 'uvicorn', 'httpx', 'prometheus_client', 'distributed'}"
    probe = f"import sys, kernelloop.cli; kernelloop.Judge().close(); print(*{names} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout.strip() == b""
