"""A training run's folder: whose it is, how far the run came, and which checkpoints are whole."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text, write_atomic
from kernelloop.core.journal import Journal
from kernelloop.core.record import Record
from kernelloop.core.resume import Keys, guard
from kernelloop.training.config import Scratch, TrainConfig
from kernelloop.training.launch import is_main_rank

SETTINGS = "settings.jsonl"
SUMMARY = "training.json"
SEAL = "whole.json"


class Summary(Record):
    """How a run went. It is written last, so a folder that has one holds the finished model."""

    version: Literal[1] = 1
    steps: int
    seconds: float
    rows: int
    too_long: int
    """How many rows of the data were left out for their length."""
    judge_seconds: float | None = None
    judge_share: float | None = None
    """GRPO: the share of `seconds` that went to waiting for verdicts."""
    history: list[dict[str, Any]]


def read_summary(folder: Path) -> Summary | None:
    if not (folder / SUMMARY).exists():
        return None
    try:
        return Summary.model_validate_json(read_text(folder / SUMMARY))
    except ValidationError:
        raise UserError(f"{folder / SUMMARY} is damaged, or from another version: choose another output") from None


def checkpoints(folder: Path) -> list[Path]:
    """Whole or not, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def last_checkpoint(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints(folder)) if (path / SEAL).exists()), None)


def seal(checkpoint: Path, seconds: float) -> None:
    """Mark a checkpoint as whole. The trainer writes its files one by one, so a kill can leave half of them."""
    write_atomic(checkpoint / SEAL, json.dumps({"version": 1, "seconds": seconds}))


def seconds_spent(checkpoint: Path | None) -> float:
    return json.loads(read_text(checkpoint / SEAL))["seconds"] if checkpoint else 0.0


def has_progress(folder: Path) -> bool:
    return (folder / SUMMARY).exists() or last_checkpoint(folder) is not None


@contextmanager
def claim(
    folder: Path, config: TrainConfig, model: str | Scratch, data: str, may_change: Keys | None = None
) -> Iterator[None]:
    """Hold `folder` for one run, and refuse it if it holds the work of another. `data` is text that identifies it."""
    if not is_main_rank():
        yield
        return
    holds_model = checkpoints(folder) or any(folder.glob("*config.json")) or (folder / "base").exists()
    if holds_model and not (folder / SETTINGS).exists() and not (folder / SUMMARY).exists():
        raise UserError(f"{folder} holds a model that kernelloop did not train there: choose another output")
    if isinstance(model, str) and Path(model).is_dir():
        model = os.path.relpath(model, folder)  # So that a run's folder can move.
    settings = config.model_copy(update={"model": model, "data": hashlib.sha256(data.encode()).hexdigest()[:16]})
    with Journal(folder / SETTINGS) as journal:
        earlier = [row.get("settings") for row in journal][-1:]
        if earlier and has_progress(folder):
            refusal = "{} holds a run with other settings ({}): choose another output"
            guard(earlier[0], settings, lambda change: refusal.format(folder, change), may_change)
        if earlier != [values := settings.model_dump(mode="json", exclude=may_change)]:
            journal.append({"version": 1, "settings": values})
        for checkpoint in checkpoints(folder):
            if not (checkpoint / SEAL).exists():
                shutil.rmtree(checkpoint)
        yield
