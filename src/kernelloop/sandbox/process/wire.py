"""Messages between processes: JSON, raw bytes and file descriptors over a Unix socket. Never a pickle."""

import contextlib
import json
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

HEADER = struct.Struct("<II")
MAX_TEXT = 32 << 20
MAX_BLOB = 96 << 20


class Broken(Exception):
    """The other side has gone, or does not keep to the protocol."""


@dataclass(frozen=True)
class Message:
    """What one `send` carried."""

    text: bytes
    blob: bytes
    fds: list[int]

    def json(self) -> Any:
        return json.loads(self.text)


class Channel:
    """One end of a connection between two processes."""

    def __init__(self, end: socket.socket | int) -> None:
        self.socket = socket.socket(fileno=end) if isinstance(end, int) else end

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        near, far = socket.socketpair()
        return cls(near), cls(far)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, value: Any, blob: bytes = b"", fds: Sequence[int] = (), timeout: float | None = 60) -> None:
        text = (value.model_dump_json() if isinstance(value, BaseModel) else json.dumps(value)).encode()
        try:
            self.socket.settimeout(timeout)
            socket.send_fds(self.socket, [HEADER.pack(len(text), len(blob))], fds)
            self.socket.sendall(text + blob)
        except OSError as error:
            raise Broken(str(error)) from None

    def wait(self, seconds: float) -> None:
        """Until there is something to receive, or the time has passed."""
        with contextlib.suppress(OSError):
            self.socket.settimeout(seconds)
            self.socket.recv(1, socket.MSG_PEEK)

    def receive(self, timeout: float | None = None, fds: int = 0) -> Message:
        """The next message, with at most `fds` descriptors. `timeout` bounds all of it, however slowly it is sent."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self.socket.settimeout(timeout)
            head, received, _, _ = socket.recv_fds(self.socket, HEADER.size, fds) if fds else (b"", [], 0, None)
            text, blob = HEADER.unpack(head + self._read(HEADER.size - len(head), deadline))
            if text > MAX_TEXT or blob > MAX_BLOB:
                raise Broken("the message is too large")
            return Message(self._read(text, deadline), self._read(blob, deadline), received)
        except TimeoutError:
            raise
        except OSError as error:
            raise Broken(str(error)) from None

    def _read(self, size: int, deadline: float | None) -> bytes:
        parts = []
        while size:
            self.socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))
            parts.append(self.socket.recv(min(size, 1 << 20)))
            if not parts[-1]:
                raise Broken("the connection closed")
            size -= len(parts[-1])
            if size and deadline is not None and time.monotonic() > deadline:
                raise TimeoutError
        return b"".join(parts)
