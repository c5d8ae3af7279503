"""An endless supply of tasks with answers, for pre-training. No judge sees them."""

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelloop.compiler import NoRule
from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.data.synthesis.samples import write
from kernelloop.graph import Graph
from kernelloop.graph.fragments import OPERATORS_FOR_A_MODEL, cut
from kernelloop.graph.packing import unpack
from kernelloop.search.writer import declining
from kernelloop.tasks import Task
from kernelloop.tasks.synthesis import decoding
from kernelloop.tasks.synthesis.config import SynthesisConfig
from kernelloop.tasks.synthesis.splits import Drawn, draw_fresh

MAX_DECLINED = 1000
"""In a row."""
MAX_FRAGMENTS = 4
"""Of one task."""


class Pair(NamedTuple):
    """A training task and the writer's answer."""

    index: int  # type: ignore[assignment]
    task: Task
    graph: Graph
    reasoning: str
    answer: str


def fresh_pairs(config: SynthesisConfig, start: int = 0, step: int = 1, stop: int | None = None) -> Iterator[Pair]:
    """The pairs at these indices, but for tasks that cannot be traced or answered. Each follows from its index.

    None has a test task's program. Nothing is timed, so `writer: search` gives the compiler's first choice. An index
    whose task is cut into fragments has several pairs.
    """
    declined = 0
    for index in itertools.count(start, step) if stop is None else range(start, stop, step):
        task, drawn = draw_fresh(config, index)
        try:
            with declining():  # A stream meets every rare fault, and would meet it again each time it continues.
                pairs = _pairs(config, index, task, drawn)
        except NoRule as error:
            if (declined := declined + 1) == MAX_DECLINED:
                raise UserError(f"the writer declined {declined:,} tasks in a row, the last because: {error}") from None
            if error.__cause__:
                say(f"warning: passing over {task.name}: {error}")
            continue
        declined = 0
        yield from pairs


def _pairs(config: SynthesisConfig, index: int, task: Task, drawn: Drawn) -> list[Pair]:
    graph = _traced(task, differentiates=drawn.backward)
    if reply := decoding.reply(drawn.program):
        return [Pair(index, task, graph, *reply)]
    rng = random.Random(f"{config.seed} fragments {index}")
    share = next((share for family, share in config.fragment_shares.items() if family == drawn.family), 0.0)
    parts = _fragments(task, graph, rng) if rng.random() < share else []
    pairs = []
    for part, its_graph in [(part, _traced(part, False)) for part in parts] or [(task, graph)]:
        written = next(write(config, part, its_graph))
        pairs.append(Pair(index, part, its_graph, written.reasoning, written.answer))
    return pairs


def _fragments(task: Task, graph: Graph, rng: random.Random) -> list[Task]:
    """Some of the tasks that `write` would ask a model about, once that has failed on the whole."""
    from kernelloop.tasks.printing import print_task

    distinct = [*{fragment.digest: fragment for fragment in cut(graph, OPERATORS_FOR_A_MODEL)}.values()]
    chosen = rng.sample(distinct, min(len(distinct), MAX_FRAGMENTS)) if len(distinct) > 1 else []
    return [Task(f"{task.name}_{each.name}", print_task(each.graph, {}).source, task.group) for each in chosen]


def _traced(task: Task, differentiates: bool) -> Graph:
    """As the judge traces it, but in this process, since the text is our own. The caller's random state is kept."""
    import torch

    from kernelloop.sandbox.record.building import build, on_tape
    from kernelloop.sandbox.record.tape import META, Tape
    from kernelloop.sandbox.record.tensors import map_tensors
    from kernelloop.sandbox.record.trace import trace_call

    names: dict[str, Any] = {"__name__": __name__}
    with torch.random.fork_rng(devices=[]), on_tape(Tape()):
        exec(task.source, names)
        model, weights = build(names["Model"], names["get_init_inputs"](), False, META)
        inputs = map_tensors(lambda tensor: tensor.to(META), names["get_inputs"]())
        graph = unpack(trace_call(model, weights, inputs, differentiates).packed_graph)
    if isinstance(graph, str):
        raise NoRule(graph)
    return graph
