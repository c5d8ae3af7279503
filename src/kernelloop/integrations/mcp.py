"""The judge and the writer as an agent's tools, on the Model Context Protocol."""

import functools
import threading
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from kernelloop import inference
from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.core.record import Record
from kernelloop.policy.feedback import findings
from kernelloop.policy.prompt import prompt_for
from kernelloop.sandbox import Judge, Verdict
from kernelloop.search.writer import MAX_BUDGET
from kernelloop.tasks import MAX_SOURCE_BYTES, Task

INSTRUCTIONS = """\
Checks and times Triton kernels against a PyTorch reference. Call trace to see a task's ops and rules, write for a \
first answer, judge after each change, and profile to find the slowest step. Only the status `correct` is a pass."""
UNTIMED = "This judge has no GPU, so nothing was timed."

TaskText = Annotated[
    str,
    Field(description="Python that defines Model (an nn.Module), get_inputs() and get_init_inputs(), or its path."),
]
AnswerText = Annotated[
    str, Field(description="Python that defines ModelNew, with Model's constructor and call, or its path.")
]
Schedules = Annotated[int, Field(ge=1, le=MAX_BUDGET, description="How many schedules to try. More take longer.")]


class JudgeResult(Verdict):
    """A verdict, and the same in words."""

    summary: str


class TraceResult(Record):
    """What a task computes, and the rules for an answer to it."""

    prompt: str
    inputs: dict[str, str]
    weights: dict[str, str]
    ops: list[str]
    outputs: list[str]


class WriteResult(Record):
    """An answer that the judge accepts."""

    source: str
    verdict: Verdict
    summary: str


class Tools:
    """The tools. Their docstrings are what the agent reads."""

    def __init__(self, judge: Judge) -> None:
        self._judge, self._lock = judge, threading.Lock()
        self._profiler: Judge | None = None

    def close(self) -> None:
        if self._profiler:
            self._profiler.close()

    def judge(self, task: TaskText, answer: AnswerText) -> JudgeResult:
        """Check an answer against its task in a sandbox, and time it if there is a GPU. Says why it fails."""
        return _result(self._judge.judge(_task(task), _text(answer)))

    def profile(self, task: TaskText, answer: AnswerText) -> JudgeResult:
        """Judge an answer, and also time its slowest steps, with their bandwidth, registers and spills.

        It times eager PyTorch and torch.compile too, so the first call on a task is slow. Times need a GPU.
        """
        with self._lock:
            if self._judge.gpu and not self._profiler:
                self._profiler = self._judge.variant(profile=True, all_baselines=True)
        return _result((self._profiler or self._judge).judge(_task(task), _text(answer)))

    def trace(self, task: TaskText) -> TraceResult:
        """List a task's PyTorch ops with their shapes and dtypes. `prompt` says what an answer may leave to PyTorch."""
        trace = self._judge.trace(loaded := _task(task))
        return TraceResult(
            prompt=prompt_for(loaded, trace, self._judge)[0]["content"],
            inputs={name: str(spec) for name, spec in trace.inputs.items()},
            weights={name: str(spec) for name, spec in trace.weights.items()},
            ops=[*map(str, trace.ops)],
            outputs=[*map(str, trace.outputs)],
        )

    def write(self, task: TaskText, schedules: Schedules = 4) -> WriteResult:
        """Have the rule-based writer answer a task. Returns the source of its fastest correct answer."""
        budget = inference.Budget(verdicts=schedules)
        written = inference.write(_task(task), proposers=["writer"], judge=self._judge, budget=budget)
        return WriteResult(source=written.source, verdict=written.verdict, summary=written.summary)


def server(tools: Tools) -> MCPServer:
    found = MCPServer("kernelloop", instructions=INSTRUCTIONS, version=version("kernelloop"), log_level="WARNING")
    for tool in tools.judge, tools.profile, tools.trace, tools.write:
        found.add_tool(_explaining(tool), annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
    return found


def _explaining(tool: Callable[..., Any]) -> Callable[..., Any]:
    """The SDK hides the message of any error but its own."""

    @functools.wraps(tool)
    def call(**arguments: Any) -> Any:
        try:
            return tool(**arguments)
        except UserError as error:
            raise ToolError(str(error)) from None

    return call


def _result(verdict: Verdict) -> JudgeResult:
    untimed = f"\n{UNTIMED}" if verdict.correct and verdict.gpu is None else ""
    return JudgeResult(**dict(verdict), summary=findings(verdict) + untimed)


def _is_path(given: str) -> bool:
    return "\n" not in given and given.endswith(".py")


def _text(given: str) -> str:
    return read_text(Path(given).expanduser(), MAX_SOURCE_BYTES) if _is_path(given) else given


def _task(given: str) -> Task:
    return Task(Path(given).stem if _is_path(given) else "task", _text(given))
