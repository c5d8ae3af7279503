"""Synthesised tasks and the writer's answers, as rows for curation."""

import contextlib
import random
from collections.abc import Iterator

from kernelloop.compiler.chains.writer import Writer
from kernelloop.compiler.errors import NoRule
from kernelloop.data.records import SampleRow, TaskRow
from kernelloop.graph import Graph
from kernelloop.graph.canonical import as_shown
from kernelloop.tasks.synthesis import decoding
from kernelloop.tasks.synthesis.config import SynthesisConfig
from kernelloop.tasks.synthesis.splits import draw_tasks


def synthesise(config: SynthesisConfig) -> Iterator[TaskRow]:
    """Test tasks, then tasks for RL, then training tasks; the same every time. No two have the same text."""
    for split, task, drawn in draw_tasks(config):
        yield TaskRow(
            name=task.name,
            source=task.source,
            group=task.group,
            split=split,
            program=drawn.program,
            operators=drawn.operators,
        )


def write_samples(config: SynthesisConfig, task: TaskRow) -> list[SampleRow]:
    """One sample for each schedule drawn; the same every time. Raises `NoRule` if the writer cannot answer."""
    if reply := decoding.reply(task.program):
        reasoning, answer = reply
        author = "the decoder's reference answers"
        return [
            SampleRow(
                task_id=task.name, sample=0, reasoning=reasoning, answer=answer, origin="rule-generated", author=author
            )
        ]
    if (graph := task.stored_graph() or task.trace) is None:
        raise NoRule("it could not be traced")
    simple, rng = config.surface != "varied", random.Random(f"{config.seed} {task.name}")
    source = task.source
    if isinstance(graph, Graph):
        graph, source = as_shown(config.prompt_style, graph, source)
    writer = Writer(graph, source, simple=simple)
    if config.library_share < 1 and rng.random() >= config.library_share:
        with contextlib.suppress(NoRule):
            writer = Writer(graph, source, simple=simple, library=False)
    return [
        SampleRow(
            task_id=task.name,
            sample=number,
            reasoning=writer.reasoning(schedule),
            answer=writer.answer(schedule),
            origin="rule-generated",
            schedule=str(schedule),
        )
        for number, schedule in enumerate(writer.draw(rng, rng.randint(*config.schedules), config.split_share))
    ]
