"""Answers to a graph's fragments. A fragment that finds none is cut finer, down to single operators."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelloop.compiler.ir.index import dense_strides
from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.progress import say
from kernelloop.graph import Graph
from kernelloop.graph.fragments import Fragment, computes, cut
from kernelloop.inference.solving import Authors, Budget, Search, Unsolved, origin_of
from kernelloop.inference.standalone.file import binding
from kernelloop.inference.standalone.piecewise import FragmentAnswer
from kernelloop.sandbox import Judge
from kernelloop.sandbox.protocol.ops import kind_of
from kernelloop.tasks import Task
from kernelloop.tasks.printing import print_task

MAX_FRAGMENTS = 64
TOGETHER = {"cpu": 1, "cuda": 16}
"""On a CPU each reply costs its own time, which is lost if an earlier fragment stays unsolved."""
FILLS = ("empty", "zeros", "ones", "full", "scalar_tensor")

Failures = dict[str, str]
"""Why a fragment has no answer, by its digest."""


class _FragmentTask(NamedTuple):
    """A fragment as a task, and where that keeps each of its weights."""

    task: Task
    paths: Mapping[str, str]


class FragmentSearch:
    """Searches each distinct fragment as a task of its own. `strict` is a variant of `judge` that sanitizes."""

    def __init__(self, authors: Authors, judge: Judge, strict: Judge, budget: Budget, deadline: float) -> None:
        self._authors, self._judge, self._strict, self._budget = authors, judge, strict, budget
        self._deadline = deadline
        self._admitted, self._names = dict[str, _FragmentTask](), Counter[str]()
        self._failed: Failures = {}
        self.answers: dict[str, FragmentAnswer] = {}
        self.origins: list[str] = []

    def solve(self, graph: Graph, fragments: Sequence[Fragment]) -> list[Fragment]:
        """These or finer ones, each of which is in `answers`. Those that only copy are left to PyTorch.

        All are admitted before any is searched, since an operator that the judge refuses would make that futile.
        """
        if (count := len({each.digest for each in fragments})) > MAX_FRAGMENTS:
            raise Unsolved(f"it has {count:,} distinct ones, and the limit is {MAX_FRAGMENTS}")
        together = TOGETHER["cuda" if self._judge.gpu else "cpu"]
        while True:
            fragments = [_with_inputs(each) for each in fragments if not all(_copying(each))]
            if not fragments:
                raise Unsolved("all would be left to PyTorch, since they only copy")
            if not (waiting := {each.digest: each for each in fragments if each.digest not in self.answers}):
                return fragments
            failures = {digest: self._failed[digest] for digest in waiting if digest in self._failed}
            failures = failures or self._admit(waiting.values()) or self._search([*waiting][:together])
            self._failed |= failures
            for digest, reason in failures.items():
                if not simpler(graph, waiting[digest]):
                    raise Unsolved(reason)
                say(f"{waiting[digest].name} is tried in a simpler form")
            # A model that fails at a concatenation fails at its namesakes too, and a network may have dozens.
            alike = {waiting[digest].name for digest in failures if any(_copying(waiting[digest]))}
            again = {digest for digest, each in waiting.items() if each.name in alike and digest not in self.answers}
            again.update(failures)
            fragments = [
                part for each in fragments for part in (each.digest in again and simpler(graph, each)) or [each]
            ]

    def _admit(self, fragments: Iterable[Fragment]) -> Failures:
        failures, new = {}, {}
        for fragment in (each for each in fragments if each.digest not in self._admitted):
            try:
                printed = print_task(fragment.graph, {})
            except UserError as error:
                failures[fragment.digest] = f"{fragment.name} cannot be a task: {error}"
                continue
            self._names[name := fragment.name] += 1  # A search tells its tasks apart by name.
            task = Task(f"{name} ({self._names[name]})" if self._names[name] > 1 else name, printed.source)
            new[fragment.digest] = _FragmentTask(task, printed.paths)
        for digest, admission in zip(new, self._judge.admit_many(each.task for each in new.values()), strict=True):
            reason = f"{admission.name} is not admitted as a task: {admission.reason}"
            if admission.judge_failed:
                raise JudgeOutage(reason)
            if admission.admitted:
                self._admitted[digest] = new[digest]
            else:
                failures[digest] = reason
        return failures

    def _search(self, digests: Sequence[str]) -> Failures:
        search = Search([self._admitted[each].task for each in digests], self._strict, self._budget, self._deadline)
        search.ask(self._authors, self._judge)
        failures = {}
        for digest in digests:
            task, paths = self._admitted[digest]
            try:
                best, _ = search.answers(task)[0]
            except Unsolved as error:
                failures[digest] = f"{task.name} has no answer: {error}"
                continue
            options = binding(best.code, bool(best.reply), self._judge.trace(task).weights)
            self.answers[digest] = FragmentAnswer(best.code, paths, options)
            self.origins.append(origin_of(best))
        return failures


def _finer(graph: Graph, fragment: Fragment) -> list[Fragment]:
    """Its halves, with each copy cut out on its own. Empty if it is a single operator."""
    for operators in range(math.ceil(len(_copying(fragment)) / 2), 0, -1):
        if len(parts := [_within(graph, fragment, part) for part in cut(fragment.graph, operators)]) > 1:
            return [each for part in parts for each in (_finer(graph, part) if any(_copying(part)) else []) or [part]]
    return []


def simpler(graph: Graph, fragment: Fragment) -> list[Fragment]:
    """What may take its place: finer fragments, or else the same operator on contiguous copies of its inputs."""
    given = fragment.graph.inputs
    if (parts := _finer(graph, fragment)) or all(spec.is_contiguous for spec in given.values()):
        return parts
    inputs = {name: spec.model_copy(update={"stride": dense_strides(spec.shape)}) for name, spec in given.items()}
    return [replace(fragment, graph=fragment.graph.model_copy(update={"inputs": inputs}))]


def _with_inputs(fragment: Fragment) -> Fragment:
    """One that reads only weights takes them as its inputs, since the judge refuses a task that has none."""
    if fragment.inputs:
        return fragment
    graph = fragment.graph.model_copy(update={"inputs": fragment.graph.weights, "weights": {}})
    return replace(fragment, graph=graph, inputs=fragment.weights, weights=())


def _copying(fragment: Fragment) -> list[bool]:
    """For each of its operators, whether every policy lets PyTorch run it."""
    return [
        kind_of(node.name) in ("copy", "fill")
        or node.name.removeprefix("new_").removesuffix("_like") in FILLS
        or (node.name, node.args.get("mode")) == ("pad", "constant")
        for node in fragment.graph.nodes
        if computes(node)
    ]


def _within(graph: Graph, fragment: Fragment, part: Fragment) -> Fragment:
    """A fragment of a fragment, as one of the whole graph."""
    own = fragment.graph
    names = dict(zip([*own.inputs, *own.weights], fragment.inputs + fragment.weights, strict=True))
    for node, place in zip(own.nodes, fragment.places, strict=True):
        names.update(zip(node.makes(), graph.nodes[place].makes(), strict=True))
    return replace(
        part,
        places=tuple(fragment.places[place] for place in part.places),
        inputs=tuple(names[name] for name in part.inputs),
        weights=tuple(names[name] for name in part.weights),
        outputs=tuple(names[name] for name in part.outputs),
    )
