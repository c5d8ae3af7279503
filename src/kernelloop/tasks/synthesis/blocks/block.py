"""A task that is written line by line, with named values, as its parts are drawn."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

from kernelloop.tasks.backward import ForwardCall, backward_source
from kernelloop.tasks.synthesis.shapes import ELEMENTS, MAX_WORK
from kernelloop.tasks.synthesis.style import Style
from kernelloop.tasks.synthesis.types import Input, Shape, Size, Surface, TaskForm

T = TypeVar("T")
ACTIVATIONS = {
    "relu": "F.relu({})",
    "gelu": "F.gelu({})",
    "gelu_tanh": "F.gelu({}, approximate='tanh')",
    "swish": "F.silu({})",
    "relu6": "F.relu6({})",
    "hardswish": "F.hardswish({})",
    "leaky_relu": "F.leaky_relu({}, 0.1)",
    "mish": "F.mish({})",
    "squared_relu": "F.relu({}).square()",
}


class BlockDraft:
    """The parts of one task. Its `words` name what it computes, whatever the sizes, as a program's key does."""

    def __init__(self, rng: random.Random, size: Size, ops: tuple[str, ...], form: TaskForm) -> None:
        self.rng, self.size, self.ops, self.form = rng, size, ops, form
        self.words: list[str] = []
        self.forward: list[str] = []
        self._sizes: dict[str, int] = {}
        self._arguments: dict[str, object] = {}
        self._init: list[str] = []
        self._inputs: dict[str, str] = {}
        self._floating: list[str] = []
        self._outputs: list[Shape] = []
        self._names: set[str] = set()
        self._largest = self._work = 0

    @property
    def key(self) -> str:
        return " ".join(self.words)

    @property
    def operators(self) -> int:
        """Roughly: a line may hold several, and no block is a single operator."""
        return max(len(self.forward), 2)

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def choose(self, *words: str) -> str:
        """One of `words`, which becomes part of the key unless it is empty."""
        if word := self.rng.choice(words):
            self.words.append(word)
        return word

    def by_size(self, tiny: Sequence[T], otherwise: Sequence[T]) -> T:
        return self.rng.choice(tiny if self.size == "tiny" else otherwise)

    def sized(self, name: str, value: int) -> int:
        """Name a size at the top of the file."""
        self._sizes[name] = value
        return value

    def argument(self, name: str, kept: bool = False) -> str:
        """Pass a named size to the constructor. With `kept`, this is how `forward` reads it."""
        self._arguments[name] = self._sizes[name]
        if kept and (line := f"self.{name} = {name}") not in self._init:
            self._init.append(line)
        return f"self.{name}" if kept else name

    def layer(self, name: str, made: str) -> str:
        name = self._fresh(f"self.{name}")
        self._init.append(f"{name} = {made}")
        return name

    def shuffle_layers(self) -> None:
        self.rng.shuffle(self._init)

    def floats(self, name: str, *sizes: str) -> str:
        dtype = "" if self.form.dtype == "float32" else f", dtype=torch.{self.form.dtype}"
        self._floating.append(name := self.given(name, f"torch.randn({', '.join(sizes)}{dtype})"))
        return name

    def given(self, name: str, drawn: str) -> str:
        self._inputs[name := self._fresh(name)] = drawn
        return name

    def let(self, name: str, value: str) -> str:
        """A new variable, which no later line assigns to."""
        self.forward.append(f"{(name := self._fresh(name))} = {value}")
        return name

    def several(self, names: Sequence[str], value: str) -> list[str]:
        names = [*map(self._fresh, names)]
        self.forward.append(f"{', '.join(names)} = {value}")
        return names

    def activated(self, value: str, *among: str) -> str:
        return ACTIVATIONS[self.choose(*among)].format(value)

    def holds(self, *shape: int, taps: int = 1) -> None:
        """Note a tensor that the task makes, and how many terms each of its elements sums."""
        self._largest = max(self._largest, math.prod(shape))
        self._work += math.prod(shape) * taps

    def returns(self, outputs: dict[str, Shape]) -> None:
        self._outputs = list(outputs.values())
        self.forward.append(f"return {', '.join(outputs)}")

    def fits(self) -> bool:
        least, most = ELEMENTS[self.size]
        return least <= self._largest <= most and self._work <= MAX_WORK

    def text(self, surface: Surface) -> str:
        style, dtype = Style(self.rng, surface), self.form.dtype
        narrowed = [f"self.to(torch.{dtype})"] if dtype != "float32" and self._init else []
        inputs, single = dict.fromkeys(self._inputs, Input(())), len(self._outputs) == 1
        model = style.model(self.words, self._arguments, {}, self._init + narrowed, inputs, self.forward, single)
        source = style.file(model, style.functions(dict(self._sizes), self._inputs, list(self._arguments)))
        if not self.form.backward:
            return source
        arguments: dict[str, str | None] = {name: f"x{place}" for place, name in enumerate(self._inputs)}
        floating = [f"x{place}" for place, name in enumerate(self._inputs) if name in self._floating]
        outputs = [(dtype, shape) for shape in self._outputs]
        weights: list[str] | None = None if self._init else []
        call = ForwardCall(arguments, floating, weights, outputs, "tensor" if single else "sequence")
        return backward_source(source, call)

    def _fresh(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._names:
            number += 1
            name = f"{stem}{number}"
        self._names.add(name)
        return name
