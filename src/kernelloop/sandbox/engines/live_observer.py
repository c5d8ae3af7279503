"""Watching one call of an answer that runs live."""

import functools
import gc
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from kernelloop.sandbox.protocol.ops import base_name
from kernelloop.sandbox.protocol.products import Product, dot_types, is_product
from kernelloop.sandbox.record import library, source
from kernelloop.sandbox.record.tape import ALLOCATIONS, FILLS, Mode, does_work, is_composite, op_name, storage_key
from kernelloop.sandbox.record.tensors import leaves, torch_name

_dot_types = functools.cache(dot_types)


class Observer(Mode):
    """Lists PyTorch's ops and the products, follows what the kernels touch, and poisons fresh memory."""

    active: "Observer | None" = None

    def __init__(self, poison: int, device: torch.device) -> None:
        super().__init__()
        self.poison, self.launches, self._device = poison, 0, device.type.upper()
        self.calls: list[tuple[str, int]] = []
        self.products: dict[Product, None] = {}
        self.touched: set[int] = set()

    @classmethod
    def launched(cls, arguments: Any) -> None:
        if cls.active is not None:
            cls.active.launches += 1
            cls.active.touched.update(map(storage_key, leaves([getattr(value, "base", value) for value in arguments])))

    @classmethod
    def ran(cls, kernel: Any) -> None:
        """Note the products of a compiled Triton kernel."""
        if cls.active is not None:
            for dtype in _dot_types(getattr(kernel, "asm", {}).get("ttir", "")):
                cls.active._product(kernel.name[:300], dtype)

    def _product(self, name: str, dtype: str) -> None:
        self.products[Product(name=name, line=source.current_line(), dtype=dtype)] = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace != "aten" and library.is_python(func, self._device):
            with self:
                return library.run_python(func, self._device, args, kwargs)
        result, given = func(*args, **kwargs), leaves((args, kwargs))
        if func._opname in ALLOCATIONS:
            result.untyped_storage().fill_(self.poison)
        if func.namespace != "aten":
            self.launched([*given, *leaves(result)])
        elif does_work(func, given, leaves(result)) and func._opname not in FILLS:
            self.calls.append((op_name(func), source.current_line()))
            if is_product(op_name(func)):
                self._product(f"aten.{base_name(func._opname)}", torch_name(given[0].dtype))
            fed = not self.touched.isdisjoint(map(storage_key, given))
            (self.touched.update if fed else self.touched.difference_update)(map(storage_key, leaves(result)))
        return result


def weak_storage(tensor: Tensor) -> StorageWeakRef:
    """It keeps no memory alive, and equals that of another tensor only if the two share their storage."""
    return StorageWeakRef(tensor.untyped_storage())


def living_storages() -> set[StorageWeakRef]:
    """Those of every tensor that Python holds. What was there before the fork is frozen, and is not searched."""
    tensors = (value for value in gc.get_objects() if type(value) in (Tensor, torch.nn.Parameter))
    return {weak_storage(tensor) for tensor in tensors if torch._C._has_storage(tensor)}
