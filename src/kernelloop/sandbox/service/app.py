"""The service's routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kernelloop.core.errors import explain_all
from kernelloop.core.record import Record
from kernelloop.sandbox.backend import Backend
from kernelloop.sandbox.service import kernelgym, protocol
from kernelloop.sandbox.service.guard import refusal
from kernelloop.sandbox.service.host import Host, Work
from kernelloop.sandbox.service.metrics import Metrics
from kernelloop.sandbox.service.protocol import Problem, Refused, Submission
from kernelloop.sandbox.types import Admission, Settings, Verdict

TICK_SECONDS = 1.0
TRY_AGAIN = 429, 503
JSON = "application/json"
Extension = Callable[[FastAPI, "Service"], None]
"""Adds routes that need more than the judge, which this layer may not import."""


def create(host: Host, metrics: Metrics, extend: Extension | None = None) -> FastAPI:
    # The pages that show the schema load their scripts from the internet.
    app = FastAPI(title="kernelloop", version="1", docs_url=None, redoc_url=None)
    service = Service(host, metrics)
    app.post("/judge", response_model=Verdict)(service.judge)
    app.post("/judge/batch", response_model=protocol.BatchReply)(service.batch)
    app.post("/admit", response_model=Admission)(service.admit)
    app.post("/trace", response_model=protocol.Traced)(service.trace)
    app.post("/graph", response_model=protocol.GraphReply)(service.graph)
    app.post("/settings")(service.settings)
    app.get("/health")(service.health)
    app.get("/metrics")(service.prometheus)
    app.post("/evaluate")(service.evaluate)
    app.post("/evaluate/batch")(service.evaluate_batch)
    app.get("/status/{task_id:path}")(service.result)
    app.get("/results/{task_id:path}")(service.result)
    if extend:
        extend(app, service)
    for kind in Refused, RequestValidationError, HTTPException:
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            error = Refused(400, f"body: not JSON ({first['ctx']['error']}, at character {first['loc'][-1]})")
        else:
            error = Refused(400, explain_all([e | {"loc": e["loc"][1:] or e["loc"]} for e in error.errors()[:3]]))
    elif isinstance(error, HTTPException):
        error = Refused(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
    assert isinstance(error, Refused)
    return refusal(error)


class Service:
    """The handlers of the routes."""

    def __init__(self, host: Host, metrics: Metrics) -> None:
        self._host, self._metrics = host, metrics
        self._ledger = kernelgym.GymLedger()

    async def judge(self, body: protocol.JudgeRequest, request: Request) -> Response:
        """One verdict."""
        return await self.reply(request, body.settings, [self.judging(body)])

    async def batch(self, body: protocol.BatchRequest, request: Request) -> Response:
        """A verdict for each row, in order."""
        works = [self.judging(row) for row in body.rows]
        return await self.reply(request, body.settings, works, lambda found: protocol.BatchReply(verdicts=found))

    async def admit(self, body: protocol.AdmitRequest, request: Request) -> Response:
        """Whether a task can tell right answers from lazy ones."""
        return await self.reply(request, body.settings, [body.run])

    async def trace(self, body: protocol.TraceRequest, request: Request) -> Response:
        """The reference's ops and shapes."""
        return await self.reply(request, body.settings, [body.run])

    async def graph(self, body: protocol.GraphRequest, request: Request) -> Response:
        """What the reference computes, as a typed graph."""
        return await self.reply(request, body.settings, [body.run])

    def settings(self, body: protocol.Request, every_key: bool = False) -> dict[str, Any]:
        """The settings and the GPU that answers would be judged with.

        The first release's client refuses keys that it does not know, so later ones are given only on request.
        """
        hidden = None if every_key else {"settings": protocol.LATER_SETTINGS}
        return self._host.describe(body.settings).model_dump(mode="json", exclude=hidden)

    async def health(self) -> Response:
        problem = "the judge is shutting down" if self._host.stopping else self._metrics.problem
        state = {"gpu": self._host.backend.gpu, "queue": self._host.open, "queue_limit": self._host.queue}
        if problem is not None:
            return JSONResponse({"status": "unhealthy", "error": problem} | state, 503)
        return JSONResponse({"status": "healthy"} | state)

    async def prometheus(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def evaluate(self, body: kernelgym.GymRequest, request: Request) -> Response:
        """KernelGYM's request for one answer."""
        return JSONResponse((await self._evaluate(request, [body]))[0])

    async def evaluate_batch(self, body: kernelgym.GymBatch, request: Request) -> Response:
        """KernelGYM's request for many."""
        return JSONResponse(body.result(await self._evaluate(request, body.tasks)))

    async def result(self, task_id: str, request: Request) -> Response:
        """The result of a request to `/evaluate`. One that was refused for the moment is tried again now."""
        if postponed := self._ledger.postponed.get(task_id):
            try:
                return JSONResponse((await self._evaluate(request, [postponed]))[0])
            except Refused as refused:
                if refused.code not in TRY_AGAIN:
                    raise
                return JSONResponse({"task_id": task_id, "status": "pending", "error_message": str(refused)})
        if task_id not in self._ledger.results:
            raise Refused(404, f"task_id: {task_id!r} is not among the last {kernelgym.KEPT_RESULTS:,} results")
        return JSONResponse(self._ledger.results[task_id])

    async def _evaluate(self, request: Request, rows: Sequence[kernelgym.GymRequest]) -> list[dict[str, Any]]:
        def settings(row: kernelgym.GymRequest) -> Settings:
            usual = self._host.fit(Settings(**row.changes())).timeout
            return Settings(**row.changes(), timeout=min(row.timeout or usual, usual))

        def evaluating(row: kernelgym.GymRequest) -> Work:
            judging = self.judging(row.row())
            return lambda backend: row.result(judging(backend), backend.settings, time.monotonic() - start)

        start = time.monotonic()
        try:
            works = await asyncio.to_thread(lambda: [(settings(row), evaluating(row)) for row in rows])
            results = await self._wait(request, await asyncio.to_thread(self._host.submit, works))
        except Refused as refused:
            if refused.code in TRY_AGAIN:
                for row in rows:
                    self._ledger.postpone(row)
            raise
        for result in results:
            self._ledger.finish(result)
        return results

    def judging(self, row: Submission) -> Callable[[Backend], Verdict]:
        """The work of judging `row`, which the metrics count."""
        arrival = time.monotonic()

        def work(backend: Backend) -> Verdict:
            verdict = row.run(backend)
            self._metrics.observe(verdict, time.monotonic() - arrival)
            return verdict

        return work

    async def reply(
        self,
        request: Request,
        settings: Settings,
        works: Sequence[Work],
        join: Callable[[list[Any]], Record] = lambda results: results[0],
    ) -> Response:
        """Queue `works`, and answer with their results."""
        futures = await asyncio.to_thread(self._host.submit, [(settings, work) for work in works])
        if protocol.HEARTBEAT not in request.headers:
            return Response(join(await self._wait(request, futures)).model_dump_json(), media_type=JSON)

        async def beating() -> AsyncIterator[str]:
            try:
                async with contextlib.aclosing(self._ticks(futures)) as ticks:
                    async for _ in ticks:
                        yield "\n"
                yield join(_results(futures)).model_dump_json()
            except Refused as refused:  # The status has gone out already.
                yield Problem(error=str(refused)).model_dump_json()

        return StreamingResponse(beating(), media_type=JSON)

    async def _wait(self, request: Request, futures: list[Future[Any]]) -> list[Any]:
        async with contextlib.aclosing(self._ticks(futures)) as ticks:
            async for _ in ticks:
                if await request.is_disconnected():
                    raise Refused(499, "the client has left")
        return _results(futures)

    async def _ticks(self, futures: list[Future[Any]]) -> AsyncGenerator[None, None]:
        """One a second until all are done. What has not begun is dropped if nobody waits for it any more."""
        done = asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
        try:
            while (await asyncio.wait([done], timeout=TICK_SECONDS))[1]:
                self._host.check_running()
                yield
        finally:
            for future in futures:
                future.cancel()


def _results(futures: list[Future[Any]]) -> list[Any]:
    try:
        return [future.result() for future in futures]
    except CancelledError:
        raise Refused(503, "the judge is shutting down") from None
