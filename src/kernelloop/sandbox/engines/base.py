"""What the checks need of an engine."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from kernelloop.sandbox.protocol.products import Product
from kernelloop.sandbox.types import StepProfile

Tensors = dict[str, Tensor]


class Outcome(NamedTuple):
    """What one call of an answer gave."""

    outputs: list[Tensor]
    inputs: Tensors
    """As the call left them."""


TimedCall = Callable[[Tensors], tuple[float, Outcome]]
"""Runs once on these inputs, and gives the milliseconds that it took."""


class Engine(Protocol):
    """Runs one answer. Any method may raise a `Refusal`."""

    launches: int

    def load(self, weights: Tensors) -> None:
        """Start afresh with these weights."""

    def run(self, inputs: Tensors) -> Outcome:
        """One call, which finds whatever the call before it left behind."""

    def products(self) -> Iterable[Product]:
        """After the second call: its matrix products and convolutions."""

    def hint(self) -> str:
        """What may explain wrong values."""

    def alternatives(self) -> list[str]:
        """After the first call: a description of each further choice of configurations that a user may get."""

    def choose(self, alternative: int | None) -> None:
        """Run that choice from now on, or with None the fastest."""

    def finish(self) -> None:
        """After the last check: refuse for what only all the calls together show."""

    def timer(self, inputs: Tensors) -> TimedCall: ...

    def kernel_share(self) -> float | None: ...

    def profile(self) -> list[StepProfile]:
        """After the timed calls: each step of one call, if the engine can tell them apart."""

    def close(self) -> None: ...
