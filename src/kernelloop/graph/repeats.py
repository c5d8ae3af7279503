"""The regions of a graph that repeat, such as a decoder's layers or the steps of an RNN."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kernelloop.graph.arguments import map_refs
from kernelloop.graph.types import Graph

MIN_COVERED = 4
"""Fewer nodes than this in all are no region: `x + y + z` is not a loop."""
MAX_PERIODS = 32
"""How many lengths of a round are tried."""
_INDICES = ("index", "start", "end")


class Repeat(NamedTuple):
    """`rounds` rounds of `length` nodes each, from `graph.nodes[start]` on.

    Rounds have the same ops, settings, shapes and wiring. They may differ in the index at which they take a slice,
    and in which tensors from before the region they read, such as each layer's weights.
    """

    start: int
    length: int
    rounds: int
    carried: tuple[str, ...]
    """The results of the first round that the second reads. Each round hands the same ones to the next."""

    @property
    def stop(self) -> int:
        return self.start + self.length * self.rounds


class _Origin(NamedTuple):
    """Which node makes a tensor, and as which of its results. What no node makes comes before them all."""

    node: int
    result: int


def find_repeats(graph: Graph) -> list[Repeat]:
    """Regions in the graph's order. Of those that overlap the largest is kept, so an outer loop hides inner ones."""
    origins = {
        name: _Origin(place, index) for place, node in enumerate(graph.nodes) for index, name in enumerate(node.makes())
    }
    reads = [[origins.get(name, _Origin(-1, 0)) for name in node.reads()] for node in graph.nodes]
    kinds = _kinds(graph)
    runs = [(start, period, rounds) for period in _periods(kinds) for start, rounds in _runs(kinds, reads, period)]
    taken, found = bytearray(len(kinds)), []
    for start, length, rounds in sorted(runs, key=lambda run: (-run[1] * run[2], run[1], run[0])):
        stop = start + length * rounds
        if stop - start >= MIN_COVERED and taken.find(1, start, stop) < 0:
            taken[start:stop] = b"\1" * (stop - start)
            second = (name for node in graph.nodes[start + length : start + 2 * length] for name in node.reads())
            carried = (name for name in second if name in origins and start <= origins[name].node < start + length)
            found.append(Repeat(start, length, rounds, tuple(dict.fromkeys(carried))))
    return sorted(found)


def _kinds(graph: Graph) -> list[int]:
    """A number for each node, shared by those that could be one line of a loop's body."""
    shapes = {name: str(spec) for name, spec in graph.specs().items()}
    numbers: dict[str, int] = {}
    kinds = []
    for node in graph.nodes:
        settings = [
            None if key in _INDICES and isinstance(value, int) else map_refs(lambda ref: shapes[ref.name], value)
            for key, value in node.args.items()
        ]
        kind = repr((node.target, settings, [shapes[name] for name in node.makes()]))
        kinds.append(numbers.setdefault(kind, len(numbers)))
    return kinds


def _periods(kinds: list[int]) -> list[int]:
    """The commonest distances between equal runs of 1, 2, 4, ... nodes.

    A node may stand several times in one round, but a long enough run stands there once.
    """
    votes: Counter[int] = Counter()
    width = 1
    while kinds:
        last: dict[int, int] = {}
        distances: Counter[int] = Counter()
        for place, kind in enumerate(kinds):
            if kind in last:
                distances[place - last[kind]] += 1
            last[kind] = place
        if not distances:
            break
        votes |= distances
        numbers: dict[tuple[int, int], int] = {}
        kinds = [numbers.setdefault(pair, len(numbers)) for pair in zip(kinds, kinds[width:], strict=False)]
        width *= 2
    return [period for period, _ in votes.most_common(MAX_PERIODS)]


def _runs(kinds: list[int], reads: list[list[_Origin]], period: int) -> Iterator[tuple[int, int]]:
    """The start and the number of rounds of each stretch in which a node is like the one `period` after it."""
    start = 0
    for place in range(len(kinds) - period + 1):
        later = place + period
        alike = later < len(kinds) and kinds[place] == kinds[later]
        if alike and _wired_alike(reads[place], reads[later], start, period, (later - start) // period):
            continue
        if place - start >= period:
            yield start, (later - start) // period
        start = place if alike and _wired_alike(reads[place], reads[later], place, period, 1) else place + 1


def _wired_alike(before: list[_Origin], after: list[_Origin], start: int, period: int, round_: int) -> bool:
    """Whether a node of round `round_`, counted from 0, reads what its like of the round before did, one round on."""
    for old, new in zip(before, after, strict=False):
        made_in = (new.node - start) // period
        if made_in < 0 or (made_in == 0 and round_ == 1):
            if old.node >= start:
                return False
        elif made_in < round_ - 1 or old != (new.node - period, new.result):
            return False
    return True
