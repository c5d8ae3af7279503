"""Where the reference rounds on the way to each of its outputs, found by watching one call."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from kernelloop.sandbox.check.ties import leaves_ties_open, ranks_floats
from kernelloop.sandbox.protocol.jobs import OutputPrecision
from kernelloop.sandbox.protocol.ops import base_name
from kernelloop.sandbox.protocol.products import is_product
from kernelloop.sandbox.record.tape import Mode, is_composite, op_name, storage_key
from kernelloop.sandbox.record.tensors import chunks, leaves, map_tensors

FINEST_FIRST: tuple[OutputPrecision, ...] = get_args(OutputPrecision)
SIXTEEN_BITS: dict[torch.dtype, OutputPrecision] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
FORMATS = SIXTEEN_BITS | {torch.float8_e4m3fn: FINEST_FIRST[-2], torch.float8_e5m2: FINEST_FIRST[-1]}
CASTS = {"_to_copy", "copy"}
SELECTIONS = set(
    """
    abs amax amin cat ceil clamp clamp_max clamp_min clone constant_pad_nd embedding empty empty_like fill flip floor
    full full_like gather hardtanh index index_copy index_select masked_fill max maximum min minimum neg new_empty
    new_full new_ones new_zeros ones ones_like relu repeat roll round scalar_tensor sign sort stack topk tril triu
    trunc where zero zeros zeros_like
    """.split()  # noqa: SIM905
)
"""Ops that only move or choose values, so that no implementation of them rounds."""
ARITHMETIC = {"add", "sub", "mul", "div"}
"""These may happen not to round, as when they scale by a power of two."""
PICKS_AN_INDEX = {"argmax", "argmin", "max", "min", "sort", "topk", "kthvalue", "median", "mode", "cummax", "cummin"}


class Loss(NamedTuple):
    """What a tensor has been through."""

    precision: OutputPrecision = "float32"
    """The coarsest format that any op rounded to. An input that is given in 16 bits has lost nothing."""
    exact: bool = True
    """No op rounded at all, or chose among ties, so every faithful answer has these very values."""


def coarsest(precisions: Iterable[OutputPrecision]) -> OutputPrecision:
    return max(precisions, key=FINEST_FIRST.index)


def _joined(*losses: Loss) -> Loss:
    return Loss(coarsest(loss.precision for loss in losses), all(loss.exact for loss in losses))


@contextlib.contextmanager
def unfused_attention() -> Iterator[None]:
    """Make `nn.MultiheadAttention` call its products one by one, where a mode can see them."""
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


class Rounding(Mode):
    """Follows each storage's `Loss` through a call."""

    def __init__(self) -> None:
        super().__init__()
        self.open_ties = False
        self.ranked: set[OutputPrecision] = set()
        """The precisions of the rounded scores that a `topk` or a sort was given."""
        self._losses: dict[int, Loss] = {}
        self._through_python = Loss()
        """Of the values that were read on the host, which may come back in any later op."""

    def of(self, tensor: Tensor) -> Loss:
        return _joined(self._losses.get(storage_key(tensor), Loss()), self._through_python)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        given, name = leaves((args, kwargs)), base_name(func._opname)
        before = _joined(self._through_python, *map(self.of, given))
        wide = _in_float64(func, args, kwargs) if before.exact and name in ARITHMETIC else None
        result = func(*args, **kwargs)
        self.open_ties |= leaves_ties_open(func, kwargs)
        if ranks_floats(func, args) and not before.exact:
            self.ranked.add(before.precision)
        if name == "_local_scalar_dense":
            self._through_python = before
        known = {*map(storage_key, given)}
        for made in leaves(result):
            if func._schema.is_mutable or storage_key(made) not in known:
                own = _own_loss(func, made, given)
                if wide is not None:
                    own = own._replace(exact=torch.equal(wide, next(chunks(made))[0].double()))
                elif given and not _holds(given[0].dtype, args):
                    own = own._replace(exact=False)
                self._losses[storage_key(made)] = _joined(before, own)
        return result


def _own_loss(func: Any, made: Tensor, given: list[Tensor]) -> Loss:
    name = base_name(func._opname)
    if not (made.is_floating_point() or made.is_complex()):
        return Loss(exact=name not in PICKS_AN_INDEX and "pool" not in name)
    if name in SELECTIONS or (name in CASTS and _widens(given[-1].dtype, made.dtype)):
        return Loss()
    if made.dtype == torch.float32 and is_product(op_name(func)):
        return Loss("tf32", exact=False)
    return Loss(SIXTEEN_BITS.get(made.dtype, "float32"), exact=False)


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    return source == target or source.itemsize < target.itemsize


def _holds(dtype: torch.dtype, args: Any) -> bool:
    """Whether the dtype holds each Python float exactly: a threshold of 0.1 may be rounded or not."""
    numbers = [value for value in args if isinstance(value, float)]
    return not dtype.is_floating_point or torch.tensor(numbers, dtype=dtype, device="cpu").tolist() == numbers


def _in_float64(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The first chunk of an elementwise op's result, computed without rounding. None if that cannot be told."""
    tensors = leaves(args)
    if leaves(kwargs) or not tensors or any(x.is_complex() or x.device != tensors[0].device for x in tensors):
        return None
    if tensors[0].dtype == torch.float64 or not any(x.is_floating_point() for x in tensors):
        return None
    parts = iter(next(chunks(*torch.broadcast_tensors(*tensors))))
    return func(*map_tensors(lambda _: next(parts).to(torch.float64, copy=True), args), **kwargs)
