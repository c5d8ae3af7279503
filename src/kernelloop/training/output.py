"""A training run's folder: whose it is, how far the run came, and which checkpoints are whole."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text, write_atomic
from kernelloop.core.journal import Journal
from kernelloop.core.record import Record
from kernelloop.training.launch import is_main_rank

SETTINGS = "settings.jsonl"
SUMMARY = "training.json"
SEAL = "whole.json"
ASSUMED = {"tiny_share": 0, "retime": True, "compile_ahead": False, "compile_layers": False}
"""What saved settings mean where they lack one of these keys."""


class Summary(Record):
    """Written last, so a folder that has one holds the finished model."""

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
def claim(folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Hold `folder` for one run, and refuse it if it holds the work of another."""
    if not is_main_rank():
        yield
        return
    holds_model = checkpoints(folder) or any(folder.glob("*config.json")) or (folder / "base").exists()
    if holds_model and not (folder / SETTINGS).exists() and not (folder / SUMMARY).exists():
        raise UserError(f"{folder} holds a model that kernelloop did not train there: choose another output")
    with Journal(folder / SETTINGS) as journal:
        earlier = [row.get("settings") for row in journal]
        change = difference(earlier[-1], settings) if earlier else None
        if change and has_progress(folder):
            raise UserError(f"{folder} holds a run with other settings ({change}): choose another output")
        if change or not earlier:
            journal.append({"version": 1, "settings": settings})
        for checkpoint in checkpoints(folder):
            if not (checkpoint / SEAL).exists():
                shutil.rmtree(checkpoint)
        yield


def difference(old: Any, new: Any, key: str = "") -> str | None:
    """The first setting that differs, in words."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        old, new = {**ASSUMED, **old}, {**ASSUMED, **new}
        changes = (difference(old.get(name), new.get(name), f"{key}.{name}") for name in sorted({*old, *new}))
        return next(filter(None, changes), None)
    was, now = ("unset" if value is None else json.dumps(value)[:60] for value in (old, new))
    return None if old == new else f"{key.lstrip('.')} was {was} and is now {now}"


def identity(model: Any, folder: Path) -> Any:
    """A model as the settings record it: a local one by its relative path, so that a run's folder can move."""
    if not isinstance(model, str):
        return model.model_dump(mode="json")
    return os.path.relpath(model, folder) if Path(model).is_dir() else model
