"""A task, as text in KernelBench's format."""

import ast
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.core.progress import printable
from kernelloop.core.syntax import parse, top_level_names

T = TypeVar("T")
MAX_SOURCE_BYTES = 1_000_000
REQUIRED = ("Model", "get_inputs", "get_init_inputs")


@dataclass(frozen=True)
class Task:
    """A file that defines `Model`, `get_inputs()` and `get_init_inputs()`.

    `group` is what a report sorts it under: a KernelBench level, or a synthesised family. In it and in `name`,
    control characters become spaces, since both are printed in many places.
    """

    name: str
    source: str
    group: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", printable(self.name))
        object.__setattr__(self, "group", printable(self.group))

    @classmethod
    def load(cls, path: str | Path) -> "Task":
        """Read a task file, and refuse one that is not in the format."""
        task = cls(Path(path).stem, read_text(path, MAX_SOURCE_BYTES))
        if problem := task.problem():
            raise UserError(f"{path}: {problem}")
        return task

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode(errors="replace")).hexdigest()

    def problem(self) -> str | None:
        """Why this text is no task, as far as can be told without running it."""
        if len(self.source) > MAX_SOURCE_BYTES:
            return f"the task is larger than the limit of {MAX_SOURCE_BYTES:,} bytes"
        try:
            tree, defined = parse(self.source), top_level_names(self.source)
        except SyntaxError as error:
            return f"the task is not valid Python ({f'line {error.lineno}: ' if error.lineno else ''}{error.msg})"
        except (ValueError, RecursionError, MemoryError) as error:
            return f"the task is not valid Python ({error})"
        missing = [name for name in REQUIRED if name not in defined]
        star = any(isinstance(node, ast.ImportFrom) and node.names[0].name == "*" for node in tree.body)
        return f"the task does not define {', '.join(missing)}" if missing and not star else None


def construct(cls: Callable[..., T], init_inputs: Any) -> T:
    """Build a task's or an answer's module from what `get_init_inputs()` gave.

    That is the positional arguments, or else `[[], {keywords}]`, as in the tasks of KernelBook and KernelGYM.
    """
    match init_inputs:
        case [[], dict(keywords)]:
            return cls(**keywords)
        case _:
            return cls(*init_inputs)
