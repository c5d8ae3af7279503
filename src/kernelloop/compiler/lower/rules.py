"""The table of rules.

A rule is a function whose parameters are the op's arguments, in the schema's order and by the schema's names, but for
the first, which may have any name. So an argument that a rule does not name cannot be lost: the rule does not apply.
It may also name `out`, the spec of the first result. Its results are converted to the dtypes of the op's.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from kernelloop.compiler.errors import NoRule
from kernelloop.compiler.ir.ops import Ints
from kernelloop.compiler.ir.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Tensor | Sequence[Tensor]])

NO_EFFECT = frozenset({"memory_format", "non_blocking", "copy", "implicit", "sparse_grad"})
"""Arguments that change neither the values nor the shape of a result."""


class LoweringRule(NamedTuple):
    """A rule, with the names of its parameters after the first."""

    function: Callable[..., Any]
    names: frozenset[str]


RULES: dict[str, LoweringRule] = {}
"""By an op's name, or by its name and overload: `max`, `max.dim`."""


def rule(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = frozenset(list(inspect.signature(function).parameters)[1:])
        RULES.update(dict.fromkeys(names.split(), LoweringRule(function, parameters)))
        return function

    return register


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoRule(f"no rule for {otherwise}")


def per_axis(value: int | Ints, count: int) -> Ints:
    values = (value,) if isinstance(value, int) else value
    return values * count if len(values) == 1 else values
