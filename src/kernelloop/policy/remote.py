"""A model behind an OpenAI-compatible server: vLLM, SGLang, llama.cpp or a hosted one."""

import hashlib
import json
import os
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, JsonValue, ValidationError, field_validator, model_validator

from kernelloop.core.errors import UserError
from kernelloop.core.progress import printable, say
from kernelloop.core.record import Record
from kernelloop.policy.generation import Completion, Sampling, estimate_tokens
from kernelloop.policy.prompt import Messages
from kernelloop.policy.reply import CLOSE, OPEN, last_message

KEY_VARIABLE = "OPENAI_API_KEY"
MIN_SECRET = 8
"""A shorter key is a placeholder such as `EMPTY`, which a reply may well hold."""
FAILURES_IN_A_ROW = 8
UNTRUNCATED = {"top_k": -1, "min_p": 0.0, "top_p": 1.0}
"""Servers cut the distribution's tail unless told not to."""
OPTIONAL = (*UNTRUNCATED, "seed", "temperature")
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long", re.IGNORECASE)
_SECRET_NAME = re.compile(r"(api[-_]?)?key|authorization|token|password", re.IGNORECASE)


class ServerOptions(Record):
    """How to talk to a server. Settings are saved and printed, so none of them may hold a key."""

    api_key_env: str = KEY_VARIABLE
    concurrency: int = Field(default=8, ge=1, le=1000)
    retries: int = Field(default=6, ge=0, le=100)
    timeout: float = Field(default=1800, gt=0, le=86_400)
    extra: dict[str, JsonValue] = Field(default_factory=dict)
    """Further fields of each request. Null leaves one out."""

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, values: Any) -> Any:
        if isinstance(values, dict):
            names = [*values, *values["extra"]] if isinstance(values.get("extra"), dict) else values
            if any(_SECRET_NAME.fullmatch(str(name)) for name in names):
                raise ValueError(f"a key does not belong in settings: put it in {KEY_VARIABLE}, or see api_key_env")
        return values

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("expected the name of an environment variable, in capitals, and not the key itself")
        return name

    @field_validator("url", check_fields=False)
    @classmethod
    def _is_plain(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(f"a password or a query may hold a key: put the key in {KEY_VARIABLE}")
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"([\w.-]+|\[[\w:.]+\])(:\d{1,5})?", parts.netloc):
            raise ValueError("expected an address such as http://localhost:8000/v1")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        return parts._replace(path=path or "/v1").geturl()

    @model_validator(mode="after")
    def _leaves_the_protocol_alone(self) -> Self:
        if fixed := {"model", "messages", "n", "stream", "max_tokens"} & set(self.extra):
            raise ValueError(f"extra may not set {', '.join(sorted(fixed))}")
        return self


class Server(ServerOptions):
    """A model's name on a server, with that server's address."""

    url: str
    model: str = Field(min_length=1)


class Unanswered(UserError):
    """Some requests failed, though the server is up. The replies to all others were given first."""


class _Choice(BaseModel):
    """One reply within a chat completion."""

    message: dict[str, Any]
    finish_reason: str | None = None


