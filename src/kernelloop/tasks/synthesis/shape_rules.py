"""Fitting an operator to the shape that it meets: its axes, layers, weights and further inputs."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kernelloop.tasks.synthesis.shapes import FAN_IN, IN_CHANNELS, MAX_WORK, REAL_SIZES
from kernelloop.tasks.synthesis.types import Earlier, Input, Options, Setting, Shape, Size, Slot, WeightSlot

# The kernel size, stride, padding and output padding of common layers. Options that are drawn apart seldom meet so.
COMMON_CONVS = ((3,), (3,), (3, 1, 1), (3, 1, 1), (3, 2, 1), (1,), (5, 1, 2), (7, 2, 3))
COMMON_TRANSPOSED_CONVS = ((3,), (3, 1, 1), (3, 2, 1), (3, 2, 1), (3, 2, 1, 1), (3, 2, 1, 1), (4, 2, 1), (2, 2))


class Misfit(Exception):
    """The operator cannot follow what has been drawn so far."""


@dataclass
class Draft:
    """A program that is being drawn.

    `shapes` holds the input's, then each step's result's. A first layer may replace the input's.
    """

    rng: random.Random
    size: Size
    varied: bool
    shapes: list[Shape]
    dim: int
    """The axis of every step, unless `varied`."""
    keepdim: bool
    in_features: int
    largest_weight: int = 0

    @property
    def shape(self) -> Shape:
        return self.shapes[-1]

    @property
    def first(self) -> bool:
        return len(self.shapes) == 1

    def chance(self, share: float) -> bool:
        return self.varied and self.rng.random() < share


@dataclass(frozen=True)
class Placed:
    """An operator fitted to its input: the shape of its result, and the fields of its `ProgramStep`."""

    shape: Shape
    slots: dict[str, Slot] = field(default_factory=dict)
    axes: Shape = ()
    width: int = 0
    geometry: str = ""


Placer = Callable[[Draft], Placed]


def need(condition: object) -> None:
    if not condition:
        raise Misfit


def same(draft: Draft) -> Placed:
    return Placed(draft.shape)


def weight(draft: Draft) -> Placed:
    shape, rng = draft.shape, draft.rng
    need(shape)
    ones = (1,) * (len(shape) - 2)
    options = [WeightSlot(()), WeightSlot((1,)), WeightSlot((1, *ones)), WeightSlot(shape[-1:]), WeightSlot(shape[-1:])]
    if len(shape) > 1:
        options += [WeightSlot((shape[1], *ones))] * 9 + [WeightSlot((1, shape[1], *ones))] * 2
        options += [WeightSlot(shape[1:2], (1, -1, *ones))] * 2 + [WeightSlot(shape[1:])]
    return Placed(shape, {"p": rng.choice(options)})


def another(values: Any = "float") -> Placer:
    def place(draft: Draft) -> Placed:
        shape = draft.shape
        if values == "float" and len(shape) > 1 and draft.chance(0.2):
            return Placed(shape, {"y": Input(draft.rng.choice((shape[-1:], (*shape[:-1], 1), shape[1:])))})
        return Placed(shape, {"y": Input(shape, values)})

    return place


def per_row(draft: Draft) -> Placed:
    return Placed(draft.shape, {"y": Input(draft.shape[:-1])})


def earlier(draft: Draft) -> Placed:
    """A value from before, of this shape or of one that this broadcasts to."""
    steps = [
        step
        for step, shape in enumerate(draft.shapes[:-1])
        if len(shape) == len(draft.shape)
        and all(now in (then, 1) for then, now in zip(shape, draft.shape, strict=True))
    ]
    need(steps)
    step = draft.rng.choice((steps[0], *steps))
    return Placed(draft.shapes[step], {"r": Earlier(step)})


def flatten(draft: Draft) -> Placed:
    need(not draft.first)
    return Placed((draft.shape[0], math.prod(draft.shape[1:])))


def transpose(draft: Draft) -> Placed:
    return Placed((*draft.shape[:-2], draft.shape[-1], draft.shape[-2]))


def halves(draft: Draft) -> Placed:
    need(draft.shape and draft.shape[-1] % 2 == 0)
    return Placed((*draft.shape[:-1], draft.shape[-1] // 2))


def _dim(draft: Draft) -> int:
    rank = len(draft.shape)
    need(rank)
    dim = draft.rng.choice((1, 1, 1, -1, rank - 1, draft.rng.randrange(-rank, rank))) if draft.varied else draft.dim
    need(dim < rank and draft.shape[dim] > 1)
    return dim


def along(draft: Draft) -> Placed:
    dim, shape = _dim(draft), draft.shape
    return Placed(shape, {"dim": Setting("dim", dim)}, (dim % len(shape),), shape[dim])


def reduce(several: bool) -> Placer:
    def place(draft: Draft) -> Placed:
        shape, dim = draft.shape, _dim(draft)
        axes: Shape = (dim % len(shape),)
        keep = draft.rng.random() < 0.55 if draft.varied else draft.keepdim
        value: object = dim
        if several and len(shape) > 2 and draft.chance(0.45):
            start = draft.rng.choice((2, 2, 1, draft.rng.randrange(len(shape) - 1))) % (len(shape) - 1) or 1
            axes = tuple(range(start, len(shape) - 1 if draft.chance(0.1) else len(shape)))
            value = draft.rng.choice((axes, list(axes), tuple(axis - len(shape) for axis in axes)))
        slots: dict[str, Slot] = {"dim": Setting("dim", value), "keep": ", keepdim=True" if keep else ""}
        return Placed(_folded(shape, axes, keep), slots, axes, math.prod(shape[axis] for axis in axes))

    return place


def _folded(shape: Shape, axes: Shape, keep: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes)


def everything(folds: bool) -> Placer:
    return lambda draft: Placed(
        () if folds else draft.shape, {}, tuple(range(len(draft.shape))), math.prod(draft.shape)
    )


def trailing(draft: Draft) -> Placed:
    shape = draft.shape
    count = draft.rng.randrange(1, len(shape)) if len(shape) > 2 and draft.chance(0.3) else 1
    need(shape and math.prod(shape[-count:]) >= 4)
    tupled = count > 1 or draft.chance(0.2)
    size = Setting("normalized_shape", shape[-count:]) if tupled else Setting("width", shape[-1])
    slots: dict[str, Slot] = {"n": size, "more": ", elementwise_affine=False" if draft.chance(0.1) else ""}
    return Placed(shape, slots, tuple(range(len(shape) - count, len(shape))), math.prod(shape[-count:]))


def channels(draft: Draft) -> Placed:
    shape = draft.shape
    options = {"eps": Setting("eps", draft.rng.choice((1e-05, 0.001))), "momentum": Setting("momentum", 0.1)}
    slots: dict[str, Slot] = {"n": Setting("width", shape[1]), "d": str(max(len(shape) - 2, 1))}
    return Placed(shape, slots | {"more": Options(options) if draft.chance(0.25) else ""})


def instances(draft: Draft) -> Placed:
    shape = draft.shape
    need(math.prod(shape[2:]) >= 4)
    slots = channels(draft).slots | ({"more": ", affine=True"} if draft.chance(0.25) else {})
    return Placed(shape, slots, tuple(range(2, len(shape))), math.prod(shape[2:]))


def groups(draft: Draft) -> Placed:
    shape, sample = draft.shape, math.prod(draft.shape[1:])
    counts = [g for g in (1, 2, 3, 4, 4, 5, 8, 8, 16, 16, 32, 64, 256) if shape[1] % g == 0 and sample // g >= 8]
    need(counts)
    count = draft.rng.choice(counts[1:] or counts)
    options = {"num_groups": Setting("num_groups", count), "num_channels": Setting("width", shape[1])}
    axes = tuple(range(1 if count < shape[1] else 2, len(shape)))
    return Placed(shape, {"args": Options(options, 2)}, axes, sample // count)


def _window(
    draft: Draft, rank: int, pools: dict[str, tuple[int, ...]], tuples: float = 0.15
) -> tuple[dict[str, Shape], dict[str, Setting]]:
    """A value along each axis for every option, and the options as a person would give them."""
    values, written = {}, {}
    lopsided, tupled = rank > 1 and draft.chance(0.2), rank > 1 and draft.chance(tuples)
    for key, pool in pools.items():
        each = tuple(draft.rng.choice(pool) for _ in range(rank))
        values[key] = each if lopsided else each[:1] * rank
        written[key] = Setting(key, values[key] if lopsided or tupled else each[0])
    return values, written


def _geometry(settings: dict[str, Setting]) -> str:
    return ",".join(f"{key}={setting.value}".replace(" ", "") for key, setting in settings.items())


def pool(dilated: bool) -> Placer:
    def place(draft: Draft) -> Placed:
        # A matrix is pooled along its rows, as one channel.
        shape = draft.shape if len(draft.shape) > 2 else (draft.shape[0], 1, draft.shape[1])
        pools = {"kernel_size": (2, 2, 2, 3, 3, 4, 5, *{3: (8, 16), 4: (7, 11)}.get(len(shape), ()))}
        busy = 0.6 if draft.first else 0.25
        pools |= {"stride": (1, 2, 2, 3)} if draft.chance(busy) else {}
        pools |= {"padding": (0, 1, 1, 2)} if draft.chance(busy) else {}
        pools |= {"dilation": (1, 2, 3)} if dilated and draft.chance(busy / 2) else {}
        values, written = _window(draft, len(shape) - 2, pools)
        out = []
        for axis, (length, size) in enumerate(zip(shape[2:], values["kernel_size"], strict=True)):
            stride, padding, dilation = (
                values[key][axis] if key in values else default
                for key, default in (("stride", size), ("padding", 0), ("dilation", 1))
            )
            need(2 * padding <= size and length > dilation * (size - 1))
            out.append((length + 2 * padding - dilation * (size - 1) - 1) // stride + 1)
        flat = len(draft.shape) == 2
        slots: dict[str, Slot] = {
            "args": Options(written, 1),
            "wrap": ".unsqueeze(1)" if flat else "",
            "unwrap": ".squeeze(1)" if flat else "",
        }
        result = (*draft.shape[: 1 if flat else 2], *out)
        return Placed(result, slots, (), math.prod(values["kernel_size"]), _geometry(written))

    return place


def global_pool(draft: Draft) -> Placed:
    shape, rank = draft.shape, len(draft.shape) - 2
    need(math.prod(shape[2:]) > 1)
    axes, flat = tuple(range(2, len(shape))), draft.rng.choice(("", "", "", ".flatten(1)", ".squeeze(-1)" * rank))
    slots: dict[str, Slot] = {"d": str(rank), "size": str((1,) * rank if rank > 1 and draft.chance(0.6) else 1)}
    return Placed(_folded(shape, axes, not flat), slots | {"unwrap": flat}, axes, math.prod(shape[2:]))


def linear(draft: Draft) -> Placed:
    shape = draft.shape
    if draft.first:
        width = shape[-1]
        draft.shapes[0] = (*shape[:-1], draft.rng.choice(FAN_IN[draft.size]) if draft.varied else draft.in_features)
    else:
        width = draft.rng.choice((draft.shapes[0][-1], *FAN_IN[draft.size]))
    draft.largest_weight = max(draft.largest_weight, width * draft.shape[-1])
    options = {"in_features": Setting("in_features" if draft.first else "width", draft.shape[-1])}
    options["out_features"] = Setting("out_features", width)
    options |= {"bias": Setting("bias", draft.chance(0.3))} if draft.chance(0.2) else {}
    return Placed((*shape[:-1], width), {"args": Options(options, 2)})


def matmul(layout: str) -> Placer:
    """`layout` spells the factors' axes: `b` for the batch, `m`, `k`, `n` and `1`. The drawn shape is the product's."""

    def place(draft: Draft) -> Placed:
        need(draft.first)
        *batch, m, n = draft.shape
        left, right = layout.removesuffix(" weight").split()
        k = draft.rng.choice(FAN_IN[draft.size]) if "n" in right else n
        sizes = {"b": batch, "m": [m], "k": [k], "n": [n], "1": [1]}
        first, second = (tuple(size for axis in axes for size in sizes[axis]) for axes in (left, right))
        draft.shapes[0], draft.largest_weight = first, math.prod(second)
        result = (*batch, m, *(sizes[axis][0] for axis in right if axis in "n1"))
        operand: Slot = WeightSlot(second) if layout.endswith("weight") else Input(second)
        return Placed(result, {"y": operand, "axes": "abcd"[: len(batch)] + "i"})

    return place


def conv(transposed: bool, depthwise: bool = False) -> Placer:
    def place(draft: Draft) -> Placed:
        shape, rng = draft.shape, draft.rng
        pools: dict[str, tuple[int, ...]] = {"kernel_size": (3, 3, 3, 3, 1, 2, 4, 5, 5, 7)}
        pools |= {"stride": (1, 2, 2, 2, 3)} if draft.chance(0.55 if transposed else 0.35) else {}
        pools |= {"padding": (0, 1, 1, 1, 2, 3)} if draft.chance(0.55) else {}
        pools |= {"output_padding": (0, 1, 1)} if transposed and "stride" in pools and draft.chance(0.5) else {}
        pools |= {"dilation": (1, 2, 2, 3)} if draft.chance(0.2) else {}
        if draft.size in REAL_SIZES and draft.chance(0.4):
            common = rng.choice(COMMON_TRANSPOSED_CONVS if transposed else COMMON_CONVS)
            keys = "kernel_size", "stride", "padding", "output_padding"
            pools = {key: (value,) for key, value in zip(keys, common, strict=False)}
        if spelled_out := draft.chance(0.2):  # As a layer that passes on every option, defaults too.
            pools.setdefault("stride", (1,))
            pools.setdefault("padding", (0,))
            if transposed:
                pools.setdefault("output_padding", (0,))
            if draft.chance(0.6):
                pools.setdefault("dilation", (1,))
        values, written = _window(draft, len(shape) - 2, pools, 0.4 if spelled_out else 0.15)
        other = shape[1] if depthwise else rng.choice(IN_CHANNELS[draft.size])
        before, after = (other, shape[1]) if draft.first else (shape[1], other)
        sides, out = [], []
        for axis, length in enumerate(shape[2:]):
            size, stride, padding, extra, dilation = (
                values[key][axis] if key in values else int(key in ("stride", "dilation"))
                for key in ("kernel_size", "stride", "padding", "output_padding", "dilation")
            )
            reach = dilation * (size - 1) + 1
            sides.append(max(length // stride, 2) if transposed and draft.first else length)
            grown, shrunk = (sides[-1] - 1) * stride - 2 * padding + reach + extra, length + 2 * padding - reach
            out.append(grown if transposed else shrunk // stride + 1)
            need(out[-1] >= 2 and extra < stride and padding < reach and (not transposed or stride <= reach))
        draft.shapes[-1] = (shape[0], before, *sides)
        count = before if depthwise else rng.choice([g for g in (1, 2, 4, 8) if math.gcd(before, after) % g == 0])
        taps = before // count * math.prod(values["kernel_size"])
        need(draft.size != "large" or shape[0] * after * math.prod(out) * taps <= MAX_WORK)
        options = {"in_channels": Setting("in_channels" if draft.first else "width", before)}
        options["out_channels"] = Setting("width" if depthwise else "out_channels", after)
        options |= written
        if depthwise or draft.chance(0.2):
            options["groups"] = Setting("width" if depthwise else "groups", count)
        elif spelled_out and draft.chance(0.7):
            options["groups"] = Setting("groups", 1)
        options |= {"bias": Setting("bias", draft.chance(0.2))} if spelled_out or draft.chance(0.3) else {}
        return Placed((shape[0], after, *out), {"args": Options(options, 3)}, geometry=_geometry(written))

    return place


def loss(values: Any = "float", *, per_row: bool = False, inputs: int = 1) -> Placer:
    def place(draft: Draft) -> Placed:
        shape = draft.shape
        need(len(shape) == 2 and min(shape) > 1 if per_row else shape)
        target = Input(shape[:1], values, shape[1]) if values == "classes" else Input(shape, values)
        reduction = draft.rng.choice(("", "", "", "mean", "sum", "none"))
        given = f"reduction='{reduction}'" if reduction else ""
        slots: dict[str, Slot] = {"args": given, "more": f", {given}" if given else ""}
        return Placed((), slots | dict.fromkeys("yz"[:inputs], target))

    return place
