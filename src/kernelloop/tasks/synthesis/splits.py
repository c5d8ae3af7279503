"""Drawing the tasks of each split. The same config always gives the same tasks."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, NamedTuple, cast

from kernelloop.core.errors import UserError
from kernelloop.tasks import Task
from kernelloop.tasks.synthesis import blocks, decoding
from kernelloop.tasks.synthesis.config import SynthesisConfig
from kernelloop.tasks.synthesis.op import Kind
from kernelloop.tasks.synthesis.program import allows, draw, pairs, reserved
from kernelloop.tasks.synthesis.render import render
from kernelloop.tasks.synthesis.screen import sound
from kernelloop.tasks.synthesis.types import Program, Size, TaskForm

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
    backward: bool = False


def draw_tasks(config: SynthesisConfig) -> Iterator[tuple[Split, Task, Drawn]]:
    """Test tasks, then tasks for RL, then training tasks. No two have the same text."""
    counts: dict[Split, int] = {"test": config.test_tasks, "rl": config.rl_tasks or 0, "train": config.tasks}
    sources: set[str] = set()
    for split, count in counts.items():
        uses: Counter[str] = Counter()
        for index in range(count):
            new_pair = bool(config.held_out_pairs) and split == "test" and index % 2 == 1
            candidates = _candidates(config, f"{split} {index}", split, _size(config, split, index), uses, new_pair)
            if (drawn := next((each for each in candidates if each.source not in sources), None)) is None:
                keys = "ops, length, held_out_pairs" if new_pair else "ops, length"
                raise UserError(
                    f"these settings give only {index} of the {count} {split} tasks: "
                    f"ask for fewer, or widen {keys} or constants"
                )
            sources.add(drawn.source)
            uses[drawn.program] += 1
            yield split, _task(f"{split}_{index:05d}", drawn, new_pair), drawn


def draw_fresh(config: SynthesisConfig, index: int) -> tuple[Task, Drawn]:
    """One of an endless supply of training tasks. Each is drawn by itself, so a few may be equal."""
    candidates = _candidates(config, f"fresh {index}", "train", _size(config, "train", index), Counter(), False)
    if (drawn := next(candidates, None)) is None:
        raise UserError("these settings give no training task: widen ops, length or constants")
    return _task(f"fresh_{index}", drawn, False), drawn


def _task(stem: str, drawn: Drawn, new_pair: bool) -> Task:
    return Task(f"{stem}_{drawn.family}", drawn.source, NEW_PAIR if new_pair else drawn.family)


def _size(config: SynthesisConfig, split: Split, index: int) -> Size:
    if split != "train":
        return config.size
    if _chosen(config, f"tiny {index}", config.tiny_share):
        return "tiny"
    shares = sorted(config.size_shares.items())
    ends = zip(shares, accumulate(share for _, share in shares), strict=True)
    return next((size for (size, _), end in ends if _chosen(config, f"size {index}", end)), config.size)


def _form(config: SynthesisConfig, place: str) -> TaskForm:
    """From a generator of its own, so that the tasks that stay as they are do not depend on the shares."""
    rng = random.Random(f"{config.seed} form {place}")
    backward, half = rng.random() < config.backward_share, rng.random() < config.half_share
    return TaskForm(("bfloat16" if rng.random() < 0.65 else "float16") if half else "float32", backward)


def _candidates(
    config: SynthesisConfig, place: str, split: Split, size: Size, uses: Counter[str], new_pair: bool
) -> Iterator[Drawn]:
    rng, form = random.Random(f"{config.seed} {place}"), _form(config, place)
    config = config.model_copy(update={"size": size})
    # The decoder has a suite of its own, and every kind of its tasks is trained on.
    families = [family for family in config.families if family != "decoder" or split != "test"] or ["decoder"]
    if split == "rl" and config.rl_families:
        families = list(config.rl_families)
    repeats = REPEATS[split]
    if split == "train" and config.surface == "varied":
        repeats = max(repeats, int(VARIED_REPEATS * config.tasks))
    first = rng.choice(families)
    for attempt in range(ATTEMPTS):
        # Keeping to the first family keeps families even, however many of their draws are degenerate.
        patient = attempt < PATIENCE
        family = first if patient else rng.choice(families)
        if family == "decoder":
            spec = decoding.draw(rng, config)
            yield Drawn(family, decoding.program_of(spec), 1 if spec.rung == "operator" else 8, spec.task.source)
            continue
        name = f"{family}_backward" if form.backward else family
        if family in blocks.BUILDERS:
            block = None if new_pair else blocks.draw(rng, family, config.size, config.ops, form)
            if block and _chosen(config, key := f"{family} {block.key}", HELD_OUT_SHARE) == (split == "test"):
                worn = patient and uses[key + form.suffix] >= repeats
                if not worn:
                    yield Drawn(name, key + form.suffix, block.operators, block.text(config.surface), form.backward)
        elif (program := draw(rng, config, cast(Kind, family))) and _belongs(program, config, split, new_pair):
            worn = patient and uses[program.key + form.suffix] >= repeats
            if not worn and not reserved(program) and allows(program, form) and sound(program):
                source = render(program, rng, config.surface, form)
                yield Drawn(name, program.key + form.suffix, len(program.steps), source, form.backward)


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
