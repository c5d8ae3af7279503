"""Code that draws a tensor like an example in what matters: a mask stays a mask, and padded labels stay labels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kernelloop.graph import Graph, Ref, TensorSpec
from kernelloop.graph.fragments import computes

SAMPLE = 1 << 20
MASKED = -1e4
"""A value this low closes a position of an additive mask."""
FAINT = 1e-3
"""A constant gain this small, as a layer scale starts with, would hide the errors of all that it scales."""
NEED_POSITIVE = {"log": "self", "log2": "self", "sqrt": "self", "rsqrt": "self", "div": "other", "reciprocal": "self"}
NEED_POSITIVE |= {"batch_norm": "running_var"}


class Use(NamedTuple):
    """What a graph's ops need of one tensor."""

    bound: int | None = None
    """It holds indices below this."""
    padding: int | None = None
    """A label that is skipped."""
    positive: bool = False


def uses_of(graph: Graph) -> dict[str, Use]:
    specs, found = graph.specs(), dict[str, Use]()
    for node in reversed(graph.nodes):
        args, needs = node.args, dict[str, Use]()
        shapes = {key: specs[value.name].shape for key, value in args.items() if isinstance(value, Ref)}
        if node.name == "embedding":
            needs["indices"] = Use(shapes["weight"][0])
        elif "ignore_index" in args and "target" in shapes:
            needs["target"] = Use(shapes["self"][min(len(shapes["self"]), 2) - 1], args["ignore_index"])
        elif "index" in shapes and shapes.get("self") and isinstance(args.get("dim"), int):
            needs["index"] = Use(shapes["self"][args["dim"]])
        elif node.name in NEED_POSITIVE:
            needs[NEED_POSITIVE[node.name]] = Use(positive=True)
        elif not computes(node) and (passed_on := [found[name] for name in node.results if name in found]):
            needs["self"] = passed_on[0]
        for key, use in needs.items():
            if isinstance(operand := args.get(key), Ref):
                found[operand.name] = min(use, found.get(operand.name, use), key=lambda each: each.bound or math.inf)
    return found


def draw(spec: TensorSpec, example: Tensor | None, use: Use) -> str:
    """One expression. It may call the functions of `HELPERS`."""
    shape = _unexpanded(spec)
    values, dtype = None if example is None else _sample(example), getattr(torch, spec.dtype)
    if dtype == torch.bool:
        text = f"mask({shape}, {_share(values)})"
    elif dtype.is_floating_point:
        text = _floats(shape, values, use, dtype) + ("" if dtype == torch.float32 else f".to({dtype})")
    else:
        text = _integers(shape, values, use) + ("" if dtype == torch.int64 else f".to({dtype})")
    return laid_out(text, spec)


def laid_out(text: str, spec: TensorSpec) -> str:
    """`text` gives a contiguous tensor, with one element along each axis that `spec` expands."""
    shape = _unexpanded(spec)
    if not spec.model_copy(update={"shape": shape}).is_contiguous:
        text = f"torch.empty_strided({shape}, {spec.stride}, dtype=torch.{spec.dtype}).copy_({text})"
    return text if shape == spec.shape else f"{text}.expand({spec.shape})"


def kind_of(text: str) -> tuple[str, ...]:
    """The helpers that a draw calls: what tells masks and labels from plain numbers."""
    return tuple(name for name in HELPERS if f"{name}(" in text)


HELPERS: Mapping[str, str] = {
    "mask": '''\
def mask(shape, share):
    """True for about this share. Each row has both values, so none is masked whole, and no place is always masked."""
    drawn = torch.rand(shape) < share
    if drawn.dim() and shape[-1] > 1:
        place = torch.randint(shape[-1], (*shape[:-1], 1))
        drawn.scatter_(-1, place, False).scatter_(-1, (place + 1) % shape[-1], True)
    return drawn
''',
    "padded": '''\
def padded(values, padding, share):
    """About this share of `values` becomes padding, but never the first."""
    chosen = torch.rand(values.shape) < share
    chosen.view(-1)[0] = False
    return values.masked_fill(chosen, padding)
''',
}


