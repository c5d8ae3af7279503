"""What won earlier searches, so that a search on similar shapes starts there."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from kernelloop.compiler import Compiler, KernelSchedule, Schedule, Unit
from kernelloop.core.record import Record
from kernelloop.search.disk import append_rows, read_rows
from kernelloop.search.schedules import log_distance

SIMILAR = 1.5
"""Sizes are similar if they differ by at most this many doublings, on average."""


class Winner(Record):
    """The choice that a search kept for one unit, after trying others."""

    version: Literal[1] = 1
    kind: str
    sizes: tuple[int, ...]
    choice: KernelSchedule
    first: KernelSchedule
    """The compiler's first choice."""
    gain: float | None
    """The whole task's, over its first choice. None if that was not correct."""


class Winners:
    """The winners on one model of GPU. With a `path`, they outlive the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._choices: dict[tuple[str, int], dict[tuple[int, ...], KernelSchedule]] = defaultdict(dict)
        for winner in read_rows(path, Winner) if path else ():
            self._remember(winner)

    def add(self, winners: Iterable[Winner]) -> None:
        new = [winner for winner in winners if self._remember(winner)]
        if self._path and new:
            append_rows(self._path, new)

    def schedule(self, compiler: Compiler) -> Schedule:
        """For each unit, what won on the nearest similar sizes. A method that won brings further units with it."""
        found: Schedule = {}
        while new := {
            unit.name: choice
            for unit in compiler.units(found)
            if unit.name not in found and (choice := self._nearest(unit))
        }:
            found |= new
        return found

    def _nearest(self, unit: Unit) -> KernelSchedule | None:
        allowed, known = set(unit.alternatives), self._choices[unit.kind, len(unit.sizes)]
        distances = {sizes: log_distance(sizes, unit.sizes) for sizes, choice in known.items() if choice in allowed}
        sizes = min(distances, key=distances.__getitem__, default=None)
        return known[sizes] if sizes is not None and distances[sizes] <= SIMILAR * len(sizes) else None

    def _remember(self, winner: Winner) -> bool:
        """Whether it is news."""
        known = self._choices[winner.kind, len(winner.sizes)]
        before, known[winner.sizes] = known.get(winner.sizes), winner.choice
        return before != winner.choice
