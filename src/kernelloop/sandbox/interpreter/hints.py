"""Holding values to what `tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy` promise the compiler."""

import numpy as np

from kernelloop.sandbox.interpreter.arithmetic import Array, full, item_size
from kernelloop.sandbox.interpreter.memory import Hazard
from kernelloop.sandbox.interpreter.parse import Op


def check_hints(op: Op, value: Array) -> None:
    """The IR keeps a hint on the op that made the value, so that is the line which a finding names."""
    if value.dtype.kind != "i" or not op.types:
        return
    kind = op.types[0] if op.name in ("tt.addptr", "tt.load", "tt.atomic_rmw") else op.types[-1]
    if len(kind.shape) != value.ndim - 1:
        return
    pointer = kind.pointer and op.name not in ("tt.load", "tt.atomic_rmw")
    step = item_size(kind.element) if pointer else 1
    value = full(value, kind.shape).reshape(len(value), *(kind.shape or (1,))).astype(np.int64)
    for name, hint, rise, claim in (
        ("contiguity", "max_contiguous", step, "consecutive"),
        ("constancy", "max_constancy", 0, "equal"),
    ):
        for axis, length in enumerate(op.hints.get(name, ()), 1):
            within = np.arange(1, value.shape[axis]) % max(length, 1) != 0
            if (np.diff(value, axis=axis).compress(within, axis) != rise).any():
                raise Hazard(f"false hint: tl.{hint} promises groups of {length} {claim} values, and these are not")
    if divisors := op.hints.get("divisibility"):
        starts = _run_starts(value, step)
        for divisor in filter(None, divisors):
            if len(false := starts[starts % divisor != 0]):
                found = f"an address is {false[0] % divisor} bytes past one" if pointer else f"the value is {false[0]}"
                raise Hazard(f"false hint: tl.multiple_of promises a multiple of {divisor}, but {found}")


def _run_starts(value: Array, step: int) -> Array:
    """The values that begin a run of consecutive ones: only these does `tl.multiple_of` speak of."""
    begins = np.ones(value.shape, bool)
    for axis in range(1, value.ndim):
        begins &= np.diff(value, axis=axis, prepend=value.take([0], axis)) != step
    return value[begins]
