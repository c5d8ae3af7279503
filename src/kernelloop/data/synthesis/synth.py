"""The task synthesiser: the same config always gives the same tasks."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator

from kernelloop.data.records import Split, TaskRow
from kernelloop.data.synthesis.config import SynthesisConfig
from kernelloop.data.synthesis.program import Program, draw, sound
from kernelloop.data.synthesis.render import render
from kernelloop.errors import UserError

HELD_OUT_SHARE = 0.125
ATTEMPTS = 2000
# Short programs are few, and would crowd out the rest: a split repeats one more often only if no other turns up.
REPEATS: dict[Split, int] = {"test": 1, "rl": 2, "train": 6}
PATIENCE = 100


def synthesise(config: SynthesisConfig) -> Iterator[TaskRow]:
    """Test tasks, then tasks for RL, then training tasks. No two have the same text."""
    counts: dict[Split, int] = {"test": config.test_tasks, "rl": config.rl_tasks or 0, "train": config.tasks}
    sources: set[str] = set()
    for split, count in counts.items():
        uses: Counter[str] = Counter()
        for index in range(count):
            rng = random.Random(f"{config.seed} {split} {index}")
            for program in _candidates(rng, config, split, uses):
                if (source := render(program, rng, varied=config.surface == "varied")) not in sources:
                    break
            else:
                raise UserError(
                    f"these settings give only {index} of the {count} {split} tasks: "
                    "ask for fewer, or widen ops, length or constants"
                )
            sources.add(source)
            uses[program.key] += 1
            yield TaskRow(
                name=f"{split}_{index:05d}_{program.family}",
                source=source,
                group=program.family,
                split=split,
                program=program.key,
                operators=len(program.steps),
            )


def _candidates(rng: random.Random, config: SynthesisConfig, split: Split, uses: Counter[str]) -> Iterator[Program]:
    family = rng.choice(config.families)
    for attempt in range(ATTEMPTS):
        # Keeping to the first family keeps families even, however many of their draws are degenerate.
        patient = attempt < PATIENCE
        program = draw(rng, config, family if patient else rng.choice(config.families))
        if _held_out(program, config.seed) != (split == "test") or (patient and uses[program.key] >= REPEATS[split]):
            continue
        if not program.reserved and sound(program):
            yield program


def _held_out(program: Program, seed: int) -> bool:
    """A program's side of the split depends on nothing else, so asking for more tasks cannot leak a test."""
    return hashlib.sha256(f"{seed} {program.key}".encode()).digest()[0] < 256 * HELD_OUT_SHARE
