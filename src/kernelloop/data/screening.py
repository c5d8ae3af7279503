"""The tasks stage: gathers tasks, traces and admits them, and drops duplicates and copies of evaluation tasks."""

import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.journal import Journal
from kernelloop.core.progress import say, track
from kernelloop.data import records
from kernelloop.data.config import MAX_TASKS, CurateConfig
from kernelloop.data.folder import Folder
from kernelloop.data.importers import imported_run, read_import
from kernelloop.data.importers.runs import is_evaluation
from kernelloop.data.importers.sources import UNKNOWN
from kernelloop.data.records import AdmissionRow, Dropped, Evaluated, TaskRow, Why
from kernelloop.data.synthesis import synthesise
from kernelloop.data.tables import write_table
from kernelloop.graph import Graph
from kernelloop.graph.hashing import GraphKeys, keys_of
from kernelloop.sandbox import Judge
from kernelloop.sandbox.service import probe
from kernelloop.tasks import Task
from kernelloop.tasks.suite import load_suite
from kernelloop.tasks.synthesis.splits import Split

T = TypeVar("T")
R = TypeVar("R")


class KeyedTask(NamedTuple):
    """A traced task, and what it is compared by."""

    row: TaskRow
    keys: GraphKeys


def gather_tasks(config: CurateConfig, judge: Judge, folder: Folder) -> None:
    kept, dropped = list(folder.rows(records.TASKS, TaskRow)), list(folder.rows(records.DROPPED, Dropped))
    done = {row.name for row in kept} | {row.name for row in dropped}
    imported, answered = _imported(config, folder)
    total = config.tasks + config.test_tasks + (config.rl_tasks or 0) if config.tasks else 0
    drawn = list(track(synthesise(config), "Synthesising", total)) if len(done - set(imported)) < total else []
    if todo := [row for row in [*drawn, *imported.values()] if row.name not in done]:
        earlier = _keyed_again(kept if config.compares_graphs else [], judge)
        screen = Screen(config, _evaluation(config, judge, folder, begun=bool(done)), earlier, answered)
        total += len(imported)
        with (
            Journal(folder / records.TASKS) as keep,
            Journal(folder / records.DROPPED) as drop,
            Journal(folder / records.ADMISSIONS) as admissions,
        ):
            examined = _each(partial(_examine, judge=judge, screen=screen), todo, judge)
            for asked, found in zip(todo, track(examined, "Tracing", total, max(0, total - len(todo))), strict=True):
                if isinstance(found, JudgeOutage):
                    found = _drop(asked, "judge failed", str(found))
                row = found if isinstance(found, Dropped) else screen.place(*found)
                if isinstance(row, Dropped):
                    drop.append(row.model_dump())
                    dropped.append(row)
                    continue
                if not row.program:
                    admissions.append(AdmissionRow(name=row.name, admitted=True).model_dump())
                keep.append(row.model_dump(mode="json"))
                kept.append(row)
    _report(kept, dropped, folder)


