"""The writer as a proposer, and `tune`, which searches with nothing else."""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import kernelloop.compiler
from kernelloop.compiler import Compiler, NoRule
from kernelloop.core.errors import JudgeOutage, UserError, first_line
from kernelloop.core.progress import say
from kernelloop.graph import Graph
from kernelloop.graph.canonical import PromptStyle, as_shown
from kernelloop.sandbox import Judge, Verdict
from kernelloop.sandbox.types import Policy
from kernelloop.search.archive import Chores, MemoryArchive
from kernelloop.search.disk import DiskArchive, gpu_folder
from kernelloop.search.loop import search
from kernelloop.search.schedules import Proposal, fastest, proposals
from kernelloop.search.types import Archive, Candidate, Scored
from kernelloop.search.winners import Winner, Winners
from kernelloop.tasks import Task

BUDGET, MAX_BUDGET = 32, 1024
ROUNDS = 6
"""A budget is spent in about this many rounds after the first."""
MAX_FAILURES = 8
"""A task is given up when so many candidates have failed, and none has passed."""
TASKS_AT_A_TIME = 16
"""Enough to keep the judge busy. Later tasks start from what won on earlier ones."""


class Tuned(NamedTuple):
    """What a search found for one task."""

    task: Task
    candidate: Candidate | None = None
    """The fastest correct one, or failing that the first choice. None if the writer declines the task."""
    verdict: Verdict | None = None
    declined: str = ""
    verdicts: int = 0
    """How many it took, earlier runs included."""


class WriterProposer:
    """A `Proposer` that varies the compiler's schedules, for at most `budget` verdicts a task.

    It keeps no state of its own, so it continues from whatever the archive holds. Without a GPU nothing tells two
    correct candidates apart, and it stops at the first.
    """

    def __init__(
        self,
        graphs: Mapping[Task, Graph],
        judge: Judge,
        budget: int = BUDGET,
        *,
        winners: Winners | None = None,
        style: PromptStyle = "source",
    ) -> None:
        _check(budget)
        self._budget, self._winners = budget, winners or Winners()
        self._batch = math.ceil(budget / ROUNDS) if judge.gpu else 1
        self.rounds = math.ceil(budget / self._batch) + 2 if judge.gpu else min(budget, MAX_FAILURES)
        """How many rounds it may need."""
        self.author = f"writer {compiler_digest()} of the {style}"
        """A changed compiler is another author, with a budget of its own."""
        found = {task: compiler_for(task, graph, judge.settings.policy, style) for task, graph in graphs.items()}
        self.declined = {task: reason for task, reason in found.items() if isinstance(reason, str)}
        self._compilers = {task: compiler for task, compiler in found.items() if not isinstance(compiler, str)}

    def propose(self, round: int, archive: Archive) -> Iterator[list[Candidate]]:
        if not round:  # A kill may have left candidates without a verdict.
            archive.judge()
        histories = self._histories(archive)
        for task in self._compilers:
            history = histories[task]
            if batch := list(islice(self._candidates(task, history), self._wanted(history))):
                yield batch

    def results(self, archive: Archive) -> dict[Task, Tuned]:
        """The best of its own candidates for each task. What won is noted for later searches."""
        found = {task: Tuned(task, declined=reason) for task, reason in self.declined.items()}
        for task, history in self._histories(archive).items():
            best = fastest(history) or history[0]
            found[task] = Tuned(task, *best, verdicts=len(history))
            self._winners.add(_winners(self._compilers[task], best, history))
        return found

    def _histories(self, archive: Archive) -> dict[Task, list[Scored]]:
        found = defaultdict(list)
        for candidate, verdict in archive.scored():
            if candidate.author == self.author and candidate.task in self._compilers:
                found[candidate.task].append((candidate, verdict))
        return found

    def _wanted(self, history: Sequence[Scored]) -> int:
        """How many candidates a task gets in this round."""
        verdicts = [verdict for _, verdict in history]
        if any(verdict.time_ms for verdict in verdicts):
            most = self._budget
        elif all(verdict.status.answers_fault for verdict in verdicts):
            most = min(self._budget, MAX_FAILURES)
        else:  # It is correct and has no time, or the task or the judge is at fault.
            return 0
        return max(0, min(self._batch, most - len(history)))

    def _candidates(self, task: Task, history: Sequence[Scored]) -> Iterator[Candidate]:
        compiler, seen = self._compilers[task], [candidate.schedule for candidate, _ in history]
        codes, round = {each.code for each, _ in history}, max((each.round + 1 for each, _ in history), default=0)
        for partial, parent in self._proposals(compiler, history):
            try:
                with declining():
                    if (schedule := compiler.complete(partial)) in seen:
                        continue
                    code, reasoning = compiler.answer(schedule), compiler.reasoning(schedule)
            except NoRule as error:
                if not seen:
                    self.declined[task] = str(error)
                    return
                say(f"warning: passing over a schedule of {task.name}: {error}")
                continue
            seen.append(schedule)
            if code not in codes:
                codes.add(code)
                sample, varied = len(codes) - 1, parent.key if parent else None
                yield Candidate(task, self.author, sample, round, reasoning, code, schedule=schedule, parent=varied)

    def _proposals(self, compiler: Compiler, history: Sequence[Scored]) -> Iterator[Proposal]:
        if not history:
            yield Proposal({}, None)
        if len(history) < 2:
            yield Proposal(self._winners.schedule(compiler), None)
        if history:
            yield from proposals(compiler, history)


