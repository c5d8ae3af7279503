"""A recipe: the settings of every stage, in one YAML file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from kernelloop.core.config import override, read_yaml, validate
from kernelloop.core.errors import UserError, explain
from kernelloop.core.record import Record
from kernelloop.data import CurateConfig
from kernelloop.data.config import MAX_REPAIRS, Rule
from kernelloop.data.synthesis import SynthesisConfig
from kernelloop.policy.generation import SampleCount, Sampling
from kernelloop.rl import GrpoConfig
from kernelloop.sandbox import Settings
from kernelloop.sft import SftConfig
from kernelloop.sft.pretrain import PretrainConfig
from kernelloop.training.config import Model

FIXED_DRAW = ("seed", "held_out_pairs", "prompt_style", "decoder_leave_out", "tasks", "test_tasks", "rl_tasks")
"""Keys in which the stream cannot differ from curation: they decide what is held out, or mean nothing to a stream."""


class Rounds(Sampling):
    """The settings of expert iteration. `docs/recipes.md` explains each key."""

    count: int = Field(default=1, ge=1, le=100)
    tasks: int | None = Field(default=None, ge=1)
    samples: SampleCount = 8
    turns: int = Field(default=1, ge=1, le=16)
    vllm: bool = False
    writer: Literal["none", "chains", "compiler", "search"] = "search"
    search_budget: int = Field(default=8, ge=1, le=1024)
    judge_seconds: float | None = Field(default=None, gt=0)
    select: Rule = "fastest"
    repairs: int = Field(default=1, ge=0, le=MAX_REPAIRS)
    replay: float = Field(default=1.0, ge=0, le=100)
    sft: SftConfig

    @model_validator(mode="after")
    def _goes_on_training(self) -> Self:
        if self.sft.lora:
            raise ValueError("sft.lora: a round goes on training what SFT trained, so remove this key")
        return self


class Recipe(Record):
    """The model to start from, and the settings of every stage."""

    version: Literal[1] = 1
    model: Model
    judge: Settings = Settings()
    curate: CurateConfig = CurateConfig()
    pretrain: PretrainConfig | None = None
    sft: SftConfig
    rounds: Rounds | None = None
    grpo: GrpoConfig
    evaluate: Sampling = Sampling()

    @model_validator(mode="after")
    def _stream_can_be_drawn(self) -> Self:
        if self.pretrain:
            if fixed := [key for key in self.pretrain.draw if key in FIXED_DRAW]:
                raise ValueError(f"pretrain.draw.{fixed[0]}: the stream takes this from curate")
            try:
                self.stream_config()
            except ValidationError as error:
                raise ValueError(f"pretrain.draw: {explain(error)}") from None
        return self

    def stream_config(self) -> SynthesisConfig:
        """Curation's settings of the synthesiser, with `pretrain.draw` over them."""
        shared = self.curate.model_dump(include=SynthesisConfig.model_fields.keys() - {"tasks"})
        return SynthesisConfig.model_validate(shared | (self.pretrain.draw if self.pretrain else {}))


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def load_recipe(name: str, overrides: Iterable[str] = ()) -> Recipe:
    """A built-in recipe or a YAML file, with overrides such as `sft.max_steps=100`."""
    path, overrides = built_in().get(name, Path(name)), list(overrides)
    if not path.exists():
        raise UserError(f"{name} is neither a file nor a built-in recipe ({', '.join(built_in())})")
    return validate(Recipe, override(read_yaml(path), overrides), f"{name} with --set" if overrides else name)
