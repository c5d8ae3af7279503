"""Running a plan's steps on buffers of our own."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelloop.sandbox.engines.arena import Arena, typed
from kernelloop.sandbox.engines.launchers import Launcher, Storages
from kernelloop.sandbox.protocol.ops import kind_of
from kernelloop.sandbox.protocol.plan import Call, Launch, LaunchConfig, Plan, Symbol, TensorArg, View
from kernelloop.sandbox.record.tensors import leaves


def scratch_slots(
    plan: Plan, steps: Sequence[Call | Launch], outputs: Sequence[View], direct: bool
) -> tuple[list[int], dict[int, int]]:
    """The sizes of the slots, and each scratch storage's slot.

    One that is done with is used again, but not for an output. With `direct`, PyTorch's own results get none.
    """
    last = {view.storage: place for place, step in enumerate(steps) for view in step.tensors}
    final = {view.storage for view in outputs}
    made = {
        step.tensors[ref.tensor].storage
        for step in steps
        if direct and isinstance(step, Call)
        for ref in step.results
        if ref
    }
    sizes: list[int] = []
    slots: dict[int, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    for place, views in enumerate([*(step.tensors for step in steps), outputs]):
        numbers = {view.storage for view in views if plan.storages[view.storage].role == "scratch"} - made
        for number in sorted(numbers.difference(slots)):  # `- slots.keys()` would go through all of them.
            size = plan.storages[number].nbytes
            if free[size] and number not in final:
                slots[number] = free[size].pop()
            else:
                slots[number] = len(sizes)
                sizes.append(size)
        for number in numbers - final:
            if last[number] == place:
                free[sizes[slots[number]]].append(slots[number])
    return sizes, slots


class Execution:
    """One pass over some steps. A result without a slot stays where PyTorch put it, as it would for a user."""

    def __init__(self, plan: Plan, launcher: Launcher, places: Sequence[tuple[Arena, dict[int, int]]]) -> None:
        self.plan, self.launcher, self.places = plan, launcher, places
        self.device = places[0][0].memory.device
        self.storages: dict[int, Tensor] = {}
        for arena, slots in places:
            memory = {slot: arena.slot(slot) for slot in set(slots.values())}
            self.storages |= {number: memory[slot] for number, slot in slots.items()}
        self._direct: set[int] = set()
        self._views: dict[tuple[int, object], Tensor] = {}

    def tensor(self, view: View) -> Tensor:
        """Views of a slot are kept, since a long plan takes the same few again and again."""
        memory, layout = self.storages[view.storage], (view.dtype, view.shape, view.stride, view.offset)
        if view.storage in self._direct:
            return typed(memory, *layout)
        if (key := (id(memory), layout)) not in self._views:
            self._views[key] = typed(memory, *layout)
        return self._views[key]

    def launch(self, step: Launch, config: LaunchConfig) -> None:
        self.zero(step, config.zeroed)
        if 0 not in config.grid:
            self.launcher.launch(config, step.tensors, Storages(self.plan, self.storages))

    def zero(self, step: Launch, refs: Sequence[TensorArg]) -> None:
        for ref in refs:
            self.tensor(step.tensors[ref.tensor]).zero_()

    def call(self, step: Call) -> None:
        keywords = {name: self._decode(step, value) for name, value in step.kwargs.items()}
        returned = operator(step)(*self._decode(step, step.args), **keywords)
        for ref, result in zip(step.results, leaves(returned), strict=False):
            if ref is not None:
                self._keep(step.tensors[ref.tensor], result)

    def _decode(self, step: Call, value: Any) -> Any:
        """An argument as PyTorch takes it. A closure that called itself would hold every buffer in a cycle."""
        if isinstance(value, tuple):
            return [self._decode(step, part) for part in value]
        if isinstance(value, Symbol):
            return self.device if value.symbol == "device" else getattr(torch, value.symbol)
        return self.tensor(step.tensors[value.tensor]) if isinstance(value, TensorArg) else value

    def _keep(self, view: View, result: Tensor) -> None:
        """Give a result the strides that were recorded for it."""
        if view.storage not in self.storages:
            self._direct.add(view.storage)
            size = self.plan.storages[view.storage].nbytes
            strides = zip(view.shape, view.stride, result.stride(), strict=False)
            fits = result.shape == view.shape and all(count == 1 or a == b for count, a, b in strides)
            if fits and result.dtype == getattr(torch, view.dtype) and result.nbytes == size and not view.offset:
                self.storages[view.storage] = result.as_strided((result.numel(),), (1,)).view(torch.uint8)
                return
            self.storages[view.storage] = torch.empty(size, dtype=torch.uint8, device=self.device)
        if result.shape == view.shape:  # A by-product that only training needs has other shapes on other devices.
            self.tensor(view).copy_(result)

    def release(self, numbers: Collection[int]) -> None:
        for number in self._direct.intersection(numbers):
            del self.storages[number]


def operator(step: Call) -> Any:
    return _operator(step.op)


@functools.cache
def _operator(op: str) -> Any:
    if kind_of(op) is None:
        raise ValueError(f"aten.{op} is not allowed")
    name, _, overload = op.partition(".")
    return getattr(getattr(torch.ops.aten, name), overload)