def tune(
    tasks: Iterable[Task],
    judge: Judge,
    budget: int = BUDGET,
    folder: str | Path | None = None,
    *,
    style: PromptStyle = "source",
    chores: Chores | None = None,
) -> Iterator[Tuned]:
    """For each task in order, the writer's fastest correct answer within `budget` verdicts.

    With a `folder`, every candidate is archived there, and the same call continues where a killed one stopped.
    Answers hold nothing that a prompt of `style` hides. `chores` are called while verdicts are awaited.
    """
    _check(budget)
    winners = Winners(gpu_folder(folder, judge) / "winners.jsonl" if folder else None)
    if judge.gpu is None and budget > 1:
        say("No GPU, so no times: search stops at each task's first correct answer")
    with ExitStack() as stack:
        if judge.gpu and budget > 1 and not judge.settings.profile:
            judge = stack.enter_context(judge.variant(profile=True, all_baselines=False))
        waiting = iter(tasks)
        while some := list(islice(waiting, TASKS_AT_A_TIME)):
            traced = dict(zip(some, graphs_or_reasons(some, judge), strict=True))
            graphs = {task: graph for task, graph in traced.items() if isinstance(graph, Graph)}
            proposer = WriterProposer(graphs, judge, budget, winners=winners, style=style)
            archive = DiskArchive(folder, judge, graphs, chores) if folder else MemoryArchive(judge, chores)
            search([proposer], archive, proposer.rounds)
            found = proposer.results(archive)
            yield from (found.get(task) or Tuned(task, declined=str(traced[task])) for task in some)


def graphs_or_reasons(tasks: Sequence[Task], judge: Judge) -> Iterator[Graph | str]:
    for task, graph in zip(tasks, judge.graph_many(tasks), strict=True):
        try:
            yield graph or judge.graph(task)
        except JudgeOutage:
            raise
        except UserError as error:
            yield str(error).removeprefix(f"{task.name}: ")


def compiler_for(task: Task, graph: Graph, policy: Policy | None, style: PromptStyle = "source") -> Compiler | str:
    """Or why there is none."""
    try:
        with declining():
            return Compiler(*as_shown(style, graph, task.source), policy=policy or "library")
    except NoRule as error:
        return str(error)


@contextmanager
def declining() -> Iterator[None]:
    """Makes a fault of the compiler's own a `NoRule`, since one task must not end a long run each time it continues."""
    try:
        yield
    except NoRule:
        raise
    except Exception as error:
        raise NoRule(f"the compiler failed ({type(error).__name__}: {first_line(error)})") from error


def _winners(compiler: Compiler, best: Scored, history: Sequence[Scored]) -> Iterator[Winner]:
    (candidate, verdict), first = best, history[0][1].time_ms
    timed = [each.schedule for each, verdict in history if verdict.time_ms]
    for unit in compiler.units(candidate.schedule):
        if verdict.time_ms and any(schedule.get(unit.name, unit.choice) != unit.choice for schedule in timed):
            gain = first / verdict.time_ms if first else None
            yield Winner(kind=unit.kind, sizes=unit.sizes, choice=unit.choice, first=unit.alternatives[0], gain=gain)


def _check(budget: int) -> None:
    if not 1 <= budget <= MAX_BUDGET:
        raise UserError(f"a budget is from 1 to {MAX_BUDGET:,} verdicts a task, not {budget:,}")


@functools.cache
def compiler_digest() -> str:
    files = sorted(Path(kernelloop.compiler.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:8]
