"""How a view lies in its base, worked out from their strides, so that a write to one can be carried to the other."""

import functools
from typing import NamedTuple

from kernelloop.graph.arguments import Argument
from kernelloop.graph.trace import TensorSpec


class Geometry(NamedTuple):
    """Which elements of a storage a tensor is made of."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    lazy: tuple[bool, bool] = False, False
    """Whether it reads them conjugated, and negated."""

    @property
    def spec(self) -> TensorSpec:
        return _spec(self.dtype, self.shape, self.stride)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The size and stride of each axis. That of a single element has no stride to speak of."""
        return [(size, stride if size > 1 else 0) for size, stride in zip(self.shape, self.stride, strict=True)]

    def overlaps(self) -> bool:
        """Whether two elements may be one, as after `expand` or `unfold`."""
        reach = 0
        for stride, size in sorted((stride, size) for size, stride in self.axes if size > 1):
            if stride <= reach:
                return True
            reach += stride * (size - 1)
        return False


@functools.lru_cache(maxsize=1024)
def _spec(dtype: str, shape: tuple[int, ...], stride: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(dtype=dtype, shape=shape, stride=stride)


class ViewOp(NamedTuple):
    """An op's target, and its arguments after the tensors."""

    target: str
    args: dict[str, Argument]


class Relation(NamedTuple):
    """How to get a view from its base, and the base from the view."""

    take: ViewOp
    restore: ViewOp
    scatters: bool = False
    """The view is a part, so `restore` takes the old base as `self` and the view as `src`."""


ALIAS = ViewOp("aten.alias.default", {})
_RESHAPE, _PERMUTE = "aten.reshape.default", "aten.permute.default"


def relate(base: Geometry, view: Geometry) -> Relation | None:
    """None unless the view is a reshape, a permutation, a slice, a selection or a diagonal of the base."""
    if (base.dtype, base.lazy) != (view.dtype, view.lazy) or base.overlaps():
        return None
    old, new, shift = base.axes, view.axes, view.offset - base.offset
    if not shift and old == new:
        return Relation(ALIAS, ALIAS)
    if not shift and _merged(old) == _merged(new):
        return Relation(ViewOp(_RESHAPE, {"shape": view.shape}), ViewOp(_RESHAPE, {"shape": base.shape}))
    if not shift and sorted(old) == sorted(new):
        pairs = list(zip(*(sorted(range(len(old)), key=axes.__getitem__) for axes in (old, new)), strict=True))
        take = tuple(source for source, _ in sorted(pairs, key=lambda pair: pair[1]))
        restore = tuple(target for _, target in sorted(pairs))
        return Relation(ViewOp(_PERMUTE, {"dims": take}), ViewOp(_PERMUTE, {"dims": restore}))
    for dim, (size, stride) in enumerate(old):
        others = old[:dim] + old[dim + 1 :]
        start, rest = divmod(shift, stride) if stride else (0, shift)
        if rest or not 0 <= start < size:
            continue
        if new == others:
            return _part("select.int", {"dim": dim, "index": start})
        if len(new) == len(old) and new[:dim] + new[dim + 1 :] == others and stride:
            length, (step, rest) = new[dim][0], divmod(new[dim][1] or stride, stride)
            if not rest and (end := start + (length - 1) * step + 1) <= size:
                return _part("slice.Tensor", {"dim": dim, "start": start, "end": end, "step": step})
    return _diagonal(base, view)


def _part(overload: str, args: dict[str, Argument]) -> Relation:
    name = overload.partition(".")[0]
    return Relation(ViewOp(f"aten.{overload}", args), ViewOp(f"aten.{name}_scatter.default", args), scatters=True)


def _diagonal(base: Geometry, view: Geometry) -> Relation | None:
    shape, stride, shift = base.shape, base.stride, view.offset - base.offset
    pairs = ((a, b) for a in range(len(shape)) for b in range(len(shape)) if a != b and stride[b])
    for a, b in pairs:
        offset, rest = divmod(shift, stride[b])
        length = min(shape[a], shape[b] - offset)
        others = [axis for dim, axis in enumerate(base.axes) if dim not in (a, b)]
        if not rest and offset >= 0 and view.axes == [*others, (length, stride[a] + stride[b] if length > 1 else 0)]:
            return _part("diagonal.default", {"offset": offset, "dim1": a, "dim2": b})
    return None


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest axes that walk through the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return merged
