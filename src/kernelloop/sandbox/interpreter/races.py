"""Finding data races, by keeping the latest accesses to each element of the buffers that a launch writes."""

import math
from collections.abc import Collection, Mapping
from typing import NoReturn

import numpy as np

from kernelloop.sandbox.interpreter.arithmetic import Array, item_size, to_bits, unsigned
from kernelloop.sandbox.interpreter.memory import Access, Memory, Race, untouched
from kernelloop.sandbox.interpreter.ordering import FIELD, FIRST_WARP, Ordering, program_of, stamp, tick_of
from kernelloop.sandbox.interpreter.parse import ACCESSES, Module, Op
from kernelloop.sandbox.interpreter.pointers import ANYWHERE

WARP, WIDEST_ACCESS = 32, 16
VERBS = {"load": "reads", "store": "writes", "atomic": "atomically updates"}


class History:
    """For each cell, the stamp of the latest access of one kind, and of the latest by any other program."""

    def __init__(self, cells: int) -> None:
        self.last, self.other = untouched(cells, np.int64), untouched(cells, np.int64)
        self.empty = True

    def add(self, cells: Array, stamps: Array) -> None:
        before = None if self.empty else self.last[cells]
        self.last[cells], self.empty = stamps, False
        kept = self.last[cells]
        if before is not None and (displaced := (before != 0) & (program_of(before ^ kept) != 0)).any():
            self.other[cells[displaced]] = before[displaced]
        if (lost := program_of(stamps ^ kept) != 0).any():
            self.other[cells[lost]] = stamps[lost]


