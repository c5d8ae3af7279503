"""Cutting a graph into fragments: connected parts that are solved one at a time, and once for all their copies."""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelloop.graph import ops
from kernelloop.graph.arguments import Ref, map_refs
from kernelloop.graph.trace import TensorSpec
from kernelloop.graph.types import Graph, Node

MAX_OPERATORS, OPERATORS_FOR_A_MODEL = 32, 6
PRODUCTS = ("matmul", "convolution", "attention", "recurrent")


@dataclass(frozen=True)
class Fragment:
    """A part of a graph. `graph` has canonical names, and the other fields say what those are in the whole."""

    graph: Graph
    places: tuple[int, ...]
    inputs: tuple[str, ...]
    weights: tuple[str, ...]
    outputs: tuple[str, ...]

    @cached_property
    def digest(self) -> str:
        """Shared by fragments that agree in every op, argument, type, shape and layout."""
        graph = self.graph
        given = [(name, layout_of(spec)) for name, spec in (graph.inputs | graph.weights).items()]
        nodes = [(node.target, node.args, node.writes, [*map(str, node.results.values())]) for node in graph.nodes]
        return hashlib.sha256(repr((given, graph.constants, nodes, graph.outputs)).encode()).hexdigest()

    @property
    def name(self) -> str:
        """Its first operators, such as `conv2d_batch_norm_relu`."""
        fixed = _fixed(self.graph)
        varying = (node for place, node in enumerate(self.graph.nodes) if place not in fixed and computes(node))
        names = dict.fromkeys(node.name.strip("_") for node in varying)
        return "_".join(list(names)[:4])


def cut(graph: Graph, operators: int = MAX_OPERATORS) -> list[Fragment]:
    """Fragments of at most so many operators, each after all that it reads from.

    A product or a convolution starts a fragment, and takes in what follows it. A view that others read stays outside,
    so no fragment returns a view. What depends on no input or weight, such as a causal mask, is made by each fragment
    that needs it.
    """
    specs, fixed = graph.specs(), _fixed(graph)
    makers = {name: place for place, node in enumerate(graph.nodes) for name in node.makes()}
    last_read = {name: place for place, node in enumerate(graph.nodes) for name in node.reads()}
    last_read |= {ref.name: len(graph.nodes) for ref in (*graph.outputs, *graph.updates.values())}
    fragments = []
    for run in _runs(graph, fixed, operators):
        leaving = {name for place in run for name in graph.nodes[place].makes() if last_read.get(name, 0) > run[-1]}
        outputs: list[str] = []
        for node in (graph.nodes[place] for place in reversed(run)):
            if not is_view(node, specs):
                outputs[:0] = [name for name in node.makes() if name in leaving]
            elif not leaving.isdisjoint(node.makes()):
                leaving.update(node.reads())
        parts: list[tuple[set[int], list[str]]] = []
        for name in outputs:
            places = _ancestors(graph, makers, [name], {*run})
            joined = [part for part in parts if not places.isdisjoint(part[0])]
            parts = [part for part in parts if part not in joined]
            parts.append((places.union(*(each for each, _ in joined)), [n for _, ns in joined for n in ns] + [name]))
        for places, names in parts:
            if any(computes(graph.nodes[place]) for place in places):
                fragments.append(
                    _extract(graph, specs, sorted(_ancestors(graph, makers, names, places | fixed)), names)
                )
    return fragments


def computes(node: Node) -> bool:
    return node.name not in ops.PASSES_ON


def is_view(node: Node, specs: Mapping[str, TensorSpec]) -> bool:
    """Whether its results may share its operand's memory. Those of a cast do not."""
    return not computes(node) and {spec.dtype for spec in node.results.values()} == {specs[node.reads()[0]].dtype}


def layout_of(spec: TensorSpec) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """A spec without the strides that nothing depends on."""
    return spec.dtype, spec.shape, tuple(step for size, step in zip(spec.shape, spec.stride, strict=True) if size > 1)


def _fixed(graph: Graph) -> set[int]:
    """The nodes that depend on no input and no weight."""
    known, places = set(graph.constants), set()
    for place, node in enumerate(graph.nodes):
        if known.issuperset(node.reads()):
            known.update(node.makes())
            places.add(place)
    return places


def _runs(graph: Graph, fixed: Collection[int], operators: int) -> Iterator[list[int]]:
    run: list[int] = []
    names: list[str] = []
    for place, node in enumerate(graph.nodes):
        if place in fixed:
            continue
        if computes(node):
            weighs_values = node.name in ("matmul", "bmm") and ops.family(names[-1:]) == "softmax"
            starts = ops.family([node.name]) in PRODUCTS and not weighs_values
            if names and (starts or len(names) == operators):
                yield run
                run, names = [], []
            names.append(node.name)
        run.append(place)
    if run:
        yield run


def _ancestors(graph: Graph, makers: Mapping[str, int], names: Sequence[str], among: Collection[int]) -> set[int]:
    found, pending = set[int](), list(names)
    while pending:
        if (place := makers.get(pending.pop(), -1)) in among and place not in found:
            found.add(place)
            pending += graph.nodes[place].reads()
    return found


def _extract(graph: Graph, specs: Mapping[str, TensorSpec], places: Sequence[int], outputs: Sequence[str]) -> Fragment:
    nodes = [graph.nodes[place] for place in places]
    made = [name for node in nodes for name in node.makes()]
    given = [name for name in dict.fromkeys(itertools.chain(*map(Node.reads, nodes))) if name not in made]
    weights = [name for name in given if name in graph.weights]
    constants = [name for name in given if name in graph.constants]
    inputs = [name for name in given if name not in graph.weights and name not in graph.constants]
    groups = {"x": inputs, "w": weights, "c": constants, "t": made}
    new = {name: f"{letter}{number}" for letter, names in groups.items() for number, name in enumerate(names)}
    renamed = (
        Node(
            target=node.target,
            args={key: map_refs(lambda ref: Ref(new[ref.name]), value) for key, value in node.args.items()},
            results={new[name]: spec for name, spec in node.results.items()},
            writes={new[old]: new[name] for old, name in node.writes.items()},
        )
        for node in nodes
    )
    part = Graph(
        inputs={new[name]: specs[name] for name in inputs},
        weights={new[name]: specs[name] for name in weights},
        constants={new[name]: graph.constants[name] for name in constants},
        nodes=tuple(renamed),
        outputs=tuple(Ref(new[name]) for name in outputs),
        defaults={node.target: graph.defaults[node.target] for node in nodes if node.target in graph.defaults},
        library={},
        precision=graph.precision,
    )
    return Fragment(part, tuple(places), tuple(inputs), tuple(weights), tuple(outputs))
