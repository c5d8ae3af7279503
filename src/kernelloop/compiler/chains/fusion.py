"""Which nodes share a kernel: always the longest run that one launch can do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kernelloop.compiler.chains.operations import LoweredGraph, Operation, Shape
from kernelloop.compiler.errors import NoRule

PRODUCTS = ("matmul", "conv")
FOLDS = ("reduce", "pool", "partial")


@dataclass
class Group:
    """The nodes of one kernel. It walks over `shape`, which `source` has unless it is a factor or is broadcast."""

    source: str
    shape: Shape
    nodes: list[Operation] = field(default_factory=list)
    lead: Operation | None = None
    """The first node that is not pointwise, which decides the layout."""
    folded: set[str] = field(default_factory=set)
    """Results with one value for each row or window."""

    @property
    def result(self) -> str:
        return self.nodes[-1].result

    @property
    def results(self) -> set[str]:
        return {node.result for node in self.nodes}

    @property
    def reads(self) -> tuple[str, ...]:
        """The source, then each other use of a tensor from outside."""
        inside = self.results | {self.source}
        return (self.source, *(name for node in self.nodes for name in node.reads if name not in inside))


def fuse(graph: LoweredGraph, split: bool) -> list[Group | Operation]:
    """Kernels and the host's steps, in order. With `split`, the first kernel that can be cut in two is."""
    steps: list[Group | Operation] = []
    left = list(graph.nodes)
    while left:
        step: Group | Operation | None = None
        run: list[Operation] = []
        for node in left:
            if node.work == "host":
                # One that does not wait for the run goes first, so that the run can grow beyond it.
                step = None if {earlier.result for earlier in run} & set(node.reads) else node
                break
            run.append(node)
        if step is None:
            groups = [group for group in _groups(graph, run) if _complete(graph, group, left)]
            working = [group for group in groups if any(node.code != "{x}" for node in group.nodes)]
            if not working:
                step = _alias(graph, run[0])
            elif split and len(working) > 1:
                step, split = working[0], False
            else:
                step = working[-1]
        steps.append(step)
        done = step.results if isinstance(step, Group) else {step.result}
        left = [node for node in left if node.result not in done]
    if not any(isinstance(step, Group) for step in steps):
        raise NoRule("nothing is left for a kernel to do")
    return steps


def _alias(graph: LoweredGraph, node: Operation) -> Operation:
    if node.code != "{x}":
        raise NoRule(f"no rule for {node.op} at these shapes")
    shape = graph.shapes[node.result]
    code = "{x}" if shape == graph.shapes[node.tensor()] else f"{{x}}.expand({list(shape)})"
    return replace(node, work="host", code=code, args={"x": node.args["x"]})


def _groups(graph: LoweredGraph, run: list[Operation]) -> Iterator[Group]:
    """Each beginning of the run that one layout can do."""
    first = run[0]
    shape = graph.shapes[first.result if first.work in ("point", *PRODUCTS) else first.tensor()]
    whole = [name for name in first.reads if graph.shapes[name] == shape and graph.dtypes[name] != "bool"]
    group = Group(whole[0] if whole and first.work == "point" else first.tensor(), shape)
    for node in run:
        folds = _joins(graph, group, node)
        if folds is None:
            return
        lead = group.lead or (None if node.work == "point" else node)
        group = Group(
            group.source, shape, [*group.nodes, node], lead, group.folded | ({node.result} if folds else set())
        )
        yield group


def _joins(graph: LoweredGraph, group: Group, node: Operation) -> bool | None:
    """Whether the node's result is folded; None if the node cannot join."""
    lead, shape, folded = group.lead, graph.shapes[node.result], set(node.reads) & group.folded
    if node.work in PRODUCTS:
        return None if group.nodes else False
    if lead and (lead.work == "partial" or (lead.work in PRODUCTS and group.source in node.reads)):
        return None
    if node.op == "flip" and node.tensor() != group.source:
        return None
    if node.work != "point":
        fits = not lead or (node.span is not None and node.span == lead.span)
        fits = fits and graph.shapes[node.tensor()] == group.shape and node.tensor() not in folded
        return node.work in FOLDS if fits and all(_spreads(graph, group, name) for name in folded) else None
    only_folded = folded and folded == set(node.reads) & (group.results | {group.source})
    if only_folded and node.op != "expand_as" and all(graph.shapes[name] == shape for name in folded):
        return True
    return False if shape == group.shape and all(_spreads(graph, group, name) for name in folded) else None


def _spreads(graph: LoweredGraph, group: Group, name: str) -> bool:
    """Whether PyTorch's broadcasting gives each element the folded value of its own row."""
    span = group.lead.span if group.lead else None
    kept = tuple(1 if span and axis in span.axes else size for axis, size in enumerate(group.shape))
    return span is not None and padded(graph.shapes[name], len(kept)) == kept


def _complete(graph: LoweredGraph, group: Group, left: list[Operation]) -> bool:
    """A kernel stores one result. A folded value finds a weight's channel by that result's shape."""
    later = {name for node in left if node.result not in group.results for name in node.reads}
    if later & (group.results - {group.result}):
        return False
    for node in group.nodes:
        outside = (name for name in node.reads if name not in group.results and math.prod(graph.shapes[name]) > 1)
        indexed = node.work == "point" and node.result in group.folded and (any(outside) or node.op in ("triu", "tril"))
        if indexed and graph.shapes[node.result] != graph.shapes[group.result]:
            return False
    return True


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