def _unexpanded(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(size if step else min(size, 1) for size, step in zip(spec.shape, spec.stride, strict=True))


def _sample(example: Tensor) -> Tensor:
    flat = example.detach().reshape(-1)
    return flat[:: len(flat) // SAMPLE | 1] if flat.is_floating_point() else flat


def _share(chosen: Tensor | None) -> float:
    return 0.5 if chosen is None else min(max(round(chosen.float().mean().item(), 1), 0.2), 0.8)


def _floats(shape: tuple[int, ...], values: Tensor | None, use: Use, dtype: torch.dtype) -> str:
    if values is None:
        return f"(torch.rand({shape}) + 0.5)" if use.positive else f"torch.randn({shape})"
    values = values.double()
    closed, rest = values <= MASKED, values[values.isfinite() & (values > MASKED)]
    if closed.any() and values[closed].min() == values[closed].max():
        value = values[closed][0].item()
        fill = f"torch.finfo({dtype}).min" if value == torch.finfo(dtype).min else f'float("{value}")'
        others = f"torch.zeros({shape})" if not rest.any() else _numbers(shape, rest)
        return f"{others}.to({dtype}).masked_fill(mask({shape}, {_share(closed)}), {fill})"
    if set(values[:4096].unique().tolist()) == {0, 1} and ((values == 0) | (values == 1)).all():
        return f"mask({shape}, {_share(values == 1)}).float()"
    return _numbers(shape, values[values.isfinite()])


def _numbers(shape: tuple[int, ...], values: Tensor) -> str:
    if not values.any():
        return f"torch.randn({shape})"
    low, high, mean, spread = (each.item() for each in (values.min(), values.max(), values.mean(), values.std(False)))
    if low == high:
        return f"((torch.rand({shape}) + 0.5) * {low if abs(low) > FAINT else 1:.2g})"
    if low >= 0 and high <= 1 and high - low > 0.5:
        return f"torch.rand({shape})"
    if low > 0 or high < 0 or (low == 0 and spread > high / 4) or (spread > 0.45 and max(-low, high) <= 1):
        return f"torch.empty({shape}).uniform_({low:.6g}, {high:.6g})"
    if low == 0:
        return f"(torch.randn({shape}).relu() * {2 * spread:.1g})"
    scaled = "" if 0.5 < spread < 2 else f" * {spread:.1g}"
    shifted = "" if abs(mean) < spread else f" + {mean:.2g}"
    return f"(torch.randn({shape}){scaled}{shifted})" if scaled or shifted else f"torch.randn({shape})"


def _integers(shape: tuple[int, ...], values: Tensor | None, use: Use) -> str:
    if values is None:
        values = torch.tensor([0, (use.bound or 2) - 1])
    values = values.long()
    low, high, padding = int(values.min()), int(values.max()), use.padding
    above = values[values > low]
    if padding is None and low < 0 and len(above) and int(above.min()) >= 0 and high > 1:
        padding, low = low, 0
    if use.bound:
        low, high = 0, use.bound - 1
    elif low >= 0 and high == 1:
        return f"mask({shape}, {_share(values == 1)}).long()"
    text, count = f"torch.randint({low}, {high + 1}, {shape})", math.prod(shape)
    if padding is not None:
        return f"padded({text}, {padding}, {min(_share(values == padding), 0.5)})"
    if count > 2 and len(values) == count == len(values.unique()) and high - low < SAMPLE:
        text = f"(torch.randperm({high - low + 1})[:{count}] + {low}).view({shape})"  # A scatter needs them distinct.
    ascends = count > 2 and len(values) == count and bool((values.view(shape).diff() >= 0).all())
    always_the_same = "randperm" in text and high - low + 1 == count  # An answer could then ignore it.
    return f"{text}.sort().values" if ascends and not use.bound and not always_the_same else text
