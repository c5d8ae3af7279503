"""Control flow. A batch of programs runs in lockstep, and splits where their branches differ."""

import math
import re
import time
from collections import deque
from collections.abc import Generator, Sequence

import numpy as np

from kernelloop.sandbox.interpreter.arithmetic import Array, evaluate, full
from kernelloop.sandbox.interpreter.hints import check_hints
from kernelloop.sandbox.interpreter.memory import Fault, Hazard, Memory, StrayWrite, access_of, descriptor
from kernelloop.sandbox.interpreter.parse import ACCESSES, VALUE, Beyond, Block, Module, Op, Region
from kernelloop.sandbox.interpreter.races import WARP, RaceDetector

BATCH_ELEMENTS = 1 << 17
MAX_RESIDENT = 4096
ENDLESS = 1 << 22
"""A loop with more rounds than this to go, when time is up, is the kernel's fault and not the interpreter's."""
AFTERMATH_SECONDS = 1
BARRIERS = {"gpu.barrier", "ttg.barrier", "ttg.local_barrier"}
TERMINATORS = {
    "scf.yield",
    "scf.condition",
    "tt.return",
    "tt.reduce.return",
    "tt.scan.return",
    "tt.map_elementwise.return",
}

Running = Generator[None, None, list[Array]]
"""Pauses wherever a program may be waiting for another, and ends with the values of a region."""


class Hang(Exception):
    """Time ran out in a loop that shows no sign of ending."""


class Frame(dict[str, Array]):
    """The values of a batch, or of the part of `parent` that `chosen` picks."""

    def __init__(self, programs: int, parent: "Frame | None" = None, chosen: Array | None = None) -> None:
        self.programs, self.parent, self.chosen = programs, parent, chosen

    def __missing__(self, name: str) -> Array:
        if self.parent is None:
            raise KeyError(name)
        self[name] = self.pick(self.parent[name])
        return self[name]

    def pick(self, value: Array) -> Array:
        return value if self.chosen is None or len(value) == 1 else value[self.chosen]

    def part(self, condition: Array) -> "Frame | None":
        """The programs for which `condition` holds, if any."""
        if condition.all():
            return Frame(self.programs, self)
        return Frame(int(condition.sum()), self, np.flatnonzero(condition)) if condition.any() else None

    def merge(self, others: list[Array], own: list[Array]) -> list[Array]:
        """The parent's values: `own` for the programs of this part, `others` for the rest."""
        if self.chosen is None or self.parent is None:
            return own
        merged = []
        for other, value in zip(others or [np.zeros_like(value[:1]) for value in own], own, strict=True):
            merged.append(
                full(other, np.broadcast_shapes(other.shape[1:], value.shape[1:]), self.parent.programs).copy()
            )
            merged[-1][self.chosen] = value
        return merged


