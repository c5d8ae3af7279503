"""Schedules: how each part of an answer is computed, as plain data."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from kernelloop.core.record import Record


class KernelSchedule(Record):
    """How one product, reduction or kernel is done. `docs/compiler.md` lists the methods and what their tiles mean."""

    method: str
    layout: str = ""
    tiles: tuple[int, ...] = ()
    splits: int = 1
    warps: int = 4
    stages: int = 1

    def __str__(self) -> str:
        words = [self.method, self.layout, f"splits={self.splits}" if self.splits > 1 else ""]
        if self.tiles:
            words += ["x".join(map(str, self.tiles)), f"warps={self.warps}", f"stages={self.stages}"]
        return " ".join(filter(None, words))


Schedule = dict[str, KernelSchedule]
"""By `Unit.name`. A unit with no entry, or with one that is not among its alternatives, takes its first choice."""


@dataclass(frozen=True)
class Unit:
    """One decision of a schedule. Equal layers share one."""

    name: str
    kind: str
    sizes: tuple[int, ...]
    """Units of one kind have equally many, and those with similar sizes tend to want the same choice."""
    steps: tuple[str, ...]
    """The kernels and library calls that it decides, as a verdict's profile names them."""
    choice: KernelSchedule
    alternatives: tuple[KernelSchedule, ...]
    """The first choice, and then the others from the most promising on."""


class Chooser:
    """Answers the planner's questions from a schedule, and keeps them as units."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.units: dict[str, Unit] = {}

    def choose(self, kind: str, sizes: Sequence[int], identity: object, options: Sequence[KernelSchedule]) -> Unit:
        """`identity` tells apart what has the same kind and sizes. Its `repr` must be the same in every process."""
        alternatives = tuple(dict.fromkeys(options))
        name = f"{kind}:{zlib.crc32(repr((sizes, identity)).encode()):08x}"
        if name not in self.units:
            wanted = self._schedule.get(name)
            choice = wanted if wanted is not None and wanted in alternatives else alternatives[0]
            self.units[name] = Unit(name, kind, tuple(sizes), (), choice, alternatives)
        return self.units[name]


def power_of_two(size: int) -> int:
    """The least that is not below `size`."""
    return 1 << (max(size, 1) - 1).bit_length()


def cdiv(size: int, block: int) -> int:
    return -(-size // block)
