"""A recipe: the settings of every stage, in one YAML file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from kernelloop.core.config import override, read_yaml, validate
from kernelloop.core.errors import UserError
from kernelloop.core.record import Record
from kernelloop.data import CurateConfig
from kernelloop.policy import Sampling
from kernelloop.rl import GrpoConfig
from kernelloop.sandbox import Settings
from kernelloop.sft import SftConfig
from kernelloop.training.config import Model


class Recipe(Record):
    """The model to start from, and the settings of every stage."""

    version: Literal[1] = 1
    model: Model
    judge: Settings = Settings()
    curate: CurateConfig = CurateConfig()
    sft: SftConfig
    grpo: GrpoConfig
    evaluate: Sampling = Sampling()


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def load_recipe(name: str, overrides: Iterable[str] = ()) -> Recipe:
    """A built-in recipe or a YAML file, with overrides such as `sft.max_steps=100`."""
    path, overrides = built_in().get(name, Path(name)), list(overrides)
    if not path.exists():
        raise UserError(f"{name} is neither a file nor a built-in recipe ({', '.join(built_in())})")
    return validate(Recipe, override(read_yaml(path), overrides), f"{name} with --set" if overrides else name)
