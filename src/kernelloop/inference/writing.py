"""`write`: the search, a last check of the very file, and the file."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelloop.core.errors import UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.progress import say
from kernelloop.inference.solving import Budget, Unsolved, solve
from kernelloop.policy import SHIPPED, Generator, ModelSpec, open_model
from kernelloop.policy.prompt import prompt_for
from kernelloop.sandbox import Judge, Settings, Verdict
from kernelloop.sandbox.runtime.judgement import INTERPRETED_ELEMENTS
from kernelloop.search.types import Scored
from kernelloop.tasks import Task

if TYPE_CHECKING:
    from torch import nn

CONFIRMATIONS = 3


@dataclass(frozen=True)
class Written:
    """The kernel that `write` found, with its verdict."""

    task: Task
    source: str
    """A standalone file that defines `ModelNew`."""
    verdict: Verdict
    confirmed: bool
    """Whether `source` also passed under the `live` engine, which takes a GPU."""

    @property
    def summary(self) -> str:
        return _summary(self.verdict)

    def save(self, path: str | Path) -> None:
        write_atomic(path, self.source)

    def load(self, weights_from: "nn.Module") -> "nn.Module":
        """`ModelNew` with that module's weights. This runs the task's and the model's Python outside the jail."""
        from kernelloop.inference.modules import load

        return load(self.task, self.source, weights_from)


def write(
    task: "Task | nn.Module",
    example_inputs: Sequence[Any] | None = None,
    *,
    model: str | Path | ModelSpec | Generator = SHIPPED,
    judge: Judge | None = None,
    budget: Budget | None = None,
) -> Written:
    """The fastest correct answer that `model` finds within `budget`. Raises `Unsolved` if it finds none.

    A module needs `example_inputs`. Answers are always sanitized, but a judge of your own gives hardware feedback
    only with the setting `profile`.
    """
    if not isinstance(task, Task):
        from kernelloop.inference.modules import task_of

        task = task_of(task, example_inputs)
    elif example_inputs is not None:
        raise UserError("example_inputs are for a module: a task has get_inputs()")
    model = open_model(model, judge.model_device if judge else None)
    with contextlib.nullcontext(judge) if judge else Judge(Settings(profile=True, sanitize=True)) as judge:
        trace = judge.trace(task)
        if judge.gpu is None and trace.largest() > INTERPRETED_ELEMENTS:
            raise Unsolved(
                f"without a GPU no answer can be checked on a tensor of {trace.largest():,} elements: "
                f"make the task's tensors at most {INTERPRETED_ELEMENTS:,}, or use a judge with a GPU"
            )
        if not (admission := judge.admit(task)).admitted:
            raise UserError(f"{task.name}: {admission.reason}")
        prompt = prompt_for(task, trace, judge)
        with _sanitizing(judge) as strict:
            correct = solve(task, prompt, model, strict, budget or Budget())
        return _confirmed(task, correct, judge)


def _sanitizing(judge: Judge) -> contextlib.AbstractContextManager[Judge]:
    """`judge`, or a variant of it that sanitizes. The interpreter always does."""
    if not judge.settings.sanitize and judge.settings.engine != "interpret":
        try:
            return judge.variant(sanitize=True)
        except UserError as error:
            say(f"warning: this judge cannot sanitize, so races and stray reads may go unnoticed: {error}")
    return contextlib.nullcontext(judge)


def _confirmed(task: Task, candidates: list[Scored], judge: Judge) -> Written:
    """Replay checked what the answer recorded. Only `live` shows that its Python does the same."""
    files = [(_file(task, candidate.code, verdict), verdict) for candidate, verdict in candidates[:CONFIRMATIONS]]
    if judge.gpu is None or judge.settings.engine == "live":
        return Written(task, *files[0], confirmed=judge.gpu is not None)
    with judge.variant(engine="live", sanitize=False) as live:
        for source, verdict in files:
            if (again := live.judge(task, source)).correct:
                return Written(task, source, verdict, confirmed=True)
            say(f"An answer that passed in replay is {again.status} when it runs live: {again.message[:300]}")
    raise Unsolved(f"the best {len(files)} answers passed in replay, but not when they ran live")


def _file(task: Task, code: str, verdict: Verdict) -> str:
    name = re.sub(r"[^\w./-]", "_", task.name)[:80]
    return (
        f"# Model-written with kernelloop, for the task {name} and its shapes and constructor arguments.\n"
        f"# {' '.join(_summary(verdict).split())}\n\n{code.strip()}\n"
    )


def _summary(verdict: Verdict) -> str:
    if verdict.speedup is None:
        return "It is correct on the CPU's interpreter. It was not timed, and has not run on a GPU."
    slower = "SLOWER than PyTorch, at " if verdict.speedup < 1 else ""
    times = f"{verdict.time_ms:.3g} ms against {verdict.baseline_ms:.3g} ms on {verdict.gpu}"
    return f"It is correct, and {slower}{verdict.speedup:.2f}x the baseline's speed ({times})."
