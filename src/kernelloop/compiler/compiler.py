"""The writer: from a task's graph to answers, one for each schedule."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from kernelloop.compiler.emit.answer import input_names, write_answer
from kernelloop.compiler.emit.model_class import model_class
from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.access import is_library
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.lower import lower
from kernelloop.compiler.plan.fusion import FusedKernel
from kernelloop.compiler.plan.steps import AnswerPlan
from kernelloop.compiler.reasoning import explain
from kernelloop.compiler.rewrite import simplify
from kernelloop.compiler.schedule import Schedule, Unit
from kernelloop.graph import Graph
from kernelloop.graph.types import weight_path

KEPT_PLANS = 8


class Compiler:
    """Answers one task, or raises `NoRule` with the reason.

    `source` is the task's text, from which the constructor is taken. It is never run. `policy` is the judge's, and
    decides which products may stay library calls. A schedule of None is the first choice.
    """

    def __init__(self, graph: Graph, source: str, *, policy: Literal["library", "strict", "mixed"] = "library") -> None:
        budgets: dict[str, Mapping[Any, float]]
        budgets = {"library": graph.library, "strict": {}, "mixed": {"matmul": math.inf, "convolution": math.inf}}
        if policy not in budgets:
            raise ValueError(f"the policy must be one of {', '.join(budgets)}, and not {policy!r}")
        self._graph, self._budget = graph, budgets[policy]
        program = lower(graph)
        sources = [tensor for tensor in program.tensors() if isinstance(tensor.op, ops.Source)]
        self._model = model_class(source, map(weight_path, graph.weights))
        names = input_names(graph, self._model)
        for tensor in sources:
            tensor.label = names.get(getattr(tensor.op, "name", ""), "")
        simplified = simplify(program)
        self._program, self._notes = simplified.program, simplified.notes
        self.rewrites: tuple[str, ...] = tuple(simplified.notes)
        """The names of the identities that were used."""
        self.collapsed: bool = simplified.collapsed
        """Whether they removed most of the products' arithmetic."""
        specs = graph.specs()
        self._outputs = [specs[getattr(output, "name", "")] for output in graph.outputs]
        self._plans: dict[frozenset[object], AnswerPlan] = {}
        self._plan(None)

    def first(self) -> Schedule:
        """The choice that the writer's rules make."""
        return self.complete({})

    def complete(self, schedule: Schedule) -> Schedule:
        """With an entry for each unit that exists under it, and no others. Equal completions give equal answers."""
        return {unit.name: unit.choice for unit in self.units(schedule)}

    def units(self, schedule: Schedule | None = None) -> list[Unit]:
        """The decisions, in the order of launch. Another method for one may change which others there are."""
        return list(self._plan(schedule).units)

    def answer(self, schedule: Schedule | None = None) -> str:
        return write_answer(self._graph, self._model, self._plan(schedule))

    def reasoning(self, schedule: Schedule | None = None) -> str:
        return explain(self._plan(schedule), list(self._notes.values()))

    def _plan(self, schedule: Schedule | None) -> AnswerPlan:
        schedule = schedule or {}
        key: frozenset[object] = frozenset(schedule.items())
        if key not in self._plans:
            steps = AnswerPlan(self._program, self._outputs, self._budget, schedule)
            if _leaves_all_to_library(steps):
                steps = AnswerPlan(self._program, self._outputs, {}, schedule)
            if len(self._plans) >= KEPT_PLANS:
                self._plans.clear()
            self._plans[key] = self._plans[frozenset((unit.name, unit.choice) for unit in steps.units)] = steps
        return self._plans[key]


def _leaves_all_to_library(steps: AnswerPlan) -> bool:
    """The judge refuses an answer whose kernels only move what PyTorch computes."""
    inside = (tensor for step in steps.steps if isinstance(step, FusedKernel) for tensor in step.inside)
    computes = steps.recurrences or any(tensor.reads_memory and not _only_moves(tensor) for tensor in inside)
    return not computes and any(not isinstance(step, FusedKernel) and is_library(step) for step in steps.steps)


def _only_moves(tensor: Tensor) -> bool:
    if tensor.function == "where":
        return not tensor.args[0].reads_memory
    return tensor.function in ("convert", "round") or isinstance(tensor.op, ops.Copy | ops.Reindex)
