"""The service as any HTTP client sees it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from kernelloop import Status, UserError, Verdict
from kernelloop.sandbox.service.server import ServiceOptions

EMPTY = {"task": "no task", "answer": ""}


def figures(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_one_answer_many_answers_and_their_metrics(serve, relu):
    client = serve()
    one = client.post("/judge", json={"task": relu.task.source, "answer": relu.correct})
    assert Verdict.model_validate_json(one.text).correct
    rows = [{"task": relu.task.source, "answer": answer} for answer in (relu.wrong, "", relu.correct)]
    many = client.post("/judge/batch", json={"rows": [*rows, EMPTY]}).json()["verdicts"]
    assert [verdict["status"] for verdict in many] == ["wrong", "no_code", "correct", "bad_task"]
    assert client.get("/health").json() == {"status": "healthy", "gpu": None, "queue": 0, "queue_limit": 1024}
    found = figures(client)
    assert found["kernelloop_verdicts_total", "correct"] == 2
    assert found["kernelloop_verdict_seconds_count",] == 5
    assert found["kernelloop_requests_total", "200", "/judge"] == 1
    assert "/evaluate" in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("route", "body", "code", "named"),
    [
        ("/judge", {"task": "t"}, 400, "answer: Field required"),
        ("/judge", {"task": 3, "answer": "a"}, 400, "task: "),
        ("/judge", EMPTY | {"anser": ""}, 400, "'anser'"),
        ("/judge", [], 400, "body: "),
        ("/judge", EMPTY | {"settings": {"policy": "lax"}}, 400, "settings.policy"),
        ("/judge", EMPTY | {"settings": {"timeout": float("nan")}}, 400, "settings.timeout"),
        ("/judge", EMPTY | {"settings": {"unsafe_no_jail": True}}, 409, "settings.unsafe_no_jail"),
        ("/judge", EMPTY | {"settings": {"jobs": 511}}, 409, "settings.jobs"),
        ("/judge", EMPTY | {"settings": {"device": "cuda"}}, 409, "device"),
        ("/judge", EMPTY | {"settings": {"gpu_model": "H100"}}, 409, "settings.gpu_model"),
        ("/judge", EMPTY | {"settings": {"outage_seconds": 1}}, 400, "settings.outage_seconds"),
        ("/judge/batch", {"rows": []}, 400, "rows: "),
        ("/judge/batch", {"rows": [EMPTY, {"task": ""}]}, 400, "rows.1.answer"),
        ("/evaluate", {"task_id": "a", "kernel_code": "k"}, 400, "reference_code"),
        ("/nowhere", {}, 404, "/nowhere"),
    ],
)
def test_a_malformed_request_names_its_field(serve, route, body, code, named):
    reply = serve().post(route, content=json.dumps(body), headers={"content-type": "application/json"})
    assert reply.status_code == code and named in reply.json()["error"], reply.text


def test_the_service_never_follows_an_address_in_a_request(serve, dead_url):
    reply = serve().post("/judge", json=EMPTY | {"settings": {"url": dead_url}})
    assert reply.status_code == 400 and "settings.url" in reply.json()["error"]


def test_no_body_makes_the_service_fail(serve):
    client = serve()
    words = st.sampled_from(["task", "answer", "rows", "settings", "timeout", "task_id", "kernel_code", "\ud800"])
    leaves = st.none() | st.booleans() | st.floats() | st.integers() | words
    values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8)
    odd = st.sampled_from([b"[" * 100_000, b'{"task": "\\ud800", "answer": "\\ud800"}', b"1" * 5000, b"\xff{"])

    @settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(["/judge", "/judge/batch", "/admit", "/evaluate"]), values.map(json.dumps) | odd)
    def check(route, body):
        reply = client.post(route, content=body, headers={"content-type": "application/json"})
        assert reply.status_code == 200 or (reply.status_code == 400 and reply.json()["error"])

    check()


POSTS = ["/judge", "/judge/batch", "/admit", "/trace", "/settings", "/evaluate", "/evaluate/batch"]
JSON = {"content-type": "application/json"}


def test_a_body_of_very_many_values_is_refused_unparsed_on_every_route(serve):
    client, keys = serve(), dict.fromkeys(map(str, range(20_000)), 0)
    floods = [keys, {"task": '\\"', "settings": keys}, {"rows": [{}] * 20_000}, {"settings": {"gpus": [0] * 20_000}}]
    for route in POSTS:
        for flood, encoding in zip(floods, ["utf-8", "utf-16", "utf-8", "utf-8"], strict=True):
            reply = client.post(route, content=json.dumps(flood).encode(encoding), headers=JSON)
            assert reply.status_code == 400 and "10,000 JSON values" in reply.json()["error"]
    punctuation = {"task": "\\", "answer": '",[{\\' * 50_000}
    assert client.post("/judge", json=punctuation).status_code == 200
    assert client.post("/judge/batch", json={"rows": [EMPTY] * 1024}).status_code == 200


def test_half_a_character_in_any_text_makes_no_route_fail(serve, relu):
    client, odd, source = serve(), "a\ud800", relu.task.source
    gym = {"task_id": "a", "reference_code": source, "kernel_code": ""}
    bodies = {
        "/judge": {"task": source, "answer": ""},
        "/admit": {"task": source, "name": "a"},
        "/trace": {"task": source},
        "/settings": {},
        "/evaluate": gym | {"entry_point": "Model", "reference_backend": ""},
        "/evaluate/batch": {"batch_id": "a", "tasks": [gym]},
    }
    for route, body in bodies.items():
        changes = [{key: odd} for key in (*body, odd)] + [{"settings": {key: odd}} for key in ("url", "gpu_model", odd)]
        for change in [*changes, {next(iter(body), "task"): f"{source}\nraise ValueError('\\ud800')"}]:
            reply = client.post(route, content=json.dumps(body | change), headers=JSON)
            assert reply.status_code in (200, 400) and reply.json(), (route, change)
    assert client.get("/status/%ED%A0%80").status_code == 404


def test_a_body_over_the_limit_is_refused_with_or_without_a_length(serve):
    client, body = serve(max_body_mb=0.01), json.dumps({"task": "#" * 20_000, "answer": ""}).encode()
    for content in body, iter([body[:9000], body[9000:]]):
        reply = client.post("/judge", content=content, headers={"content-type": "application/json"})
        assert reply.status_code == 413 and "10,000 bytes" in reply.json()["error"]
    assert client.post("/judge", json=EMPTY).status_code == 200


def test_a_full_queue_answers_429_and_loses_nothing(serve, held, until):
    client = serve(queue=3)
    assert client.post("/judge/batch", json={"rows": [EMPTY] * 4}).status_code == 413
    with ThreadPoolExecutor() as threads:
        first = threads.submit(client.post, "/judge/batch", json={"rows": [EMPTY] * 2})
        until(lambda: client.get("/health").json()["queue"] == 2)
        refused = client.post("/judge/batch", json={"rows": [EMPTY] * 2})
        waiting = figures(client)["kernelloop_queue",]
        held.release.set()
        assert (refused.status_code, refused.headers["retry-after"], waiting) == (429, "1", 2)
        assert len(first.result().json()["verdicts"]) == 2
    assert len(client.post("/judge/batch", json={"rows": [EMPTY] * 3}).json()["verdicts"]) == 3


@pytest.mark.parametrize("header", ["", "x-kernelloop-heartbeat: 1\r\n"])
def test_what_nobody_waits_for_leaves_the_queue(serve, judge, held, until, header):
    client, at_work = serve(), judge.backend.threads
    body = json.dumps({"rows": [EMPTY] * (at_work + 5)})
    head = f"POST /judge/batch HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n{header}"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: len(held.begun) == at_work)
    until(lambda: client.get("/health").json()["queue"] == at_work)
    held.release.set()
    until(lambda: client.get("/health").json()["queue"] == 0)
    assert len(held.begun) == at_work


def test_a_judge_that_keeps_failing_is_unhealthy(serve, judge, monkeypatch):
    client = serve()
    with monkeypatch.context() as patch:
        failure = Verdict(status=Status.JUDGE_ERROR, message="a worker could not start", engine="interpret")
        patch.setattr(judge.backend, "verdict", lambda *_: failure)
        request = {"task_id": "a", "reference_code": "r", "kernel_code": "k"}
        assert [client.post("/evaluate", json=request).status_code for _ in range(3)] == [503] * 3
    health = client.get("/health")
    assert (health.status_code, health.json()["error"]) == (503, failure.message)
    client.post("/judge", json=EMPTY)
    assert client.get("/health").status_code == 200


def test_web_pages_are_refused(serve):
    client = serve()
    assert client.post("/judge", json=EMPTY, headers={"origin": "null"}).status_code == 403
    assert client.get("/metrics", headers={"host": "rebound.invalid"}).status_code == 403
    assert client.post("/judge", content=json.dumps(EMPTY), headers={"content-type": "text/plain"}).status_code == 415
    assert client.get("/health", headers={"host": "localhost:1"}).status_code == 200


def test_a_token_is_enforced_on_every_route_even_on_loopback(serve, monkeypatch):
    monkeypatch.setenv("KERNELLOOP_TOKEN", "s3cret")
    client = serve()
    for wrong in "", "Bearer", "Bearer s3cre", "s3cret", "Basic !", "Bearer é".encode():
        for method, route in ("POST", "/judge"), ("POST", "/evaluate"), ("GET", "/health"), ("GET", "/metrics"):
            assert client.request(method, route, json=EMPTY, headers={"authorization": wrong}).status_code == 401
    assert client.post("/judge", json=EMPTY, headers={"authorization": "Bearer s3cret"}).status_code == 200
    as_kernelgym_sends_it = f"http://any:s3cret@127.0.0.1:{client.base_url.port}/health"
    assert httpx.get(as_kernelgym_sends_it, trust_env=False).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.invalid"])
def test_any_address_but_loopback_needs_a_token(host, monkeypatch):
    """Only the check runs: nothing is bound."""
    monkeypatch.setenv("KERNELLOOP_TOKEN", " ")
    with pytest.raises(UserError, match="KERNELLOOP_TOKEN"):
        ServiceOptions(host=host).check()
    monkeypatch.setenv("KERNELLOOP_TOKEN", "s3cret")
    ServiceOptions(host=host).check()


def test_a_port_in_use_is_one_clear_error(serve):
    with pytest.raises(UserError, match=r"cannot listen on .* already in use"):
        serve(port=serve().base_url.port)


def test_the_first_releases_client_is_told_only_the_settings_that_it_knows(serve):
    client = serve()
    plain, whole = (client.post(route, json={}).json()["settings"] for route in ("/settings", "/settings?every_key=1"))
    assert whole.keys() - plain.keys() == {"sanitize", "narrow_products", "cache_mb"}
    assert len(plain) == 17
