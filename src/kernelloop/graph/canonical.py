"""A graph under names that owe nothing to its task's text, for the prompt style that shows only the graph."""

import sys
from typing import Literal

from kernelloop.graph.arguments import Argument, Ref, map_refs
from kernelloop.graph.trace import TensorSpec
from kernelloop.graph.types import Graph, Node

PromptStyle = Literal["source", "graph"]


def numbered(place: int) -> str:
    """The name by which the judge knows the reference's weight at this place in the order of registration."""
    return f"w{place}"


def canonical(graph: Graph) -> Graph:
    """`graph` with its weights named by their places. Those that it neither reads nor returns are left out."""
    names = {name: numbered(place) for place, name in enumerate(graph.weights)}
    used = {name for node in graph.nodes for name in node.reads()} | set(graph.updates)
    used |= {ref.name for ref in (*graph.outputs, *graph.updates.values())}

    def renamed(value: Argument) -> Argument:
        return map_refs(lambda ref: Ref(names.get(ref.name, ref.name)), value)

    def renamed_node(node: Node) -> Node:
        changes = {
            "args": {key: renamed(value) for key, value in node.args.items()},
            "writes": {names.get(old, old): new for old, new in node.writes.items()},
            "stands_for": node.stands_for and names.get(node.stands_for, node.stands_for),
        }
        return node.model_copy(update=changes)

    changes = {
        "weights": {names[name]: spec for name, spec in graph.weights.items() if name in used},
        "nodes": tuple(map(renamed_node, graph.nodes)),
        "outputs": tuple(map(renamed, graph.outputs)),
        "updates": {names.get(name, name): renamed(ref) for name, ref in graph.updates.items()},
        "signature": None,
    }
    return graph.model_copy(update=changes)


def without_noise(graph: Graph) -> Graph:
    """`graph` for a reader: with no `detach` between two ops, and no end for a slice that runs to the end."""
    named = {ref.name for ref in (*graph.outputs, *graph.updates.values())}
    named |= {name for node in graph.nodes for name in (*node.writes, node.stands_for) if name}
    sources: dict[str, Ref] = {}
    nodes = []
    for node in graph.nodes:
        args = {key: map_refs(lambda ref: sources.get(ref.name, ref), value) for key, value in node.args.items()}
        if node.name == "detach" and named.isdisjoint(node.results) and isinstance(source := args["self"], Ref):
            sources.update(dict.fromkeys(node.results, source))
            continue
        if node.name in ("slice", "slice_scatter") and args.get("end") == sys.maxsize:
            args["end"] = None
        nodes.append(node.model_copy(update={"args": args}))
    return graph.model_copy(update={"nodes": tuple(nodes)})


def as_shown(style: PromptStyle, graph: Graph, source: str) -> tuple[Graph, str]:
    """The graph and the source to give a writer, so that its answer holds nothing that a prompt of `style` hides."""
    if style == "source":
        return graph, source
    graph = canonical(graph)
    lines = [
        "class Model(nn.Module):",
        "    def __init__(self, *args, **kwargs):",
        "        super().__init__()",
        *(f"        self.{name} = nn.Buffer({_empty(spec)})" for name, spec in graph.weights.items()),
        f"    def forward({', '.join(['self', *graph.inputs, '*args'])}):",
        "        pass",
    ]
    return graph, "\n".join(lines) + "\n"


def _empty(spec: TensorSpec) -> str:
    dtype = "" if spec.dtype == "float32" else f", dtype=torch.{spec.dtype}"
    if spec.is_contiguous:
        return f"torch.empty({list(spec.shape)}{dtype})"
    return f"torch.empty_strided({list(spec.shape)}, {list(spec.stride)}{dtype})"
