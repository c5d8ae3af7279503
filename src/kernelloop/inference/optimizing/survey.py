"""The distinct fragments of a lowered graph, each with the real values that reach it, and as a task."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from kernelloop.graph import Graph, TensorSpec
from kernelloop.graph.fragments import Fragment, cut
from kernelloop.graph.trace import Precision
from kernelloop.inference.calls import cloned, same_draws
from kernelloop.inference.optimizing.kernel import extracted
from kernelloop.inference.optimizing.lowering import Lowered, copies_of, precision_of
from kernelloop.sandbox.record.tensors import spec_bytes, spec_of
from kernelloop.tasks import Task
from kernelloop.tasks.backward import backward_task
from kernelloop.tasks.printing import print_task


@dataclass(eq=False)
class DistinctFragment:
    """A fragment, and all its copies in one graph."""

    fragment: Fragment
    reference: fx.GraphModule
    values: list[Tensor]
    """What its first copy was given."""
    differentiated: tuple[int, ...]
    """The inputs whose gradients are needed."""
    copies: list[Fragment] = field(default_factory=list)

    @property
    def inputs(self) -> list[TensorSpec]:
        return [*self.fragment.graph.inputs.values()]

    @property
    def outputs(self) -> list[TensorSpec]:
        specs = self.fragment.graph.specs()
        return [specs[ref.name] for ref in self.fragment.graph.outputs]

    @property
    def gradient_inputs(self) -> list[TensorSpec]:
        floating = (spec for spec in self.outputs if "float" in spec.dtype)
        return self.inputs + [
            spec_of(torch.empty(s.shape, dtype=getattr(torch, s.dtype), device="meta")) for s in floating
        ]

    @property
    def gradient_outputs(self) -> list[TensorSpec]:
        return [spec_of(torch.empty_like(self.values[place], device="meta")) for place in self.differentiated]

    @property
    def precision(self) -> Precision:
        graph = self.fragment.graph
        return precision_of([*graph.specs().values()], [node.name for node in graph.nodes])

    @property
    def traffic(self) -> int:
        return sum(map(spec_bytes, self.fragment.graph.specs().values()))

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """Its task, and then its gradients' if they are needed. No key depends on the examples' values."""
        examples = dict(zip(self.fragment.graph.inputs, self.values, strict=True))
        printed = print_task(self.fragment.graph, examples, pinned=True)
        key, task = f"{self.fragment.digest} {printed.kinds}", Task(self.fragment.name, printed.source)
        if not self.differentiated:
            return {key: task}
        wrt = [f"x{place}" for place in self.differentiated]
        return {key: task, f"{key} {wrt}": backward_task(task, self.fragment.graph, wrt=wrt)}

    def arguments(self) -> list[Tensor]:
        return [value.detach().requires_grad_(place in self.differentiated) for place, value in enumerate(self.values)]


def survey(lowered: Lowered, args: Sequence[Any]) -> list[DistinctFragment]:
    fragments = [fragment for graph in lowered.stretches for fragment in cut(graph) if _is_worthwhile(fragment.graph)]
    watcher = _Watcher(lowered.module, fragments)
    with same_draws(), torch.set_grad_enabled(torch.is_grad_enabled()):
        watcher.run(*copies_of(args))
    return [*watcher.found.values()]


def _is_worthwhile(graph: Graph) -> bool:
    """Masks and positions are left to Inductor: random draws check such work poorly, and it takes little time."""
    specs = graph.specs()
    return any("float" in specs[ref.name].dtype for ref in graph.outputs) and any(
        "float" in spec.dtype for spec in graph.inputs.values()
    )


class _Watcher(fx.Interpreter):
    """Runs the graph, and looks at each fragment's inputs where its kernel would be called."""

    def __init__(self, module: fx.GraphModule, fragments: Sequence[Fragment]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._source, self._nodes = module, {node.name: node for node in module.graph.nodes}
        self._starts = {min(self._nodes[name] for name in each.outputs): each for each in fragments}
        self._last_use = {given: node for node in module.graph.nodes for given in node.all_input_nodes}
        for start, fragment in self._starts.items():
            for given in (self._nodes[name] for name in fragment.inputs):
                self._last_use[given] = max(start, self._last_use[given])
        self._released: dict[fx.Node, list[fx.Node]] = {}
        for given, node in self._last_use.items():
            self._released.setdefault(node, []).append(given)
        self.found: dict[tuple[str, tuple[int, ...]], DistinctFragment] = {}

    def run_node(self, n: fx.Node) -> Any:
        if fragment := self._starts.get(n):
            values = [self.env[self._nodes[name]] for name in fragment.inputs]
            needed = tuple(place for place, each in enumerate(values) if each.requires_grad and torch.is_grad_enabled())
            if (fragment.digest, needed) not in self.found:
                kept = [
                    each.detach() if isinstance(each, torch.nn.Parameter) else cloned(each.detach()) for each in values
                ]
                self.found[fragment.digest, needed] = DistinctFragment(
                    fragment, extracted(self._source, fragment), kept, needed
                )
            self.found[fragment.digest, needed].copies.append(fragment)
        result = super().run_node(n)
        for given in self._released.get(n, ()):
            del self.env[given]
        return result
