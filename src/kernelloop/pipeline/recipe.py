"""A recipe: the settings of every stage, in one YAML file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self, get_args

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
from kernelloop.tasks.synthesis.op import Kind
from kernelloop.training.config import Model
from kernelloop.training.output import STREAM_STAGES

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
    midtrain: PretrainConfig | None = None
    sft: SftConfig
    rounds: Rounds | None = None
    grpo: GrpoConfig
    evaluate: Sampling = Sampling()

    @model_validator(mode="after")
    def _streams_can_be_drawn(self) -> Self:
        if self.midtrain and not self.pretrain:
            raise ValueError("midtrain follows pretrain: remove both, or call a single stream pretrain")
        for stage, config in self.streams.items():
            if fixed := [key for key in config.draw if key in FIXED_DRAW]:
                raise ValueError(f"{stage}.draw.{fixed[0]}: the stream takes this from curate")
            try:
                self.stream_config(stage)
            except ValidationError as error:
                raise ValueError(f"{stage}.draw: {explain(error)}") from None
        if self.midtrain and self.stream_config("midtrain") == self.stream_config():
            raise ValueError("midtrain.draw is pretrain's, so it would repeat those very pairs: lengthen pretrain")
        return self

    @property
    def streams(self) -> dict[str, PretrainConfig]:
        """The stages that train on a stream, in their order."""
        return {stage: config for stage in STREAM_STAGES if (config := getattr(self, stage))}

    def stream_config(self, stage: str = "pretrain") -> SynthesisConfig:
        """Curation's settings of the synthesiser, with that stage's `draw` over them."""
        shared = self.curate.model_dump(include=SynthesisConfig.model_fields.keys() - {"tasks"})
        values = shared | (self.streams[stage].draw if stage in self.streams else {})
        if isinstance(drawn := values["families"], list):  # A stream may lack the families that these keys are about.
            values["rl_families"] = [family for family in values["rl_families"] or () if family in drawn] or None
            if not any(family in drawn for family in get_args(Kind)):
                values["held_out_pairs"] = 0
        return SynthesisConfig.model_validate(values)


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def load_recipe(name: str, overrides: Iterable[str] = ()) -> Recipe:
    """A built-in recipe or a YAML file, with overrides such as `sft.max_steps=100`."""
    path, overrides = built_in().get(name, Path(name)), list(overrides)
    if not path.exists():
        raise UserError(f"{name} is neither a file nor a built-in recipe ({', '.join(built_in())})")
    return validate(Recipe, override(read_yaml(path), overrides), f"{name} with --set" if overrides else name)