class _Usage(BaseModel):
    """The tokens that a server counted."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Response(BaseModel):
    """The parts of a chat completion that are read."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class RemoteModel:
    """A `Generator` that makes one request a sample, since many servers ignore or refuse `n`.

    With a `budget` of tokens, prompts included, `generate` ends early once that is spent. It goes over by at most
    one request. Reasoning that comes in a field of its own is put in think tags.
    """

    def __init__(self, server: Server, budget: float = float("inf")) -> None:
        self.server, self.budget = server, budget
        self._key = os.environ.get(server.api_key_env, "").strip()
        if not self._key and server.api_key_env != KEY_VARIABLE:
            raise UserError("the environment variable that api_key_env names is not set")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{server.api_key_env} holds a character that no key has")
        self._refused: set[str] = set()

    @property
    def fingerprint(self) -> str:
        """A server does not show its weights: give new weights a new name."""
        identity = self.server.model_dump_json(include={"url", "model", "extra"})
        return hashlib.sha256(identity.encode()).hexdigest()

    def generate(self, prompts: Mapping[str, Messages], sampling: Sampling) -> Iterator[dict[str, Completion]]:
        import openai

        client = openai.OpenAI(
            base_url=self.server.url,
            api_key=self._key or "EMPTY",
            max_retries=self.server.retries,
            timeout=openai.Timeout(self.server.timeout, connect=min(self.server.timeout, 10)),
        )
        arrived: queue.SimpleQueue[tuple[str, Completion | Exception]] = queue.SimpleQueue()

        def ask(key: str) -> None:
            try:
                arrived.put((key, self._ask(client, key, prompts[key], sampling)))
            except Exception as error:
                arrived.put((key, error))

        waiting, reserved, failures, in_a_row = deque(prompts), dict[str, int](), list[Exception](), 0
        fatal: Exception | None = None
        with client:
            while True:
                while waiting and len(reserved) < self.server.concurrency and sum(reserved.values()) < self.budget:
                    key = waiting.popleft()
                    reserved[key] = _prompt_tokens(prompts[key]) + sampling.max_new_tokens
                    threading.Thread(target=ask, args=[key], daemon=True).start()  # Ctrl-C must not wait for it.
                if not reserved:
                    break
                key, result = arrived.get()
                del reserved[key]
                if isinstance(result, Completion):
                    self.budget -= result.cost
                    in_a_row = 0
                    yield {key: result}
                    continue
                failures.append(result)
                in_a_row += 1
                if not fatal and (not isinstance(result, Unanswered) or in_a_row >= FAILURES_IN_A_ROW):
                    fatal = UserError(str(result)) if isinstance(result, Unanswered) else result
                    waiting.clear()  # Those under way are paid for, so they are awaited.
        if fatal:
            raise fatal
        if failures:
            raise Unanswered(f"{len(failures):,} of {len(prompts):,} requests failed: {failures[-1]}")

    def _ask(self, client: Any, key: str, messages: Messages, sampling: Sampling) -> Completion:
        import openai

        url, limited, garbled = self.server.url, True, 0
        while True:
            fields = self._fields(key, sampling, limited)
            try:
                raw = client.chat.completions.with_raw_response.create(
                    model=self.server.model, messages=messages, extra_body=fields
                )
            except openai.APIStatusError as error:
                text, status = error.response.text, error.status_code
                if status in (400, 413, 422, 500) and _TOO_LONG.search(text):
                    if not limited:
                        tokens = _prompt_tokens(messages)
                        return Completion(text="", finish="prompt_too_long", prompt_tokens=tokens, tokens=0)
                    limited = False  # What is left of the context is less than the limit, so it is the limit.
                elif status not in (400, 422) or not self._adapt(fields, text):
                    hint = f"; check {self.server.api_key_env}" if status in (401, 403) else ""
                    kind = Unanswered if status in (400, 413, 422, 500) else UserError
                    raise kind(f"{url} answered {status}: {self._quote(text)}{hint}") from None
            except openai.APIConnectionError as error:
                cause = error.__cause__
                if type(cause).__name__ == "ReadTimeout":
                    raise Unanswered(f"{url} sent no reply within {self.server.timeout:g} s") from None
                raise UserError(f"cannot reach {url}: {self._quote(str(cause or error))}") from None
            else:
                if completion := self._read(raw.text, messages):
                    return completion
                if (garbled := garbled + 1) > self.server.retries:
                    raise Unanswered(f"{url} sent something other than a chat completion: {self._quote(raw.text)}")
                time.sleep(min(0.25 * 2**garbled, 8))

    def _fields(self, key: str, sampling: Sampling, limited: bool) -> dict[str, Any]:
        seed = int.from_bytes(hashlib.sha256(f"{sampling.seed} {key}".encode()).digest()[:4]) >> 1
        ours = UNTRUNCATED | {"seed": seed, "temperature": sampling.effective_temperature}
        fields: dict[str, Any] = {name: value for name, value in ours.items() if name not in self._refused}
        if limited:
            fields["max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"] = sampling.max_new_tokens
        return {name: value for name, value in (fields | self.server.extra).items() if value is not None}

    def _adapt(self, fields: Mapping[str, Any], complaint: str) -> bool:
        """Stop sending a field of ours that the server refuses. False if there is none left to blame."""
        ours = [name for name in OPTIONAL if name in fields and name not in self.server.extra]
        if "max_tokens" in fields and "max_completion_tokens" in complaint:
            self._refused.add("max_tokens")
            return True
        blamed = next((name for name in ours if re.search(rf"\b{name}\b", complaint)), None)
        if blamed and blamed not in self._refused:
            self._refused.add(blamed)
            say(f"{self.server.url} refuses '{blamed}', so its own default holds")
        return blamed is not None

    def _read(self, body: str, messages: Messages) -> Completion | None:
        try:
            response = _Response.model_validate(json.loads(body))
            choice, usage = response.choices[0], response.usage or _Usage()
            content, apart = last_message([choice.message])
        except (ValidationError, ValueError, TypeError, AttributeError, RecursionError):
            return None
        if choice.finish_reason in ("abort", "error"):
            return None
        text = f"{OPEN}\n{apart}\n{CLOSE}\n\n{content}" if apart else content
        cut = choice.finish_reason in ("length", "content_filter")
        return Completion(
            text=self._scrub(text).encode(errors="replace").decode(),
            finish="length" if cut else "stop",
            prompt_tokens=usage.prompt_tokens or _prompt_tokens(messages),
            tokens=usage.completion_tokens or estimate_tokens(text),
            thinking=cut and CLOSE not in text,  # The server's template may have opened the tag.
        )

    def _scrub(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= MIN_SECRET else text

    def _quote(self, text: str) -> str:
        """A server's words, which may repeat the key, on one short line."""
        for spelling in {self._key, json.dumps(self._key)[1:-1], self._key.replace("/", r"\/")} - {""}:
            text = text.replace(spelling, "[key]")
        return " ".join(printable(text[:2000]).split())[:300]


def _prompt_tokens(messages: Messages) -> int:
    return sum(estimate_tokens(message["content"]) for message in messages)
