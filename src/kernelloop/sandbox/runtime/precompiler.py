"""Recordings that are made before their verdicts are asked for. That takes no GPU."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from kernelloop.sandbox.protocol.jobs import Assignment, Recording
from kernelloop.sandbox.runtime.stages import StageRunner

MAX_KEPT = 1024
MAX_BYTES, MAX_STEPS = 1 << 22, 1000
"""A larger recording is not kept, and is made again when it is needed."""

Made = tuple[Recording, bytes, dict[str, float]]


class Precompiler:
    """Records answers in the background, and keeps each recording for one verdict."""

    def __init__(self, stages: StageRunner) -> None:
        self._stages, self._threads = stages, ThreadPoolExecutor(stages.settings.jobs)
        self._kept: OrderedDict[tuple[str, str], Future[Made | None]] = OrderedDict()
        self._lock = threading.Lock()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def start(self, assignment: Assignment) -> None:
        with self._lock:
            if (key := (assignment.task, assignment.answer)) not in self._kept:
                self._kept[key] = self._threads.submit(self._make, assignment)
            if len(self._kept) > MAX_KEPT:
                self._kept.popitem(last=False)[1].cancel()

    def _make(self, assignment: Assignment) -> Made | None:
        seconds: dict[str, float] = {}
        recording, blob = self._stages.record(assignment, seconds)
        return (
            (recording, blob, seconds) if len(blob) <= MAX_BYTES and len(recording.plan.forward) <= MAX_STEPS else None
        )

    def record(self, assignment: Assignment, seconds: dict[str, float]) -> tuple[Recording, bytes]:
        """As `StageRunner.record`. Each recording made ahead serves one verdict."""
        with self._lock:
            begun = None if assignment.by_order else self._kept.pop((assignment.task, assignment.answer), None)
        if begun is None or begun.cancel() or (made := begun.result()) is None:
            return self._stages.record(assignment, seconds)
        seconds.update(made[2])
        return made[0], made[1]
