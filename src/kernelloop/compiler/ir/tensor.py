"""A tensor as the op that makes it, and a whole computation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.ops import Ints, TensorOp

ITEM_SIZE = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
ITEM_SIZE |= {"float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(eq=False, repr=False)
class Tensor:
    """An op with its operands. Inside a kernel every float is a float32; `dtype` is how it would be stored."""

    op: TensorOp
    args: tuple[Tensor, ...]
    shape: Ints
    dtype: str
    label: str = ""
    """What to call it in the answer: `relu`, `mean`. It has none if it is a step inside one of the reference's ops."""
    reads_memory: bool = field(init=False)
    """False for what follows from indices alone, such as a causal mask."""

    def __post_init__(self) -> None:
        self.reads_memory = isinstance(self.op, ops.Source | ops.Table) or any(arg.reads_memory for arg in self.args)

    def __repr__(self) -> str:
        return f"<{self.label or self.op} {self.dtype}{list(self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_SIZE[self.dtype]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def base(self) -> Tensor:
        """The tensor that it is a view of, or itself."""
        tensor = self
        while isinstance(tensor.op, ops.Reindex):
            tensor = tensor.args[0]
        return tensor

    @property
    def function(self) -> str:
        """What a `Map` applies. Other ops have none."""
        return self.op.function if isinstance(self.op, ops.Map) else ""

    def named(self, label: str) -> Tensor:
        """Itself, with this label unless it has one."""
        self.label = self.label or label
        return self


@dataclass(frozen=True)
class Computation:
    """What `forward` returns, and the new content of each source that it changes."""

    outputs: tuple[Tensor, ...]
    updates: tuple[tuple[Tensor, Tensor], ...] = ()

    @property
    def results(self) -> list[Tensor]:
        return [*self.outputs, *(new for _, new in self.updates)]

    def tensors(self) -> list[Tensor]:
        return self._tensors

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return operands_first(self.results)

    def uses(self) -> Counter[Tensor]:
        return Counter([*self.results, *(arg for tensor in self.tensors() for arg in tensor.args)])

    def rewritten(self, rule: Rule) -> Computation:
        """With `rule` applied to each tensor, operands first. Equal tensors become one, and unused ones are gone."""
        uses = self.uses()
        new: dict[Tensor, Tensor] = {}
        known: dict[tuple[object, ...], Tensor] = {}
        readers: Counter[Tensor] = Counter()
        for old in self.tensors():
            args = tuple(new[arg] for arg in old.args)
            key = old.op, args, old.shape, old.dtype
            if key not in known:
                tensor = old if args == old.args else replace(old, args=args)
                known[key] = (rule(tensor, readers) or tensor).named(old.label)
            new[old] = known[key]
            readers[new[old]] += uses[old]
        return Computation(tuple(new[old] for old in self.outputs), tuple((to, new[old]) for to, old in self.updates))


Rule = Callable[[Tensor, Counter[Tensor]], Tensor | None]
"""Gives an equal tensor, or None to keep it. It is also told how often each earlier tensor is read."""


def operands_first(roots: Iterable[Tensor], descend: Callable[[Tensor], bool] = lambda _: True) -> list[Tensor]:
    """`roots` and all that they are made from. It does not recurse, since a graph may be thousands of ops deep."""
    order: dict[Tensor, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, expanded = stack.pop()
        if expanded or not descend(tensor):
            order[tensor] = None
        elif tensor not in order:
            stack.append((tensor, True))
            stack += [(arg, False) for arg in reversed(tensor.args) if arg not in order]
    return list(order)
