"""A suite: the tasks that a name, a folder or a file stands for."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.files import read_jsonl
from kernelloop.core.progress import say
from kernelloop.tasks import decoder, kernelbench
from kernelloop.tasks.task import Task

MAX_TASKS = 100_000
TRAINING_TASKS = 500


class _CuratedRow(BaseModel):
    """The keys of a curated task's row that a suite needs."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    version: Literal[1, "1"] = 1
    name: str = Field(min_length=1)
    source: str
    group: str | None = None


def load_suite(
    suite: str | Path,
    *,
    levels: Collection[int] = (),
    only: Collection[str] = (),
    limit: int | None = None,
    size: decoder.Size | None = None,
    model_config: str | Path | None = None,
    gpu_memory: float | None = None,
    draw_features: bool = False,
    leave_out: Collection[str] = (),
) -> list[Task]:
    """The tasks of a decoder suite, `kernelbench` (from the hub), a checkout, a folder, a task, or rows.

    `levels` picks KernelBench levels, and `only` the tasks whose names match one of its shell patterns. `limit` takes
    that many of those, from each group in turn. `size` is for `decoder`, `decoder-wide` and `decoder-train`.
    `model_config` makes `decoder` from a `config.json`, which must fit in `gpu_memory` bytes. `draw_features` and
    `leave_out` choose the architectures of `decoder-train`.
    """
    if limit is not None and limit < 1:
        raise UserError("the limit must be at least 1")
    if model_config is not None and suite != "decoder":
        raise UserError("--model-config is for --suite decoder")
    if (draw_features or leave_out) and suite != "decoder-train":
        raise UserError("--draw-features and --leave-out are for --suite decoder-train")
    tasks: list[Task]
    if suite == "decoder":
        tasks = [spec.task for spec in decoder.suite(size or "full", model_config, gpu_memory)]
    elif suite == "decoder-wide":
        tasks = [spec.task for spec in decoder.wide(size or "full")]
    elif suite == "decoder-train":
        specs = decoder.training(limit or TRAINING_TASKS, size or "full", features=draw_features, leave_out=leave_out)
        tasks = [spec.task for spec in specs]
    elif size is not None:
        raise UserError("--size is for --suite decoder, decoder-wide and decoder-train")
    else:
        tasks = _load(suite)
    tasks = _pick_names(_pick_levels(tasks, levels, str(suite)), only)
    return tasks if limit is None else _take_in_turn(tasks, limit)


def _load(suite: str | Path) -> list[Task]:
    path = Path(suite)
    if not path.exists():
        if str(suite).lower() not in ("kernelbench", kernelbench.HUB_NAME.lower()):
            raise UserError(f"no suite {suite}: give 'kernelbench', 'decoder', or a file or folder that exists")
        path = kernelbench.download()
    tasks: list[Task] = []
    for task in _read(path):
        tasks.append(task)
        if len(tasks) > MAX_TASKS:
            raise UserError(f"{suite} holds more than the limit of {MAX_TASKS:,} tasks")
    if not tasks:
        raise UserError(f"{suite} holds no tasks")
    check_names(tasks, str(suite))
    if all(map(kernelbench.problem_of, tasks)):
        tasks.sort(key=lambda task: natural(task.name))
    return tasks


def check_names(tasks: Sequence[Task], suite: str) -> None:
    for name, count in Counter(task.name for task in tasks).most_common(1):
        if count > 1:
            raise UserError(f"{suite} has {count} tasks named '{name}'")


def natural(name: str) -> list[str | int]:
    """A sort key that puts `2_b` before `10_a`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", name))]


def python_files(folder: Path) -> list[Path]:
    """The Python files directly in `folder`, less hidden ones and the likes of `__init__.py`."""
    files = (path for path in folder.glob("*.py") if path.is_file() and not path.name.startswith((".", "__")))
    return sorted(files, key=lambda path: natural(path.name))


def _read(path: Path) -> Iterator[Task]:
    if not path.is_dir():
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            yield from (_from_row(row, f"{path}, line {number}") for number, row in read_jsonl(path))
        elif path.suffix.lower() == ".parquet":
            yield from (_from_row(row, f"{path}, row {number}") for number, row in enumerate(_read_parquet(path), 1))
        else:
            yield kernelbench.in_its_level(Task.load(path), path)
    else:
        files = [file for folder in kernelbench.level_folders(path) or [path] for file in python_files(folder)]
        for file in files or sorted([*path.glob("*.parquet"), *path.glob("data/*.parquet")]):
            yield from _read(file)


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"reading {path} needs pyarrow: pip install pyarrow") from None
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
            yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _from_row(row: Mapping[str, Any], where: str) -> Task:
    try:
        if "code" in row:
            task = kernelbench.from_row(row)
        elif "source" in row:
            fields = _CuratedRow.model_validate(row)
            task = Task(fields.name.strip(), fields.source, (fields.group or "").strip())
        else:
            wanted = f"name and source, or {', '.join(kernelbench.COLUMNS)}"
            raise UserError(f"{where}: expected the keys {wanted}; found {', '.join(list(row)[:12]) or 'none'}")
    except ValidationError as error:
        raise UserError(f"{where}: {explain(error)}") from None
    if problem := task.problem():
        raise UserError(f"{where}: {problem}")
    return task


def _pick_levels(tasks: list[Task], levels: Collection[int], suite: str) -> list[Task]:
    present = {level for task in tasks if (level := kernelbench.level_of(task)) is not None}
    if absent := sorted(set(levels) - present):
        has = f"its levels are {', '.join(map(str, sorted(present)))}" if present else "it has no levels"
        raise UserError(f"{suite} has no level {absent[0]}: {has}")
    if levels:
        return [task for task in tasks if kernelbench.level_of(task) in levels]
    if present >= {1, 2, 3, 4}:
        say("Level 4 is left out unless you ask for it: its tasks download models, and the jail has no network.")
        return [task for task in tasks if kernelbench.level_of(task) != 4]
    return tasks


def _pick_names(tasks: list[Task], patterns: Collection[str]) -> list[Task]:
    for pattern in patterns:
        if not any(fnmatchcase(task.name, pattern) for task in tasks):
            raise UserError(f"no task's whole name matches {pattern!r}: the first is named {tasks[0].name}")
    return [task for task in tasks if not patterns or any(fnmatchcase(task.name, each) for each in patterns)]


def _take_in_turn(tasks: list[Task], limit: int) -> list[Task]:
    seen: Counter[str] = Counter()
    turns = []
    for index, task in enumerate(tasks):
        turns.append((seen[task.group], index))
        seen[task.group] += 1
    return [tasks[index] for index in sorted(index for _, index in sorted(turns)[:limit])]
