"""The writer's answers to a task, as rows for curation."""

import random

from kernelloop.data.records import Sample, TaskRow
from kernelloop.data.synthesis.config import SynthesisConfig
from kernelloop.data.synthesis.lowering import NoRule
from kernelloop.data.synthesis.writer import Writer


def write_samples(config: SynthesisConfig, task: TaskRow) -> list[Sample]:
    """One sample for each schedule drawn; the same every time. Raises `NoRule` if the writer cannot answer."""
    if task.trace is None:
        raise NoRule("it could not be traced")
    writer, rng = Writer(task.trace), random.Random(f"{config.seed} {task.name}")
    return [
        Sample(
            task_id=task.name,
            sample=number,
            reasoning=writer.reasoning(schedule),
            answer=writer.answer(schedule),
            origin="rule-generated",
            schedule=str(schedule),
        )
        for number, schedule in enumerate(writer.draw(rng, rng.randint(*config.schedules), config.split_share))
    ]
