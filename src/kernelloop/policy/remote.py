"""A model behind an OpenAI-compatible server: vLLM, SGLang, llama.cpp or a hosted one."""

import hashlib
import json
import os
import queue
import random
import re
import threading
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

from kernelloop.core.errors import UserError
from kernelloop.core.progress import printable, say
from kernelloop.policy import complaints
from kernelloop.policy.chat import ChatReply, prompt_tokens
from kernelloop.policy.generation import Completion, Sampling
from kernelloop.policy.prompt import Messages
from kernelloop.policy.server import KEY_VARIABLE, Server

MIN_SECRET = 8
"""A shorter key is a placeholder such as `EMPTY`, which a reply may well hold."""
FAILURES_IN_A_ROW = 8
LONGEST_PAUSE = 300.0
UNTRUNCATED = {"top_k": -1, "min_p": 0.0, "top_p": 1.0}
"""Servers cut the distribution's tail unless told not to."""
STREAMED = {"stream_options": {"include_usage": True}, "stream": True}
"""Gateways hang up on a long reply that sends nothing until it is finished."""
OPTIONAL = (*UNTRUNCATED, "seed", "temperature", *STREAMED)
GATEWAY_TIMEOUTS = (504, 524)


class Unanswered(UserError):
    """Some requests failed, though the server is up. The replies to all others were given first."""


