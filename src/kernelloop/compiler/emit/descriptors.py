"""Tiles that the tensor memory accelerator (TMA) copies, which spends no registers on addresses or masks."""

import math
from typing import NamedTuple

from kernelloop.compiler.emit.body import Body
from kernelloop.compiler.emit.values import Values
from kernelloop.compiler.ir import access, ops
from kernelloop.compiler.ir.index import Index, Indices, Var, flatten, offset
from kernelloop.compiler.ir.ops import Ints
from kernelloop.compiler.ir.tensor import ITEM_SIZE, Tensor
from kernelloop.compiler.plan.frame import INT32_LIMIT
from kernelloop.compiler.plan.strides import Strides, order_of

ALIGNMENT = 16
MAX_BOX = 256


class Descriptor(NamedTuple):
    """A stored tensor as TMA sees it, and the box that one load copies."""

    tensor: Tensor
    shape: Ints
    strides: Ints
    box: Ints


class Descriptors:
    """Those of one kernel. A method gives None where TMA cannot copy the tile, and ordinary loads must."""

    def __init__(self, values: Values, strides: Strides) -> None:
        self._body: Body = values.body
        self._pointers, self._strides = values.pointers, strides
        self.names: dict[Descriptor, str] = {}

    def matrix(self, tensor: Tensor, at: Indices) -> str | None:
        """A tile whose rows lie at equal distances in memory, and are dense."""
        while isinstance(tensor.op, ops.Reindex):
            tensor, at = tensor.args[0], access.through_view(tensor, at)
        strides = self._strides(tensor)
        tiled, rest = self._separated(offset(at, strides))
        if len(tiled.terms) != 2 or tiled.terms[1][1] != 1:
            return None
        (outer, pitch), (inner, _) = tiled.terms
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        if not (isinstance(outer, Var) and isinstance(inner, Var)) or pitch < inner.size or span % pitch:
            return None
        first, second = (self._body.bindings[var] for var in (outer, inner))
        column = rest % pitch
        steps = (pitch, column.constant, *(factor for _, factor in column.terms))
        if not self._aligned(tensor, steps) or column.bounds[1] + inner.size > pitch or span // pitch >= INT32_LIMIT:
            return None
        descriptor = Descriptor(tensor, (span // pitch, pitch), (pitch, 1), (first.block, second.block))
        corner = [self._shifted(rest // pitch, first.start), self._shifted(column, second.start)]
        return self._load(descriptor, corner, "", 1 in first.axes)

    def patch(self, image: Tensor, at: Indices) -> str | None:
        """A box of pixels of a channels-last image, by a block of its channels. Beyond the image it holds zeros."""
        if image not in self._pointers:
            return None
        strides = self._strides(image)
        order = order_of(image.shape, strides)
        parts = [self._separated(at[axis]) for axis in order]
        box = tuple(tiled.bounds[1] + 1 for tiled, _ in parts)
        pixel, lane = flatten([tiled for tiled, _ in parts[:-1]], box[:-1]).atom, parts[-1][0].atom
        if not (isinstance(pixel, Var) and isinstance(lane, Var)) or order[-1] != 1 or strides[1] != 1:
            return None
        rows = self._body.bindings[pixel]
        shape, strides = (tuple(each[axis] for axis in order) for each in (image.shape, strides))
        if not rows.block == pixel.size == math.prod(box[:-1]) or not self._aligned(image, strides[:-1]):
            return None
        descriptor = Descriptor(image, shape, strides, box)
        corner = [self._body.index(rest).text for _, rest in parts]
        return self._load(descriptor, corner, f".reshape({pixel.size}, {lane.size})", 1 in rows.axes)

    def _load(self, descriptor: Descriptor, corner: list[str], reshape: str, transposed: bool) -> str | None:
        if max(descriptor.box) > MAX_BOX or isinstance(descriptor.tensor.op, ops.HostView):
            return None
        stem = self._pointers[descriptor.tensor].removesuffix("_ptr")
        if descriptor not in self.names:
            self.names[descriptor] = self._body.names.new(f"{stem}_desc")
        name = self._body.names.new(stem)
        self._body.add(f"{name} = {self.names[descriptor]}.load([{', '.join(corner)}]){reshape}")
        return f"{name}.T" if transposed else name

    def _separated(self, index: Index) -> tuple[Index, Index]:
        """The terms that change within a tile, and the others."""
        tiled = Index(tuple(term for term in index.terms if self._body.axes(Index((term,)).vars)))
        return tiled, index - tiled

    def _shifted(self, index: Index, start: str) -> str:
        return " + ".join(part for part in (self._body.index(index).text, start) if part != "0") or "0"

    def _aligned(self, tensor: Tensor, steps: Ints) -> bool:
        return all(step * ITEM_SIZE[tensor.dtype] % ALIGNMENT == 0 for step in steps)
