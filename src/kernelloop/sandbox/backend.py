"""What does a judge's work, and the back end that does it on this machine."""

import contextlib
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.graph import Graph, Trace
from kernelloop.graph.packing import unpack
from kernelloop.sandbox.protocol.jobs import Assignment, Target
from kernelloop.sandbox.protocol.messages import tidy
from kernelloop.sandbox.runtime.judgement import INTERPRETED_ELEMENTS, Judgement, normalised
from kernelloop.sandbox.runtime.precompiler import Precompiler
from kernelloop.sandbox.runtime.sanitizer import Sanitizer
from kernelloop.sandbox.runtime.stages import StageRunner
from kernelloop.sandbox.runtime.task_cache import TaskCache
from kernelloop.sandbox.settings import resolve
from kernelloop.sandbox.types import Admission, Refusal, Settings, Status, Verdict
from kernelloop.tasks import Task


class Backend(Protocol):
    """What stands behind a `Judge`. Its methods block, and `threads` calls at a time keep it busy."""

    settings: Settings
    gpu: str | None
    target: str
    threads: int

    def verdict(self, task: Task, answer: str) -> Verdict: ...

    def admit(self, task: Task) -> Admission: ...

    def trace(self, task: Task) -> Trace | str:
        """Or why there is none."""

    def graph(self, task: Task) -> Graph | str:
        """Or why there is none."""

    def fit(self, changes: Mapping[str, Any]) -> Settings:
        """The settings that it would have, had it been started with these changes."""

    def variant(self, settings: Settings) -> "Backend":
        """A back end with settings from `fit`, on the same hardware."""

    def close(self) -> None: ...


class Local:
    """The back end that judges on this machine."""

    def __init__(self, settings: Settings, base: "Local | None" = None) -> None:
        self._given = settings
        self.settings, found = resolve(settings)
        self._target: Target = base._target if base else found
        self.gpu = self._target.name if self.settings.device == "cuda" else None
        self.target = "sm_{}{} with {} SMs".format(*self._target.capability, self._target.multiprocessors)
        stages = StageRunner(self.settings, self._target, base._stages if base else None)
        self._stages: StageRunner = stages
        self.threads = 2 * (self.settings.jobs or 1) + stages.pool.size
        self._admissions = ThreadPoolExecutor(self.threads)
        self._cache = TaskCache(stages, self._admissions)
        self._precompiler = Precompiler(stages)
        self._sanitizer = Sanitizer(stages, self._cache, INTERPRETED_ELEMENTS) if self.settings.sanitize else None
        self._end = stages.pool.close if base else weakref.finalize(self, stages.fork_server.close)

    def close(self) -> None:
        self._precompiler.close()
        self._end()
        self._admissions.shutdown(wait=False)

    def verdict(self, task: Task, answer: str) -> Verdict:
        return Judgement(self._stages, self._cache, self.gpu, self._precompiler, self._sanitizer).verdict(task, answer)

    def prepare(self, task: Task, answer: str) -> None:
        if self.settings.engine != "live" and answer.strip():
            with contextlib.suppress(Refusal):  # The verdict will say so.
                info, text = self._cache.info(task), normalised(answer)
                self._precompiler.start(Assignment(task=task.source, info=info, answer=text, settings=self.settings))

    def admit(self, task: Task) -> Admission:
        try:
            calibration = self._cache.calibration(task)
        except Refusal as refusal:
            ours = refusal.status is Status.JUDGE_ERROR
            return Admission(name=task.name, admitted=False, reason=tidy(refusal.message), judge_failed=ours)
        return Admission(name=task.name, admitted=True, reason=calibration.note)

    def trace(self, task: Task) -> Trace | str:
        try:
            return self._cache.info(task).trace
        except Refusal as refusal:
            return _tasks_fault(refusal)

    def graph(self, task: Task) -> Graph | str:
        try:
            found = unpack(self._cache.packed_graph(task))
        except Refusal as refusal:
            return _tasks_fault(refusal)
        return tidy(found) if isinstance(found, str) else found

    def fit(self, changes: Mapping[str, Any]) -> Settings:
        if self.gpu is None and (changes.get("device") == "cuda" or changes.get("engine") == "replay"):
            raise UserError(f"{'device' if changes.get('device') == 'cuda' else 'engine'}: this judge has no GPU")
        # With a GPU, the device follows from the engine, and the other way round.
        left_out = {"device", "engine"} if changes.get("device") == "cpu" else {"device"}
        given = self._given.model_dump(exclude_unset=True, exclude=left_out if self.gpu else None)
        return resolve(Settings.model_validate(given | ({} if self.gpu else {"device": "cpu"}) | dict(changes)))[0]

    def variant(self, settings: Settings) -> "Local":
        return Local(settings, base=self)


def _tasks_fault(refusal: Refusal) -> str:
    """Its message. A failure of the judge's own says nothing of the task, and is raised."""
    if refusal.status is Status.JUDGE_ERROR:
        raise JudgeOutage(tidy(refusal.message)) from None
    return tidy(refusal.message)
