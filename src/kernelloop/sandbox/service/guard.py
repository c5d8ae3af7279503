"""Who may send the service what. This runs before any route, and before a body is parsed."""

import base64
import contextlib
import hmac
import json
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelloop.sandbox.service.metrics import Metrics
from kernelloop.sandbox.service.protocol import TOKEN, Problem, Refused
from kernelloop.sandbox.types import is_loopback

MAX_VALUES = 10_000
"""Of JSON, in one body. Each costs time in the one thread that answers everybody."""
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def refusal(refused: Refused) -> Response:
    body = Problem(error=str(refused)[:1000].encode(errors="replace").decode()).model_dump_json()
    return Response(body, refused.code, _HEADERS.get(refused.code), "application/json")


class Guard:
    """The middleware that refuses a request for its sender, its type or its size."""

    def __init__(self, app: ASGIApp, token: str | None, limit: int, metrics: Metrics) -> None:
        self._app, self._token, self._limit, self._metrics = app, token, limit, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "none")
                self._metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        try:
            self._check(Headers(scope=scope), scope["method"])
            unread = [await self._read(receive)]
        except Refused as refused:
            return await refusal(refused)(scope, receive, counted)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, again, counted)

    def _check(self, headers: Headers, method: str) -> None:
        # A web page can post to loopback, and can make its own name resolve there.
        if "origin" in headers:
            raise Refused(403, "Origin: requests from web pages are refused")
        if self._token is None and not _names_loopback(headers.get("host", "")):
            raise Refused(403, f"Host: without {TOKEN}, the service answers only to localhost and loopback addresses")
        if self._token is not None and not hmac.compare_digest(_credential(headers), self._token.encode()):
            raise Refused(401, f"Authorization: the token is missing or wrong; send the service's {TOKEN} as a bearer")
        if method == "POST" and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refused(415, "Content-Type: expected application/json")
        self._check_size(int(headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise Refused(413, f"body: larger than the limit of {self._limit:,} bytes")

    async def _read(self, receive: Receive) -> Message:
        """A chunked body states no length, so it is counted as it comes."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                if _holds_too_many_values(body):
                    raise Refused(400, f"body: more than the limit of {MAX_VALUES:,} JSON values")
                return {"type": "http.request", "body": bytes(body)}
        raise Refused(400, "body: cut short")


def _holds_too_many_values(body: bytearray) -> bool:
    """Counted without parsing: outside strings, a comma or an opening bracket comes before each value."""
    text = body.decode(json.detect_encoding(body), errors="replace")
    most_quotes = 4 * MAX_VALUES  # Those of a key and a value.
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', most_quotes + 1)
    outside = "".join(pieces[::2])
    return len(pieces) > most_quotes + 1 or sum(map(outside.count, ",[{")) > MAX_VALUES


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _credential(headers: Headers) -> bytes:
    """KernelGYM's client sets no header, but turns `http://name:TOKEN@host` into Basic authentication."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode() if scheme.lower() == "bearer" else b""
