"""Whether the answer's kernels make the output, judged by what they do to the data and not by what they claim."""

from collections import Counter, defaultdict
from collections.abc import Callable
from enum import IntEnum

import torch
from torch import Tensor

from kernelloop.sandbox.engines.execute import Execution, operator
from kernelloop.sandbox.protocol.ops import kind_of
from kernelloop.sandbox.protocol.plan import Call, Launch, Plan, TensorArg

WIDTH = 1021
WATCHED_REPEATS = 64

Changes = dict[int, list[int]]
"""The places of the tensors that a launch changed, each with the places of those that it is a copy of."""


class Credit(IntEnum):
    """The most that the answer's kernels did to a storage's values."""

    NONE = 0
    COPIED = 1
    COMPUTED = 2


def needed(plan: Plan, policy: str) -> Credit:
    """What the kernels must be seen to do. Where PyTorch only fills, nothing else can have made a right output."""
    kinds = {kind_of(step.op) for step in plan.forward if isinstance(step, Call)} - {"fill"}
    return Credit.NONE if not kinds else Credit.COPIED if kinds == {"copy"} or policy == "mixed" else Credit.COMPUTED


class Audit:
    """Follows credit through a call: from each kernel to the storages that it changes, and on through PyTorch."""

    def __init__(self, execution: Execution, poison: int) -> None:
        self.execution, self.poison = execution, poison
        self.credit: dict[int, Credit] = {}
        """For each storage that this call has used so far."""
        self._watched: Counter[tuple[int, ...]] = Counter()
        self._changes: dict[tuple[int, ...], Changes] = defaultdict(dict)

    def of(self, numbers: list[int]) -> Credit:
        return max((self.credit.get(number, Credit.NONE) for number in numbers), default=Credit.NONE)

    def launch(self, step: Launch, run: Callable[[], None]) -> None:
        """Watch a launch. An RNN repeats one thousands of times, and later repeats do what the watched ones did."""
        storages, form = [view.storage for view in step.tensors], step.form()
        self._watched[form] += 1
        if self._watched[form] > WATCHED_REPEATS:
            run()
            changes = self._changes[form]
            for number in storages:
                self.credit.setdefault(number, Credit.NONE)
        else:
            changes = self._watch(storages, run)
            self._changes[form] |= changes
        for place, sources in changes.items():
            copied = max(self.of([storages[source] for source in sources]), Credit.COPIED)
            self.credit[storages[place]] = copied if sources else Credit.COMPUTED

    def _watch(self, storages: list[int], run: Callable[[], None]) -> Changes:
        numbers = sorted(set(storages))
        for number in numbers:
            if number not in self.credit and self.execution.plan.storages[number].role == "scratch":
                # Its slot may be a used one, and hold by chance just what this kernel writes.
                self.execution.storages[number].fill_(self.poison)
                self.credit[number] = Credit.NONE
        before = self._prints(numbers)
        run()
        after = self._prints(numbers)
        return {
            place: [source for source, other in enumerate(storages) if before[other] == after[number]]
            for place, number in enumerate(storages)
            if after[number] != before[number]
        }

    def call(self, step: Call) -> None:
        for view in step.tensors:
            self.credit.setdefault(view.storage, Credit.NONE)
        written = [ref for ref in step.results if ref]
        for place, argument in enumerate(operator(step)._schema.arguments):
            value = step.args[place] if place < len(step.args) else step.kwargs.get(argument.name)
            if argument.alias_info and argument.alias_info.is_write and isinstance(value, TensorArg):
                written.append(value)
        for view in (step.tensors[ref.tensor] for ref in written):
            replaced = (
                kind_of(step.op) in ("fill", "copy")
                and self.execution.tensor(view).nbytes == self.execution.plan.storages[view.storage].nbytes
            )
            self.credit[view.storage] = self.of(
                [other.storage for other in step.tensors if not (replaced and other == view)]
            )

    def _prints(self, numbers: list[int]) -> dict[int, list[int]]:
        prints = [_fingerprint(self.execution.storages[number]) for number in numbers]
        return dict(zip(numbers, torch.stack(prints).tolist() if prints else [], strict=True))


def _fingerprint(memory: Tensor) -> Tensor:
    """Sums that change with any value and, almost always, with their order."""
    words = memory[: len(memory) // 4 * 4].view(torch.int32)
    table = words[: len(words) // WIDTH * WIDTH].view(-1, WIDTH)
    parts = [table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), memory[table.numel() * 4 :]]
    sums = torch.cat([part.long() for part in parts])
    return torch.stack([sums.sum(), (sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum()])