class Shadow:
    """What a launch has done to one buffer, in cells as wide as its narrowest access."""

    def __init__(self, name: str, nbytes: int, width: int, programs: int) -> None:
        self.name, self.width = name, width
        self.loads, self.stores, self.atomics = (History(nbytes // width) for _ in range(3))
        self.reloads = History(nbytes // width)
        """Loads of a program's own stores. Another program that races with one also races with that store."""
        self.changed = untouched(nbytes // width, bool)
        """A store has altered the cell. Until then, no order of loads and stores makes a difference."""
        self.rewritten = untouched(nbytes // width, bool)
        """Two stores have given it different values."""
        self.writers = np.zeros(programs, bool)
        self._nbytes = nbytes

    def narrow(self, width: int) -> None:
        def split(cells: Array) -> Array:
            parts = cells.repeat(self.width // width)
            return np.pad(parts, (0, self._nbytes // width - len(parts)))

        for history in self.loads, self.reloads, self.stores, self.atomics:
            history.last, history.other = split(history.last), split(history.other)
        self.changed, self.rewritten = split(self.changed), split(self.rewritten)
        self.width = width


class RaceDetector:
    """Sees each access of one launch before it happens, and raises `Race` at the first that races."""

    def __init__(
        self, module: Module, memory: Memory, reach: Mapping[Op, set[int | str]], grid: tuple[int, ...], threads: int
    ) -> None:
        """`reach` has the buffers that each access may touch."""
        self._module, self._memory, self._grid, self._threads = module, memory, grid, threads
        self._acquires = _acquiring(module)
        self._watched = _meeting(reach, [op for op in reach if ACCESSES[op.name] != "load"])
        self._releases = {op for op in _meeting(reach, list(self._acquires)) if op.semantics in ("release", "acq_rel")}
        self._ordering = Ordering(math.prod(grid), synchronises=bool(self._acquires and self._releases))
        self._shadows: dict[int, Shadow] = {}
        self._by_value = True
        self._ticks = [module.entry]
        """The op of each tick. No access has tick 0."""

    def focus(self, lines: Collection[int]) -> None:
        """Watch only these lines, and take all their stores to differ: for a launch on data that means nothing."""
        self._watched = {op for op in self._watched if op.line in lines or op in self._acquires | self._releases}
        self._by_value = False

    def barrier(self, programs: Array) -> None:
        self._ordering.barrier(programs, len(self._ticks) - 1)

    def see(self, op: Op, programs: Array, access: Access) -> None:
        if op in self._watched and len(self._ticks) <= FIELD:
            self._ticks.append(op)
            self._check(op, programs, access)
        if ACCESSES[op.name] == "atomic" and not access.shape and self._module.reads(op):
            self.barrier(programs)  # One thread hands its result to the others through shared memory.

    def _check(self, op: Op, programs: Array, access: Access) -> None:
        shape, size, width = (len(programs), *access.shape), math.prod(access.shape), item_size(access.element)
        mask = None if access.mask is None or access.mask.all() else np.broadcast_to(access.mask, shape)

        def active(value: Array) -> Array:
            return np.broadcast_to(value, shape).reshape(-1) if mask is None else np.broadcast_to(value, shape)[mask]

        lanes = np.arange(size, 2 * size).reshape(access.shape) if min(size, self._threads) > WARP else FIRST_WARP
        every = active(stamp(programs.reshape((-1,) + (1,) * len(access.shape)), len(self._ticks) - 1, lanes))
        addresses, kind = active(access.pointer), ACCESSES[op.name]
        for part in self._memory.locate(addresses, access.element, writing=kind != "load"):
            if part.number not in self._shadows:
                name, nbytes = self._memory.buffers.name(part.number), len(self._memory.buffers.bytes(part.number))
                self._shadows[part.number] = Shadow(name, nbytes, width, math.prod(self._grid))
            shadow, cells, stamps = self._shadows[part.number], part.indices, every[part.which]
            if width < shadow.width:
                shadow.narrow(width)
            if (count := width // shadow.width) > 1:
                cells, stamps = (cells[:, None] * count + np.arange(count)).reshape(-1), stamps.repeat(count)
            if kind == "store" and not self._by_value:
                self._store(shadow, cells, stamps, stamps, shadow.stores.last)
            elif kind == "store":
                bits = active(unsigned(to_bits(access.operands[0], access.element)))[part.which]
                narrow = f"u{shadow.width}"
                self._store(shadow, cells, stamps, np.ascontiguousarray(bits).view(narrow), part.items.view(narrow))
            elif kind == "atomic":
                self._atomic(shadow, cells, stamps)
            else:
                self._load(shadow, cells, stamps, polls=op in self._acquires)
        if op in self._acquires or op in self._releases:
            self._ordering.synchronise(every, addresses, op in self._acquires, op in self._releases)

    def _load(self, shadow: Shadow, cells: Array, stamps: Array, polls: bool) -> None:
        if not polls:
            self._after_atomics(shadow, cells, stamps)
        if not shadow.stores.empty:
            last, other, changed = shadow.stores.last[cells], shadow.stores.other[cells], shadow.changed[cells]
            own = (last != 0) & (program_of(last ^ stamps) == 0)
            racing = self._ordering.across_programs(last, stamps)
            if (shared := other != 0).any():  # Several programs stored this one value, and any of them will do.
                own |= shared & shadow.writers[program_of(stamps)]
                racing &= ~own & (~shared | self._ordering.across_programs(other, stamps))
            self._refuse(shadow, cells, last, stamps, changed & (racing | self._ordering.across_threads(last, stamps)))
            if not self._ordering.synchronises:
                shadow.reloads.add(cells[own], stamps[own])
                cells, stamps = cells[~own], stamps[~own]
        if not polls:
            shadow.loads.add(cells, stamps)

    def _store(self, shadow: Shadow, cells: Array, stamps: Array, bits: Array, items: Array) -> None:
        changes = items[cells] != bits
        self._after_atomics(shadow, cells, stamps)
        if not shadow.loads.empty:
            self._after(shadow, shadow.loads, cells, stamps, changes | shadow.changed[cells])
        for loads in shadow.loads, shadow.reloads:
            if not loads.empty:
                self._after_own_loads(shadow, loads.last[cells], cells, stamps, changes)
        if not shadow.stores.empty:
            last = shadow.stores.last[cells]
            matters = changes if self._ordering.synchronises else changes | shadow.rewritten[cells]
            self._after(shadow, shadow.stores, cells, stamps, matters)
            self._refuse(shadow, cells, last, stamps, changes & self._ordering.across_threads(last, stamps))
            rewritten = cells[changes & (last != 0)]
            shadow.rewritten[rewritten], shadow.stores.last[rewritten], shadow.stores.other[rewritten] = True, 0, 0
        shadow.stores.add(cells, stamps)
        shadow.changed[cells[changes]] = shadow.writers[program_of(stamps)] = True
        outcome = untouched(len(items), items.dtype)
        outcome[cells] = bits
        if (overwritten := outcome[cells] != bits).any():
            self._refuse(shadow, cells, shadow.stores.last[cells], stamps, overwritten)

    def _atomic(self, shadow: Shadow, cells: Array, stamps: Array) -> None:
        self._after(shadow, shadow.loads, cells, stamps)
        self._after(shadow, shadow.stores, cells, stamps)
        if not shadow.stores.empty:
            last = shadow.stores.last[cells]
            self._refuse(shadow, cells, last, stamps, self._ordering.across_threads(last, stamps))
        shadow.atomics.add(cells, stamps)

    def _after_own_loads(self, shadow: Shadow, last: Array, cells: Array, stamps: Array, changes: Array) -> None:
        """A store in place races with a load only if they are surely in different warps, as in a shift of a row.

        That is known for two vectors of one length. Between other shapes the values usually pass a barrier.
        """
        shape = self._ticks[-1].types[0].shape
        racing = changes & self._ordering.across_threads(last, stamps)
        if len(shape) != 1 or not racing.any():
            return
        alike = [
            tick for tick in np.unique(tick_of(last)).tolist() if tick and self._ticks[tick].types[0].shape == shape
        ]
        racing &= np.isin(tick_of(last), alike)
        for each in (1, 2, 4, 8, 16):  # The consecutive elements that a thread may hold.
            if each == 1 or each <= min(shape[0] // self._threads, WIDEST_ACCESS // shadow.width):
                racing &= ((last ^ stamps) & FIELD) % (each * self._threads) >= each * WARP
        self._refuse(shadow, cells, last, stamps, racing)

    def _after_atomics(self, shadow: Shadow, cells: Array, stamps: Array) -> None:
        if shadow.atomics.empty:
            return
        last = shadow.atomics.last[cells]
        self._refuse(shadow, cells, last, stamps, self._ordering.across_threads(last, stamps))
        # A program that has seen the result of the latest atomic comes after all of them, even if they are relaxed.
        seen = [tick for tick in np.unique(tick_of(last)).tolist() if self._module.reads(self._ticks[tick])]
        informed = (program_of(last ^ stamps) == 0) & np.isin(tick_of(last), seen)
        self._after(shadow, shadow.atomics, cells, stamps, ~informed)

    def _after(self, shadow: Shadow, past: History, cells: Array, stamps: Array, matters: Array | bool = True) -> None:
        if not past.empty:
            for earlier in past.last[cells], past.other[cells]:
                self._refuse(shadow, cells, earlier, stamps, self._ordering.across_programs(earlier, stamps) & matters)

    def _refuse(self, shadow: Shadow, cells: Array, earlier: Array, later: Array, racing: Array) -> None:
        if racing.any():
            first = racing.argmax()
            self._report(f"element {cells[first]:,} of {shadow.name}", earlier[first], later[first])

    def _report(self, place: str, earlier: Array, later: Array) -> NoReturn:
        before, now = self._ticks[tick_of(earlier)], self._ticks[tick_of(later)]
        did, does = VERBS[ACCESSES[before.name]], VERBS[ACCESSES[now.name]]
        there = f"{did} with another value on line {before.line}" if did == does else f"{did} on line {before.line}"
        if program_of(earlier) == program_of(later):
            advice = "" if before is now else ", with no tl.debug_barrier() between"
            message = f"race between the threads of a program: one {does} {place}, which another {there}{advice}"
            raise Race(message, before.line)
        if self._ordering.lacks_barrier(earlier, later):
            advice = "The atomic between them is one thread's: call tl.debug_barrier() before it"
        else:
            advice = "Programs run in any order: only a new launch, or atomics that release and acquire, order them"
        ours, theirs = self._program(later), self._program(earlier)
        raise Race(f"race between programs: {ours} {does} {place}, which {theirs} {there}. {advice}", before.line)

    def _program(self, access: Array) -> str:
        ids = [int(index) for index in np.unravel_index(program_of(access), self._grid[::-1])][::-1]
        return f"program {ids[0] if math.prod(self._grid[1:]) == 1 else tuple(ids)}"


def _acquiring(module: Module) -> set[Op]:
    """The ops after which a program may rely on another's work.

    An atomic whose result is dropped could as well have come first, so it orders nothing, unless it is the fence
    after a relaxed one. A volatile load in a `while` loop counts, as that is how many kernels wait.
    """
    atomics = [op for op in module.ops if ACCESSES.get(op.name) == "atomic"]
    fences = any(op.semantics == "relaxed" and module.reads(op) for op in atomics)
    acquiring = {op for op in atomics if op.semantics in ("acquire", "acq_rel") and (fences or module.reads(op))}
    return acquiring | {op for op in module.ops if op.in_while and op.attribute("isVolatile") == "true"}


def _meeting(reach: Mapping[Op, set[int | str]], others: list[Op]) -> set[Op]:
    """The accesses that may touch a buffer which one of `others` does."""
    buffers = {buffer for op in others for buffer in reach[op]}
    return {op for op, own in reach.items() if buffers and (own & buffers or ANYWHERE in own | buffers)}
