"""The sanitizer's pass over an answer that the interpreter did not judge: on its own plan, or on a shrunk task's."""

import functools
import threading

from kernelloop.sandbox.process.jail import Limits
from kernelloop.sandbox.process.wire import Broken
from kernelloop.sandbox.protocol.jobs import Assignment, Recording
from kernelloop.sandbox.protocol.sanitizing import ConfirmSuspect, SanitizePlan, SanitizerReport
from kernelloop.sandbox.runtime.stages import StageRunner
from kernelloop.sandbox.runtime.task_cache import TaskCache
from kernelloop.sandbox.types import Refusal, Status
from kernelloop.tasks import Task
from kernelloop.tasks.resize import shrunk

SHRUNK_ELEMENTS = 1 << 18
RECORD_SECONDS, REPLY_SECONDS = 30, 120
CACHED_TASKS = 4096
ADDRESS_SPACE = 1 << 41
"""For buffers of the real sizes, of which only a few pages are touched."""

Recorded = tuple[Recording, bytes]


class Sanitizer:
    """Shared by all of a judge's verdicts."""

    def __init__(self, stages: StageRunner, cache: TaskCache, most_elements: int) -> None:
        """`most_elements` bounds the largest tensor of a task that is interpreted."""
        self._stages, self._cache, self._most_elements = stages, cache, most_elements
        self._cores = threading.Semaphore(stages.settings.jobs or 1)
        self._smaller = functools.lru_cache(CACHED_TASKS)(self._shrink)

    def check(self, task: Task, assignment: Assignment, recorded: Recorded | None) -> str:
        """Raise a finding as `wrong`, or say for the verdict how far the answer was sanitized.

        `recorded` is the answer's plan for `task`, unless the live engine ran it.
        """
        try:
            found, note = self._examine(task, assignment, recorded)
        except Refusal as refusal:
            if refusal.status is Status.JUDGE_ERROR:
                raise
            return f"not sanitized: {refusal.message.splitlines()[0][:500]}"
        if found:
            raise Refusal(Status.WRONG, note)
        return note

    def _examine(self, task: Task, assignment: Assignment, recorded: Recorded | None) -> tuple[bool, str]:
        """Whether there is a finding, and its message or else the note."""
        small = self._smaller(task)
        if small is None:
            return False, "not sanitized: the task is too large to interpret, and could not be shrunk"
        info, is_shrunk = self._cache.info(small), small != task
        where = f" with inputs shrunk to {', '.join(map(str, info.trace.inputs.values()))}" if is_shrunk else ""
        if is_shrunk:
            recording, blob = self._record(assignment.model_copy(update={"task": small.source, "info": info}), where)
        else:
            recording, blob = recorded or self._record(assignment)
        training = assignment.settings.protocol == "kernelbench"
        job = SanitizePlan(task=small.source, info=info, plan=recording.plan, training=training, shrunk=is_shrunk)
        report = self._run(job, blob, Limits())
        problem = report.problem
        if report.suspect and report.certain:
            return True, f"{report.suspect.message} (found{where})" if is_shrunk else report.suspect.message
        if report.suspect:
            real, blob = recorded or self._record(assignment)
            again = ConfirmSuspect(plan=real.plan, suspect=report.suspect)
            if confirmed := self._run(again, blob, Limits(memory=ADDRESS_SPACE)).suspect:
                return True, confirmed.message
            problem = f"the kernel {report.suspect.kernel} seems to be meant for the real sizes alone"
        if not problem:
            return False, f"sanitized{where}"
        if report.done:
            return False, f"sanitized{where}, in {report.done} of {job.configurations} configurations: {problem}"
        return False, f"not sanitized{where}: {problem}"

    def _shrink(self, task: Task) -> Task | None:
        """The task itself if it is small, or if no smaller form of it runs and the interpreter can still take it."""
        trace = self._cache.info(task).trace
        if trace.largest() <= SHRUNK_ELEMENTS:
            return task
        best, size = task, trace.largest()
        for candidate in shrunk(task, [spec.shape for spec in trace.tensors()], SHRUNK_ELEMENTS):
            try:
                largest = self._cache.info(candidate).trace.largest()
            except Refusal as refusal:
                if refusal.status is Status.JUDGE_ERROR:
                    raise
                continue
            if 0 < largest < size:
                best, size = candidate, largest
            if size <= SHRUNK_ELEMENTS:
                break
        return best if size <= self._most_elements else None

    def _record(self, assignment: Assignment, where: str = "") -> Recorded:
        settings = assignment.settings.model_copy(update={"timeout": min(assignment.settings.timeout, RECORD_SECONDS)})
        try:
            return self._stages.record(assignment.model_copy(update={"settings": settings}), {})
        except Refusal as refusal:
            raise Refusal(refusal.status, f"it could not be recorded{where}: {refusal.message}") from None

    def _run(self, job: SanitizePlan | ConfirmSuspect, blob: bytes, limits: Limits) -> SanitizerReport:
        with self._cores:
            child = self._stages.fork_server.start("sanitize", limits)
            try:
                child.channel.send(job, blob)
                return SanitizerReport.model_validate_json(child.channel.receive(timeout=REPLY_SECONDS).text)
            except (Broken, TimeoutError):
                return SanitizerReport(problem=f"the interpreter {child.stop(dying=True).reason or 'did not answer'}")
            finally:
                child.stop()
