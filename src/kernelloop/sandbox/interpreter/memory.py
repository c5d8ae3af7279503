"""Loads, stores and atomics, each of which must stay within the buffer that its pointer came from."""

import functools
import mmap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from kernelloop.sandbox.interpreter.arithmetic import Array, cast, from_bits, full, item_size, to_bits, unsigned
from kernelloop.sandbox.interpreter.parse import ACCESSES, Op, Type

ATOMICS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["add", "fadd"], np.add),
    "max": np.maximum,
    "min": np.minimum,
    "umax": lambda old, new: np.where(unsigned(new) > unsigned(old), new, old),
    "umin": lambda old, new: np.where(unsigned(new) < unsigned(old), new, old),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
}
SPACING = 0x3141_5926_5000
"""Between the addresses of two buffers. It is no round number, so that no likely stride leads from one into another."""
MAP_NORESERVE, LARGE = 0x4000, 1 << 25
NEAR = 1 << 26
"""An access further than this many bytes from its buffer is taken to hit unmapped memory."""


class Fault(Exception):
    """What would have stopped the kernel on a GPU."""


class Hazard(Exception):
    """What a GPU lets pass, with a result that is undefined: a stray access, a race or a false hint."""


class Race(Hazard):
    """Two accesses that nothing orders. `line` is the earlier one's."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class StrayWrite(Hazard):
    """A store or an atomic outside its buffer."""


class Buffers(Protocol):
    """The memory that a kernel may touch, by number."""

    def bytes(self, number: int) -> Array:
        """Raises `KeyError` if there is no such buffer."""

    def name(self, number: int) -> str: ...


class Access(NamedTuple):
    """A load, store or atomic of a batch of programs. `operands` are its values, or what a masked load gives."""

    element: str
    shape: tuple[int, ...]
    pointer: Array
    mask: Array | None
    operands: list[Array]


class Part(NamedTuple):
    """Those of some addresses that lie in one buffer: `which` picks them, and `indices` finds them in `items`."""

    number: int
    which: Any
    items: Array
    indices: Array


def untouched(count: int, dtype: DTypeLike) -> Array:
    """Zeros that take memory only where they are written. NumPy's own would take a huge page for each write."""
    if (nbytes := count * np.dtype(dtype).itemsize) < LARGE:
        return np.zeros(count, dtype)
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE), dtype)


def address_of(number: int) -> int:
    return (number + 1) * SPACING


