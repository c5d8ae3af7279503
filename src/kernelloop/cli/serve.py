"""`kernelloop serve`."""

import json
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop.cli import common
from kernelloop.core.config import override, read_yaml, validate
from kernelloop.core.progress import say
from kernelloop.rewards.presets import named, try_out
from kernelloop.sandbox import Judge, Settings


@common.judging(*common.CHECKS, "engine", "protocol", "baseline", "extra_shapes")
def serve(
    judge_options: dict[str, Any],
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs KERNELLOOP_TOKEN.")] = "127.0.0.1",
    queue: Annotated[int, typer.Option(help="Answers that may wait or run at a time. More get a 429.")] = 1024,
    max_body_mb: Annotated[float, typer.Option(help="The largest request. A larger one gets a 413.")] = 16,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS with this certificate (PEM).")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, unless that is in the same file.")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of the judge's settings.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE for any setting of the judge, such as gpus=[6,7].")
    ] = None,
    reward: Annotated[str, typer.Option(help="For /reward: a preset, a YAML file, or FILE.py:FUNCTION.")] = "ours",
    as_json: common.JsonOption = False,
) -> None:
    """Serve the judge over HTTP, until interrupted. With --judge, it passes the work on, such as to Dask."""
    from kernelloop.integrations.http import routes
    from kernelloop.sandbox.service import server

    listening = {"host": host, "port": port, "tls_cert": tls_cert, "tls_key": tls_key}
    limits = {"queue": queue, "max_body_mb": max_body_mb}
    options = validate(server.ServiceOptions, listening | limits | {"warm_up": True}, "options")
    options.check()
    values = override(read_yaml(config) if config else {}, overrides or ())
    base = validate(Settings, values, "settings" if overrides else str(config))
    settings = common.settings(base, **judge_options)
    try_out(rewarding := named(reward, "--reward"))
    with Judge(settings) as judge, server.serving(judge.backend, options, routes(rewarding)) as address:
        stop = threading.Event()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: stop.set())
        say(f"Serving the judge at {address}, on {judge.gpu or 'the CPU, without times'}")
        if as_json:
            print(json.dumps({"version": 1, "url": address, "gpu": judge.gpu}), flush=True)
        while not stop.wait(0.2):  # A signal that reaches another thread does not wake this one.
            pass
