"""What the doctor is given, and what it finds."""

from pathlib import Path
from typing import Literal, NamedTuple

from kernelloop.core.record import Record
from kernelloop.rl import GrpoConfig
from kernelloop.sft import SftConfig
from kernelloop.training.config import Lora, Scratch


class Finding(Record):
    """The result of one check, and what to do if it is not `ok`."""

    version: Literal[1] = 1
    check: str
    status: Literal["ok", "warn", "fail", "skipped"]
    detail: str
    mend: str = ""


class Training(NamedTuple):
    """One stage of training to check a recipe for."""

    config: SftConfig | GrpoConfig
    model: str | Scratch
    data: Path | None = None
    """None if the run makes its own."""
    lora: Lora | None = None
    """The adapter that an earlier stage will have put on `model`."""
    name: str = ""
    """What the findings call it. By default, its trainer."""
