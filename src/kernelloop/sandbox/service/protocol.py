"""What a client and a judge elsewhere say to each other. Dask carries the same JSON and status codes as HTTP."""

import os
import re
from typing import Literal

from pydantic import Field

from kernelloop.core.errors import UserError
from kernelloop.core.record import Record
from kernelloop.graph import Graph, Trace
from kernelloop.sandbox.backend import Backend
from kernelloop.sandbox.types import Admission, Settings, Verdict
from kernelloop.tasks import Task

TOKEN = "KERNELLOOP_TOKEN"
HEARTBEAT = "x-kernelloop-heartbeat"
"""A request with this header gets a blank line each second until its reply, so that silence means an outage."""
MAX_ROWS = 1024


class Refused(Exception):
    """A request that gets no result, with the HTTP status that says why."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Problem(Record):
    """The body of a refusal."""

    error: str


class Request(Record):
    """What any request may hold."""

    settings: Settings = Settings()


LATER_SETTINGS = {"sanitize", "narrow_products", "cache_mb"}


class Description(Record):
    """The reply to a bare `Request`: how its answers would be judged."""

    version: Literal[1] = 1
    settings: Settings
    gpu: str | None
    target: str
    threads: int = Field(ge=1)
    """How many requests at a time keep the judge busy."""


class Traced(Record):
    """The reply to a `TraceRequest`."""

    trace: Trace | str
    """Or why there is none."""


class GraphReply(Record):
    """A task's graph, or why there is none."""

    graph: Graph | str


class Submission(Record):
    """A task and an answer to it, as text."""

    task: str
    answer: str

    def run(self, backend: Backend) -> Verdict:
        return backend.verdict(Task("task", self.task), self.answer)


class JudgeRequest(Request, Submission):
    """Asks for one verdict."""


class BatchRequest(Request):
    """Asks for a verdict on each row."""

    rows: list[Submission] = Field(min_length=1, max_length=MAX_ROWS)


class BatchReply(Record):
    """The verdicts of a batch, in the order of its rows."""

    verdicts: list[Verdict]


class AdmitRequest(Request):
    """Asks whether a task can tell right answers from lazy ones."""

    task: str
    name: str = "task"

    def run(self, backend: Backend) -> Admission:
        return backend.admit(Task(self.name, self.task))


class TraceRequest(Request):
    """Asks for the ops and shapes of a task's reference."""

    task: str

    def run(self, backend: Backend) -> Traced:
        return Traced(trace=backend.trace(Task("task", self.task)))


class GraphRequest(Request):
    """Asks for a task's graph."""

    task: str

    def run(self, backend: Backend) -> GraphReply:
        return GraphReply(graph=backend.graph(Task("task", self.task)))


def token() -> str | None:
    value = os.environ.get(TOKEN, "").strip()
    if not re.fullmatch(r"[!-~]*", value):
        raise UserError(f"{TOKEN} must be printable ASCII, without spaces")
    return value or None
