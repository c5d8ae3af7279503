"""The settings of an OpenAI-compatible server."""

import re
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

from kernelloop.core.record import Record

KEY_VARIABLE = "OPENAI_API_KEY"
_SECRET_NAME = re.compile(r"(api[-_]?)?key|authorization|token|password", re.IGNORECASE)


class ServerOptions(Record):
    """How to talk to a server. Settings are saved and printed, so none of them may hold a key."""

    api_key_env: str = KEY_VARIABLE
    concurrency: int = Field(default=8, ge=1, le=1000)
    retries: int = Field(default=6, ge=0, le=100)
    timeout: float = Field(default=1800, gt=0, le=86_400)
    """How long the server may stay silent."""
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
        if fixed := {"model", "messages", "n", "max_tokens"} & set(self.extra):
            raise ValueError(f"extra may not set {', '.join(sorted(fixed))}")
        return self


class Server(ServerOptions):
    """A model's name on a server, with that server's address."""

    url: str
    model: str = Field(min_length=1)