class Screen:
    """Decides on tasks one by one, from those before them, so that a run that continues decides alike."""

    def __init__(
        self,
        config: CurateConfig,
        evaluation: Mapping[str, str],
        kept: Iterable[KeyedTask],
        answered: Collection[str] = (),
    ) -> None:
        self._config, self._evaluation, self._answered = config, evaluation, answered
        self._first: dict[str, str] = {}
        self._tests: dict[str, str] = {}
        self._sides: dict[str, Split] = {}
        self._first_answered: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        for row, keys in kept:
            self._note(row, keys)

    def against_suites(self, row: TaskRow, keys: GraphKeys) -> TaskRow | Dropped:
        match = next((self._evaluation[k] for k in (row.task.digest, *keys.matching) if k in self._evaluation), "")
        if match and keys.operators > 1:
            return _drop(row, "matches evaluation", match)
        return row.model_copy(update={"matches": match})

    def place(self, row: TaskRow, keys: GraphKeys) -> TaskRow | Dropped:
        if not self._config.compares_graphs:
            return row
        if not row.program:
            split = "train" if row.from_run else self._side(keys)
            row = row.model_copy(update={"operators": keys.operators, "split": split})
        if not row.program or self._config.dedupe != "imported":
            test = self._tests.get(keys.matching[0]) if row.split != "test" else None
            if test and keys.operators > 1:
                return _drop(row, "matches evaluation", test)
            may_repeat = row.program and self._config.dedupe == "tests"
            if not may_repeat and (first := self._original(row, keys)) is not None:
                return _drop(row, "duplicate", first)
            row = row.model_copy(update={"matches": row.matches or test or ""})
        self._note(row, keys)
        return row

    def _original(self, row: TaskRow, keys: GraphKeys) -> str | None:
        """The task that it repeats. Answers pass only to a task of the same text, so no other displaces theirs."""
        if row.from_run:
            return self._texts.get(row.task.digest)
        if row.name in self._answered:
            return self._texts.get(row.task.digest) or self._first_answered.get(self._key(row, keys))
        return self._first.get(self._key(row, keys))

    def _side(self, keys: GraphKeys) -> Split:
        """Every so many imported graphs, one is held out with all that match it."""
        count, share = len(self._sides), self._config.test_share
        due = int((count + 1) * share + 1e-9) > int(count * share + 1e-9)
        return self._sides.get(keys.matching[0]) or ("test" if due and keys.exact not in self._first else "train")

    def _key(self, row: TaskRow, keys: GraphKeys) -> str:
        """A single operator may be both tested and trained on."""
        return f"test {keys.exact}" if row.split == "test" else keys.exact

    def _note(self, row: TaskRow, keys: GraphKeys) -> None:
        self._first.setdefault(self._key(row, keys), row.name)
        if row.name in self._answered:
            self._first_answered.setdefault(self._key(row, keys), row.name)
        self._texts.setdefault(row.task.digest, row.name)
        if row.split == "test":
            self._tests.setdefault(keys.matching[0], row.name)
        if not row.program:
            self._sides.setdefault(keys.matching[0], row.split)


def _keys(row: TaskRow, graph: Graph | None) -> GraphKeys:
    """A task without a graph is known by its text alone."""
    if graph is None:
        return GraphKeys((row.task.digest,), row.task.digest, len(row.trace.ops) if row.trace else 0)
    return keys_of(graph)


def _keyed_again(rows: list[TaskRow], judge: Judge) -> Iterator[KeyedTask]:
    """The rows of an earlier run. Those that hold no graph are traced again."""
    graphs = _each(lambda row: row.stored_graph() or _graph(row.task, judge), rows, judge)
    for row, graph in zip(rows, graphs, strict=True):
        yield KeyedTask(row, _keys(row, graph if isinstance(graph, Graph) else None))


def _graph(task: Task, judge: Judge) -> Graph | None:
    return next(judge.graph_many([task]))


def _drop(row: TaskRow, why: Why, detail: str) -> Dropped:
    return Dropped(name=row.name, why=why, detail=detail, provenance=row.provenance, licence=row.licence)


