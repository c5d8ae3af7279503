"""What runs in a Dask worker. The first request starts a judge, which lasts as long as the worker's process."""

import asyncio
import sys
import threading

import dask
from distributed import get_worker
from distributed.core import Status
from pydantic import ValidationError

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError, explain
from kernelloop.core.record import Record
from kernelloop.sandbox.backend import Local
from kernelloop.sandbox.service import protocol
from kernelloop.sandbox.service.host import Host
from kernelloop.sandbox.service.protocol import Problem, Refused
from kernelloop.sandbox.types import Settings

_Request = protocol.JudgeRequest | protocol.AdmitRequest | protocol.TraceRequest | protocol.GraphRequest
_REQUESTS: dict[str, type[_Request]] = {
    "judge": protocol.JudgeRequest,
    "admit": protocol.AdmitRequest,
    "trace": protocol.TraceRequest,
    "graph": protocol.GraphRequest,
}
_hosts: list[Host] = []
_starting = threading.Lock()


def call(route: str, body: str) -> tuple[int, str]:
    try:
        return 200, _result(route, body).model_dump_json()
    except ValidationError as error:
        return 400, Problem(error=explain(error)).model_dump_json()
    except (Refused, UserError) as error:
        return getattr(error, "code", 409), Problem(error=str(error)).model_dump_json()


async def describe(body: str) -> tuple[int, str]:
    """This does not wait for one of the worker's threads, which may all be judging."""
    return await asyncio.to_thread(call, "settings", body)


def _result(route: str, body: str) -> Record:
    if route == "settings":
        return _host().describe(protocol.Request.model_validate_json(body).settings)
    request = _REQUESTS[route].model_validate_json(body)
    result: Record = _host().submit([(request.settings, request.run)])[0].result()
    if get_worker().status in (Status.closing, Status.closed, Status.failed):
        raise Refused(503, "the worker is shutting down")
    return result


def _host() -> Host:
    with _starting:
        if not _hosts:
            values = {key.replace("-", "_"): value for key, value in dask.config.get("kernelloop", {}).items()}
            settings = validate(Settings, values, "the worker's Dask configuration, under `kernelloop`")
            if settings.url:
                raise UserError("the worker's Dask configuration sets kernelloop.url, but a worker judges by itself")
            _hosts.append(Host(Local(settings), queue=sys.maxsize))  # The worker's threads are the bound.
        return _hosts[0]
