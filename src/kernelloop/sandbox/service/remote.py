"""The back end for a judge elsewhere. It tries again while that judge is away, and never makes up a verdict."""

import contextlib
import json
import random
import threading
import time
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.progress import say
from kernelloop.core.record import Record
from kernelloop.graph import Graph, Trace
from kernelloop.sandbox.protocol.messages import tidy
from kernelloop.sandbox.service.protocol import Description, GraphReply, Problem, Traced
from kernelloop.sandbox.service.transport import Away, Transport
from kernelloop.sandbox.settings import ASKABLE
from kernelloop.sandbox.types import Admission, Settings, Verdict
from kernelloop.tasks import MAX_SOURCE_BYTES, Task

R = TypeVar("R", bound=Record)
FIRST_CONTACT_SECONDS = 10.0
"""A mistyped address should not take as long to fail as a judge may take to come back."""
LONGEST_PAUSE = 2.0


class _NoRoute(JudgeOutage):
    """The server lacks the route."""


class Remote:
    """The back end whose work is done by a `kernelloop serve` or a Dask cluster."""

    def __init__(self, settings: Settings) -> None:
        assert settings.url
        self._given, self._url = settings, settings.url
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._away_since: float | None = None
        self._gave_up, self._has_graphs = (-LONGEST_PAUSE, ""), True
        self._transport = _transport(self._url, self._closed)
        own = {"url": self._url, "outage_seconds": settings.outage_seconds}
        self._asked = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=set(own))
        patient = "outage_seconds" in settings.model_fields_set
        self._patience = settings.outage_seconds if patient else FIRST_CONTACT_SECONDS
        try:
            found = self._call("settings", Description)
        except BaseException:
            self.close()
            raise
        self.settings = found.settings.model_copy(update=own)
        self.gpu, self.target, self.threads = found.gpu, found.target, min(found.threads, 1024)
        # Each request names all that decides a verdict: a judge that comes back may have been started otherwise.
        # An older judge does not describe the settings that were added since, and would refuse them.
        self._askable = found.settings.model_fields_set & ASKABLE
        self._asked = self.settings.model_dump(mode="json", include={*self._askable, "unsafe_no_jail"})
        self._patience = settings.outage_seconds

    def close(self) -> None:
        self._closed.set()
        self._transport.close()

    def verdict(self, task: Task, answer: str) -> Verdict:
        verdict = self._call("judge", Verdict, task=task.source, answer=answer)
        if verdict.gpu != self.gpu:
            raise JudgeOutage(
                f"the judge at {self._url} now has {verdict.gpu}, whose times do not compare with those of {self.gpu}"
            )
        return verdict

    def admit(self, task: Task) -> Admission:
        return self._call("admit", Admission, task=task.source).model_copy(update={"name": task.name})

    def trace(self, task: Task) -> Trace | str:
        return self._call("trace", Traced, task=task.source).trace

    def graph(self, task: Task) -> Graph | str:
        """A server of the first release has no graphs, so they are made from its traces, as far as those allow."""
        if self._has_graphs:
            try:
                return self._call("graph", GraphReply, task=task.source).graph
            except _NoRoute:
                with self._lock:
                    if self._has_graphs:
                        say(
                            f"The judge at {self._url} is older, and does not show which inputs a task changes in place"
                        )
                    self._has_graphs = False
        if isinstance(trace := self.trace(task), str):
            return trace
        from kernelloop.graph.upgrade import graph_from_trace  # It imports torch.

        try:
            return graph_from_trace(trace)
        except UserError as error:
            return f"{error}, and the judge at {self._url} is too old to give graphs"

    def fit(self, changes: Mapping[str, Any]) -> Settings:
        with contextlib.closing(self._changed(changes)) as other:
            return other.settings

    def variant(self, settings: Settings) -> "Remote":
        return self._changed(settings.model_dump(include=self._askable))

    def _changed(self, changes: Mapping[str, Any]) -> "Remote":
        return Remote(Settings(**self._given.model_dump(exclude_unset=True) | dict(changes)))

    def _call(self, route: str, kind: type[R], **texts: str) -> R:
        # Text past the limit gets the same verdict whatever it holds, so it need not be sent.
        fields = {name: text[: MAX_SOURCE_BYTES + 1].encode(errors="replace").decode() for name, text in texts.items()}
        body = json.dumps(fields | {"settings": self._asked}, ensure_ascii=False)
        first, pause, waited = route == "settings", 0.05, 0.0
        while not self._closed.is_set():
            when, message = self._gave_up
            if time.monotonic() - when < LONGEST_PAUSE:  # The rest of a batch does not wait all over again.
                raise JudgeOutage(message)
            try:
                code, text = self._transport.call(route, body)
            except Away as away:
                code, text = 503, Problem(error=tidy(str(away))).model_dump_json()
            if code == 200:
                with contextlib.suppress(ValidationError):
                    return self._answered(kind.model_validate_json(text))
            if code == 429 and not first:
                self._answered(None)
            elif code in (200, 408, 429) or code >= 500:
                self._missed(_reason(code, text), waited)
                waited += pause
            else:
                error = UserError if first else _NoRoute if code == 404 else JudgeOutage
                raise error(f"the judge at {self._url} refuses: {_reason(code, text)}")
            self._closed.wait(pause * random.uniform(1, 1.2))
            pause = min(2 * pause, LONGEST_PAUSE)
        raise JudgeOutage("the judge is closed")

    def _answered(self, result: Any) -> Any:
        with self._lock:
            if self._away_since is not None:
                say(f"The judge at {self._url} answers again")
            self._away_since = None
        return result

    def _missed(self, reason: str, waited: float) -> None:
        """`waited` ends one request that keeps failing while others succeed."""
        with self._lock:
            now = time.monotonic()
            if self._away_since is None:
                self._away_since = now
                if self._patience > FIRST_CONTACT_SECONDS and not self._closed.is_set():
                    say(f"The judge at {self._url} is away ({reason}): trying again for {self._patience:g} s")
            if max(now - self._away_since, waited) >= self._patience:
                advice = "check that it runs, and the address; judge.outage_seconds sets how long to wait"
                message = f"the judge at {self._url} was away for {self._patience:g} s ({reason}): {advice}"
                self._gave_up = now, message
                raise JudgeOutage(message)


def _transport(url: str, closed: threading.Event) -> Transport:
    if url.startswith("http"):
        from kernelloop.sandbox.service.over_http import OverHttp

        return OverHttp(url, closed)
    try:
        from kernelloop.sandbox.service.over_dask import OverDask
    except ImportError:
        raise UserError(f"{url} is a Dask scheduler, which needs: pip install 'kernelloop[dask]'") from None
    return OverDask(url, closed)


def _reason(code: int, text: str) -> str:
    try:
        return tidy(Problem.model_validate_json(text).error)
    except ValidationError:
        return f"status {code}, and a reply that is not from this version of kernelloop"