def _each(work: Callable[[T], R], items: Iterable[T], judge: Judge) -> Iterator[R | JudgeOutage]:
    """`work`'s results in order, with the error for an item on which the judge fails though it works on others."""

    def attempt(item: T) -> R | JudgeOutage:
        with suppress(JudgeOutage):
            return work(item)
        unseen = Task("probe", f"{probe.TASK.source}\n# {secrets.token_hex(8)}\n")  # No cache may answer for the judge.
        if (admission := judge.admit(unseen)).judge_failed:
            raise JudgeOutage(f"the judge failed ({admission.reason}): run the command again to continue")
        try:
            return work(item)
        except JudgeOutage as error:
            return error

    pool = ThreadPoolExecutor(2 * (judge.settings.jobs or 1))
    try:
        yield from pool.map(attempt, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _examine(row: TaskRow, judge: Judge, screen: Screen) -> KeyedTask | Dropped:
    """An import is admitted here, so that a bad task never displaces its sound duplicate."""
    if not row.program and (problem := row.task.problem()):
        return _drop(row, "not a task", problem)
    try:
        row = row.model_copy(update={"trace": judge.trace(row.task)})
    except JudgeOutage:
        raise
    except UserError as error:
        return _drop(row, "refused", str(error).removeprefix(f"{row.name}: "))
    graph = _graph(row.task, judge)
    keys = _keys(row, graph)
    if isinstance(found := screen.against_suites(row.with_graph(graph) if graph else row, keys), Dropped):
        return found
    if not row.program and not (admission := judge.admit(row.task)).admitted:
        if admission.judge_failed:
            raise JudgeOutage(admission.reason)
        return _drop(row, "refused", admission.reason)
    return KeyedTask(found, keys)


def _imported(config: CurateConfig, folder: Folder) -> tuple[dict[str, TaskRow], set[str]]:
    """By name, and the names of those that come with answers."""
    rows: dict[str, TaskRow] = {}
    answered = set[str]()
    for spec in config.imports:
        unknown = False
        for found in read_import(spec, folder.rejects):
            rows.setdefault(found.task.name, found.task)
            if found.answers:
                answered.add(found.task.name)
            unknown |= found.task.licence == UNKNOWN
            if len(rows) > MAX_TASKS:
                raise UserError(f"the imports hold more than the limit of {MAX_TASKS:,} tasks: give each a limit")
        if unknown:
            say(f"{spec.path} states no licence for some rows, which will say '{UNKNOWN}'")
        if (run := imported_run(spec)) and is_evaluation(run):
            say(f"warning: {spec.path} is an evaluation, whose tasks no longer test a model that learns from this data")
    return rows, answered


def _evaluation(config: CurateConfig, judge: Judge, folder: Folder, begun: bool) -> dict[str, str]:
    """Evaluation tasks by their graphs. Once a task has been held against them, they stay as they are."""
    rows = list(folder.rows(records.EVALUATION, Evaluated))
    done = {(row.suite, row.name) for row in rows}
    suites = {} if begun and rows else _suites(config)
    if todo := [(suite, task) for suite, tasks in suites.items() for task in tasks if (suite, task.name) not in done]:
        found = track(_each(lambda pair: _graph(pair[1], judge), todo, judge), "Tracing evaluation tasks", len(todo))
        with Journal(folder / records.EVALUATION) as journal:
            for (suite, task), graph in zip(todo, found, strict=True):
                graphs = (task.digest, *(keys_of(graph).matching if isinstance(graph, Graph) else ()))
                rows.append(Evaluated(suite=suite, name=task.name, graphs=graphs))
                journal.append(rows[-1].model_dump())
    if untraced := [row.name for row in rows if len(row.graphs) == 1]:
        say(f"{len(untraced):,} evaluation tasks have no graph, so their copies go unnoticed, such as {untraced[0]}")
    return {graph: f"{row.suite}: {row.name}" for row in reversed(rows) for graph in row.graphs}


def _suites(config: CurateConfig) -> dict[str, list[Task]]:
    if config.exclude is not None or not config.compares_graphs:
        return {suite: load_suite(suite) for suite in config.exclude or ()}
    # The synthesiser's decoder tasks are the suite's graphs by design, on other configurations.
    suites = {"decoder": load_suite("decoder")} if config.imports else {}
    try:
        suites["kernelbench"] = load_suite("kernelbench")
    except UserError as error:
        say(f"warning: the tasks are NOT checked against KernelBench; {error}, as --exclude FOLDER")
    return suites


def _report(kept: list[TaskRow], dropped: list[Dropped], folder: Folder) -> None:
    if dropped:
        counts = ", ".join(f"{count:,} {why}" for why, count in Counter(row.why for row in dropped).most_common())
        say(
            f"Dropped {len(dropped):,} of {len(kept) + len(dropped):,} tasks ({counts}): see {folder / records.DROPPED}"
        )
    if singles := [{"version": 1, "name": row.name, "matches": row.matches} for row in kept if row.matches]:
        write_table(folder / records.SINGLE_OPERATORS, lambda: singles)
        say(f"Kept {len(singles):,} single operators that evaluation has too: see {folder / records.SINGLE_OPERATORS}")
    if not kept:
        raise UserError(f"no task is left; {dropped[0].name} was dropped ({dropped[0].why}: {dropped[0].detail})")
