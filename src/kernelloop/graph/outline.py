"""A whole graph as the text of a prompt. Unlike a trace, it leaves out nothing that an answer depends on."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from kernelloop.graph.arguments import Argument, Ref
from kernelloop.graph.listing import shown_number, text
from kernelloop.graph.repeats import Repeat, find_repeats
from kernelloop.graph.trace import TensorSpec
from kernelloop.graph.types import Graph, Node

MIN_FOLDED = 16
"""A region becomes a loop if that saves this many lines. Models were trained on it, so it cannot change."""
MAX_VALUES = 256


def outline(graph: Graph) -> list[str]:
    """Tensors, nodes, updates and outputs, a line each. A region that repeats stands once, as a loop over `i`."""
    return list(_Outline(graph).lines())


class _Outline:
    """Prints one graph. What a loop makes goes by its name in the first round: `t3`, `t3[i - 1]`, later `t3[-1]`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._loops = [loop for loop in find_repeats(graph) if loop.length * (loop.rounds - 1) >= MIN_FOLDED]
        self._made_in: dict[str, tuple[Repeat, int, str]] = {}
        for loop in self._loops:
            for place in range(loop.start, loop.start + loop.length):
                for round, node in enumerate(self._rounds(loop, place)):
                    for name, first in zip(node.makes(), graph.nodes[place].makes(), strict=True):
                        self._made_in[name] = loop, round, first

    def lines(self) -> Iterator[str]:
        graph = self._graph
        yield from (f"{name}: {_layout(spec)}" for name, spec in (graph.inputs | graph.weights).items())
        for name, constant in graph.constants.items():
            if shown_number(constant) is None:
                shown = constant.values is not None and len(constant.values) <= MAX_VALUES
                yield f"{name}: {constant.spec}" + (f" = {text(constant.values)}" if shown else "")
        done = 0
        for loop in self._loops:
            yield from (self._line([node], None) for node in graph.nodes[done : loop.start])
            yield f"for i in range({loop.rounds}):"
            for place in range(loop.start, loop.start + loop.length):
                yield f"    {self._line(self._rounds(loop, place), loop)}"
            done = loop.stop
        yield from (self._line([node], None) for node in graph.nodes[done:])
        yield from (f"{name}.copy_({self._name(ref.name)})" for name, ref in graph.updates.items())
        yield f"return {', '.join(self._name(ref.name) for ref in graph.outputs)}"

    def _rounds(self, loop: Repeat, place: int) -> Sequence[Node]:
        return self._graph.nodes[place : loop.stop : loop.length]

    def _line(self, rounds: Sequence[Node], loop: Repeat | None) -> str:
        """One node, or its likes in every round of `loop`."""
        first = rounds[0]
        defaults, args = self._graph.defaults.get(first.target, {}), []
        in_order = True
        for key, value in first.args.items():
            shown = self._argument([node.args[key] for node in rounds], loop)
            in_order &= key not in defaults or isinstance(value, Ref)
            if in_order:
                args.append(shown)
            elif key not in defaults or shown != text(defaults[key]):
                args.append(f"{key}={shown}")
        line = f"{first.name}({', '.join(args)})"
        if first.results:
            line = f"{', '.join(first.results)} = {line}: {', '.join(map(str, first.results.values()))}"
        return line + "".join(f"; {self._name(old, loop)} becomes {new}" for old, new in first.writes.items())

    def _argument(self, column: Sequence[Argument], loop: Repeat | None) -> str:
        texts = [text(value, partial(self._name, within=loop, at=at)) for at, value in enumerate(column)]
        if len(set(texts)) == 1:
            return texts[0]
        numbers = [value for value in column if isinstance(value, int)]
        if len(numbers) == len(column) and len(steps := {b - a for a, b in itertools.pairwise(numbers)}) == 1:
            term = "i" if steps == {1} else f"{steps.pop()} * i"
            return f"{numbers[0]} + {term}" if numbers[0] else term
        if len(set(texts[1:])) == 1:
            return f"{texts[1]} if i else {texts[0]}"
        return f"[{', '.join(texts)}][i]"

    def _name(self, name: str, within: Repeat | None = None, at: int = 0) -> str:
        """A tensor as the round `at` of the loop `within` names it."""
        if name in self._graph.constants and (number := shown_number(self._graph.constants[name])) is not None:
            return repr(number)
        if name not in self._made_in:
            return name
        loop, round, first = self._made_in[name]
        if loop != within:
            return f"{first}[{-1 if round == loop.rounds - 1 else round}]"
        return first if round == at else f"{first}[i - {at - round}]"


def _layout(spec: TensorSpec) -> str:
    return str(spec) if spec.is_contiguous else f"{spec}, strides {list(spec.stride)}"
