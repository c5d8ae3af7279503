"""The ops that autograd calls, in terms of plain ones, so that the graph of a backward pass needs no rules of its own.

Most are PyTorch's own decompositions. It has none for the gradients of convolutions, pools and a few others.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten
Sizes = Sequence[int]

KEEPS_STATISTICS = {
    "native_layer_norm",
    "native_group_norm",
    "native_batch_norm",
    "_fused_rms_norm",
    "log_sigmoid_forward",
    "nll_loss_forward",
    "nll_loss2d_forward",
}
"""The forms that forward ops take under autograd, with further results for the backward pass."""


def decomposition(overload: Any) -> Callable[..., Any] | None:
    """A function of the op's arguments. Like PyTorch's, it returns `NotImplemented` for those that it cannot take."""
    if overload in _OWN:
        return _OWN[overload]
    wanted = "backward" in overload._opname or overload._opname in KEEPS_STATISTICS
    return decomposition_table.get(overload) if wanted and not overload._schema.is_mutable else None


def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The input's gradient is the opposite convolution. The weight's is one with the batch as its channels."""
    rank = x.dim() - 2
    stride, padding, dilation = (_each(sizes, rank) for sizes in (stride, padding, dilation))
    grad_x = grad_weight = None
    if wanted[0]:
        axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        left_over = [0 if transposed else (n + 2 * p - d * (k - 1) - 1) % s for n, k, s, p, d in axes]
        grad_x = torch.convolution(grad, weight, None, stride, padding, dilation, not transposed, left_over, groups)
        grad_x = _cropped(grad_x, x.shape)
    if wanted[1]:
        image, taps = (grad, x) if transposed else (x, grad)
        image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2) if groups > 1 else image.transpose(0, 1)
        taps = taps.transpose(0, 1)
        grad_weight = torch.convolution(image, taps, None, dilation, padding, stride, False, [0] * rank, groups)
        grad_weight = _cropped(grad_weight.transpose(0, 1), weight.shape)
    return grad_x, grad_weight, grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None


def _cropped(tensor: Tensor, shape: Sizes) -> Tensor:
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            tensor = tensor.narrow(dim, 0, size)
    return tensor


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * rank if len(sizes) == 1 else list(sizes)


