"""What a synthesised task computes, drawn at random."""

import math
import random
import re
from itertools import pairwise

from kernelloop.graph.ops import without_rank
from kernelloop.tasks.synthesis import shapes
from kernelloop.tasks.synthesis.config import SynthesisConfig
from kernelloop.tasks.synthesis.op import Kind
from kernelloop.tasks.synthesis.ops import OPS
from kernelloop.tasks.synthesis.shape_rules import Draft, Misfit, need, trailing
from kernelloop.tasks.synthesis.types import Program, ProgramStep, TaskForm

LAYERS = ("linear", "matmul", "conv")
# A varied task's further stages, and how often each takes the place of a pointwise step.
STAGES: dict[Kind, int] = {"reduction": 10, "norm": 10, "pool": 8, "softmax": 4, "scan": 1, "linear": 1, "conv": 1}
STAGE_SHARE = {"linear": 0.3, "conv": 0.35, "matmul": 0.2, "pointwise": 0.0}
ALONE_SHARE = {"matmul": 0.55, "conv": 0.25, "pool": 0.3, "loss": 0.3, "scan": 0.2}
MAX_STAGES = 3
POOLED_SHARE = 0.3
AVERAGES = re.compile(r"(total_)?(sum|mean)|global_avg_pool|var|std|length")

# The tails of KernelBench's level 2 that the first operators can spell. With any constants they would spoil a score.
RESERVED_TAILS = {
    "add relu",
    "add swish tanh gelu clamp",
    "divide gelu",
    "divide sum multiply",
    "gelu softmax",
    "logsumexp leaky_relu leaky_relu gelu gelu",
    "mish mish",
    "multiply clamp gelu",
    "multiply leaky_relu",
    "relu divide",
    "sigmoid sum",
    "softmax",
    "subtract multiply relu",
    "swish divide clamp tanh clamp",
    "swish multiply",
}


def reserved(program: Program) -> bool:
    tail = " ".join(step.op for step in program.steps[1:]).replace("hardtanh", "clamp")
    return program.family == "linear" and tail in RESERVED_TAILS


def allows(program: Program, form: TaskForm) -> bool:
    """Whether PyTorch can run it that way on any device, in a graph that holds for all values."""
    names = {step.op for step in program.steps}
    if form.dtype != "float32" and "avg_pool3d" in names:
        return False
    unreduced = program.steps[-1].slots.get("args") == "reduction='none'"
    return not form.backward or not (unreduced or names & {"argmax", "argmin", "cumprod"})


def pairs(program: Program) -> set[tuple[str, str]]:
    """Operators that follow each other. Those that differ only in rank, or are one function, count as one."""
    names = (without_rank(step.op) for step in program.steps if not OPS[step.op].idle)
    return set(pairwise(re.sub(r"(unit_)?hardtanh", "clamp", name) for name in names))


def draw(rng: random.Random, config: SynthesisConfig, family: Kind) -> Program | None:
    """None if the operators that were drawn do not fit together."""
    try:
        return _draw(rng, config, family)
    except Misfit:
        return None


