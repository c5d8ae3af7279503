import threading

import pytest

from kernelloop import UserError
from kernelloop.core.config import validate
from kernelloop.policy import RemoteModel, Sampling, Server, extract
from kernelloop.policy.complaints import retry_after
from kernelloop.policy.remote import Unanswered

KEY = "sk-test-0123456789"
CODE = "```python\nclass ModelNew: ...\n```"


def ask(server, count=1, into=None, budget=float("inf"), limit=100, **options):
    replies = {} if into is None else into
    prompts = {str(number): [{"role": "user", "content": str(number)}] for number in range(count)}
    model = RemoteModel(Server(url=server.url, model="m", **options), budget)
    for batch in model.generate(prompts, Sampling(samples=2, max_new_tokens=limit)):
        replies |= batch
    return replies


def number(request):
    return int(request["messages"][0]["content"])


def test_requests_are_bounded_and_each_asks_for_one_sample(server):
    together, lock, now, most = threading.Barrier(3), threading.Lock(), [0], []

    def script(request):
        with lock:
            now[0] += 1
            most.append(now[0])
        together.wait(30)
        with lock:
            now[0] -= 1
        return f"to {number(request)}"

    server.script = script
    assert {key: reply.text for key, reply in ask(server, 9, concurrency=3).items()} == {
        str(n): f"to {n}" for n in range(9)
    }
    assert max(most) == 3
    assert not any("n" in request for request in server.requests)
    assert len({request["seed"] for request in server.requests}) == 9


@pytest.mark.parametrize("fault", [(429, {}), (503, "busy"), None, (200, "<html>"), (200, {"choices": []})])
def test_a_passing_fault_is_retried(server, fault):
    server.script = lambda _: fault if len(server.requests) == 1 else "fine"
    assert ask(server)["0"].text == "fine"


@pytest.mark.parametrize(
    ("content", "fields", "expected"),
    [
        (CODE, {"reasoning_content": "why"}, ("why", True)),
        (CODE, {"reasoning": "why"}, ("why", True)),
        (f"<think>why</think>{CODE}", {}, ("why", True)),
        (f"why</think>{CODE}", {}, ("why", True)),
        (None, {"reasoning_content": CODE, "finish": "length"}, (CODE, False)),
        (CODE, {"finish": "length"}, (CODE, False)),
        (f"why</think>{CODE[:-5]}", {"finish": "length"}, ("why", False)),
    ],
)
def test_reasoning_and_cut_off_replies(server, content, fields, expected):
    server.script = lambda _: server.reply(content, **fields)
    reply = ask(server)["0"]
    found = extract(reply.text, thinking=reply.thinking)
    assert (found.reasoning, bool(found.code), reply.finish) == (*expected, fields.get("finish", "stop"))


def test_fields_that_a_server_refuses_are_left_out(server, capsys):
    def script(request):
        for name in ("top_k", "min_p", "temperature"):
            if name in request:
                return 400, {"error": {"message": f"Unknown parameter: '{name}'."}}
        return (400, "Use 'max_completion_tokens' instead.") if "max_tokens" in request else "fine"

    server.script = script
    assert len(ask(server, 2, concurrency=1, extra={"seed": None, "effort": "low"})) == 2
    sent = set(server.requests[-1]) - {"stream", "stream_options"}
    assert sent == {"key", "model", "messages", "top_p", "max_completion_tokens", "effort"}
    assert len(server.requests) == 6
    assert "refuses 'temperature'" in capsys.readouterr().err


def test_a_short_context_shortens_the_reply_or_refuses_the_prompt(server):
    error = 400, "'max_tokens' or 'max_completion_tokens' is too large. This model's maximum context length is 9"
    server.script = lambda request: error if "max_tokens" in request or number(request) else "fine"
    assert {key: reply.finish for key, reply in ask(server, 2).items()} == {"0": "stop", "1": "prompt_too_long"}


def limit_of(request):
    return request.get("max_tokens")


@pytest.mark.parametrize(
    ("message", "then"),
    [
        ("max_tokens=16384 cannot be greater than max_model_len=max_total_tokens=8192. Request fewer.", None),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("max_tokens is too large: 16384. This model supports at most 4,096 completion tokens.", 4096),
        ("max_tokens: 16384 > 8000, which is the maximum allowed for model-3-20240229", 8000),
        ("max_tokens is out of range", None),
    ],
)
def test_a_limit_over_the_servers_own_is_lowered_to_that(server, message, then):
    error = 400, {"error": {"message": message, "code": 10400}}
    server.script = lambda request: error if limit_of(request) == 16384 else "fine"
    assert [reply.text for reply in ask(server, 2, limit=16384, concurrency=1).values()] == ["fine"] * 2
    assert [*map(limit_of, server.requests)] == ([16384, then, then] if then else [16384, None] * 2)


def piece(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def test_a_stream_is_put_together(server):
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 9}}
    events = [piece(role="assistant"), piece(reasoning_content="w"), piece(reasoning_content="hy", role=None)]
    server.script = lambda _: (200, [*events, piece(content="a\u2028"), piece("length", content="b"), usage])
    reply = ask(server)["0"]
    assert (reply.text, reply.finish, reply.cost) == ("<think>\nwhy\n</think>\n\na\u2028b", "length", 16)
    assert server.requests[0]["stream"] and server.requests[0]["stream_options"] == {"include_usage": True}


