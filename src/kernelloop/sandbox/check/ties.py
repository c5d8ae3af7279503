"""Ties that PyTorch leaves open: `topk` and an unstable `sort` may give equal values in any order.

Near-ties among rounded values are open too, since an answer may round otherwise.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from kernelloop.graph.schemas import schema_of
from kernelloop.sandbox.record.tape import Mode, is_composite

Order = Literal["as PyTorch does", "lowest first", "highest first"]
ORDERS: tuple[Order, ...] = ("as PyTorch does", "lowest first", "highest first")
RANKINGS = ("topk", "sort", "argsort")


def ranks_floats(func: Any, args: Sequence[Any]) -> bool:
    if func._opname not in RANKINGS or func._schema.is_mutable:
        return False
    return bool(args[0].is_floating_point() and args[0].numel() > 1)


def leaves_ties_open(func: Any, kwargs: dict[str, Any]) -> bool:
    if func._schema.is_mutable or len(func._schema.returns) != 2:
        return False
    return func._opname in ("topk", "kthvalue", "median") or (func._opname == "sort" and not kwargs.get("stable"))


class _Revising(Mode):
    """Runs each op that is no composite, and may then change its result."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        return self.revised(func, args, kwargs, func(*args, **kwargs))

    def revised(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        raise NotImplementedError


class TieBreak(_Revising):
    """Makes the reference break each tie as one of `results` did, wherever that is a valid choice; else by `order`."""

    def __init__(self, results: Sequence[Tensor], order: Order) -> None:
        super().__init__()
        self._choices = [result for result in results if result.dtype in (torch.int32, torch.int64)]
        self._order = order

    def revised(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if not leaves_ties_open(func, kwargs) or not args[0].ndim or not args[0].numel():
            return result
        named = schema_of(func).bind(args, kwargs)
        source, dim, shape = args[0], named["dim"], result[1].shape
        values, indices = (part if part.ndim == source.ndim else part.unsqueeze(dim) for part in result)
        candidates = [choice for choice in self._choices if choice.numel() == indices.numel()]
        if self._order != "as PyTorch does" and func._opname in ("topk", "sort"):
            descending = bool(named.get("largest", named.get("descending")))
            candidates.insert(0, self._ordered(source, dim, descending).narrow(dim, 0, indices.shape[dim]))
        for candidate in candidates:
            candidate = candidate.to(indices).reshape(indices.shape)
            indices = torch.where(_valid(source, dim, candidate, values, named.get("sorted", True)), candidate, indices)
        return result[0].copy_(source.gather(dim, indices).reshape(shape)), result[1].copy_(indices.reshape(shape))

    def _ordered(self, source: Tensor, dim: int, descending: bool) -> Tensor:
        if self._order == "lowest first":
            return source.sort(dim=dim, descending=descending, stable=True).indices
        return source.shape[dim] - 1 - source.flip(dim).sort(dim=dim, descending=descending, stable=True).indices


class NearTies(_Revising):
    """Makes each ranking's indices choose at random among scores within `near` times their row's spread."""

    def __init__(self, near: float, seed: int) -> None:
        super().__init__()
        self._near, self._draws = near, torch.Generator().manual_seed(seed)

    def revised(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if not ranks_floats(func, args):
            return result
        scores, dim = args[0].float(), schema_of(func).bind(args, kwargs)["dim"]
        # Like a standard deviation, but masks do not move it.
        spread = 1.5 * (scores - scores.median(dim, keepdim=True).values).abs().median(dim, keepdim=True).values
        nudges = torch.rand(scores.shape, generator=self._draws, device="cpu").to(scores.device)
        nudged = scores + nudges * self._near * spread.nan_to_num(0, 0, 0)
        return result[0], result[1].copy_(func(nudged, *args[1:], **kwargs)[1])


def _valid(source: Tensor, dim: int, indices: Tensor, values: Tensor, in_order: bool) -> Tensor:
    """For each row along `dim`: whether the indices are distinct, and pick `values`."""
    inside = indices.clamp(0, source.shape[dim] - 1)
    picked = source.gather(dim, inside)
    if not in_order:
        picked, values = picked.sort(dim).values, values.sort(dim).values
    distinct = (indices.sort(dim).values.diff(dim=dim) != 0).all(dim, keepdim=True)
    return distinct & ((picked == values) & (inside == indices)).all(dim, keepdim=True)