def buffer_at(address: Any) -> Any:
    """The number of the buffer that a pointer came from."""
    return (address + SPACING // 2) // SPACING - 1


class Memory:
    """Gives each buffer addresses far from all others, so that a pointer tells which buffer it came from."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self._bytes = buffers, functools.cache(buffers.bytes)
        self.stray_read = ""
        """What the first read outside a buffer did. It gives the nearest element, so that the launch can go on."""

    def locate(self, addresses: Array, element: str, writing: bool) -> Iterator[Part]:
        if not addresses.size:
            return
        size, low, high = item_size(element), int(addresses.min()), int(addresses.max())
        if np.bitwise_or.reduce(addresses, None) & (size - 1):
            raise Fault("misaligned address")
        if (number := buffer_at(low)) == buffer_at(high):
            yield self._part(number, ..., addresses, (low, high), size, writing)
            return
        numbers = buffer_at(addresses)
        for number in np.unique(numbers).tolist():
            own = addresses[which := numbers == number]
            yield self._part(number, which, own, (int(own.min()), int(own.max())), size, writing)

    def _part(self, number: int, which: Any, addresses: Array, ends: tuple[int, int], size: int, writing: bool) -> Part:
        try:
            buffer, start = self._bytes(number), address_of(number)
        except KeyError:
            raise Fault("illegal memory access, outside every tensor") from None
        before, past = start - ends[0], ends[1] + size - start - len(buffer)
        if max(before, past) > NEAR:
            raise Fault(f"illegal memory access, far outside {self.buffers.name(number)}")
        items = buffer[: len(buffer) // size * size].view(f"u{size}")
        indices = (addresses - start) >> size.bit_length() - 1
        if max(before, past) > 0:
            where = f"{past:,} bytes past the end" if past > 0 else f"{before:,} bytes before the start"
            if writing:
                raise StrayWrite(f"wrote up to {where} of {self.buffers.name(number)}")
            self.stray_read = self.stray_read or f"read up to {where} of {self.buffers.name(number)}"
            indices = indices.clip(0, len(items) - 1)
        return Part(number, which, items, indices)

    def read(self, addresses: Array, element: str, writing: bool = False) -> Array:
        bits = np.empty(addresses.shape, f"u{item_size(element)}")
        for _, which, items, indices in self.locate(addresses, element, writing):
            bits[which] = items[indices]
        return bits != 0 if element == "i1" else from_bits(bits, element)

    def write(self, addresses: Array, values: Array, element: str) -> None:
        bits = unsigned(to_bits(values, element))
        for _, which, items, indices in self.locate(addresses, element, writing=True):
            items[indices] = bits[which]

    def load(self, element: str, pointer: Array, mask: Array | None = None, other: Array | None = None) -> Array:
        if mask is None or mask.all():
            return self.read(pointer, element)
        shape = np.broadcast_shapes(pointer.shape, mask.shape, () if other is None else other.shape)
        mask = np.broadcast_to(mask, shape)
        loaded = self.read(np.broadcast_to(pointer, shape)[mask], element)
        result = np.zeros(shape, loaded.dtype) if other is None else np.broadcast_to(other, shape).copy()
        result[mask] = loaded
        return result

    def store(self, element: str, pointer: Array, value: Array, mask: Array | None = None) -> None:
        pointer, value, mask = np.broadcast_arrays(pointer, value, True if mask is None else mask)
        self.write(pointer[mask], value[mask], element)

    def atomic(
        self,
        kind: Type,
        programs: int,
        update: Callable[..., Array],
        pointer: Array,
        mask: Array | None,
        *operands: Array,
        wanted: bool = True,
    ) -> Array:
        """Apply the updates in order, a round for each repeat of an address, and return the values found."""
        mask = full(np.ones((1,) * pointer.ndim, bool) if mask is None else mask, kind.shape, programs)
        addresses, *values = (full(part, kind.shape, programs)[mask] for part in (pointer, *operands))
        result = np.zeros(mask.shape, operands[0].dtype)
        if update is np.add and not wanted and kind.element != "bf16":
            for _, which, items, indices in self.locate(addresses, kind.element, writing=True):
                np.add.at(items.view(result.dtype), indices, values[0][which])
            return result
        order = np.argsort(addresses, kind="stable")
        repeat = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
        old = np.zeros(len(order), result.dtype)
        for turn in np.split(order[np.argsort(repeat, kind="stable")], np.cumsum(np.bincount(repeat))[:-1]):
            old[turn] = self.read(addresses[turn], kind.element, writing=True)
            self.write(
                addresses[turn], cast(update(old[turn], *(value[turn] for value in values)), kind.element), kind.element
            )
        result[mask] = old
        return result

    def apply(self, op: Op, access: Access, programs: int, wanted: bool) -> list[Array]:
        """`wanted` is whether anything uses the result."""
        element, shape, pointer, mask, operands = access
        if ACCESSES[op.name] == "store":
            self.store(element, pointer, operands[0], mask)
            return []
        if ACCESSES[op.name] == "load":
            loaded = self.load(element, pointer, mask, *operands)
            return [loaded if op.name == "tt.load" else full(loaded, shape).reshape(-1, *op.types[-1].shape)]
        update = _compare_and_swap if op.name == "tt.atomic_cas" else ATOMICS[op.word]
        found = self.atomic(Type(shape, element, False), programs, update, pointer, mask, *operands, wanted=wanted)
        return [found] if op.results else []


def _compare_and_swap(old: Array, test: Array, new: Array) -> Array:
    return np.where(old == test, new, old)


def access_of(op: Op, values: list[Array]) -> Access:
    """The same form for an access through pointers and one through a descriptor."""
    kind = op.types[-1 if op.name.startswith("tt.atomic") else 0]
    pointer, *rest = values
    if op.name == "tt.atomic_cas":
        return Access(kind.element, kind.shape, pointer, None, rest)
    if op.name == "tt.load":
        return Access(kind.element, kind.shape, pointer, rest[0] if rest else None, rest[1:])
    if op.name in ("tt.store", "tt.atomic_rmw"):
        return Access(kind.element, kind.shape, pointer, rest[1] if rest[1:] else None, rest[:1])
    rank = len(kind.shape)
    if op.name == "tt.descriptor_load":
        operand = cast(np.where(values[0][:, -1], np.nan, 0), kind.element).reshape((-1,) + (1,) * rank)
    else:
        operand = full(values[-1], op.types[-1].shape).reshape(-1, *kind.shape)
    return Access(kind.element, kind.shape, *_block(values[0], rest[:rank], kind), [operand])


def descriptor(parts: list[Array], pad_with_nan: bool) -> Array:
    """A row for each program: the base address, the shape, the strides, and what to pad with."""
    return np.stack(np.broadcast_arrays(*(part.astype(np.int64) for part in parts), int(pad_with_nan)), 1)


def _block(table: Array, starts: list[Array], kind: Type) -> tuple[Array, Array]:
    rank = len(kind.shape)
    column = table.T.reshape((table.shape[1], -1) + (1,) * rank)
    pointer, inside = column[0], np.ones((1,) * (1 + rank), bool)
    for axis, (start, size) in enumerate(zip(starts, kind.shape, strict=True)):
        index = start.reshape((-1,) + (1,) * rank) + np.arange(size).reshape((-1,) + (1,) * (rank - axis - 1))
        pointer = pointer + index * column[1 + rank + axis] * item_size(kind.element)
        inside = inside & (index >= 0) & (index < column[1 + axis])
    return pointer, inside
