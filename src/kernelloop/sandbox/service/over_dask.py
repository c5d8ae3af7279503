"""The client of a Dask cluster. It keeps to workers of one GPU model, so that all its times compare."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from distributed import Client, Security

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.sandbox.service import dask_worker
from kernelloop.sandbox.service.protocol import Description, Problem
from kernelloop.sandbox.service.transport import SILENCE_SECONDS, Away

POLL_SECONDS = 1.0
CONNECT_SECONDS = 5.0
MIN_THREADS = 128
"""Enough requests at a time for workers that join later."""


def choose(workers: Mapping[str, Description]) -> Description:
    """The workers of one GPU model, as one judge: any GPU before none, and then the model that can do most."""
    models: dict[str | None, list[Description]] = defaultdict(list)
    for address in sorted(workers):
        models[workers[address].gpu].append(workers[address])
    chosen = max(models.values(), key=lambda all_: (bool(all_[0].gpu), sum(w.threads for w in all_), all_[0].gpu))
    first, jobs = chosen[0], sum(worker.settings.jobs or 1 for worker in chosen)
    settings = first.settings.model_copy(update={"jobs": min(jobs, 512)})
    threads = max(2 * sum(worker.threads for worker in chosen), MIN_THREADS)
    return first.model_copy(update={"settings": settings, "threads": threads})


class OverDask:
    """The transport to a Dask cluster."""

    def __init__(self, url: str, closed: threading.Event) -> None:
        self._url, self._closed, self._lock = url, closed, threading.Lock()
        self._security = Security(require_encryption=url.startswith("tls"))
        if url.startswith("tls"):
            _check_tls(self._security)
        self._client: Any = None
        self._question, self._looked, self._problem = "", -POLL_SECONDS, ""
        self._replies: dict[str, tuple[int, str]] = {}
        self._workers: dict[str, Description] = {}
        self._chosen: Description | None = None

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def call(self, route: str, body: str) -> tuple[int, str]:
        if route == "settings":
            return self._describe(body)
        client, workers = self._roster()
        future = None
        try:
            if workers:
                # If its worker dies, Dask gives it to another of these. A future has one result, however often it ran.
                future = client.submit(dask_worker.call, route, body, workers=workers, pure=False)
            while future is not None and not self._closed.is_set():
                with contextlib.suppress(TimeoutError):
                    return future.result(SILENCE_SECONDS if future.done() else POLL_SECONDS)
                now, alive = self._roster()
                if now is not client or not set(alive) & set(workers):
                    break
        except Exception as error:  # Dask has many errors for a lost scheduler or worker, with no common base.
            raise Away(_words(error)) from None
        finally:
            if future is not None:
                future.release()
        raise Away(f"no worker with {(self._chosen and self._chosen.gpu) or 'these settings'} is left")

    def _describe(self, body: str) -> tuple[int, str]:
        self._question = body
        self._roster()
        if not self._workers:
            if self._replies:
                return next(iter(self._replies.values()))
            raise Away("the scheduler has no workers")
        self._chosen = choose(self._workers)
        if unused := len(self._replies) - len(self._roster()[1]):
            say(f"Judging on {self._chosen.gpu or 'the CPU'}: {unused} of {len(self._replies)} workers are left out")
        return 200, self._chosen.model_dump_json()

    def _roster(self) -> tuple[Any, list[str]]:
        """The client, and the workers that may be used. One thread a second asks the scheduler, for all."""
        with self._lock:
            if self._closed.is_set():
                raise Away("the judge is closed")
            if time.monotonic() - self._looked >= POLL_SECONDS:
                try:
                    self._look()
                except Exception as error:
                    self._problem = _words(error)
                    self._disconnect()
                self._looked = time.monotonic()
            if self._client is None:
                raise Away(self._problem)
            return self._client, [address for address, worker in self._workers.items() if self._fits(worker)]

    def _fits(self, worker: Description) -> bool:
        chosen = self._chosen or worker
        return (worker.gpu, worker.settings.unsafe_no_jail) == (chosen.gpu, chosen.settings.unsafe_no_jail)

    def _look(self) -> None:
        if self._client is None:
            self._replies = {}
            self._client = Client(self._url, timeout=CONNECT_SECONDS, security=self._security, set_as_default=False)
        alive = self._client.nthreads(callback_timeout=SILENCE_SECONDS)
        self._replies = {address: reply for address, reply in self._replies.items() if address in alive}
        if new := [address for address in alive if address not in self._replies]:
            with contextlib.suppress(TimeoutError):
                replies = self._client.run(
                    dask_worker.describe,
                    self._question,
                    workers=new,
                    on_error="return",
                    callback_timeout=SILENCE_SECONDS,
                )
                self._replies |= {address: _reply(reply) for address, reply in replies.items() if _final(reply)}
        self._workers = {
            address: Description.model_validate_json(text)
            for address, (code, text) in self._replies.items()
            if code == 200
        }

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(Exception):
                client.close(timeout=CONNECT_SECONDS)


def _final(reply: Any) -> bool:
    """A worker that could not be reached is asked again."""
    return not isinstance(reply, OSError)


def _reply(reply: Any) -> tuple[int, str]:
    if isinstance(reply, Exception):
        problem = f"a worker cannot judge ({_words(reply)}): install the same kernelloop on each"
        return 409, Problem(error=problem).model_dump_json()
    return reply


def _words(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}".removesuffix(": ")


def _check_tls(security: Security) -> None:
    names = "DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ..__CLIENT__CERT and ..__CLIENT__KEY"
    try:
        if security.get_connection_args("client")["ssl_context"] is None:
            raise UserError(f"tls:// needs Dask's certificates: set {names}")
    except OSError as error:
        raise UserError(f"cannot use the certificates that {names} name: {error}") from None
