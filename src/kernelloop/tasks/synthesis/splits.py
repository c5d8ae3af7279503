"""Drawing the tasks of each split. The same config always gives the same tasks."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from kernelloop.core.errors import UserError
from kernelloop.tasks import Task
from kernelloop.tasks.synthesis import decoding
from kernelloop.tasks.synthesis.config import SynthesisConfig
from kernelloop.tasks.synthesis.program import draw, pairs, reserved
from kernelloop.tasks.synthesis.render import render
from kernelloop.tasks.synthesis.screen import sound
from kernelloop.tasks.synthesis.types import Program

Split = Literal["train", "rl", "test"]

HELD_OUT_SHARE = 0.125
NEW_PAIR = "new_pair"
ATTEMPTS = 2000
# Short programs are few, and would crowd out the rest: a split repeats one more often only if no other turns up.
REPEATS: dict[Split, int] = {"test": 1, "rl": 2, "train": 6}
# A varied program has many shapes and spellings to learn, so a large set may repeat it this share of its tasks.
VARIED_REPEATS = 0.004
PATIENCE = 100


class Drawn(NamedTuple):
    """A task's text, with its family and its program: the operators and constants."""

    family: str
    program: str
    operators: int
    source: str


def draw_tasks(config: SynthesisConfig) -> Iterator[tuple[Split, Task, Drawn]]:
    """Test tasks, then tasks for RL, then training tasks. No two have the same text."""
    counts: dict[Split, int] = {"test": config.test_tasks, "rl": config.rl_tasks or 0, "train": config.tasks}
    sources: set[str] = set()
    tiny = config.model_copy(update={"size": "tiny"})
    for split, count in counts.items():
        uses: Counter[str] = Counter()
        for index in range(count):
            rng = random.Random(f"{config.seed} {split} {index}")
            new_pair = bool(config.held_out_pairs) and split == "test" and index % 2 == 1
            small = split == "train" and _chosen(config, f"tiny {index}", config.tiny_share)
            candidates = _candidates(rng, tiny if small else config, split, uses, new_pair)
            if (drawn := next((each for each in candidates if each.source not in sources), None)) is None:
                keys = "ops, length, held_out_pairs" if new_pair else "ops, length"
                raise UserError(
                    f"these settings give only {index} of the {count} {split} tasks: "
                    f"ask for fewer, or widen {keys} or constants"
                )
            sources.add(drawn.source)
            uses[drawn.program] += 1
            task = Task(f"{split}_{index:05d}_{drawn.family}", drawn.source, NEW_PAIR if new_pair else drawn.family)
            yield split, task, drawn


def _candidates(
    rng: random.Random, config: SynthesisConfig, split: Split, uses: Counter[str], new_pair: bool
) -> Iterator[Drawn]:
    # The decoder has a suite of its own, and every kind of its tasks is trained on.
    families = [family for family in config.families if family != "decoder" or split != "test"] or ["decoder"]
    repeats = REPEATS[split]
    if split == "train" and config.surface == "varied":
        repeats = max(repeats, int(VARIED_REPEATS * config.tasks))
    first = rng.choice(families)
    for attempt in range(ATTEMPTS):
        # Keeping to the first family keeps families even, however many of their draws are degenerate.
        patient = attempt < PATIENCE
        family = first if patient else rng.choice(families)
        if family == "decoder":
            spec = decoding.draw(rng, config.size)
            yield Drawn(family, decoding.PREFIX + spec.kind, 1 if spec.rung == "operator" else 8, spec.task.source)
        elif (program := draw(rng, config, family)) and _belongs(program, config, split, new_pair):
            worn = patient and uses[program.key] >= repeats
            if not worn and not reserved(program) and sound(program):
                yield Drawn(family, program.key, len(program.steps), render(program, rng, config.surface))


def _belongs(program: Program, config: SynthesisConfig, split: Split, new_pair: bool) -> bool:
    """A program's side of the split depends on nothing else, so asking for more tasks cannot leak a test."""
    if config.held_out_pairs and any(
        _chosen(config, f"pair {a} {b}", config.held_out_pairs) for a, b in pairs(program)
    ):
        return new_pair
    # An operator that only ever stood in tests would never be learned alone.
    alone = config.surface == "varied" and len(program.steps) == 1 and program.key == program.steps[0].op
    return not new_pair and (not alone and _chosen(config, program.key, HELD_OUT_SHARE)) == (split == "test")


def _chosen(config: SynthesisConfig, key: str, share: float) -> bool:
    return hashlib.sha256(f"{config.seed} {key}".encode()).digest()[0] < 256 * share