@pytest.mark.parametrize("end", [[], [None], [{"error": {"message": "overloaded"}}], [piece("abort")]])
def test_a_stream_that_breaks_off_is_no_reply_and_is_paid_for(server, end):
    server.script = lambda _: (200, [piece(content="x" * 4000), *end])
    with pytest.raises(Unanswered, match="1 of 1 requests failed"):
        ask(server, budget=1000)
    assert len(server.requests) == 1


def test_a_broken_stream_is_asked_for_again_and_an_error_within_one_is_understood(server):
    error = {"error": {"message": "This model's maximum context length is 9", "code": 400}}
    replies = iter([(200, [piece(content="half"), None]), (200, [error]), "fine"])
    server.script = lambda _: next(replies)
    assert ask(server)["0"].text == "fine"
    assert [*map(limit_of, server.requests)] == [100, 100, None]


@pytest.mark.parametrize("options", [{}, {"extra": {"stream": False}}])
def test_a_server_that_cannot_stream(server, options):
    server.script = lambda request: (400, "'stream' is not supported") if request["stream"] else "fine"
    assert ask(server, **options)["0"].text == "fine"
    assert "stream_options" not in server.requests[-1] and len(server.requests) == (1 if options else 2)


def test_a_request_that_times_out_is_sent_once_and_paid_for(server):
    done = threading.Event()
    server.script = lambda _: done.wait(30) and None
    with pytest.raises(Unanswered, match="2 of 9 requests failed"):
        ask(server, 9, budget=200, timeout=0.3, concurrency=1)
    done.set()
    assert sorted(map(number, server.requests)) == [0, 1]


def test_a_rate_limit_is_waited_out_for_minutes_but_an_empty_account_is_not(server, monkeypatch):
    pauses = []

    class Impatient(threading.Event):
        def wait(self, timeout=None):
            return super().wait() if timeout is None else pauses.append(timeout)

    monkeypatch.setattr("kernelloop.policy.remote.threading.Event", Impatient)
    server.retry_after, server.script = None, lambda _: (429, "slow down") if sum(pauses) < 300 else "fine"
    assert ask(server)["0"].text == "fine"

    server.script, before = lambda _: (429, {"error": {"code": "insufficient_quota"}}), len(server.requests)
    with pytest.raises(UserError, match="insufficient_quota"):
        ask(server)
    assert len(server.requests) == before + 1


def test_retry_after_is_seconds_or_a_date():
    values = "7", "Wed, 21 Oct 2015 07:28:00 GMT", "soon", "-1", "nan"
    assert [retry_after({"retry-after": value}) for value in values] == [7, 0, None, None, None]


def test_the_budget_is_passed_by_at_most_one_request(server):
    server.script = lambda _: server.reply("fine", tokens=90)
    assert len(ask(server, 50, budget=450, concurrency=20)) == len(server.requests) == 5


def test_one_bad_request_does_not_stop_the_rest(server):
    server.script, replies = lambda request: (500, "no") if number(request) == 1 else "fine", {}
    with pytest.raises(Unanswered, match="1 of 4 requests failed"):
        ask(server, 4, replies, retries=1, concurrency=1)
    assert set(replies) == {"0", "2", "3"}

    server.script = lambda _: (500, "no")
    with pytest.raises(UserError, match="answered 500") as caught:
        ask(server, 100, retries=0, concurrency=1)
    assert not isinstance(caught.value, Unanswered)
    assert len(server.requests) == 5 + 8


def test_a_refusal_ends_the_run_without_the_key_and_keeps_replies_under_way(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\n")
    refused, replies = threading.Event(), {}

    def script(request):
        if number(request):
            refused.set()
            return 401, {"error": f"bad key {KEY}"}
        refused.wait(30)
        return f"you sent {KEY}"

    server.script = script
    with pytest.raises(UserError, match=r"401.*bad key \[key\].*check OPENAI_API_KEY"):
        ask(server, 20, replies, concurrency=2)
    assert replies["0"].text == "you sent [key]"
    assert server.requests[0]["key"] == f"Bearer {KEY}"
    assert len(server.requests) <= 3


def test_a_silent_or_absent_server(server):
    done = threading.Event()
    server.script = lambda _: done.wait(30) and None
    with pytest.raises(Unanswered, match=r"no reply within 0\.5 s"):
        ask(server, retries=0, timeout=0.5)
    done.set()
    with pytest.raises(UserError, match="cannot reach"):
        ask(server, retries=0)


@pytest.mark.parametrize(
    "values",
    [
        {"api_key": KEY},
        {"api_key_env": KEY},
        {"extra": {"api-key": KEY}},
        {"url": f"http://me:{KEY}@localhost/v1"},
        {"url": f"http://localhost/v1?key={KEY}"},
        {"url": f"http://localhost:{KEY}"},
        {"url": KEY},
    ],
)
def test_settings_refuse_a_key_without_repeating_it(values):
    with pytest.raises(UserError) as caught:
        validate(Server, {"url": "http://localhost", "model": "m"} | values, "settings")
    assert KEY not in str(caught.value)
