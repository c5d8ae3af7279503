"""The judge over HTTP and on Dask. Each library is imported only when it is used."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kernelloop.sandbox.judge import Judge


@contextlib.contextmanager
def running(judge: Judge, **options: Any) -> Iterator[str]:
    """Serve `judge` from a thread, and yield its URL. Without `server.Options`, that is a free port on loopback."""
    from kernelloop.sandbox.service import server

    with server.running(judge, server.Options.model_validate({"port": 0} | options)) as url:
        yield url
