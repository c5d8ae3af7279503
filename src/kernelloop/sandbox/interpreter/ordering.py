"""Happens-before within one launch: barriers order a program's threads, and atomics order programs.

An access is known by its stamp, one integer that holds its program, its tick and its lane. 0 is no access.
"""

import numpy as np

from kernelloop.sandbox.interpreter.arithmetic import Array

FIELD_BITS = 21
FIELD = (1 << FIELD_BITS) - 1
FIRST_WARP = 1
"""The lane of every access that one warp makes alone, and so in order. Any other lane is its tensor's size + index."""
MAX_CLOCK_ENTRIES = 1 << 25


def stamp(program: Array, tick: int, lane: Array | int) -> Array:
    return program << 2 * FIELD_BITS | (tick << FIELD_BITS | lane)


def program_of(stamps: Array) -> Array:
    return stamps >> 2 * FIELD_BITS


def tick_of(stamps: Array) -> Array:
    return stamps >> FIELD_BITS & FIELD


class Ordering:
    """What each program knows to be finished, as a vector clock.

    A clock has two ticks for each program. A scalar atomic is one thread's, so it releases the first warp's accesses
    up to itself, and the other warps' only up to the last barrier.
    """

    def __init__(self, programs: int, synchronises: bool) -> None:
        self.synchronises = synchronises
        self._barrier = np.zeros(programs, np.int64)
        self._room = MAX_CLOCK_ENTRIES // (2 * programs) - programs
        self._released: dict[int, Array] = {}
        self._clocks = np.zeros((programs, programs, 2), np.int32) if synchronises and self._room > 0 else None

    def barrier(self, programs: Array, tick: int) -> None:
        self._barrier[programs] = tick

    def synchronise(self, stamps: Array, addresses: Array, acquires: bool, releases: bool) -> None:
        """Apply one atomic op's lanes, in the order in which memory saw them."""
        if self._clocks is None or not len(stamps):
            return
        tick, alone = int(tick_of(stamps[0])), stamps[0] & FIELD == FIRST_WARP
        for program, address in dict.fromkeys(zip(program_of(stamps).tolist(), addresses.tolist(), strict=True)):
            clock = self._clocks[program]
            if acquires and address in self._released:
                np.maximum(clock, self._released[address], out=clock)
            if releases:
                clock[program] = tick, self._barrier[program] if alone else tick
                self._released[address] = np.maximum(clock, self._released.get(address, 0))
                if len(self._released) > self._room:
                    self._clocks = None
                    return

    def across_programs(self, earlier: Array, later: Array) -> Array:
        """Where `earlier` is another program's, and nothing orders it. Nowhere, if the clocks ran out of room."""
        found = (earlier != 0) & (program_of(earlier) != program_of(later))
        if self.synchronises and found.any():
            if self._clocks is None:
                return np.zeros_like(found)
            theirs = earlier[found]
            warps = (theirs & FIELD != FIRST_WARP).astype(np.intp)
            found[found] = self._clocks[program_of(later[found]), program_of(theirs), warps] < tick_of(theirs)
        return found

    def across_threads(self, earlier: Array, later: Array) -> Array:
        """Where `earlier` is from another lane of the same program, with no barrier since."""
        differ = earlier ^ later
        found = (program_of(differ) == 0) & (differ & FIELD != 0)
        if found.any():
            found &= tick_of(earlier) > self._barrier[program_of(later)]
        return found

    def lacks_barrier(self, earlier: Array, later: Array) -> bool:
        """Whether a release came after `earlier` and was acquired, but did not cover its warp."""
        return self._clocks is not None and self._clocks[program_of(later), program_of(earlier), 0] >= tick_of(earlier)
