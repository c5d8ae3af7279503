"""The examples again, at other sizes of the axes that the user marked as dynamic."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kernelloop.core.errors import UserError
from kernelloop.inference.calls import CallArguments

MAX_SIZES = 16


def at_other_sizes(call: CallArguments, sizes: Sequence[int] | None) -> Iterator[CallArguments]:
    """Marked axes of equal size change together. Without `sizes`: to their `min`, their `max`, and half their size."""
    marked = {id(tensor): getattr(tensor, "_dynamo_dynamic_range", ()) for tensor in call.tensors}
    ranges = {tensor.shape[mark.dim]: mark for tensor in call.tensors for mark in marked[id(tensor)]}
    if sizes is not None and not ranges:
        raise UserError("sizes needs an axis that is marked: call torch._dynamo.mark_dynamic(tensor, axis) first")
    if sizes is not None and (len(sizes) > MAX_SIZES or not all(type(size) is int and size > 0 for size in sizes)):
        raise UserError(f"sizes must be at most {MAX_SIZES} whole numbers above 0")
    for old, mark in ranges.items():
        usual = {mark.min or 1, max(old // 2, mark.min or 1), mark.max or old}
        for new in sorted((usual if sizes is None else set(sizes)) - {old}):
            axes = {key: [each.dim for each in marks] for key, marks in marked.items()}
            yield call.map(lambda tensor: _resized(tensor, axes[id(tensor)], old, new))  # noqa: B023


def _resized(tensor: Tensor, axes: Sequence[int], old: int, new: int) -> Tensor:
    """Its values, cut short or repeated."""
    values = tensor.detach()
    for axis in (axis for axis in axes if tensor.shape[axis] == old):
        values = values.index_select(axis, torch.arange(new, device=tensor.device) % old)
    if values.shape == tensor.shape:
        return tensor
    laid_out = torch.empty_permuted(values.shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
    return laid_out.copy_(values).requires_grad_(tensor.requires_grad)
