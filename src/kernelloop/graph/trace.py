"""The reference's ops as text, which is what a prompt shows."""

import math
from typing import Literal

from kernelloop.core.record import Record

Precision = Literal["float32", "tf32", "float16", "bfloat16"]


class TensorSpec(Record):
    """A tensor without its data. Strides count elements."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], self.stride[::-1], strict=True):
            if size > 1 and stride != step:
                return False
            step *= size
        return True


class TracedOp(Record):
    """One PyTorch op of the reference. Inputs are named x0, x1, ..., results t0, t1, ..., and weights as in `Model`."""

    name: str
    args: tuple[str, ...]
    """As they would be written in a call: `t0`, `norm.weight`, `1.5`, `keepdim=True`."""
    results: dict[str, TensorSpec]

    def __str__(self) -> str:
        shapes = ", ".join(map(str, self.results.values()))
        return f"{', '.join(self.results)} = {self.name}({', '.join(self.args)}): {shapes}"


class Trace(Record):
    """What the reference does, as far as a prompt and the judge need it. `listing.trace_of` makes it from a graph."""

    inputs: dict[str, TensorSpec]
    weights: dict[str, TensorSpec]
    ops: tuple[TracedOp, ...]
    outputs: tuple[TensorSpec, ...]
    library: dict[str, int]
    """How many matmul, convolution and attention calls the `library` policy leaves to PyTorch."""
    precision: Precision

    def tensors(self) -> list[TensorSpec]:
        """Every tensor that the reference reads or makes."""
        results = (spec for op in self.ops for spec in op.results.values())
        return [*self.inputs.values(), *self.weights.values(), *results]

    def largest(self) -> int:
        """Elements in the largest of them."""
        return max((math.prod(spec.shape) for spec in self.tensors()), default=0)
