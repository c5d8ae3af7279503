"""`write`: the search, a last check of the very file, and the file."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.progress import printable, say
from kernelloop.graph import Graph
from kernelloop.graph.fragments import OPERATORS_FOR_A_MODEL, Fragment, cut
from kernelloop.inference.solving import WRITER, Authors, Budget, Model, Search, Unsolved, origin_of
from kernelloop.sandbox import Judge, Settings, Status, Verdict
from kernelloop.sandbox.runtime.judgement import INTERPRETED_ELEMENTS
from kernelloop.tasks import Task

if TYPE_CHECKING:
    from torch import nn

    from kernelloop.inference.capture import Captured
    from kernelloop.inference.fragmenting import FragmentSearch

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
    origin: str = ""
    """`writer`, or the model's name. The authors of a task's fragments are joined by ` + `."""
    fragments: int = 0
    """How many fragments it was written in, if not whole."""
    captured: "Captured | None" = field(default=None, repr=False, compare=False)

    @property
    def summary(self) -> str:
        return _summary(self.verdict)

    @property
    def speedup_over_compile(self) -> float | None:
        return _over(self.verdict).get("torch.compile")

    def save(self, path: str | Path) -> None:
        write_atomic(path, self.source)

    def load(self, weights_from: "nn.Module | Callable[..., Any]") -> "nn.Module":
        """A module to use in that one's place, with the same weights. Calls that are not the task's run in PyTorch.

        This runs the task's and the answer's Python outside the jail.
        """
        from kernelloop.inference.loading import load

        return load(self.task, self.source, weights_from, self.captured)


class _Found(NamedTuple):
    """A correct answer, as the kernels' part of a file."""

    kernels: str
    verdict: Verdict
    origin: str
    fragments: int = 0


def write(
    task: "Task | nn.Module | Callable[..., Any]",
    example_inputs: Sequence[Any] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    model: Model | None = None,
    proposers: Sequence[Model] | None = None,
    judge: Judge | None = None,
    budget: Budget | None = None,
) -> Written:
    """The fastest correct answer that is found within `budget`. Raises `Unsolved` if there is none.

    `model` and `proposers`, which may name `"writer"`, are asked; without either, the writer and the shipped model.
    A module or a function needs examples. Answers are always sanitized, but a judge of your own gives hardware
    feedback only with the setting `profile`.
    """
    captured = None
    if not isinstance(task, Task):
        captured = _capture(task, example_inputs, example_kwargs)
        task = captured.task
    elif example_inputs is not None or example_kwargs is not None:
        raise UserError("example_inputs are for a module: a task has get_inputs()")
    authors = Authors.of(model, proposers, judge.model_device if judge else None)
    with contextlib.nullcontext(judge) if judge else Judge(Settings(profile=True, sanitize=True)) as judge:
        trace = judge.trace(task)
        if judge.gpu is None and trace.largest() > INTERPRETED_ELEMENTS:
            raise Unsolved(
                f"without a GPU no answer can be checked on a tensor of {trace.largest():,} elements: "
                f"make the task's tensors at most {INTERPRETED_ELEMENTS:,}, or use a judge with a GPU"
            )
        if not (admission := judge.admit(task)).admitted:
            raise UserError(f"{task.name}: {admission.reason}")
        with sanitizing(judge) as strict:
            found = _search(task, authors, judge, strict, budget or Budget())
        return _confirmed(task, found, judge, captured)


