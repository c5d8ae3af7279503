"""What the synthesiser knows of one operator."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from kernelloop.tasks.synthesis import shape_rules

Kind = Literal["pointwise", "reduction", "softmax", "norm", "linear", "scan", "pool", "loss", "matmul", "conv"]
Constants = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Operator:
    """One operator that a task may use.

    In `calls` and `module`, {a} and {b} stand for constants, and other fields for the slots that `place` fills.
    The first call is the plainest, and an operator without calls is always a module. `probe` is from `probes.py`.
    """

    kind: Kind
    probe: Callable[..., Any]
    calls: tuple[str, ...] = ()
    module: str = ""
    applied: str = "self.{name}(x)"
    constants: Constants = ((),)
    parameters: tuple[str, ...] = ()
    """What a constructor calls the constants, or the weight: keys of `words.NAMES`."""
    place: shape_rules.Placer = shape_rules.same
    ranks: tuple[int, ...] = (0, 1, 2, 3, 4, 5)
    weight: int = 2
    """How often a varied task draws it, against the others of its kind."""
    rare_calls: tuple[str, ...] = ()
    """For varied tasks only."""
    idle: bool = False
    """Whether it is meant to leave the values as they are."""
    last: bool = False
    """Whether nothing can follow it."""


def each(*values: float) -> Constants:
    return tuple((value,) for value in values)


def applied_to(call: str, value: str) -> str:
    """A filled call, with `value` in the place of `x`."""
    return re.sub(r"(?<![\w.'])x\b", value, call)
