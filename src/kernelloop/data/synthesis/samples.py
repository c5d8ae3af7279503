"""Synthesised tasks and the writer's answers, as rows for curation."""

import contextlib
import random
from collections.abc import Iterator
from typing import NamedTuple

from kernelloop.compiler import Compiler, Schedule
from kernelloop.compiler.chains.writer import Writer
from kernelloop.compiler.errors import NoRule
from kernelloop.data.records import SampleRow, TaskRow
from kernelloop.graph import Graph, Trace
from kernelloop.graph.canonical import as_shown
from kernelloop.search.writer import compiler_for, declining
from kernelloop.tasks import Task
from kernelloop.tasks.synthesis import decoding
from kernelloop.tasks.synthesis.config import SynthesisConfig
from kernelloop.tasks.synthesis.splits import draw_tasks


class WrittenSample(NamedTuple):
    """One answer of a writer's."""

    reasoning: str
    answer: str
    schedule: str = ""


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
    qk_norm = task.trace is not None and any("qk_gains" in name for name in task.trace.weights)
    if reply := decoding.reply(task.program, qk_norm):
        reasoning, answer = reply
        author = "the decoder's reference answers"
        return [
            SampleRow(
                task_id=task.name, sample=0, reasoning=reasoning, answer=answer, origin="rule-generated", author=author
            )
        ]
    if (graph := task.stored_graph() or task.trace) is None:
        raise NoRule("it could not be traced")
    return [
        SampleRow(
            task_id=task.name,
            sample=number,
            reasoning=written.reasoning,
            answer=written.answer,
            origin="rule-generated",
            schedule=written.schedule,
        )
        for number, written in enumerate(write(config, task.task, graph, imported=not task.program))
    ]


def write(config: SynthesisConfig, task: Task, graph: Graph | Trace, imported: bool = False) -> Iterator[WrittenSample]:
    """The task's answers, by the writer that `config` names. Left unset, an import that is no chain is compiled."""
    rng = random.Random(f"{config.seed} {task.name}")
    library = config.library_share == 1 or rng.random() < config.library_share
    if config.writes_chains:
        try:
            return _by_chains(config, task, graph, library, rng)
        except NoRule:
            if config.writer or not imported or isinstance(graph, Trace):
                raise
    if isinstance(graph, Trace):
        raise NoRule("it has no graph")
    if isinstance(compiler := compiler_for(task, graph, "library" if library else "strict", config.prompt_style), str):
        raise NoRule(compiler)
    return _by_compiler(compiler, rng.randint(*config.schedules), rng)


def described(schedule: Schedule) -> str:
    return "; ".join(f"{unit}: {choice}" for unit, choice in schedule.items())


def _by_chains(
    config: SynthesisConfig, task: Task, graph: Graph | Trace, library: bool, rng: random.Random
) -> Iterator[WrittenSample]:
    simple, source = config.surface != "varied", task.source
    if isinstance(graph, Graph):
        graph, source = as_shown(config.prompt_style, graph, source)
    writer = Writer(graph, source, simple=simple)
    if not library:
        with contextlib.suppress(NoRule):
            writer = Writer(graph, source, simple=simple, library=False)
    schedules = writer.draw(rng, rng.randint(*config.schedules), config.split_share)
    return (WrittenSample(writer.reasoning(schedule), writer.answer(schedule), str(schedule)) for schedule in schedules)


def _by_compiler(compiler: Compiler, count: int, rng: random.Random) -> Iterator[WrittenSample]:
    """The first choice, and then others that each differ from it in one unit."""
    first = compiler.first()
    changes = [{unit.name: choice} for unit in compiler.units(first) for choice in unit.alternatives[1:]]
    for change in [{}, *rng.sample(changes, min(count - 1, len(changes)))]:
        with declining():
            schedule = compiler.complete(first | change)
            written = WrittenSample(compiler.reasoning(schedule), compiler.answer(schedule), described(schedule))
        yield written
