"""KernelBench, from a checkout, from its rows, or from the Hugging Face hub. Tasks are named `level1/19_ReLU`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from kernelloop.core.errors import UserError
from kernelloop.tasks.task import Task

HUB_NAME = "ScalingIntelligence/KernelBench"
COLUMNS = ("code", "level", "name", "problem_id")

_LEVEL = re.compile(r"level(\d{1,3})")
_NAME = re.compile(r"level(\d{1,3})/(\d{1,9})_.*")
_RUN_FILE = re.compile(r"level_(\d{1,3})_problem_(\d{1,9})_sample_(\d{1,9})_kernel\.py")


class _HubRow(BaseModel):
    """A row of KernelBench's data set."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    code: str
    level: int = Field(ge=0, le=999)
    name: str = Field(min_length=1)
    problem_id: int = Field(ge=0)


def level_folders(folder: Path) -> list[Path]:
    """The level folders of a repository's root, or of its `KernelBench` folder."""
    for parent in (folder, folder / "KernelBench"):
        if found := [path for path in parent.glob("level*") if _LEVEL.fullmatch(path.name) and path.is_dir()]:
            return sorted(found)
    return []


def in_its_level(task: Task, file: Path) -> Task:
    """`task`, named and grouped by the level folder that its file lies in, if there is one."""
    level = file.absolute().parent.name
    return Task(f"{level}/{task.name}", task.source, level) if _LEVEL.fullmatch(level) else task


def from_row(row: Mapping[str, Any]) -> Task:
    """A task under the name that it has in a checkout."""
    fields = _HubRow.model_validate(row)
    name = fields.name.strip().removesuffix(".py")
    if not name.startswith(f"{fields.problem_id}_"):
        name = f"{fields.problem_id}_{name}"
    return Task(f"level{fields.level}/{name}", fields.code, f"level{fields.level}")


def download() -> Path:
    """The folder of Parquet files that the hub's data set consists of, one for each level."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(HUB_NAME, repo_type="dataset", allow_patterns="data/*.parquet")) / "data"
    except Exception as error:  # The hub's client has many kinds of error, and the remedy is the same.
        raise UserError(
            f"cannot download {HUB_NAME} ({type(error).__name__}): clone its repository, and give that folder instead"
        ) from None


def level_of(task: Task) -> int | None:
    return int(match[1]) if (match := _LEVEL.fullmatch(task.group)) else None


def problem_of(task: Task) -> tuple[int, int] | None:
    """The level and problem id that KernelBench knows a task by."""
    return (int(match[1]), int(match[2])) if (match := _NAME.fullmatch(task.name)) else None


def problem_answered_by(file_name: str) -> tuple[int, int] | None:
    """The level and problem id in the name of a file from one of KernelBench's run folders."""
    return (int(match[1]), int(match[2])) if (match := _RUN_FILE.fullmatch(file_name)) else None


def sample_id(file_name: str) -> int | None:
    return int(match[3]) if (match := _RUN_FILE.fullmatch(file_name)) else None
