"""What a user sets for curation. `docs/data.md` explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from kernelloop.core.record import Record
from kernelloop.data.synthesis import SynthesisConfig
from kernelloop.policy import ModelSpec
from kernelloop.policy.generation import SampleCount, Sampling, TokenLimit
from kernelloop.policy.prompt import Language

Rule = Literal["concur", "shortest", "fastest", "random", "all"]

MAX_TASKS = 100_000
MAX_REPAIRS = 8
NOISE = 0.02
STANDALONE = {"dedupe": "all", "validation_share": 0.05, "plots": True}
"""The defaults of `kernelloop curate`, which makes a data set for others. A recipe only trains on its own."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


class Import(Record):
    """One file, folder, run or data set to import."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: str = Field(min_length=1)
    files: str | None = None
    licence: str | None = None
    limit: int | None = Field(default=None, ge=1)
    answers: bool = True
    tasks: str | None = None
    """For a run that does not hold its tasks: the suite that it ran on."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {"licence" if key == "license" else key: item for key, item in value.items()}
        return {"path": value} if isinstance(value, str) else value


class Teacher(ModelSpec, Sampling):
    """The model that answers in curation, and how much it is asked. Its `seed` is added to the curation's."""

    samples: SampleCount = 5
    max_new_tokens: TokenLimit = 16_384
    turns: int = Field(default=1, ge=1, le=16)
    token_budget: int | None = Field(default=None, ge=1)
    overlap: bool | None = None
    licence: str | None = None
    language: Language = "triton"
    name: str | None = Field(default=None, min_length=1)
    """What its rows are credited to. By default, `model`."""


class CurateConfig(SynthesisConfig):
    """The settings of every stage of curation."""

    tasks: int = Field(default=256, ge=0, le=MAX_TASKS)
    imports: Annotated[tuple[Import, ...], BeforeValidator(_listed)] = ()
    test_share: float = Field(default=0.1, ge=0, lt=1)
    exclude: Annotated[tuple[str, ...] | None, BeforeValidator(_listed)] = None
    dedupe: Literal["imported", "tests", "all"] = "imported"

    teacher: Teacher | None = None
    judge_seconds: float | None = Field(default=None, gt=0)
    retime: bool = True

    select: Rule = "concur"
    noise: float = Field(default=NOISE, ge=0, le=1)
    repairs: int = Field(default=0, ge=0, le=MAX_REPAIRS)
    rl_pass_rate: tuple[float, float] | None = None
    rl_reasoning_tokens: tuple[float, float] | None = None

    format: Literal["jsonl", "parquet"] = "jsonl"
    validation_share: float = Field(default=0.0, ge=0, lt=1)
    plots: bool = False

    @model_validator(mode="before")
    @classmethod
    def _imports_replace_synthesis(cls, values: Any) -> Any:
        return {"tasks": 0} | values if isinstance(values, dict) and values.get("imports") else values

    @model_validator(mode="after")
    def _check_curation(self) -> Self:
        if not self.tasks and not self.imports:
            raise ValueError("tasks: 0 leaves nothing to curate without imports")
        if self.fragment_shares:
            raise ValueError("fragment_shares is for a stream: put it under pretrain.draw or midtrain.draw")
        for key, top in {"rl_pass_rate": 1, "rl_reasoning_tokens": 10**9}.items():
            if (bounds := getattr(self, key)) and not 0 <= bounds[0] <= bounds[1] <= top:
                raise ValueError(f"{key}: expected [least, most], from 0 to {top:,}")
        return self

    @property
    def compares_graphs(self) -> bool:
        return bool(self.imports) or self.dedupe != "imported"

    @property
    def filters_rl(self) -> bool:
        return bool(self.rl_pass_rate or self.rl_reasoning_tokens)
