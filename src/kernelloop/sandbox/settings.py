"""Fitting a user's settings to this machine."""

import os

from kernelloop.errors import UserError
from kernelloop.sandbox import gpus
from kernelloop.sandbox.jobs import Target
from kernelloop.sandbox.process import jail
from kernelloop.sandbox.types import Settings

LIVE_TIMEOUT = 300.0
"""The default limit for the live engine, where nvcc alone takes a minute."""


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
    chosen = settings.gpus or tuple(index for index, gpu in enumerate(found) if gpu.name == found[0].name)
    if on_gpu and (not set(chosen) <= set(range(len(found))) or len({found[index].name for index in chosen}) > 1):
        raise UserError(f"gpus must be of one model, and among 0 to {len(found) - 1}")
    as_kernelbench = settings.protocol == "kernelbench"
    engine = settings.engine or (("live" if as_kernelbench else "replay") if on_gpu else "interpret")
    if as_kernelbench and engine == "replay":
        raise UserError("the kernelbench protocol times the answer's Python too, which needs the live engine")
    resolved = {
        "device": "cuda" if on_gpu else "cpu",
        "engine": engine,
        "policy": settings.policy or ("mixed" if as_kernelbench else "library"),
        "jobs": settings.jobs or len(os.sched_getaffinity(0)),
        "gpus": chosen if on_gpu else None,
        "timeout": LIVE_TIMEOUT
        if engine == "live" and "timeout" not in settings.model_fields_set
        else settings.timeout,
    }
    return settings.model_copy(update=resolved), found[chosen[0]] if on_gpu else Target()
