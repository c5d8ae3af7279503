"""The `decoder` family: the decoder's training tasks, which come with reference answers."""

import functools
import random
from dataclasses import replace

from pydantic import TypeAdapter

from kernelloop.compiler.decoder import DecoderVariant
from kernelloop.tasks import decoder
from kernelloop.tasks.decoder.config import DENSE
from kernelloop.tasks.decoder.invented import one_task
from kernelloop.tasks.decoder.spec import KINDS, WHOLE_STEP
from kernelloop.tasks.synthesis.config import SynthesisConfig

PREFIX = "decoder:"
VARIANT = TypeAdapter(DecoderVariant)
PLANS = {
    "operator": "It is one operator of a decode step, and memory bounds it: read each tensor once.",
    "block": "It is one block of a decode step: read each weight once, and fuse the small ops into the products.",
    "layer": "It is a decoder layer: read each weight and the cache once, and fuse the small ops into the products.",
    "looped": "It is a stack of layers with stacked weights: loop over the layers, and read each weight once.",
}


def draw(rng: random.Random, config: SynthesisConfig) -> decoder.Spec:
    """One task of any kind. Whole steps come only with drawn features."""
    size: decoder.Size = "tiny" if config.size == "tiny" else "full"
    if config.decoder_features:
        return one_task(rng, rng.choice([*KINDS, WHOLE_STEP]), "train", size, True, config.decoder_leave_out)
    return rng.choice(decoder.training(len(KINDS), size, rng.getrandbits(32), leave_out=config.decoder_leave_out))


def program_of(spec: decoder.Spec) -> str:
    """All that the answer depends on: the kind of task, and the variant that is printed."""
    return f"{PREFIX}{spec.kind} {VARIANT.dump_json(spec.variant, exclude_defaults=True).decode()}"


def is_decoders(program: str) -> bool:
    return program.startswith(PREFIX) and program.removeprefix(PREFIX).partition(" ")[0] in (*KINDS, WHOLE_STEP)


@functools.lru_cache(maxsize=1024)
def reply(program: str, qk_norm: bool = False) -> tuple[str, str] | None:
    """Reasoning and the answer. None if `program` is not a decoder's.

    A folder of format 1 names only the kind. Its tasks differ in one feature, which `qk_norm` then gives.
    """
    if not is_decoders(program):
        return None
    kind, _, fields = program.removeprefix(PREFIX).partition(" ")
    spec = decoder.Spec(kind, replace(DENSE[0], qk_norm=qk_norm))
    variant = VARIANT.validate_json(fields) if fields else spec.variant
    return PLANS[spec.rung], variant.kernel(spec.class_name)
