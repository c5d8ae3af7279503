"""Listening, and running the service from a thread."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from pydantic import Field

from kernelloop.core.errors import UserError
from kernelloop.core.record import Record
from kernelloop.sandbox.backend import Backend
from kernelloop.sandbox.service import app, probe, protocol
from kernelloop.sandbox.service.guard import Guard
from kernelloop.sandbox.service.host import Host
from kernelloop.sandbox.service.metrics import Metrics
from kernelloop.sandbox.types import Status, is_loopback

KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none is closed just as it is used again."""


class ServiceOptions(Record):
    """Where the service listens, and how much it takes."""

    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65_535)
    queue: int = Field(default=1024, ge=1, le=100_000)
    max_body_mb: float = Field(default=16, gt=0, le=1024)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    warm_up: bool = False
    """Judge one answer at the start. Until another succeeds, its failure makes the service unhealthy."""

    def check(self) -> None:
        if protocol.token() is None and not is_loopback(self.host):
            raise UserError(f"--host {self.host} lets other machines run code here: set {protocol.TOKEN} to a secret")
        if self.tls_key and not self.tls_cert:
            raise UserError("--tls-key needs --tls-cert")


@contextlib.contextmanager
def serving(backend: Backend, options: ServiceOptions, extend: app.Extension | None = None) -> Iterator[str]:
    """Serve `backend` from a thread, and yield its URL."""
    options.check()
    host = Host(backend, options.queue)
    metrics = Metrics(host)
    server = _server(
        Guard(app.create(host, metrics, extend), protocol.token(), int(options.max_body_mb * 1e6), metrics), options
    )
    with _listen(options) as listener:
        name = f"[{options.host}]" if ":" in options.host else options.host
        url = f"{'https' if options.tls_cert else 'http'}://{name}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], name="kernelloop service", daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise UserError(f"the service at {url} did not start")
                time.sleep(0.01)
            if options.warm_up:
                threading.Thread(target=_warm_up, args=[backend, metrics], daemon=True).start()
            yield url
        finally:
            host.close()
            server.should_exit = True
            thread.join()


def _server(guarded: Guard, options: ServiceOptions) -> uvicorn.Server:
    config = uvicorn.Config(
        guarded,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
        ssl_certfile=options.tls_cert,
        ssl_keyfile=options.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise UserError(f"cannot use the certificate {options.tls_cert} and its key: {error}") from None
    return uvicorn.Server(config)


def _listen(options: ServiceOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise UserError(f"cannot listen on {options.host}, port {options.port}: {error}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _warm_up(backend: Backend, metrics: Metrics) -> None:
    with contextlib.suppress(UserError):
        if (verdict := backend.verdict(probe.TASK, probe.ANSWER)).status in (Status.JUDGE_ERROR, Status.BAD_TASK):
            metrics.problem = verdict.message