def _capture(module: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> "Captured":
    from kernelloop.inference.calls import CallArguments, as_module
    from kernelloop.inference.capture import capture
    from kernelloop.inference.twin import original_of

    if not callable(module):
        raise UserError(f"expected a Task, an nn.Module or a function, not a {type(module).__name__}")
    if args is None and kwargs is None:
        raise UserError("a module needs example_inputs")
    return capture(as_module(original_of(module)), CallArguments.of(() if args is None else args, kwargs))


def sanitizing(judge: Judge) -> contextlib.AbstractContextManager[Judge]:
    """`judge`, or a variant of it that sanitizes. The interpreter always does."""
    if not judge.settings.sanitize and judge.settings.engine != "interpret":
        try:
            return judge.variant(sanitize=True)
        except UserError as error:
            say(f"warning: this judge cannot sanitize, so races and stray reads may go unnoticed: {error}")
    return contextlib.nullcontext(judge)


def _search(task: Task, authors: Authors, judge: Judge, strict: Judge, budget: Budget) -> list[_Found]:
    """The task whole, and failing that in fragments, each of which is checked alone and then as part of the whole."""
    from kernelloop.inference.fragmenting import FragmentSearch, simpler
    from kernelloop.inference.standalone.file import one_answer

    search = Search([task], strict, budget)
    search.ask(authors if budget.whole or len(_cut(task, judge)[1]) < 2 else authors._replace(models={}), judge)
    try:
        answers, weights = search.answers(task)[:CONFIRMATIONS], judge.trace(task).weights
        return [_Found(one_answer(a.code, bool(a.reply), weights), verdict, origin_of(a)) for a, verdict in answers]
    except Unsolved as unsolved:
        if not authors.models:
            raise
        before = str(unsolved)
    graph, fragments = _cut(task, judge)
    if graph is not None and len(fragments) == 1:
        fragments = simpler(graph, fragments[0])
    if graph is None or not fragments:
        raise Unsolved(before)
    distinct = len({fragment.digest for fragment in fragments})
    say(f"Trying {task.name} in {len(fragments)} fragments, of which {distinct} are distinct")
    parts = FragmentSearch(authors, judge, strict, budget, search.deadline)
    try:
        return [_joined(task, graph, parts.solve(graph, fragments), parts, judge, strict)]
    except Unsolved as unsolved:
        raise Unsolved(f"{before}. In fragments, {unsolved}".removeprefix(". ")) from None


def _cut(task: Task, judge: Judge) -> tuple[Graph | None, list[Fragment]]:
    (graph,) = judge.graph_many([task])
    return graph, [] if graph is None or graph.data_dependent else cut(graph, OPERATORS_FOR_A_MODEL)


def _joined(
    task: Task, graph: Graph, fragments: list[Fragment], parts: "FragmentSearch", judge: Judge, strict: Judge
) -> _Found:
    from kernelloop.inference.standalone.file import coverage_of, standalone_file
    from kernelloop.inference.standalone.piecewise import joined

    try:
        kernels = joined(graph, fragments, parts.answers)
    except UserError as error:
        raise Unsolved(f"each passed, but they cannot be joined: {error}") from None
    verdict = strict.judge(task, standalone_file("", kernels, coverage_of(task, judge, None)))
    if not verdict.correct:
        raise _failure(f"each passed, but the whole is {verdict.status}", verdict)
    return _Found(kernels, verdict, " + ".join(dict.fromkeys(parts.origins)), len(fragments))


def _failure(what: str, verdict: Verdict) -> UserError:
    """A failure of the judge does not show that the task is unsolved."""
    if verdict.status is Status.JUDGE_ERROR:
        return JudgeOutage(f"the judge failed in the last check: {verdict.message[:300]}")
    return Unsolved(f"{what}: {verdict.message[:300]}")


def _confirmed(task: Task, candidates: Sequence[_Found], judge: Judge, captured: "Captured | None") -> Written:
    """The very file is judged. Replay checked what an answer recorded: only `live` shows that its Python does that."""
    from kernelloop.inference.standalone.file import coverage_of, standalone_file

    coverage, on_gpu = coverage_of(task, judge, captured.state if captured else None), judge.gpu is not None
    how = "when they ran live" if on_gpu else "as a standalone file"
    changes = {"engine": "live", "sanitize": False, "all_baselines": True}
    with judge.variant(**changes) if on_gpu else contextlib.nullcontext(judge) as last:
        for found in candidates:
            if (again := last.judge(task, standalone_file("", found.kernels, coverage))).correct:
                verdict = found.verdict.model_copy(update={"baselines": again.baselines})
                source = standalone_file(_header(task, found, verdict, judge), found.kernels, coverage)
                return Written(task, source, verdict, on_gpu, found.origin, found.fragments, captured)
            say(f"An answer that passed is {again.status} in its file's last check: {again.message[:300]}")
    raise _failure(f"the best {len(candidates)} answers passed in the search, but not {how}", again)


def _header(task: Task, found: _Found, verdict: Verdict, judge: Judge) -> str:
    def safe(text: str) -> str:
        return re.sub(r"[^\w./+ -]", "_", text)[:120]

    kind = "Rule-generated by kernelloop's writer" if found.origin == WRITER else "Model-written with kernelloop"
    by = "" if found.origin == WRITER else f" ({safe(found.origin)})"
    parts = f", in {found.fragments} fragments" if found.fragments > 1 else ""
    tf32 = " Its float32 products may use TF32." if judge.trace(task).precision == "tf32" else ""
    return (
        f"{kind}{by}{parts}, for the task {safe(task.name)} and its shapes and constructor arguments. "
        f"{printable(_summary(verdict))} It is for inference only.{tf32}"
    )


def _over(verdict: Verdict) -> dict[str, float]:
    """Its speedups over each baseline that was measured in a CUDA graph."""
    if verdict.baselines is None or not verdict.time_ms:
        return {}
    times = {"eager PyTorch": verdict.baselines.graph_ms, "torch.compile": verdict.baselines.compile_ms}
    return {name: time / verdict.time_ms for name, time in times.items() if time}


def _summary(verdict: Verdict) -> str:
    unsanitized = " It could not be sanitized at these sizes." if "not sanitized" in verdict.message else ""
    if verdict.speedup is None:
        return "It is correct on the CPU's interpreter. It was not timed, and has not run on a GPU."
    slower = "SLOWER than PyTorch, at " if verdict.speedup < 1 else ""
    times = f"{verdict.time_ms:.3g} ms against {verdict.baseline_ms:.3g} ms on {verdict.gpu}"
    over = " and ".join(f"{speedup:.2f}x {name}" for name, speedup in _over(verdict).items())
    both = (f" That is {over}." if over else "") + unsanitized
    return f"It is correct, and {slower}{verdict.speedup:.2f}x the baseline's speed ({times}).{both}"
