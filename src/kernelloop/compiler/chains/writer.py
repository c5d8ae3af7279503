"""Answers with reasoning, from a task's graph and its constructor.

They are as regular as they can be, so that a small model can learn them: a line of kernel for a line of the trace,
sizes read at run time, and every choice of schedule correct for every task.
"""

import random
import re
from dataclasses import dataclass

from kernelloop.compiler.chains.fusion import PRODUCTS, Group, fuse
from kernelloop.compiler.chains.kernel import KernelText, indented
from kernelloop.compiler.chains.layouts import Launch
from kernelloop.compiler.chains.operations import CONVOLUTIONS, MATMULS, LoweredGraph, Operation
from kernelloop.compiler.constructor import constructor
from kernelloop.compiler.errors import NoRule
from kernelloop.core.errors import UserError
from kernelloop.graph import Graph, Trace, ops
from kernelloop.graph.types import weight_path

IMPORTS = """\
import torch
import torch.nn as nn
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


@dataclass(frozen=True)
class Schedule:
    """A launch for each kernel. A split schedule has one kernel more than it needs."""

    launches: tuple[Launch, ...]
    split: bool = False

    def __str__(self) -> str:
        launches = ", ".join(f"block={block or 'row'} warps={warps}" for block, warps in self.launches)
        return f"{launches} {'split' if self.split else 'fused'}"


class Writer:
    """Answers one task, or raises `NoRule`.

    `simple` keeps to 32-bit offsets and to one row a program wherever those are right. Without `library`, the
    answer's own kernels do the matmuls and convolutions that the `library` policy would leave to PyTorch.
    """

    def __init__(self, trace: Graph | Trace, source: str, *, simple: bool = False, library: bool = True) -> None:
        """Give it the task's graph. A trace is taken too, though it hides updates and which tensor is returned."""
        self._graph = LoweredGraph(trace if isinstance(trace, Graph) else _upgraded(trace), source, library)
        self._constructor = constructor(source, map(weight_path, self._graph.weights), simple)
        self._plans = {split: Forward(self._graph, simple, split) for split in (False, True)}
        self.answer(self.schedules()[0])

    def schedules(self) -> list[Schedule]:
        """Every schedule, fused ones first. All kernels of an answer go from small launches to large together."""
        found = []
        for split, plan in self._plans.items():
            options = [kernel.launches for kernel in plan.kernels]
            count = max(map(len, options)) if not split or len(options) > len(self._plans[False].kernels) else 0
            found += [Schedule(tuple(each[n * len(each) // count] for each in options), split) for n in range(count)]
        return found

    def draw(self, rng: random.Random, count: int, split_share: float) -> list[Schedule]:
        """Up to `count` different schedules."""
        left = [schedule for schedule in self.schedules() if split_share or not schedule.split]
        drawn: list[Schedule] = []
        while left and len(drawn) < count:
            split = rng.random() < split_share
            drawn.append(rng.choice([schedule for schedule in left if schedule.split == split] or left))
            left.remove(drawn[-1])
        return drawn

    def reasoning(self, schedule: Schedule) -> str:
        """A few words on each step, in the order of the answer. They name the op that ends each of several kernels."""
        plan, parts = self._plans[schedule.split], []
        kernels = zip(plan.kernels, schedule.launches, strict=True)
        for step in plan.steps:
            if isinstance(step, Operation):
                name = ops.without_rank(step.op)
                if call := "matmul" if name in MATMULS else "convolution" if name in CONVOLUTIONS else "":
                    parts.append(f"The library's {call} gives {list(self._graph.shapes[step.result])}.")
                continue
            kernel, (block, warps) = next(kernels)
            if not parts:
                parts.append(f"The input is {list(self._graph.shapes[step.source])}.")
            if schedule.split and kernel is plan.kernels[0]:
                parts.append("One launch more than needed passes over memory again.")
            if len(plan.kernels) > 1:
                parts.append(f"The next kernel ends at {step.result}.")
            parts.append(kernel.reason())
            if len(plan.kernels) == 1 and not kernel.layout.loop and not _is_product(step):
                parts.append("One fused launch reads it once.")
            parts.append(f"Use {f'blocks of {block} and ' if block else ''}num_warps={warps}.")
        return " ".join(parts)

    def answer(self, schedule: Schedule) -> str:
        plan, made = self._plans[schedule.split], self._constructor
        names = ["kernel", *(f"kernel{number}" for number in range(2, len(plan.kernels) + 1))]
        launches = map(KernelText.launch, plan.kernels, names, schedule.launches)
        forward = [line for part in plan.forward for line in ([part] if isinstance(part, str) else next(launches))]
        inputs = ["x", *list(self._graph.inputs)[1:]]
        if made.inputs > len(inputs):
            inputs.append("*args")
        module = (
            f"class ModelNew(nn.Module):\n    def __init__({made.parameters}):\n"
            f"{indented(['super().__init__()', *made.body], 2)}\n"
            f"    def forward(self, {', '.join(inputs)}):\n{indented(forward, 2)}"
        )
        helpers = dict.fromkeys(kernel.layout.helper for kernel in plan.kernels if kernel.layout.helper)
        kernels = map(KernelText.definition, plan.kernels, names)
        return "\n".join([IMPORTS, *(f"{text}\n" for text in made.definitions), *helpers, *kernels, module])


class Forward:
    """`forward`, with kernels in the place of their launches.

    The tensor in hand is always `x`, so that most lines are the same in every answer. Any other goes by its name in
    the trace.
    """

    def __init__(self, graph: LoweredGraph, simple: bool, split: bool) -> None:
        self._graph, self._simple = graph, simple
        self.steps = fuse(graph, split)
        self.forward: list[str | KernelText] = []
        self._in_hand, self._named = "x0", set(graph.inputs) - {"x0"}
        self._dense = {name for name, spec in graph.weights.items() if spec.is_contiguous}
        for index, step in enumerate(self.steps):
            later = [name for each in self.steps[index + 1 :] for name in each.reads]
            if isinstance(step, Group):
                self._launch(step, later)
            else:
                self._call(step, later)
        self.kernels = [part for part in self.forward if isinstance(part, KernelText)]

    def _call(self, step: Operation, later: list[str]) -> None:
        value = step.code.format(**{key: self._held(step.tensor(key)) for key in step.args})
        if step.op == "linear":
            self._dense.add(step.result)
        if step.result == self._graph.output:
            self.forward.append(f"return {value}")
        elif later[:1] == [step.result]:
            self._take(step.result, value, later)
        else:
            self._named.add(step.result)
            self.forward.append(f"{step.result} = {value}")

    def _launch(self, step: Group, later: list[str]) -> None:
        strided, value = step.nodes[0].work == "matmul", self._held(step.source)
        if not _is_product(step) and self._graph.shapes[step.source] != step.shape:
            value += f".expand({list(step.shape)}).contiguous()"
        elif not strided and step.source not in self._dense:
            value += ".contiguous()"
        if strided or ".expand(" in value:  # After this, `x` no longer has the source's shape.
            self._save([*later, *step.reads[1:]])
        self._take(step.source, value, [*later, *step.reads[1:]])
        operands = {name: self._held(name) + ("" if name in self._dense else ".contiguous()") for name in step.reads}
        if strided:
            operands["factor"] = self._held(step.nodes[0].tensor("weight"))
        self.forward.append(KernelText(self._graph, step, self._simple, operands))
        self._dense.add(step.result)
        if step.result == self._graph.output:
            self.forward.append("return y")
        else:
            self._take(step.result, "y", later)

    def _take(self, name: str, value: str, later: list[str]) -> None:
        if name != self._in_hand:
            self._save(later)
        if value != "x":
            self.forward.append(f"x = {value}")
        self._in_hand = name

    def _save(self, later: list[str]) -> None:
        if self._in_hand in later and self._in_hand not in self._named | set(self._graph.weights):
            self.forward.append(f"{self._in_hand} = x")
            self._named.add(self._in_hand)

    def _held(self, name: str) -> str:
        if name in self._graph.weights:
            return "self." + re.sub(r"\.(\d+)", r"[\1]", weight_path(name))
        return "x" if name == self._in_hand else name


def _upgraded(trace: Trace) -> Graph:
    from kernelloop.graph.upgrade import graph_from_trace  # It imports torch.

    try:
        return graph_from_trace(trace)
    except UserError as error:
        raise NoRule(str(error)) from None


def _is_product(group: Group) -> bool:
    return group.nodes[0].work in PRODUCTS