class _Windows:
    """For each element of a pool's input, the windows that may hold it.

    Its tensors have the pooled axes of the input, and then as many axes again that count those windows.
    """

    def __init__(self, grad: Tensor, x: Tensor, spans: Sizes, stride: Sizes, padding: Sizes) -> None:
        self._rank = rank = len(spans)
        self.elements: list[Tensor] = []
        self.windows: list[Tensor] = []
        """For each axis: the element's index, and the window's."""
        holds = []
        axes = zip(x.shape[-rank:], grad.shape[-rank:], spans, stride, padding, strict=True)
        for axis, (size, count, span, step, pad) in enumerate(axes):
            element, back = self._counting(size, axis, x), self._counting(-(-span // step), rank + axis, x)
            window = (element + pad) // step - back
            holds.append((window >= 0) & (window < count) & (element + pad - window * step < span))
            self.elements.append(element)
            self.windows.append(window.clamp(0, count - 1))
        self._holds = holds

    def of(self, pooled: Tensor) -> Tensor:
        return aten.index(pooled, [None] * (pooled.dim() - self._rank) + self.windows)

    def total(self, shares: Tensor) -> Tensor:
        for holds in self._holds:
            shares = torch.where(holds, shares, 0.0)
        return shares.sum(list(range(-self._rank, 0)))

    def _counting(self, size: int, axis: int, like: Tensor) -> Tensor:
        return torch.arange(size, device=like.device).view([size if n == axis else 1 for n in range(2 * self._rank)])


def _max_pool_backward(rank: int) -> Callable[..., Tensor]:
    def rule(
        grad: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, _: bool, indices: Tensor
    ) -> Tensor:
        spans = [d * (k - 1) + 1 for k, d in zip(_each(kernel, rank), _each(dilation, rank), strict=True)]
        windows = _Windows(grad, x, spans, _each(stride or kernel, rank), _each(padding, rank))
        place = windows.elements[0]
        for element, size in zip(windows.elements[1:], x.shape[1 - rank :], strict=True):
            place = place * size + element
        return windows.total(torch.where(windows.of(indices) == place, windows.of(grad), 0.0))

    return rule


def _avg_pool_backward(rank: int) -> Callable[..., Tensor]:
    def rule(
        grad: Tensor,
        x: Tensor,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None,
    ) -> Tensor:
        kernel, stride, padding = (_each(sizes, rank) for sizes in (kernel, stride or kernel, padding))
        windows = _Windows(grad, x, kernel, stride, padding)
        if divisor or not (ceil_mode or (any(padding) and not counts_padding)):
            return windows.total(windows.of(grad)) / (divisor or math.prod(kernel))
        shares = windows.of(grad)
        for window, size, span, step, pad in zip(
            windows.windows, x.shape[-rank:], kernel, stride, padding, strict=True
        ):
            start, counted = window * step - pad, pad if counts_padding else 0
            shares = shares / ((start + span).clamp(max=size + counted) - start.clamp(min=-counted))
        return windows.total(shares)

    return rule


def _adaptive_backward(rank: int, pool: Callable[..., Tensor], settings: Callable[..., tuple]) -> Callable[..., Any]:
    """An adaptive pool whose windows tile the input is a plain one."""

    def rule(grad: Tensor, x: Tensor, *indices: Tensor) -> Any:
        kernel, left_over = zip(*map(divmod, x.shape[-rank:], grad.shape[-rank:]), strict=True)
        return NotImplemented if any(left_over) else pool(grad, x, kernel, kernel, [0], *settings(*indices))

    return rule


def _nearest_backward(grad: Tensor, larger: Sizes, shape: Sizes, *scales: float | None) -> Any:
    """Where each element was repeated a whole number of times, the sum over its copies."""
    factors = [size // before for size, before in zip(larger, shape[2:], strict=True)]
    whole = all(factor * before == size for factor, before, size in zip(factors, shape[2:], larger, strict=True))
    if not whole or any(scale not in (None, factor) for scale, factor in zip(scales, factors, strict=False)):
        return NotImplemented
    split = [size for pair in zip(shape[2:], factors, strict=True) for size in pair]
    return grad.reshape(*shape[:2], *split).sum(list(range(3, 2 + len(split), 2)))


def _shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0.0, grad)


def _scatter(adds: bool) -> Callable[..., Any]:
    """One index for each row, as the gradient of a maximum or of a label's pick has, is a comparison."""

    def rule(target: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Any:
        rows = [1 if axis == dim % target.dim() else size for axis, size in enumerate(target.shape)]
        if not rows or list(index.shape) != rows or (isinstance(source, Tensor) and source.shape != index.shape):
            return NotImplemented
        along = [-1 if axis == dim % target.dim() else 1 for axis in range(target.dim())]
        chosen = torch.arange(target.shape[dim], device=target.device).view(along) == index
        return torch.where(chosen, target + source if adds else source, target)

    return rule


def _in_place(rule: Callable[..., Any]) -> Callable[..., Any]:
    def written(target: Tensor, *args: Any) -> Any:
        result = rule(target, *args)
        return result if result is NotImplemented else target.copy_(result)

    return written


_OWN: dict[Any, Callable[..., Any]] = {
    aten.convolution_backward.default: _convolution_backward,
    aten.softshrink_backward.default: _shrink_backward,
    aten.hardshrink_backward.default: _shrink_backward,
    aten.upsample_nearest1d_backward.default: _nearest_backward,
    aten.upsample_nearest2d_backward.default: _nearest_backward,
    aten.upsample_nearest3d_backward.default: _nearest_backward,
    aten.scatter.src: _scatter(adds=False),
    aten.scatter.value: _scatter(adds=False),
    aten.scatter_add.default: _scatter(adds=True),
    aten.scatter_.src: _in_place(_scatter(adds=False)),
    aten.scatter_add_.default: _in_place(_scatter(adds=True)),
}
for _rank in 2, 3:
    _largest, _mean = _max_pool_backward(_rank), _avg_pool_backward(_rank)
    _OWN |= {
        getattr(aten, f"max_pool{_rank}d_with_indices_backward").default: _largest,
        getattr(aten, f"avg_pool{_rank}d_backward").default: _mean,
        getattr(aten, f"adaptive_max_pool{_rank}d_backward").default: _adaptive_backward(
            _rank, _largest, lambda indices: ([1], False, indices)
        ),
        getattr(aten, f"_adaptive_avg_pool{_rank}d_backward").default: _adaptive_backward(
            _rank, _mean, lambda: (False, True, None)
        ),
    }