def _draw(rng: random.Random, config: SynthesisConfig, family: Kind) -> Program:
    varied, tidy = config.surface == "varied", config.surface == "tidy"
    least, most = config.length
    length = rng.randint(least if varied or family != "linear" else max(least, 2), most)
    length = least if varied and rng.random() < ALONE_SHARE.get(family, 0.05) else length
    core = rng.choice(config.of_kind(family))
    ranks = [rank for rank in OPS[core].ranks if rank]
    if varied:
        rank = rng.choice([*ranks, *(rank for rank in (2, 2, 2, 3, 4, 4) if rank in ranks)])
    elif tidy and family != "linear":
        rank = rng.choice([rank for rank in (2, 2, 3, 4) if rank in ranks] or ranks)
    else:
        rank = 2 if 2 in ranks else ranks[0]
    names = _names(rng, config, family, core, length, rank)
    constants = [_constants(rng, config, name) for name in names]
    last = not tidy or rank == 1 or (rank > 2 and any(OPS[name].place is trailing for name in names))
    dim = -1 if last else rng.choice((-1, -1, 1, rank - 1))
    if varied or family in ("conv", "pool"):
        image = family in ("conv", "pool") or rank > 3 or rng.random() < 0.3
        shape = shapes.any_shape(rng, config.size, rank, image)
    else:
        shape = shapes.round_shape(rng, config.size, rank, dim)
    keepdim = tidy and rng.random() < 0.5
    draft = Draft(rng, config.size, varied, [shape], dim, keepdim, rng.choice(shapes.IN_FEATURES[config.size]))
    steps: list[ProgramStep] = []
    for name, given in zip(names, constants, strict=True):
        need(len(draft.shape) in OPS[name].ranks and not (steps and OPS[steps[-1].op].last))
        placed = OPS[name].place(draft)
        # A norm has fixed the average of its rows already.
        normalised = (step.axes for step in steps if step.axes and OPS[step.op].kind in ("norm", "softmax"))
        need(not AVERAGES.fullmatch(name) or not any(set(axes) <= set(placed.axes) for axes in normalised))
        draft.shapes.append(placed.shape)
        steps.append(ProgramStep(name, given, placed.slots, placed.axes, placed.width, placed.geometry))
    fewest, limit = shapes.ELEMENTS[config.size]
    need(fewest <= max(map(math.prod, draft.shapes)) <= limit and draft.largest_weight <= 2 * limit)
    signed = not (varied or tidy) or rng.random() < 0.5
    return Program(family, tuple(steps), draft.shapes[0], signed, draft.shape)


def _names(rng: random.Random, config: SynthesisConfig, family: Kind, core: str, length: int, rank: int) -> list[str]:
    names = [rng.choice(config.of_kind("pointwise")) for _ in range(length - 1)]
    if config.surface == "varied":
        share = STAGE_SHARE.get(family, 0.12) if config.stage_share is None else config.stage_share
        for index in [index for index in range(len(names)) if rng.random() < share][:MAX_STAGES]:
            (kind,) = rng.choices(list(STAGES), list(STAGES.values()))
            allowed = kind not in LAYERS or kind == family
            fitting = [name for name in config.of_kind(kind) if allowed and rank in OPS[name].ranks]
            names[index] = rng.choice(fitting or [names[index]])
        if family == "conv" and config.size in shapes.REAL_SIZES and names and rng.random() < POOLED_SHARE:
            pools = [name for name in config.of_kind("pool") if rank in OPS[name].ranks]
            index = rng.randrange(len(names))
            names[index] = rng.choice(pools or [names[index]])
    elif family == "linear" and (along := config.of_kind("reduction") + config.of_kind("softmax")):
        place = rng.randrange(len(names))
        names[place] = rng.choice(along) if rng.random() < 0.25 else names[place]
    if family in LAYERS:
        # Now and then a layer is not the first step.
        early = config.surface == "varied" and family != "matmul" and length > 2 and rng.random() < 0.05
        names.insert(1 if early else 0, core)
    else:
        names.insert(length - 1 if OPS[core].last else rng.randrange(length), core)
    return names


def _constants(rng: random.Random, config: SynthesisConfig, name: str) -> tuple[float, ...]:
    """A varied task also has whole numbers, and numbers that no pool holds, so that a model learns to copy them."""
    values = rng.choice(OPS[name].constants[: config.constants])
    if config.surface != "varied" or config.constants or OPS[name].idle or "eps" in OPS[name].parameters:
        return values
    if rng.random() < 0.25:
        factor, digits = rng.uniform(0.6, 1.6), rng.choice((1, 2, 2, 3, 4, 7))
        return tuple(round(value * factor, digits) or value for value in values)
    return tuple(int(value) if value == int(value) else value for value in values) if rng.random() < 0.15 else values
