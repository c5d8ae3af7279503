"""The `expression` family: a formula at random, in which any step may read any earlier value.

No two are alike, so there is nothing to recite: a model must follow the graph's names from line to line.
"""

import math
from typing import NamedTuple

from kernelloop.tasks.synthesis import shapes
from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.blocks.spelling import Spelling
from kernelloop.tasks.synthesis.shape_rules import need
from kernelloop.tasks.synthesis.types import Shape

# By whether the result is never negative, which is what a root, a logarithm and a divisor need.
FUNCTIONS = {
    True: ("{}.pow(2)", "{}.square()", "{}.abs()", "{}.sigmoid()", "F.relu({})", "F.softplus({})", "{}.clamp(min=0.1)"),
    False: ("{}.tanh()", "F.silu({})", "F.gelu({})", "-{}", "{}.sin()", "{}.cos()", "{}.clamp(-2.0, 3.0)"),
}
OF_POSITIVE = ("torch.rsqrt({} + 1e-05)", "torch.sqrt({} + 1e-06)", "torch.exp(-{})", "torch.log1p({})")
STATISTICS = {
    True: ("{}.var({}, keepdim=True, unbiased=False)", "torch.norm({}, p=2, dim={}, keepdim=True)"),
    False: ("{}.mean({}, keepdim=True)",) * 4 + ("{}.sum({}, keepdim=True)", "{}.amax({}, keepdim=True)"),
}
CONSTANTS = (0.1, 0.5, 1, 1.0, 1.5, 2, 2.0, 0.125, 0.044715, 1.702, 3.0)


class _Value(NamedTuple):
    """A variable. It has the rank of the input, and each axis has the input's length or 1."""

    name: str
    shape: Shape
    positive: bool = False


def expression(block: BlockDraft) -> None:
    formula = _Formula(block)
    steps = {
        "function": (formula.function, 4),
        "constant": (formula.with_constant, 3),
        "statistic": (formula.statistic, 5),
        "given": (formula.with_given, 5),
        "earlier": (formula.with_earlier, 7),
        "moved": (formula.moved, 1),
    }
    words = [word for word, (_, often) in steps.items() for _ in range(often)]
    x = formula.values[0]
    for _ in range(block.rng.randint(3, 10)):
        x = steps[block.choose(*words)][0](x)
        formula.values.append(x)
    outputs = [x] + ([block.rng.choice(formula.values[1:])] if block.choose("", "", "", "also") else [])
    block.returns({value.name: value.shape for value in outputs})
    if block.chance(0.5):
        block.shuffle_layers()


class _Formula:
    """Each method takes the latest value, and gives the next."""

    def __init__(self, block: BlockDraft) -> None:
        self.block, self.rng, self.spell = block, block.rng, Spelling(block)
        rank = self.rng.choice((2, 3, 3, 4, 4))
        self.shape = shapes.any_shape(self.rng, block.size, rank, image=rank == 4 and block.chance(0.5))
        self.values = [_Value(self.spell.floats("x", *self.shape), self.shape)]

    def _let(self, text: str, shape: Shape, positive: bool = False) -> _Value:
        return _Value(self.block.let("h", text), shape, positive)

    def function(self, x: _Value) -> _Value:
        if x.positive and self.block.chance(0.7):
            return self._let(self.rng.choice(OF_POSITIVE).format(x.name), x.shape, True)
        if x.shape[-1] > 1 and self.block.chance(0.1):
            return self._let(f"{x.name}.softmax(-1)", x.shape, True)
        positive = self.block.chance(0.5)
        return self._let(self.rng.choice(FUNCTIONS[positive]).format(x.name), x.shape, positive)

    def with_constant(self, x: _Value) -> _Value:
        form = self.rng.choice(
            ("{0} * {1}", "{1} * {0}", "{0} + {1}", "{1} + {0}", "{0} / {1}", "{0} - {1}", "{1} - {0}")
        )
        return self._let(form.format(x.name, self.rng.choice(CONSTANTS)), x.shape, x.positive and "-" not in form)

    def statistic(self, x: _Value) -> _Value:
        rank = len(x.shape)
        axes = self.rng.choice(((-1,),) * 4 + ((1,), (-2, -1), (1, 2), tuple(range(1, rank))))
        folded = {axis % rank for axis in axes}
        if 0 in folded or math.prod(x.shape[axis] for axis in folded) < 4:
            return self.with_earlier(x)
        positive = self.block.chance(0.25)
        text = self.rng.choice(STATISTICS[positive]).format(x.name, axes[0] if len(folded) == 1 else axes)
        shape = tuple(1 if axis in folded else size for axis, size in enumerate(x.shape))
        return self._let(text, shape, positive or x.positive)

    def with_given(self, x: _Value) -> _Value:
        """A weight or a further input, which may be broadcast."""
        rank = len(self.shape)
        if self.block.choose("", "input"):
            shape = tuple(size if self.block.chance(0.8) else 1 for size in self.shape)
            return self._joined(x, _Value(self.spell.floats("y", *shape), shape))
        axis = self.rng.choice((rank - 1, rank - 1, rank - 1, 1))
        shape = tuple(size if place == axis else 1 for place, size in enumerate(self.shape))
        sizes = shape if self.block.chance(0.25) else shape[axis:]
        return self._joined(x, _Value(self.spell.weight("weight", *sizes, around=1), shape))

    def with_earlier(self, x: _Value) -> _Value:
        others = self.values[:-1]
        return self._joined(x, self.rng.choice(others)) if others else self.with_given(x)

    def _joined(self, *pair: _Value) -> _Value:
        a, b = self.rng.sample(pair, 2)
        forms = ["{} + {}"] * 4 + ["{} * {}"] * 5 + ["{} - {}"] * 2
        if b.positive:
            forms += ["{} / ({} + 0.001)"] * 6
        form = self.rng.choice([*forms, "torch.maximum({}, {})", "torch.where({0} > 0.5, {0}, {1})"])
        shape = tuple(map(max, a.shape, b.shape))
        return self._let(form.format(a.name, b.name), shape, a.positive and b.positive and " - " not in form)

    def moved(self, x: _Value) -> _Value:
        """Its elements change places along the last axis."""
        need((width := x.shape[-1]) > 3)
        at, name = self.rng.choice((1, width // 2)), x.name
        forms = (f"torch.cat([{name}[..., {at}:], {name}[..., :{at}]], dim=-1)", f"{name}.flip(-1)")
        return self._let(self.rng.choice((*forms, f"torch.roll({name}, {at}, -1)")), x.shape, x.positive)
