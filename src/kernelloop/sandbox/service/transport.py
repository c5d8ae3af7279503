"""What carries a client's requests to a judge elsewhere."""

from typing import Protocol

SILENCE_SECONDS = 15.0


class Away(Exception):
    """No reply came."""


class Transport(Protocol):
    """HTTP or Dask."""

    def call(self, route: str, body: str) -> tuple[int, str]:
        """An HTTP status and its JSON."""

    def close(self) -> None: ...
