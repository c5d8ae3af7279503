"""Loads, stores and atomics, on real addresses that must lie within the buffers given."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernelloop.sandbox.interpreter.arithmetic import Array, cast, from_bits, full, item_size, to_bits, unsigned
from kernelloop.sandbox.interpreter.parse import Op, Type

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


class Fault(Exception):
    """What would have stopped the kernel on a GPU."""


class Memory:
    def __init__(self, buffers: list[Array]) -> None:
        self._buffers = [(buffer.ctypes.data, buffer) for buffer in buffers]

    def _locate(self, addresses: Array, element: str) -> Iterator[tuple[Any, Array, Array]]:
        """For each buffer that is touched: which of the addresses, its items, and their indices."""
        if not addresses.size:
            return
        size, low, high = item_size(element), int(addresses.min()), int(addresses.max())
        if np.bitwise_or.reduce(addresses, None) & (size - 1):
            raise Fault("misaligned address")
        found = 0
        for start, buffer in self._buffers:
            end = start + len(buffer) - size
            if low <= end and high >= start:
                which = ... if start <= low and high <= end else (addresses >= start) & (addresses <= end)
                indices = (addresses[which] - start) >> size.bit_length() - 1
                found += indices.size
                yield which, buffer[: len(buffer) // size * size].view(f"u{size}"), indices
        if found < addresses.size:
            raise Fault("illegal memory access, outside every tensor")

    def read(self, addresses: Array, element: str) -> Array:
        bits = np.empty(addresses.shape, f"u{item_size(element)}")
        for which, items, indices in self._locate(addresses, element):
            bits[which] = items[indices]
        return bits != 0 if element == "i1" else from_bits(bits, element)

    def write(self, addresses: Array, values: Array, element: str) -> None:
        bits = unsigned(to_bits(values, element))
        for which, items, indices in self._locate(addresses, element):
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
            for which, items, indices in self._locate(addresses, kind.element):
                np.add.at(items.view(result.dtype), indices, values[0][which])
            return result
        order = np.argsort(addresses, kind="stable")
        repeat = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
        old = np.zeros(len(order), result.dtype)
        for turn in np.split(order[np.argsort(repeat, kind="stable")], np.cumsum(np.bincount(repeat))[:-1]):
            old[turn] = self.read(addresses[turn], kind.element)
            self.write(
                addresses[turn], cast(update(old[turn], *(value[turn] for value in values)), kind.element), kind.element
            )
        result[mask] = old
        return result

    def apply(self, op: Op, values: list[Array], programs: int, wanted: bool) -> list[Array]:
        kind = op.types[0]
        if op.name == "tt.load":
            return [self.load(kind.element, *values)]
        if op.name == "tt.store":
            self.store(kind.element, *values)
            return []
        if op.name == "tt.atomic_cas":
            return [
                self.atomic(
                    op.types[-1],
                    programs,
                    lambda old, test, new: np.where(old == test, new, old),
                    values[0],
                    None,
                    *values[1:],
                )
            ]
        if op.name == "tt.atomic_rmw":
            mask = values[2] if len(values) > 2 else None
            return [self.atomic(op.types[-1], programs, ATOMICS[op.word], values[0], mask, values[1], wanted=wanted)]
        rank = len(kind.shape)
        pointer, inside = _block(values[0], values[1 : 1 + rank], kind)
        if op.name == "tt.descriptor_load":
            padding = cast(np.where(values[0][:, -1], np.nan, 0), kind.element).reshape((-1,) + (1,) * rank)
            return [
                full(self.load(kind.element, pointer, inside, padding), kind.shape).reshape(-1, *op.types[-1].shape)
            ]
        block = full(values[-1], op.types[-1].shape).reshape(-1, *kind.shape)
        if op.name == "tt.descriptor_store":
            self.store(kind.element, pointer, block, inside)
        else:
            self.atomic(kind, programs, ATOMICS[op.word], pointer, inside, block)
        return []


ACCESSES = {
    "tt.load",
    "tt.store",
    "tt.atomic_cas",
    "tt.atomic_rmw",
    "tt.descriptor_load",
    "tt.descriptor_store",
    "tt.descriptor_reduce",
}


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
