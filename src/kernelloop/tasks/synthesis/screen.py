"""Screens out degenerate programs by running them in NumPy on a few rows. The judge's admission has the last word."""

import functools
from typing import Any, NamedTuple

import numpy as np

from kernelloop.tasks.synthesis.ops import OPS
from kernelloop.tasks.synthesis.probes import noise
from kernelloop.tasks.synthesis.types import Earlier, Program

WIDTH, MAX_WIDTH = 64, 4096


class Probe(NamedTuple):
    """As much of a step as running it on a few rows takes."""

    op: str
    constants: tuple[float, ...]
    width: int
    anew: bool
    """Whether its rows cut across those of the step before."""
    earlier: int | None


Probes = tuple[Probe, ...]


def sound(program: Program) -> bool:
    """Whether every step matters, and the output varies with the input without magnifying rounding errors."""
    probes, rows = [], None
    for step in program.steps:
        anew = bool(step.width) and rows is not None and (not step.axes or rows != (step.axes, step.width))
        if step.width:
            rows = (step.axes, step.width) if OPS[step.op].kind in ("norm", "softmax", "scan") else ((), 0)
        earlier = next((slot.step for slot in step.slots.values() if isinstance(slot, Earlier)), None)
        probes.append(Probe(step.op, step.constants, step.width, anew, earlier))
    with np.errstate(all="ignore"):
        narrow = tuple(probe._replace(width=min(probe.width, WIDTH)) for probe in probes)
        return _stable(narrow) and _lively(tuple(probes), program.signed)


@functools.lru_cache(maxsize=1 << 16)
def _lively(probes: Probes, signed: bool) -> bool:
    """On the task's own inputs, the output is neither the input nor nearly a constant."""
    x = _sample(probes, signed)
    y = _run(probes, x)[-1]
    # A matmul in TF32 is held to a wider tolerance, so its tail must leave more of the signal.
    least = 0.1 if any(OPS[probe.op].kind in ("linear", "matmul", "conv") for probe in probes) else 0.01
    varies = y.std() > least * np.abs(y).mean() and np.unique(y).size >= max(4, 0.1 * y.size)
    return bool(varies and 1e-4 < np.abs(y).max() < 1e4 and not _same(x, y))


@functools.lru_cache(maxsize=1 << 16)
def _stable(probes: Probes) -> bool:
    """At the scales that the judge tries, float32 stays close to float64, and no step is idle or undone."""
    x = _sample(probes, True) * np.array([0.05, 1, 30], np.float32)[:, None, None]
    values = _run(probes, x.astype(np.float64))
    error = np.abs(_run(probes, x)[-1] - values[-1]).max((1, 2))
    scale = np.sqrt(np.square(values[-1]).mean((1, 2)))
    # An output far out on an exponential's tail is all rounding error, and a GPU flushes it to zero.
    if not ((error <= 5e-6 * scale) & ((scale == 0) | (scale > 1e-6))).all():
        return False
    values = [values[0], *(value for probe, value in zip(probes, values[1:], strict=True) if not OPS[probe.op].idle)]
    return not any(_same(a, b) for index, a in enumerate(values) for b in values[:index])


def _sample(probes: Probes, signed: bool) -> Any:
    """Where later rows are made of the results of earlier ones, there are more rows, and shorter ones."""
    several = any(probe.anew for probe in probes)
    width = next((probe.width for probe in probes if probe.width), WIDTH)
    width = min(width, WIDTH if several else MAX_WIDTH)
    return noise((WIDTH if several else 8, width if width < 1024 else 1 << (width - 1).bit_length()), 0, signed)


def _run(probes: Probes, x: Any) -> list[Any]:
    values = [x]
    for probe in probes:
        x = _dealt(values[-1], min(probe.width, WIDTH)) if probe.anew else values[-1]
        if probe.earlier is None:
            y = OPS[probe.op].probe(x, *probe.constants)
        else:
            before = values[probe.earlier]
            y = OPS[probe.op].probe(x, before if x.shape[-1] in (1, before.shape[-1]) else _dealt(before, x.shape[-1]))
        values.append(y * (probe.width / x.shape[-1]) if probe.op.endswith("sum") else y)
    return values


def _dealt(x: Any, width: int) -> Any:
    """As many rows, of values picked from all of `x`."""
    places = noise((x.shape[-2], width), 2, False) * (x.shape[-2] * x.shape[-1] - 0.5)
    return x.reshape(*x.shape[:-2], -1)[..., places.astype(int)]


def _same(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and np.abs(a - b).max() <= 1e-6 * np.abs(a).max())