class Machine:
    """One launch. Bounds and hints are always checked, and races if it is given a detector."""

    def __init__(
        self, module: Module, memory: Memory, grid: tuple[int, int, int], deadline: float, races: RaceDetector | None
    ) -> None:
        self.module, self.memory, self.grid, self.deadline, self.races = module, memory, grid, deadline, races
        self.line = self._access_line = 0

    def run(self, arguments: list[Array], programs: Sequence[int]) -> None:
        """After a stray read it goes on briefly, to name the stray write that a missing mask often makes too."""
        strays = []
        try:
            self._schedule(arguments, programs)
        except StrayWrite as write:
            strays.append(f"on line {self.line} {write}" if self.memory.stray_read else str(write))
        except Exception:
            if not self.memory.stray_read:
                raise
        if self.memory.stray_read:
            self.line, strays = self._access_line, [self.memory.stray_read, *strays]
        if strays:
            raise Hazard(f"out of bounds: it {', and '.join(strays)}")

    def _schedule(self, arguments: list[Array], programs: Sequence[int]) -> None:
        """Programs that may wait for each other run singly, and take turns."""
        total = len(programs)
        batch = 1 if self.module.waits else min(max(BATCH_ELEMENTS // self.module.largest, 1), 4096)
        resident: deque[Running] = deque()
        started = 0
        with np.errstate(all="ignore"):
            while resident or started < total:
                if started < total and (not resident or (self.module.waits and len(resident) < MAX_RESIDENT)):
                    self._check_time(endless=False)
                    numbers = np.array(programs[started : started + batch])
                    frame, ids = Frame(len(numbers)), np.unravel_index(numbers, self.grid[::-1])
                    frame["program"] = numbers
                    frame.update({axis: index.astype(np.int32) for axis, index in zip("zyx", ids, strict=True)})
                    resident.appendleft(self._call(self.module.entry, frame, arguments))
                    started += frame.programs
                if next(resident[0], self) is self:
                    resident.popleft()
                else:
                    resident.rotate(-1)

    def _check_time(self, endless: bool) -> None:
        if time.monotonic() > self.deadline:
            raise Hang if endless else Beyond("more time than the limit allows")

    def _call(self, function: Op, frame: Frame, arguments: list[Array]) -> Running:
        inner = Frame(frame.programs, frame)
        inner.update(zip(function.operands, arguments, strict=False))
        return self._region(function.regions[0], inner, [])

    def _region(self, region: Region, frame: Frame, arguments: list[Array], block: Block | None = None) -> Running:
        block = block or next(iter(region.values()))
        frame.update(zip(block.arguments, arguments, strict=False))
        for op in block.ops:
            self.line = op.line or self.line
            if op.name in ("cf.br", "cf.cond_br"):
                return (yield from self._branch(op, region, frame))
            if op.name in ("scf.for", "scf.while"):
                results = yield from (self._for if op.name == "scf.for" else self._while)(op, frame)
            else:
                values = [frame[name] for name in op.operands]
                if op.name in TERMINATORS:
                    return values
                if op.regions or op.name == "tt.call":
                    results = yield from self._nested(op, frame, values)
                else:
                    results = self._simple(op, frame, values)
                    if op.hints:
                        check_hints(op, results[0])
            frame.update(zip(op.results, results, strict=True))
        return []

    def _simple(self, op: Op, frame: Frame, values: list[Array]) -> list[Array]:
        if op.name in ACCESSES:
            access = access_of(op, values)
            if self.memory.stray_read:
                self.deadline = min(self.deadline, time.monotonic() + AFTERMATH_SECONDS)
            else:
                self._access_line = self.line
            if self.races:
                self.races.see(op, frame["program"], access)
            return self.memory.apply(op, access, frame.programs, wanted=self.module.reads(op))
        if op.name in BARRIERS:
            self._barrier(frame)
            return []
        if op.name == "llvm.intr.assume":
            if not values[0].all():
                raise Hazard("false hint: the condition of tl.assume does not hold, and the compiler relies on it")
            return []
        if op.name == "tt.get_program_id":
            return [frame[op.word]]
        if op.name == "tt.get_num_programs":
            return [np.array([self.grid["xyz".index(op.word)]], np.int32)]
        if op.name == "tt.make_tensor_descriptor":
            return [descriptor(values, op.attribute("padding") in ("nan", "2"))]
        if op.name == "tt.assert":
            if not values[0].all():
                raise Fault("device-side assert triggered")
            return []
        return evaluate(op, values)

    def _barrier(self, frame: Frame) -> None:
        if self.races:
            self.races.barrier(frame["program"])

    def _nested(self, op: Op, frame: Frame, values: list[Array]) -> Running:
        if op.name == "tt.call":
            return (yield from self._call(self.module.functions[op.text.split("@")[1].split("(")[0]], frame, values))
        if op.name in ("tt.reduce", "tt.scan"):
            shape = op.types[0].shape
            if math.prod(shape) == shape[int(op.attribute("axis"))] > WARP:  # All warps meet, in shared memory.
                self._barrier(frame)
            return (yield from self._fold(op, frame, values))
        if op.name != "scf.if":
            raise Beyond(f"the op {op.name}")
        results: list[Array] = []
        for region, condition in zip(op.regions, (values[0], ~values[0]), strict=False):
            if (part := frame.part(condition)) is not None:
                results = part.merge(results, (yield from self._region(region, part, [])))
        return results

    def _branch(self, op: Op, region: Region, frame: Frame) -> Running:
        taken = frame[op.operands[0]] if op.name == "cf.cond_br" else np.ones(1, bool)
        results: list[Array] = []
        for (label, passed), condition in zip(
            re.findall(r"(\^\w+)(\([^)]*\))?", op.text), (taken, ~taken), strict=False
        ):
            if (part := frame.part(condition)) is not None:
                arguments = [part[name] for name in VALUE.findall(passed)]
                results = part.merge(results, (yield from self._region(region, part, arguments, region[label])))
        return results

    def _for(self, op: Op, frame: Frame) -> Running:
        counter, start, stop, step, *carried = op.operands
        index, state = frame[start], [frame[name] for name in carried[1::2]]
        while (part := frame.part(index < frame[stop])) is not None:
            self._check_time(endless=bool(((frame[stop] - index) > ENDLESS * frame[step].astype(np.int64)).any()))
            part.update(zip([counter, *carried[::2]], map(part.pick, [index, *state]), strict=True))
            state = part.merge(state, (yield from self._region(op.regions[0], part, [])))
            index = index + frame[step]
        return state

    def _while(self, op: Op, frame: Frame) -> Running:
        state = [frame[name] for name in op.operands[1::2]]
        results: list[Array] = []
        going, rounds = np.ones(1, bool), 0
        while (part := frame.part(going)) is not None:
            self._check_time(endless=rounds > 1000)
            part.update(zip(op.operands[::2], map(part.pick, state), strict=True))
            condition, *passed = yield from self._region(op.regions[0], part, [])
            going, *results = part.merge([going, *results] if rounds else [], [condition, *passed])
            if (body := frame.part(going)) is not None:
                state = body.merge(state, (yield from self._region(op.regions[1], body, [*map(body.pick, results)])))
                yield
            rounds += 1
        return results

    def _fold(self, op: Op, frame: Frame, values: list[Array]) -> Running:
        """A reduction as a tree, or a scan by doubling. The combining function sees each element as a program."""
        axis, programs = int(op.attribute("axis")) + 1, max(map(len, values))
        values = [np.moveaxis(full(value, op.types[0].shape, programs), axis, -1) for value in values]

        def combine(left: slice, right: slice) -> Running:
            operands = [value[..., side] for side in (left, right) for value in values]
            inner = Frame(operands[0].size, frame)
            results = yield from self._region(op.regions[0], inner, [operand.reshape(-1) for operand in operands])
            return [full(result, (), inner.programs).reshape(operands[0].shape) for result in results]

        if op.name == "tt.reduce":
            while values[0].shape[-1] > 1:
                values = yield from combine(slice(0, None, 2), slice(1, None, 2))
            return [value[..., 0] for value in values]
        order = slice(None, None, -1 if op.attribute("reverse") == "true" else 1)
        values = [value[..., order] for value in values]
        for distance in (1 << power for power in range(values[0].shape[-1].bit_length() - 1)):
            tails = yield from combine(slice(None, -distance), slice(distance, None))
            values = [
                np.concatenate([value[..., :distance], tail], -1) for value, tail in zip(values, tails, strict=True)
            ]
        return [np.moveaxis(value[..., order], -1, axis) for value in values]
