"""Fitting a user's settings to this machine."""

import re

from kernelloop.core.errors import UserError
from kernelloop.sandbox.process import cgroup, jail
from kernelloop.sandbox.protocol.jobs import Target
from kernelloop.sandbox.runtime import gpus
from kernelloop.sandbox.types import Settings

LIVE_TIMEOUT = 300.0
"""The default limit for the live engine, where nvcc alone takes a minute."""
ASKABLE = frozenset(
    {
        "device",
        "engine",
        "policy",
        "protocol",
        "baseline",
        "all_baselines",
        "profile",
        "timeout",
        "extra_shapes",
        "sanitize",
        "narrow_products",
    }
)
"""What a client may choose of a judge elsewhere. The rest belongs to the machine that judges."""


def is_model(gpu: str | None, wanted: str | None) -> bool:
    """Whole words count, so that an A100 is no A10."""
    have, need = (set(re.findall(r"[a-z0-9]+", (name or "").lower())) for name in (gpu, wanted))
    return need <= have


def resolve(settings: Settings) -> tuple[Settings, Target]:
    """Fill in what the user left open, and refuse what this machine cannot do."""
    if not settings.unsafe_no_jail and (problem := jail.problem()):
        raise UserError(f"{problem}; --unsafe-no-jail runs tasks and answers with all of your rights instead")
    found = () if settings.device == "cpu" else gpus.find()
    if not found and (settings.device == "cuda" or settings.engine == "replay"):
        asked = "--device cuda" if settings.device == "cuda" else "the replay engine"
        raise UserError(
            f"{asked} needs an NVIDIA GPU, and none is in use; --device cpu checks answers without timing them"
        )
    if settings.engine == "interpret" and settings.device == "cuda":
        raise UserError("the interpret engine runs on the CPU: leave out --device cuda")
    on_gpu = bool(found) and settings.engine != "interpret"
    names = [gpu.name for gpu in found if is_model(gpu.name, settings.gpu_model)]
    chosen = settings.gpus or tuple(index for index, gpu in enumerate(found) if gpu.name in names[:1])
    if settings.gpu_model and not (on_gpu and names):
        raise UserError(f"gpu_model: no {settings.gpu_model} is in use here")
    if on_gpu and (not set(chosen) <= set(range(len(found))) or len({found[index].name for index in chosen}) > 1):
        raise UserError(f"gpus must be of one model, and among 0 to {len(found) - 1}")
    if on_gpu and found[chosen[0]].name not in names:
        raise UserError(f"gpus: GPU {chosen[0]} is no {settings.gpu_model}")
    as_kernelbench = settings.protocol == "kernelbench"
    engine = settings.engine or (("live" if as_kernelbench else "replay") if on_gpu else "interpret")
    if as_kernelbench and engine == "replay":
        raise UserError("the kernelbench protocol times the answer's Python too, which needs the live engine")
    resolved = {
        "device": "cuda" if on_gpu else "cpu",
        "engine": engine,
        "policy": settings.policy or ("mixed" if as_kernelbench else "library"),
        "jobs": settings.jobs or cgroup.cores(),
        "gpus": chosen if on_gpu else None,
        "timeout": LIVE_TIMEOUT
        if engine == "live" and "timeout" not in settings.model_fields_set
        else settings.timeout,
    }
    return settings.model_copy(update=resolved), found[chosen[0]] if on_gpu else Target()
