"""The `decoder` family: the decoder's training tasks, which come with reference answers."""

import functools
import random

from kernelloop.tasks import decoder
from kernelloop.tasks.decoder.spec import KINDS
from kernelloop.tasks.synthesis.types import Size

PREFIX = "decoder:"
PLANS = {
    "operator": "It is one operator of a decode step, and memory bounds it: read each tensor once.",
    "block": "It is one block of a decode step: read each weight once, and fuse the small ops into the products.",
    "layer": "It is a decoder layer: read each weight and the cache once, and fuse the small ops into the products.",
    "looped": "It is a stack of layers with stacked weights: loop over the layers, and read each weight once.",
}


def draw(rng: random.Random, size: Size) -> decoder.Spec:
    return rng.choice(decoder.training(len(KINDS), "tiny" if size == "tiny" else "full", rng.getrandbits(32)))


@functools.cache
def reply(program: str) -> tuple[str, str] | None:
    """Reasoning and the answer, which depend on the kind of task alone. None if `program` names no such kind."""
    if program not in (PREFIX + kind for kind in KINDS):
        return None
    spec = next(spec for spec in decoder.training(len(KINDS), "tiny") if PREFIX + spec.kind == program)
    return PLANS[spec.rung], spec.answer
