"""What a report sorts tasks by, besides the suite's own groups."""

from typing import Any

from kernelloop.graph import Graph, Trace, ops

FACETS = {"groups": "group", "families": "family", "difficulties": "difficulty"}
"""Each key of a model's scores, and the field of `Sample` behind it."""

_DIFFICULTIES = {1: "1 op", 4: "2 to 4 ops", 16: "5 to 16 ops"}


def facets(graph: Graph | None, trace: Trace | None = None) -> dict[str, Any]:
    """A task without a graph is sorted by its trace, which lists only the first ops."""
    if graph is not None:
        names = [node.name for node in graph.called()]
    elif trace is not None:
        names = [op.name for op in trace.ops]
    else:
        return {}
    sizes = (label for most, label in _DIFFICULTIES.items() if len(names) <= most)
    return {"family": ops.family(set(names)), "difficulty": next(sizes, "17 ops or more")}
