"""Keys that a graph shares with its copies, which change names, sizes, constants, spelling and statement order."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelloop.graph import ops
from kernelloop.graph.arguments import Ref
from kernelloop.graph.listing import MAX_LISTED, labels, shown_number
from kernelloop.graph.trace import TensorSpec
from kernelloop.graph.types import Graph, Node

REPEATED = 1.5
"""A graph with this many operators for each distinct one is a stack of layers."""


class GraphKeys(NamedTuple):
    """What deduplication compares."""

    matching: tuple[str, ...]
    """Tasks that share any of these match. The first is the whole graph; a stack has one more, for any depth.

    Curation stores them, so they must stay as they are.
    """
    exact: str
    """Shared by duplicates, which also agree in axes, transposes, input types, a few settings, outputs and updates."""
    operators: int


class _Value(NamedTuple):
    """What is known of a tensor."""

    whole: str
    """A hash of all that led to it."""
    last: str
    """The operator that made it."""
    identity: str
    inputs: frozenset[str] = frozenset()
    """Those that it depends on."""
    transposes: int = 0


def keys_of(graph: Graph) -> GraphKeys:
    called = graph.called()
    matching, operators = _matching(graph, called)
    if len(called) > MAX_LISTED:  # Folders of the first release know a long task by the ops that its trace lists.
        matching += _matching(graph, called[:MAX_LISTED])[0]
    hashes = _Hashes(graph, graph.nodes, exact=True)
    outputs = [hashes.of(ref.name) for ref in graph.outputs]
    updates = sorted(hashes.of(ref.name) for ref in graph.updates.values())
    exact = _hash(matching[0], sorted(hashes.whole), outputs, updates)
    return GraphKeys(tuple(dict.fromkeys(matching)), exact, operators)


def _matching(graph: Graph, nodes: list[Node]) -> tuple[list[str], int]:
    hashes = _Hashes(graph, nodes, exact=False)
    moves = [] if hashes.whole else [node.name for node in nodes]
    keys, distinct = [_hash(sorted(hashes.whole), moves)], set(hashes.local)
    if len(hashes.whole) >= REPEATED * len(distinct) > 0:
        keys.append(_hash(sorted(distinct)))
    return keys, len(hashes.whole) or len(moves[:1])


class _Hashes:
    """For each operator, a hash of all that led to it, and one of only it and its operands' operators."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], exact: bool) -> None:
        self.whole: list[str] = []
        self.local: list[str] = []
        self._values = {name: _Value("weight", "weight", name) for name in graph.weights}
        for name, spec in graph.inputs.items():
            self._values[name] = _Value(spec.dtype if exact else "input", "input", name, frozenset([name]))
        specs, renamed = graph.specs(), {} if exact else labels(graph)
        plain: list[object] | None = [] if exact else None
        for node in nodes:
            reads = (renamed.get(name, name) for name in node.reads())
            given = [self._values[name] for name in reads if name in self._values]
            name = ops.COMMON_NAME.get(node.name, node.name)
            if name in ops.PASSES_ON:
                result = given[0] if given else _Value("weight", "weight", "constant")
                if exact and name in ops.TRANSPOSES:
                    result = result._replace(transposes=result.transposes + 1)
            elif name == "silu":
                result = self._apply("mul", [*given, self._apply("sigmoid", given, plain)], plain)
            else:
                result = self._apply(name, given, list(_details(graph, node, specs)) if exact else None)
            self._values |= dict.fromkeys(node.makes(), result)

    def of(self, name: str) -> str:
        return self._values[name].whole if name in self._values else "weight"

    def _apply(self, name: str, given: list[_Value], details: object) -> _Value:
        operands = [value for value in given if value.last != "weight"]
        histories = [_hash(value.transposes, value.whole) if value.transposes else value.whole for value in operands]
        if name in ops.COMMUTES:
            histories.sort()
        shape = name, len(operands) < len(given), len({value.identity for value in operands})
        inputs = frozenset[str]().union(*(value.inputs for value in operands))
        self.whole.append(_hash(shape, len(inputs), histories, details))
        self.local.append(_hash(shape, sorted(value.last for value in operands)))
        return _Value(self.whole[-1], name, str(len(self.whole)), inputs)


def _details(graph: Graph, node: Node, specs: Mapping[str, TensorSpec]) -> Iterator[object]:
    """What calls for another kernel, and does not follow from the sizes."""
    name, defaults = ops.COMMON_NAME.get(node.name, node.name), graph.defaults.get(node.target, {})
    for key, value in node.args.items():
        ones = isinstance(value, tuple) and set(value) == {1}
        if key in ops.SETTINGS and value != defaults.get(key, value) and not ones:
            yield key
    if name == "pow":
        exponent = node.args.get("exponent", 2)
        if isinstance(exponent, Ref):
            exponent = shown_number(graph.constants[exponent.name]) if exponent.name in graph.constants else None
        yield float(exponent) if isinstance(exponent, int) else exponent
    dim = node.args.get("dim")
    axes = [axis for axis in (dim if isinstance(dim, tuple) else [dim]) if isinstance(axis, int)]
    if name in ops.ALONG_AN_AXIS and axes and node.reads():
        rank = len(specs[node.reads()[0]].shape) or 1
        yield sorted(axis % rank == rank - 1 for axis in axes)


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
