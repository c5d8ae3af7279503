"""Which schedules to try next, from the verdicts on those so far.

A new schedule is a good one with one unit changed. Methods come before tiles, and a unit gets tries in proportion to
its share of the profile. A deep model first changes the method of many units at once. Changes that each gained are
then tried together.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from kernelloop.compiler import Compiler, KernelSchedule, Schedule, Unit
from kernelloop.sandbox import Verdict
from kernelloop.search.types import Candidate, Scored

NOISE = 0.02
"""A gain smaller than this may be the clock's."""
RIVAL = 1.5
"""The best other method is tuned too if it is at most this much slower, since tiles can make up for that."""
RIVALS_TURN = 3
"""It gets one try in so many."""
NEGLIGIBLE = 0.02
"""A unit with less than this share of the time is left as it is."""
MANY_UNITS = 4
"""With so many units of a kind, a change to one of them hardly shows in the time."""
SWEEPS = 3


class Proposal(NamedTuple):
    """A schedule, which may be partial, and the candidate that it varies."""

    schedule: Schedule
    parent: Candidate | None


def fastest(history: Sequence[Scored]) -> Scored | None:
    """Of the correct candidates, the earliest that is within the clock's noise of the fastest."""
    correct = [pair for pair in history if pair[1].correct]
    least = min(map(_time, correct), default=0)
    return next((pair for pair in correct if _time(pair) <= least * (1 + NOISE)), None)


def proposals(compiler: Compiler, history: Sequence[Scored]) -> Iterator[Proposal]:
    """The most promising first. Some may have been tried; `history` holds at least the first choice."""
    correct = sorted((pair for pair in history if pair[1].correct), key=_time)
    if not correct:
        yield from _changes(compiler, history[0], history)
        return
    best = correct[0]
    yield _combined(best, history)
    yield from _sweeps(compiler, history[0][0])
    methods = _methods(best[0])
    rivals = (pair for pair in correct if _methods(pair[0]) != methods and _time(pair) <= RIVAL * _time(best))
    rival = next(rivals, None)
    others = _changes(compiler, rival, history) if rival else iter(())
    for count, proposal in enumerate(_changes(compiler, best, history), 1):
        yield proposal
        if count % (RIVALS_TURN - 1) == 0 and (other := next(others, None)):
            yield other
    yield from others


def _time(pair: Scored) -> float:
    return pair[1].time_ms or math.inf


def _method(choice: KernelSchedule) -> tuple[str, str]:
    return choice.method, choice.layout


def _methods(candidate: Candidate) -> dict[str, tuple[str, str]]:
    return {name: _method(choice) for name, choice in candidate.schedule.items()}


def _combined(best: Scored, history: Sequence[Scored]) -> Proposal:
    """The best, with each change that made another candidate faster than its parent, where the best lacks it."""
    by_key, schedule = {pair[0].key: pair for pair in history}, dict(best[0].schedule)
    for child in sorted(history, key=_time):
        parent = by_key.get(child[0].parent) if child[0].parent else None
        if parent and child[1].correct and _time(child) * (1 + NOISE) < _time(parent):
            for name, before in parent[0].schedule.items():
                if schedule.get(name) == before:
                    schedule[name] = child[0].schedule.get(name, before)
    return Proposal(schedule, best[0])


def _sweeps(compiler: Compiler, base: Candidate) -> Iterator[Proposal]:
    """One method for all the products of a kind that can take it. Those that the compiler ranks highest go first."""
    units = [unit for unit in compiler.units(base.schedule) if ("fused", "") in map(_method, unit.alternatives)]
    counts = Counter(unit.kind for unit in units)
    merit: dict[tuple[str, tuple[str, str]], float] = defaultdict(float)
    for unit in (unit for unit in units if counts[unit.kind] >= MANY_UNITS):
        for rank, method in enumerate(dict.fromkeys(map(_method, unit.alternatives))):
            merit[unit.kind, method] += 1 / rank if rank else 0
    for kind, method in sorted(merit, key=lambda key: -merit[key])[:SWEEPS]:
        schedule = dict(base.schedule)
        for _ in range(2):  # Another layout makes new units of the layers that follow.
            for unit in (unit for unit in compiler.units(schedule) if unit.kind == kind):
                schedule[unit.name] = next((each for each in unit.alternatives if _method(each) == method), unit.choice)
        yield Proposal(schedule, base)


def _changes(compiler: Compiler, base: Scored, history: Sequence[Scored]) -> Iterator[Proposal]:
    candidate, verdict = base
    units, queues = compiler.units(candidate.schedule), []
    for place, (unit, share) in enumerate(zip(units, _shares(units, verdict), strict=True)):
        if share < min(NEGLIGIBLE, 1 / len(units)):
            continue
        tried = {other.schedule[unit.name] for other, _ in history if unit.name in other.schedule}
        known, tries = {*map(_method, tried)}, len(tried)
        queue = []
        for choice in _ordered(unit, tried, _spills(unit, verdict)):
            tries += 1
            queue.append((_method(choice) in known, tries / share, place, choice))
            known.add(_method(choice))
        queues.append(sorted(queue, key=lambda entry: entry[:3]))
    for *_, place, choice in heapq.merge(*queues, key=lambda entry: entry[:3]):
        yield Proposal(candidate.schedule | {units[place].name: choice}, candidate)


def _shares(units: Sequence[Unit], verdict: Verdict) -> list[float]:
    """Each unit's part of the time. The profile lists only the slowest steps: other units divide what is left."""
    listed = sum(step.time_ms for step in verdict.profile)
    total = max(listed, verdict.time_ms or 0) or 1.0
    times = [sum(step.time_ms for step in verdict.profile if _decides(unit, step.name)) for unit in units]
    unlisted = times.count(0)
    return [(time or (total - listed) / unlisted) / total for time in times]


def _decides(unit: Unit, step: str) -> bool:
    return step.removeprefix("aten.") in unit.steps


def _spills(unit: Unit, verdict: Verdict) -> bool:
    return any(step.spilled_bytes for step in verdict.profile if _decides(unit, step.name))


def _ordered(unit: Unit, tried: set[KernelSchedule], spills: bool) -> list[KernelSchedule]:
    """In turn the compiler's next and the nearest to the present choice. After a spill, lighter threads go first."""
    untried = [choice for choice in unit.alternatives if choice not in tried]
    nearest = sorted(untried, key=lambda choice: _distance(choice, unit.choice))
    mixed = list(dict.fromkeys(choice for pair in zip_longest(untried, nearest) for choice in pair))
    return sorted(mixed, key=lambda choice: spills and _per_warp(choice) >= _per_warp(unit.choice))


def _per_warp(choice: KernelSchedule) -> float:
    return math.prod(choice.tiles) / choice.warps


def _distance(a: KernelSchedule, b: KernelSchedule) -> float:
    if _method(a) != _method(b) or len(a.tiles) != len(b.tiles):
        return math.inf
    return log_distance(*((*choice.tiles, choice.splits, choice.warps, choice.stages) for choice in (a, b)))


def log_distance(a: Sequence[int], b: Sequence[int]) -> float:
    """How many doublings and halvings lead from one to the other."""
    return sum(abs(math.log2(max(x, 1) / max(y, 1))) for x, y in zip(a, b, strict=True))
