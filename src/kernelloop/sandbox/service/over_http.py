"""The client of `kernelloop serve`."""

import contextlib
import queue
import ssl
import threading
from urllib.parse import urlsplit

import httpx

from kernelloop.core.errors import UserError
from kernelloop.sandbox.service import protocol
from kernelloop.sandbox.service.transport import SILENCE_SECONDS, Away
from kernelloop.sandbox.types import is_loopback


class OverHttp:
    """The transport to a `kernelloop serve`.

    Each call borrows a client with one connection: one pool for all would be searched at every request.
    """

    def __init__(self, url: str, closed: threading.Event) -> None:
        self._url, self._closed, self._tls = url, closed, ssl.create_default_context()
        self._idle: queue.LifoQueue[httpx.Client] = queue.LifoQueue()
        self._headers = {"content-type": "application/json", protocol.HEARTBEAT: "1"}
        if token := protocol.token():
            self._headers["authorization"] = f"Bearer {token}"

    def close(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()

    def call(self, route: str, body: str) -> tuple[int, str]:
        client, query = self._client(), {"every_key": True} if route == "settings" else None
        try:
            with client.stream("POST", f"{self._url}/{route}", content=body.encode(), params=query) as response:
                parts = []
                for part in response.iter_bytes():
                    if self._closed.is_set():
                        raise Away("the judge is closed")
                    parts.append(part)
            return response.status_code, b"".join(parts).decode(errors="replace")
        except httpx.TimeoutException:
            raise Away(f"silent for {SILENCE_SECONDS:g} s") from None
        except httpx.HTTPError as error:
            raise Away(str(error) or type(error).__name__) from None
        except httpx.InvalidURL as error:
            raise UserError(f"url: {error}") from None
        finally:
            self._idle.put(client)
            if self._closed.is_set():
                self.close()

    def _client(self) -> httpx.Client:
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        proxied = not is_loopback(urlsplit(self._url).hostname or "")
        return httpx.Client(headers=self._headers, timeout=SILENCE_SECONDS, verify=self._tls, trust_env=proxied)
