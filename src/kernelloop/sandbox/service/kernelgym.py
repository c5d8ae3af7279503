"""KernelGYM's requests and results, as in github.com/hkust-nlp/KernelGYM at commit 3a84417."""

import keyword
from collections import OrderedDict
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from kernelloop.sandbox.service.protocol import Refused, Submission
from kernelloop.sandbox.settings import ASKABLE
from kernelloop.sandbox.types import Settings, Status, Verdict

NO_TIME = -1.0
KEPT_RESULTS = 10_000
POSTPONED_CHARACTERS = 256_000_000
_ERROR_CODES = {
    Status.NO_CODE: "VALIDATION_ERROR",
    Status.BAD_TASK: "VALIDATION_ERROR",
    Status.COMPILE_ERROR: "COMPILATION_ERROR",
    Status.RUNTIME_ERROR: "RUNTIME_ERROR",
    Status.UNSUPPORTED: "RUNTIME_ERROR",
    Status.TIMEOUT: "TIMEOUT_ERROR",
    Status.WRONG: "CORRECTNESS_ERROR",
    Status.FALLBACK: "CORRECTNESS_ERROR",
    Status.UNCHECKED: "RESOURCE_ERROR",
}


class GymRequest(BaseModel):
    """KernelGYM's request for one answer. Other keys tune its own checks and caches, and are listed as `ignored`."""

    model_config = ConfigDict(extra="allow")

    task_id: str = Field(min_length=1, max_length=100)
    reference_code: str = Field(min_length=1)
    kernel_code: str
    entry_point: str = Field(default="Model", max_length=200)
    backend: Literal["triton", "cuda"] = "triton"
    reference_backend: Literal["", "pytorch", "eager", "torch_compile", "torch-compile", "compile"] | None = None
    timeout: float | None = Field(default=None, gt=0, le=86_400)
    workflow: Literal["kernelbench"] | None = None
    toolkit: Literal["kernelbench"] = "kernelbench"
    run_correctness: Literal[True] | None = None
    cases: None = None
    cases_code: None = None

    @field_validator("reference_backend", "workflow", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("entry_point")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError("expected the name of a class")
        return name

    def row(self) -> Submission:
        if self.entry_point == "Model":
            return Submission(task=self.reference_code, answer=self.kernel_code)
        name = f"{self.entry_point}New"
        return Submission(
            task=f"{self.reference_code}\n\nModel = {self.entry_point}\n",
            answer=self.kernel_code + (f"\n\nModelNew = {name}\n" if name in self.kernel_code else ""),
        )

    def changes(self) -> dict[str, Any]:
        """All but the timeout, which is a ceiling on the one that follows from these."""
        changes = {"engine": "live"} if self.backend == "cuda" else {}
        if self.reference_backend:
            changes["baseline"] = "compile" if "compile" in self.reference_backend else "eager"
        return changes

    def ignored(self) -> list[str]:
        return [key[:40].encode(errors="replace").decode() for key in sorted(self.model_extra or ())[:32]]

    def result(self, verdict: Verdict, settings: Settings, seconds: float) -> dict[str, Any]:
        if verdict.status is Status.JUDGE_ERROR:  # KernelGYM's client retries a 503, and punishes any other failure.
            raise Refused(503, f"the judge failed: {verdict.message}")
        metadata = {
            "verdict": verdict.model_dump(mode="json", exclude={"stages"}),
            "settings": settings.model_dump(include=set(ASKABLE)),
            "ignored": self.ignored(),
            "num_custom_kernels": verdict.launches,
            "num_total_kernels": verdict.launches + verdict.library_calls,
        }
        if verdict.time_ms is not None and verdict.kernel_share is not None:
            metadata["total_kernel_run_time_in_profiling_us"] = 1000 * verdict.time_ms
            metadata["custom_kernel_cuda_time_in_profiling_us"] = 1000 * verdict.time_ms * verdict.kernel_share
        compiled = verdict.status.compiled
        return {
            "task_id": self.task_id,
            "status": "completed" if compiled and verdict.status is not Status.UNCHECKED else "failed",
            "compiled": compiled,
            "correctness": verdict.correct,
            "decoy_kernel": verdict.status is Status.FALLBACK,
            "reference_runtime": verdict.baseline_ms or NO_TIME,
            "kernel_runtime": verdict.time_ms or NO_TIME,
            "speedup": verdict.speedup or 0.0,
            "metadata": metadata,
            "error_message": None if verdict.correct else verdict.message,
            "error_code": _ERROR_CODES.get(verdict.status),
            "processing_time": round(seconds, 3),
        }


class GymBatch(BaseModel):
    """KernelGYM's request for many answers."""

    batch_id: str = Field(max_length=1000)
    tasks: list[GymRequest] = Field(min_length=1, max_length=100)

    def result(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        failed = sum(result["status"] == "failed" for result in results)
        counts = {"total_tasks": len(results), "completed_tasks": len(results) - failed, "failed_tasks": failed}
        return {"batch_id": self.batch_id, **counts, "results": results, "batch_status": "completed"}


class GymLedger:
    """The latest results by their ids, and the requests that were refused only for the moment.

    After three such refusals KernelGYM's client stops posting and polls for the result, so the request must be kept.
    """

    def __init__(self) -> None:
        self.results: OrderedDict[str, dict[str, Any]] = OrderedDict()
        self.postponed: OrderedDict[str, GymRequest] = OrderedDict()
        self._characters = 0

    def finish(self, result: dict[str, Any]) -> None:
        self._forget(result["task_id"])
        self.results[result["task_id"]] = result
        if len(self.results) > KEPT_RESULTS:
            self.results.popitem(last=False)

    def postpone(self, request: GymRequest) -> None:
        self._forget(request.task_id)
        fields = request.model_dump(include=set(GymRequest.model_fields))
        ignored = dict.fromkeys(request.ignored())  # Their values may be of any size.
        self.postponed[request.task_id] = GymRequest.model_validate(fields | ignored)
        self._characters += _size(request)
        while len(self.postponed) > KEPT_RESULTS or self._characters > POSTPONED_CHARACTERS:
            self._forget(next(iter(self.postponed)))

    def _forget(self, task_id: str) -> None:
        self.results.pop(task_id, None)
        if request := self.postponed.pop(task_id, None):
            self._characters -= _size(request)


def _size(request: GymRequest) -> int:
    return len(request.reference_code) + len(request.kernel_code)
