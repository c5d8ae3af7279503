"""The judge over HTTP and on Dask. Each library is imported only when it is used."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from kernelloop.sandbox.backend import Backend


class HasBackend(Protocol):
    """A `Judge`, which cannot be named here because it imports this package's client."""

    @property
    def backend(self) -> Backend: ...


@contextlib.contextmanager
def running(judge: HasBackend, **options: Any) -> Iterator[str]:
    """Serve `judge` from a thread, and yield its URL. Without `ServiceOptions`, that is a free port on loopback."""
    from kernelloop.sandbox.service.server import ServiceOptions, serving

    with serving(judge.backend, ServiceOptions.model_validate({"port": 0} | options)) as url:
        yield url
