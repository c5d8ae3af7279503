"""The keys of TRL's configuration classes, so that a typo is caught before a model loads."""

import dataclasses
import json
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from kernelloop.core.errors import UserError

KNOWN_KEYS = Path(__file__).with_name("trl_keys.json")
"""What `installed_keys` gave for the versions in the lock. With those, a mistake is found without importing torch."""
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, bool, str)}
_TYPES |= {f"{name} | None": kind | None for name, kind in _TYPES.items()}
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
    "eval_steps": {"ge": 0},
    "per_device_eval_batch_size": {"ge": 1},
    "num_generations_eval": {"ge": 1},
    # The trainer deletes old checkpoints before the new one is known to be whole.
    "save_total_limit": {"ge": 2},
}


@cache
def trainer_options(trainer: str) -> type[BaseModel]:
    """A model that accepts the fields of TRL's configuration for `trainer` ("sft" or "grpo"), and nothing else."""
    known = json.loads(KNOWN_KEYS.read_text("utf-8"))
    keys = known[trainer] if known["versions"] == installed_versions() else installed_keys(trainer)
    fields: dict[str, Any] = {
        name: (_TYPES.get(kind, Any), Field(None, **_BOUNDS.get(name, {})))
        for kind, names in keys.items()
        for name in names.split()
    }
    config = ConfigDict(extra="forbid", protected_namespaces=(), allow_inf_nan=False, coerce_numbers_to_str=True)
    return create_model("TrainerOptions", __config__=config, **fields)


def installed_keys(trainer: str) -> dict[str, str]:
    """The fields' names by their plain type. TRL checks those under "other" itself, still before a model loads."""
    import trl

    types = {
        field.name: field.type for field in dataclasses.fields(getattr(trl, f"{trainer.upper()}Config")) if field.init
    }
    types["fsdp"] = bool | None  # It is declared as the text that it once was.
    kinds = {
        key: next((name for name, plain in _TYPES.items() if plain == kind), "other") for key, kind in types.items()
    }
    return {kind: " ".join(key for key in kinds if kinds[key] == kind) for kind in sorted(set(kinds.values()))}


def installed_versions() -> dict[str, str]:
    for name in ("transformers", "trl"):
        if find_spec(name) is None:
            raise UserError(f"training needs {name}: pip install 'kernelloop[train]'")
    return {name: version(name) for name in ("transformers", "trl")}