class _Declined(Exception):
    """A server's error in place of a reply, which costs nothing."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str]) -> None:
        super().__init__(text)
        self.status, self.text, self.headers = status, text, headers


class _Lost(Exception):
    """A request that the server may have worked on, and billed, without a reply to show for it."""

    def __init__(self, error: UserError, cost: int, passing: bool = True) -> None:
        super().__init__(str(error))
        self.error, self.cost, self.passing = error, cost, passing


class RemoteModel:
    """A `Generator` that makes one request a sample, since many servers ignore or refuse `n`.

    With a `budget` of tokens, `generate` ends early once that is spent. Prompts count, and so do requests that timed
    out or broke off. It goes over by at most one request.
    """

    def __init__(self, server: Server, budget: float = float("inf")) -> None:
        self.server, self.budget = server, budget
        self._key = os.environ.get(server.api_key_env, "").strip()
        if not self._key and server.api_key_env != KEY_VARIABLE:
            raise UserError("the environment variable that api_key_env names is not set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{server.api_key_env} holds a character that no key has")
        self._refused, self._said, self._replies = set[str](), set[str](), 0
        self._cap: int | None = None

    @property
    def fingerprint(self) -> str:
        """A server does not show its weights: give new weights a new name."""
        identity = self.server.model_dump_json(include={"url", "model", "extra"})
        return hashlib.sha256(identity.encode()).hexdigest()

    def generate(self, prompts: Mapping[str, Messages], sampling: Sampling) -> Iterator[dict[str, Completion]]:
        import openai

        timeout = openai.Timeout(self.server.timeout, connect=min(self.server.timeout, 10))
        # The library's own retries would send a request that timed out again, at full price and unseen.
        client = openai.OpenAI(base_url=self.server.url, api_key=self._key or "EMPTY", max_retries=0, timeout=timeout)
        arrived: queue.SimpleQueue[tuple[str, Completion | Exception]] = queue.SimpleQueue()
        ending, losses = threading.Event(), Counter[str]()

        def ask(key: str) -> None:
            try:
                ending.wait(_backoff(losses[key]) if losses[key] else 0)
                arrived.put((key, self._ask(client, key, prompts[key], sampling, ending)))
            except Exception as error:
                arrived.put((key, error))

        waiting, reserved, failures, in_a_row = deque(prompts), dict[str, int](), list[Exception](), 0
        fatal: Exception | None = None
        try:
            while True:
                while waiting and len(reserved) < self.server.concurrency and sum(reserved.values()) < self.budget:
                    key = waiting.popleft()
                    reserved[key] = prompt_tokens(prompts[key]) + sampling.max_new_tokens
                    threading.Thread(target=ask, args=[key], daemon=True).start()  # Ctrl-C must not wait for it.
                if not reserved:
                    break
                key, result = arrived.get()
                del reserved[key]
                if isinstance(result, Completion):
                    self.budget -= result.cost
                    self._replies += 1
                    in_a_row = 0
                    yield {key: result}
                    continue
                if isinstance(result, _Lost):
                    self.budget -= result.cost
                    losses[key] += 1
                    if result.passing and losses[key] <= self.server.retries and self.budget > 0 and not fatal:
                        waiting.appendleft(key)
                        continue
                    result = result.error
                failures.append(result)
                in_a_row += 1
                if not fatal and (not isinstance(result, Unanswered) or in_a_row >= FAILURES_IN_A_ROW):
                    fatal = UserError(str(result)) if isinstance(result, Unanswered) else result
                    waiting.clear()  # Those under way are paid for, so they are awaited.
                    ending.set()
        finally:
            ending.set()
            client.close()
        if fatal:
            raise fatal
        if failures:
            raise Unanswered(f"{len(failures):,} of {len(prompts):,} requests failed: {failures[-1]}")

    def _ask(
        self, client: Any, key: str, messages: Messages, sampling: Sampling, ending: threading.Event
    ) -> Completion:
        """Sends one request until the server takes it. What it turns away costs nothing."""
        import openai

        url, limited, tries, replies = self.server.url, True, 0, self._replies
        while True:
            limit = min(sampling.max_new_tokens, self._cap or sampling.max_new_tokens)
            fields = self._fields(key, sampling, limit if limited else None)
            try:
                return self._send(client, messages, fields, limit)
            except openai.APIConnectionError as error:
                failure, pause = self._unreachable(error), _backoff(tries)
            except _Declined as error:
                text, status = error.text, error.status
                if status in (400, 413, 422, 500) and complaints.overflows_context(text):
                    if not limited:
                        tokens = prompt_tokens(messages)
                        return Completion(text="", finish="prompt_too_long", prompt_tokens=tokens, tokens=0)
                    limited = False  # What is left of the context is less than the limit, so it is the limit.
                    continue
                if status in (400, 422) and self._adapt(fields, text):
                    continue
                if status in (400, 422) and limited and complaints.caps_replies(text):
                    limited = self._lower_cap(complaints.stated_cap(text, limit))
                    continue
                hint = f"; check {self.server.api_key_env}" if status in (401, 403) else ""
                kind = Unanswered if status in (400, 413, 422, 500, *GATEWAY_TIMEOUTS) else UserError
                failure = kind(f"{url} answered {status}: {self._quote(text)}{hint}")
                if status in GATEWAY_TIMEOUTS:
                    raise _Lost(failure, prompt_tokens(messages) + limit) from None
                if (status < 500 and status not in (408, 409, 429)) or complaints.out_of_credit(text):
                    raise failure from None
                if status == 429 and self._replies > replies:  # Others get through, so its turn will come.
                    tries, replies = 0, self._replies
                usual = min(3.0**tries, LONGEST_PAUSE) if status == 429 else _backoff(tries)
                asked = complaints.retry_after(error.headers)
                pause = usual if asked is None else min(asked, self.server.timeout)
                if status == 429 and pause > 5:
                    self._say_once("limits the rate of requests, so some wait; a lower concurrency may help")
            tries += 1
            if tries > self.server.retries or ending.wait(pause * random.uniform(1, 1.2)):
                raise failure

    def _send(self, client: Any, messages: Messages, fields: Mapping[str, Any], limit: int) -> Completion:
        import openai

        url, reply, shown = self.server.url, ChatReply(messages), "a stream that broke off"
        try:
            # A server may ignore `stream`, so the body is read as its type says.
            with client.chat.completions.with_streaming_response.create(
                model=self.server.model, messages=messages, stream=True, extra_body=fields
            ) as response:
                if "text/event-stream" in response.headers.get("content-type", ""):
                    reply.read_stream(response.parse(to=openai.Stream[object]))
                else:
                    reply.read_whole(json.loads(shown := response.text()))
        except openai.APIStatusError as error:
            raise _Declined(error.status_code, error.response.text, error.response.headers) from None
        except Exception as error:  # Which errors the library wraps while it reads a body differs by version.
            cause = type(error.__cause__ or error).__name__
            if cause in ("ConnectError", "ConnectTimeout"):
                raise
            cost = (partial := reply.completion()).cost
            if cause == "ReadTimeout" and not reply.finished:
                silent = Unanswered(f"{url} sent no reply within {self.server.timeout:g} s")
                raise _Lost(silent, partial.prompt_tokens + limit, passing=False) from None
            if isinstance(error, openai.APIConnectionError) and not partial.text:
                raise _Lost(self._unreachable(error), cost) from None
            if type(error) is openai.APIError:  # The stream had begun, so the status is in the error.
                shown = error.message
                if not partial.text:
                    status = int(code) if re.fullmatch(r"[45]\d\d", code := str(error.code)) else 500
                    raise _Declined(status, shown, {}) from None
        completion = reply.completion()
        if not reply.finished:
            garbled = Unanswered(f"{url} sent something other than a chat completion: {self._quote(shown)}")
            raise _Lost(garbled, completion.cost)
        return completion.model_copy(update={"text": self._scrub(completion.text)})

    def _fields(self, key: str, sampling: Sampling, limit: int | None) -> dict[str, Any]:
        seed = int.from_bytes(hashlib.sha256(f"{sampling.seed} {key}".encode()).digest()[:4]) >> 1
        ours = UNTRUNCATED | STREAMED | {"seed": seed, "temperature": sampling.effective_temperature}
        fields: dict[str, Any] = {name: value for name, value in ours.items() if name not in self._refused}
        fields["max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"] = limit
        fields |= self.server.extra
        if not fields.get("stream"):
            fields |= {"stream": False, "stream_options": None}
        return {name: value for name, value in fields.items() if value is not None}

    def _adapt(self, fields: Mapping[str, Any], complaint: str) -> bool:
        """Stop sending a field of ours that the server refuses. False if there is none left to blame."""
        if "max_tokens" in fields and "max_completion_tokens" in complaint:
            self._refused.add("max_tokens")
            return True
        ours = (name for name in OPTIONAL if fields.get(name, False) is not False and name not in self.server.extra)
        if blamed := next((name for name in ours if re.search(rf"\b{name}\b", complaint)), None):
            self._refused.add(blamed)
            self._say_once(f"refuses '{blamed}', so its own default holds")
        return blamed is not None

    def _lower_cap(self, cap: int | None) -> bool:
        """Keep to the server's longest reply from now on. False if it named none, and must set the limit itself."""
        if cap is None:
            self._say_once("refuses the limit of max_new_tokens, so its own default holds")
            return False
        self._cap = min(cap, self._cap or cap)
        self._say_once(f"allows replies of at most {cap:,} tokens, so that is the limit")
        return True

    def _say_once(self, news: str) -> None:
        if news not in self._said:
            self._said.add(news)
            say(f"{self.server.url} {news}")

    def _unreachable(self, error: Exception) -> UserError:
        return UserError(f"cannot reach {self.server.url}: {self._quote(str(error.__cause__ or error))}")

    def _scrub(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= MIN_SECRET else text

    def _quote(self, text: str) -> str:
        """A server's words, which may repeat the key, on one short line."""
        for spelling in {self._key, json.dumps(self._key)[1:-1], self._key.replace("/", r"\/")} - {""}:
            text = text.replace(spelling, "[key]")
        return " ".join(printable(text[:2000]).split())[:300]


def _backoff(tries: int) -> float:
    return min(0.5 * 2**tries, 8)
