"""How this process was started, and which GPUs that leaves to the judge. Nothing here imports torch."""

import os

from kernelloop.core.errors import UserError
from kernelloop.sandbox import Settings
from kernelloop.sandbox.runtime import gpus


def ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def check_launcher() -> None:
    """Without `--multi_gpu`, Accelerate sets the address for several processes and then starts one."""
    started = {"WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys()
    if {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys() and not started:
        raise UserError(
            "accelerate launch started one process where several were asked for: add --multi_gpu (with --device cpu "
            "after the script, it works on a CPU too), or use torchrun. If one is what you want, unset MASTER_ADDR"
        )


def spare_gpus(settings: Settings) -> Settings:
    """Unless the user chose, the judge takes the GPUs after the trainer's, if there are any."""
    if settings.url or settings.gpus or settings.device == "cpu":
        return settings
    found = gpus.find()
    spare = tuple(index for index, gpu in enumerate(found) if index not in _training() and gpu.name == found[-1].name)
    return settings.model_copy(update={"gpus": spare}) if spare else settings


def shared_gpus(settings: Settings) -> list[int]:
    """Those of a running judge's GPUs that this machine's ranks train on."""
    return [] if settings.url else [index for index in settings.gpus or () if index in _training()]


def _training() -> range:
    return range(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
