"""What follows each product, as far as its method depends on that."""

from collections import Counter, defaultdict
from typing import Any

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.scalars import IN_LIBDEVICE
from kernelloop.compiler.ir.tensor import Computation, Tensor
from kernelloop.compiler.plan.frame import MAX_WHOLE

Identity = tuple[object, ...]


def identity(product: Tensor) -> Identity:
    return product.op, product.shape, *(arg.shape for arg in product.args)


class Tails:
    """For each product, what its `Surroundings` say of its tail. Equal products share that."""

    def __init__(self, computation: Computation) -> None:
        self._found: dict[Identity, dict[str, Any]] = defaultdict(dict)
        self._sources: dict[Tensor, set[Identity]] = defaultdict(set)
        """The products in whose tail a tensor is."""
        self._sizes: dict[Identity, int] = {}
        self._layers: Counter[Identity] = Counter()
        self._slow: Counter[Identity] = Counter()
        for tensor in computation.tensors():
            self._visit(tensor)

    def of(self, product: Tensor) -> dict[str, Any]:
        key = identity(product)
        return self._found[key] | {"slow_functions": self._slow[key] // max(self._layers[key], 1)}

    def _visit(self, tensor: Tensor) -> None:
        op, sources = tensor.op, self._sources
        if isinstance(op, ops.Conv | ops.Matmul):
            key = identity(tensor)
            sources[tensor], self._sizes[key] = {key}, tensor.numel
            self._layers[key] += 1
        elif isinstance(op, ops.Map | ops.Reindex) or (isinstance(op, ops.Reduce) and op.serial):
            sources[tensor] = set().union(*(sources[arg] for arg in tensor.args if arg.numel >= tensor.numel))
        if isinstance(op, ops.Map):
            self._map(tensor)
        elif isinstance(op, ops.Reduce):
            self._reduce(tensor, op)

    def _map(self, tensor: Tensor) -> None:
        whole = [arg for arg in tensor.args if arg.base.numel >= tensor.numel]
        for key in self._sources[tensor]:
            tail, joins = self._found[key], any(key not in self._sources[arg] for arg in whole)
            if joins:
                tail["joins"] = True
            if joins or tensor.function not in ("add", "convert", "round"):
                tail["has_tail"] = True
            if tensor.function in IN_LIBDEVICE and tensor.numel == self._sizes[key]:
                self._slow[key] += 1

    def _reduce(self, tensor: Tensor, op: ops.Reduce) -> None:
        x = tensor.args[0]
        terms = x.numel // tensor.numel
        for key in self._sources[x]:
            tail = self._found[key]
            tail |= {"has_tail": True, "reduces": tail.get("reduces", False) or not op.serial}
            if op.serial:
                tail["pool"] = max(tail.get("pool", 1), terms)
                if x.numel <= self._sizes[key]:  # Windows that overlap read it from memory.
                    tail["shrinks"] = max(tail.get("shrinks", 1), self._sizes[key] // tensor.numel)
            elif op.dims == (1,):
                tail["reduces_channels"] = True
            elif terms > MAX_WHOLE:
                tail |= {"reduces_pixels": True, "normalised": op.kind == "squares" or tail.get("normalised", False)}
