"""The keys of TRL's configuration classes, read from their source so that a typo is caught without importing torch."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from kernelloop.core.errors import UserError
from kernelloop.core.syntax import parse

_PLAIN_TYPES = {"int": int, "float": float, "bool": bool, "str": str}
_BOUNDS: dict[str, dict[str, Any]] = {
    "learning_rate": {"ge": 0},
    "num_train_epochs": {"gt": 0},
    "max_steps": {"ge": -1},
    "warmup_steps": {"ge": 0},
    "per_device_train_batch_size": {"ge": 1},
    "gradient_accumulation_steps": {"ge": 1},
    "max_length": {"ge": 2},
    "max_completion_length": {"ge": 1},
    "num_generations": {"ge": 2},
    "num_iterations": {"ge": 1},
    "generation_batch_size": {"ge": 2},
    "steps_per_generation": {"ge": 1},
    "temperature": {"gt": 0},
    # The trainer deletes old checkpoints before the new one is known to be whole.
    "save_total_limit": {"ge": 2},
}


@cache
def trainer_options(trainer: str) -> type[BaseModel]:
    """A model that accepts the fields of TRL's configuration for `trainer` ("sft" or "grpo"), and nothing else."""
    files = [
        _package("transformers") / "training_args.py",
        _package("trl") / "trainer" / "base_config.py",
        _package("trl") / "trainer" / f"{trainer}_config.py",
    ]
    annotations = {
        statement.target.id: ast.unparse(statement.annotation)
        for file in files
        for node in parse(file.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef)
        for statement in node.body
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
    }
    annotations["fsdp"] = "bool | None"  # It is declared as the text that it once was.
    fields: dict[str, Any] = {
        name: (_type(text), Field(None, **_BOUNDS.get(name, {})))
        for name, text in annotations.items()
        if not name.startswith("_")
    }
    config = ConfigDict(extra="forbid", protected_namespaces=(), allow_inf_nan=False, coerce_numbers_to_str=True)
    return create_model("TrainerOptions", __config__=config, **fields)


def _type(annotation: str) -> Any:
    """Plain types are checked here. TRL checks the rest, still before a model loads."""
    plain = _PLAIN_TYPES.get(annotation.removesuffix(" | None"))
    if plain is None:
        return Any
    return plain | None if annotation.endswith(" | None") else plain


def _package(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise UserError(f"training needs {name}: pip install 'kernelloop[train]'")
    return Path(spec.origin).parent
