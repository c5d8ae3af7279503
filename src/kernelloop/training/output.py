"""A training run's folder: its files, how far the run came, and which checkpoints are whole."""

import json
import shutil
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from kernelloop.core.errors import UserError, cannot
from kernelloop.core.files import read_text, write_atomic
from kernelloop.core.journal import read_journal
from kernelloop.core.record import Record

SETTINGS, SUMMARY, LOG = "settings.jsonl", "training.json", "log.jsonl"
SEAL, TRAINER_STATE = "whole.json", "trainer_state.json"
BEST, BEST_SCORE, KEPT, RESUME = "best", "best.json", "kept", "resume"
ROLLOUTS, VALIDATED, STREAM = "rollouts", "validation", "stream.json"
PACKED, RUN_RECIPE = "packed.jsonl", "recipe.jsonl"
STREAM_STAGES = {"pretrain": "Pre-training", "midtrain": "Mid-training"}
"""The folders and titles of a recipe's stages that train on a stream."""
WAITING, GENERATING = "waiting for the judge", "generating"
"""Parts of a run's time, as its log names them."""
_MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "*config.json", "tokenizer.*", "chat_template.*")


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


class BestScore(Record):
    """The validation that the model in `best/` won."""

    version: Literal[1] = 1
    step: int
    metric: str
    value: float
    measured_on: str
    """Identifies the held-out data and the judge's rules. Only scores that share it are compared."""


class Packed(Record):
    """A row of `packed.jsonl`: the run was moved at this step, without its optimiser, and with its weights thus."""

    version: Literal[1] = 1
    step: int
    weights: Literal["16-bit", "left out"]
    optimizer: Literal["left out"] = "left out"


class Reached(NamedTuple):
    """How far the saved part of a run goes."""

    step: int = 0
    epoch: float = 0.0
    seconds: float = 0.0


def read_summary(folder: Path) -> Summary | None:
    if not (folder / SUMMARY).exists():
        return None
    try:
        return Summary.model_validate_json(read_text(folder / SUMMARY))
    except ValidationError:
        raise UserError(f"{folder / SUMMARY} is damaged, or from another version: choose another output") from None


def read_best(folder: Path) -> BestScore | None:
    if not (path := folder / BEST / BEST_SCORE).exists():
        return None
    with cannot(f"read {path}", ValidationError):
        return BestScore.model_validate_json(read_text(path))


def packings(folder: Path) -> list[Packed]:
    with cannot(f"read {folder / PACKED}", ValidationError):
        return [*map(Packed.model_validate, read_journal(folder / PACKED))]


def lost_weights(folder: Path) -> bool:
    """Whether a pack left this model's weights out."""
    return any(row.weights == "left out" for row in packings(folder)) and not any(folder.glob("*.safetensors"))


def checkpoints(folder: Path) -> list[Path]:
    """Whole or not, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def last_checkpoint(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints(folder)) if (path / SEAL).exists()), None)


def seal(checkpoint: Path, seconds: float) -> None:
    """Mark a checkpoint as whole. The trainer writes its files one by one, so a kill can leave half of them."""
    write_atomic(checkpoint / SEAL, json.dumps({"version": 1, "seconds": seconds}))


def drop_unsealed(folder: Path) -> None:
    for checkpoint in checkpoints(folder):
        if not (checkpoint / SEAL).exists():
            shutil.rmtree(checkpoint, ignore_errors=True)


def seconds_spent(checkpoint: Path | None) -> float:
    if checkpoint is None:
        return 0.0
    with cannot(f"read {checkpoint / SEAL}", ValueError, LookupError, TypeError):
        return float(json.loads(read_text(checkpoint / SEAL))["seconds"])


def saved_history(checkpoint: Path) -> list[dict[str, Any]]:
    """All that was logged up to a checkpoint."""
    if not (checkpoint / TRAINER_STATE).exists():
        if summary := read_summary(checkpoint):  # `reopen` made it.
            return summary.history
        raise UserError(f"{checkpoint} has lost its step, so training cannot continue from it: delete it")
    with cannot(f"read {checkpoint / TRAINER_STATE}", ValueError, LookupError, TypeError):
        return list(json.loads(read_text(checkpoint / TRAINER_STATE))["log_history"])


def has_progress(folder: Path) -> bool:
    return (folder / SUMMARY).exists() or last_checkpoint(folder) is not None


def reached(folder: Path) -> Reached:
    if summary := read_summary(folder):
        step, seconds, history = summary.steps, summary.seconds, summary.history
    elif checkpoint := last_checkpoint(folder):
        step, seconds, history = step_of(checkpoint), seconds_spent(checkpoint), saved_history(checkpoint)
    else:
        return Reached()
    return Reached(step, max((row.get("epoch") or 0.0 for row in history), default=0.0), seconds)


def close(folder: Path, summary: Summary, keep_checkpoints: bool, keep_last: bool) -> None:
    """Mark a run as finished. Of checkpoints that do not stay, the last step's may become `resume/`."""
    write_atomic(folder / SUMMARY, summary.model_dump_json(indent=1))
    drop_unsealed(folder)
    for leftover in (folder / "base", folder / RESUME):
        shutil.rmtree(leftover, ignore_errors=True)
    if not keep_checkpoints:
        for checkpoint in checkpoints(folder):
            if keep_last and step_of(checkpoint) == summary.steps:
                checkpoint.rename(folder / RESUME)
            else:
                (checkpoint / SEAL).unlink()
        drop_unsealed(folder)


def can_resume(folder: Path, summary: Summary) -> bool:
    """Whether a finished run still has its optimiser."""
    return any((folder / name / SEAL).exists() for name in (RESUME, f"checkpoint-{summary.steps}"))


def reopen(folder: Path, summary: Summary) -> None:
    """Make a finished run one that stopped at its last step. With no saved optimiser, its weights alone serve."""
    checkpoint = folder / f"checkpoint-{summary.steps}"
    with cannot(f"write {checkpoint}"):
        drop_unsealed(folder)
        if not can_resume(folder, summary):
            checkpoint.mkdir()
            for path in {path for pattern in (*_MODEL_FILES, SUMMARY) for path in folder.glob(pattern)}:
                shutil.copy(path, checkpoint)
            seal(checkpoint, summary.seconds)
        elif not checkpoint.exists():
            (folder / RESUME).rename(checkpoint)
        (folder / SUMMARY).unlink()
