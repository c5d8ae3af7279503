"""One answer's way to its verdict."""

import contextlib
import time

from kernelloop.sandbox.protocol.jobs import Assignment, CheckAnswer, Measurement
from kernelloop.sandbox.protocol.messages import tidy
from kernelloop.sandbox.runtime.precompiler import Precompiler
from kernelloop.sandbox.runtime.sanitizer import Recorded, Sanitizer
from kernelloop.sandbox.runtime.stages import StageRunner, own_failures
from kernelloop.sandbox.runtime.task_cache import TaskCache
from kernelloop.sandbox.types import Refusal, Status, Verdict
from kernelloop.tasks import MAX_SOURCE_BYTES, Task
from kernelloop.tasks.resize import resized

INTERPRETED_ELEMENTS = 1 << 21


class Judgement:
    """Takes one answer through the stages, and gathers what its verdict reports."""

    def __init__(
        self,
        stages: StageRunner,
        cache: TaskCache,
        gpu: str | None,
        precompiler: Precompiler | None = None,
        sanitizer: Sanitizer | None = None,
    ) -> None:
        self._stages, self._cache, self._gpu, self._settings = stages, cache, gpu, stages.settings
        self._record = (precompiler or stages).record
        self._sanitizer = sanitizer
        self._seconds: dict[str, float] = {}
        self._launches = self._library_calls = 0
        self._sanitized: list[str] = []

    def verdict(self, task: Task, answer: str) -> Verdict:
        figures: dict[str, object] = {}
        try:
            with own_failures():
                status, message = Status.CORRECT, "; ".join(self._pass(task, normalised(answer), figures))
        except Refusal as refusal:
            status, message = refusal.status, refusal.message
        return Verdict.model_validate(
            {
                "status": status,
                "message": tidy(message),
                "engine": self._settings.engine,
                "protocol": self._settings.protocol,
                "launches": self._launches,
                "library_calls": self._library_calls,
                "gpu": self._gpu,
                "stages": {name: round(seconds, 5) for name, seconds in self._seconds.items()},
            }
            | figures
        )

    def _pass(self, task: Task, answer: str, figures: dict[str, object]) -> list[str]:
        """What there is to say of a correct answer."""
        measured = self._run(task, answer, timed=self._gpu is not None)
        notes = ["passed every check", *self._sanitized]
        if self._settings.extra_shapes:
            others = Judgement(self._stages, self._cache, self._gpu)._run_resized(task, answer)
            notes.append(f"also on {others} further shapes")
        if measured.time_ms is None:
            return [*notes, "not timed, for want of a GPU"]
        start, baseline = time.monotonic(), self._cache.baseline(task)
        self._seconds["baseline"] = time.monotonic() - start
        figures |= measured.model_dump()
        figures |= {"baseline_ms": baseline.milliseconds, "speedup": baseline.milliseconds / measured.time_ms}
        if self._settings.all_baselines:
            figures["baselines"] = self._cache.baselines(task)
            if not figures["baselines"]:
                notes.append("the other baselines could not be measured")
        if measured.below_floor:
            notes.append("its time is less than reading the inputs and writing the outputs would take")
        if not baseline.graphed and self._settings.protocol != "kernelbench":
            notes.append("the baseline waits for the host, so it was timed outside a CUDA graph")
        return notes

    def _run(self, task: Task, answer: str, timed: bool) -> Measurement:
        info = self._cache.info(task)
        runnable = self._gpu is not None or info.trace.largest() <= INTERPRETED_ELEMENTS
        if runnable:
            self._cache.start_admitting(task)
        try:
            if not answer.strip():
                raise Refusal(Status.NO_CODE, "the answer holds no code")
            assignment = Assignment(task=task.source, info=info, answer=answer, settings=self._settings)
            return self._check(task, assignment, runnable, timed)
        except Refusal:
            if runnable:  # A bad task is a bad task for every answer.
                self._cache.calibration(task)
            raise

    def _check(self, task: Task, assignment: Assignment, runnable: bool, timed: bool) -> Measurement:
        live = assignment if self._settings.engine == "live" else None
        recording, blob = (None, b"") if live else self._record(assignment, self._seconds)
        self._launches = len(recording.plan.launches) if recording else 0
        self._library_calls = sum(step.kind == "call" for step in recording.plan.forward.forms) if recording else 0
        recorded = (recording, blob) if recording else None
        if not runnable:
            self._sanitize(task, assignment, recorded)
            done = "it compiles and keeps to the policy, but " if recording else ""
            limit = f"a task with a tensor of more than {INTERPRETED_ELEMENTS:,} elements needs a GPU"
            raise Refusal(Status.UNCHECKED, "; ".join([done + limit, *self._sanitized]))
        job = CheckAnswer(
            task=task.source,
            info=assignment.info,
            calibration=self._cache.calibration(task),
            plan=recording.plan if recording else None,
            timed=timed,
        )
        try:
            measured = self._stages.check(job, blob, live, self._seconds)
        except Refusal as refusal:
            if refusal.status is not Status.WRONG:
                raise
            note = recording.matching.note if recording else ""
            if recording and note and recording.matching.ambiguous and not assignment.by_order:
                with contextlib.suppress(Refusal):
                    return self._check(task, assignment.model_copy(update={"by_order": True}), runnable, timed)
            lines = [self._cause(task, assignment, recorded), refusal.message, note]
            raise Refusal(Status.WRONG, "\n".join(filter(None, lines))) from None
        self._launches = measured.launches
        if self._settings.engine != "interpret":
            self._sanitize(task, assignment, recorded)
        return measured

    def _cause(self, task: Task, assignment: Assignment, recorded: Recorded | None) -> str:
        """The sanitizer's finding in an answer that a GPU found wrong. Values alone never show that a race is why."""
        try:
            if self._settings.engine != "interpret":
                self._sanitize(task, assignment, recorded)
        except Refusal as refusal:
            if refusal.status is Status.WRONG:
                return refusal.message
        return ""

    def _sanitize(self, task: Task, assignment: Assignment, recorded: Recorded | None) -> None:
        """For an answer that the interpreter has not run, and so has not sanitized on the way."""
        if self._sanitizer is None:
            return
        start = time.monotonic()
        try:
            self._sanitized = [self._sanitizer.check(task, assignment, recorded)]
        finally:
            self._seconds["sanitize"] = time.monotonic() - start

    def _run_resized(self, task: Task, answer: str) -> int:
        """Judge the answer on the task at other sizes, and say on how many."""
        seen = [self._cache.info(task).trace.inputs]
        for other in resized(task):
            if len(seen) > self._settings.extra_shapes:
                break
            try:
                if (inputs := self._cache.info(other).trace.inputs) in seen:
                    continue
                self._cache.calibration(other)
            except Refusal:
                continue
            seen.append(inputs)
            try:
                self._run(other, answer, timed=False)
            except Refusal as refusal:
                shapes = ", ".join(map(str, inputs.values()))
                raise Refusal(refusal.status, f"with inputs {shapes}: {refusal.message}") from None
        return len(seen) - 1


def normalised(answer: str) -> str:
    if len(answer) > MAX_SOURCE_BYTES or len(encoded := answer.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise Refusal(Status.COMPILE_ERROR, f"the answer is larger than the limit of {MAX_SOURCE_BYTES:,} bytes")
    return encoded.decode().removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
