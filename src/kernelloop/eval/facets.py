"""What a report sorts tasks by, besides the suite's own groups."""

from typing import Any

from kernelloop.graph import Graph, ops

FACETS = {"groups": "group", "families": "family", "difficulties": "difficulty"}
"""Each key of a model's scores, and the field of `Sample` behind it."""

_DIFFICULTIES = {1: "1 op", 4: "2 to 4 ops", 16: "5 to 16 ops"}


def facets(graph: Graph | None) -> dict[str, Any]:
    if graph is None:
        return {}
    names = [node.name for node in graph.called()]
    sizes = (label for most, label in _DIFFICULTIES.items() if len(names) <= most)
    return {"family": ops.family(set(names)), "difficulty": next(sizes, "17 ops or more")}
