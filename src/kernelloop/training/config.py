"""The settings that SFT and GRPO share."""

from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kernelloop.core.errors import UserError
from kernelloop.core.record import Record
from kernelloop.policy import LocalModel
from kernelloop.sandbox.types import Device
from kernelloop.training import launch, output
from kernelloop.training.options import trainer_options


class Scratch(Record):
    """The shape of a Llama that starts from random weights."""

    layers: int = Field(default=6, ge=1, le=64)
    width: int = Field(default=384, ge=16, le=4096)
    heads: int = Field(default=6, ge=1, le=64)
    context: int = Field(default=4096, ge=64, le=131_072)
    vocabulary: int = Field(default=4096, ge=320, le=131_072)
    """At most: the tokenizer stops when the data has nothing more to merge."""
    line_share: float = Field(default=0.1, gt=0, le=1)
    """A line found in more than this share of the samples is one token. 1 turns that off."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the number of heads")
        return self


class Lora(Record):
    """The settings of a LoRA adapter."""

    rank: int = Field(default=16, ge=1, le=4096)
    alpha: int = Field(default=32, ge=1)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    targets: str | list[str] = "all-linear"


def name_or(section: type[BaseModel]) -> BeforeValidator:
    """For a key that holds either text or a section. A plain union would complain of both for one mistake."""

    def choose(value: Any) -> Any:
        if isinstance(value, section) or (isinstance(value, str) and value.strip()):
            return value
        if isinstance(value, dict):
            return section.model_validate(value)
        raise ValueError("expected a name, a path or a section of keys")

    return BeforeValidator(choose)


Model = Annotated[str | Scratch, name_or(Scratch)]


class TrainConfig(BaseModel):
    """These keys, and beside them every field of TRL's configuration class, which ends up in `options`."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    trainer: ClassVar[str]
    refused: ClassVar[dict[str, str]] = {
        "output_dir": "the run chooses it",
        "resume_from_checkpoint": "a run continues from its last whole checkpoint by itself",
        "save_only_model": "a run could not continue from such a checkpoint",
        "ignore_data_skip": "a run that continues would begin its data again",
        "deepspeed": "use fsdp",
    }
    validation_metrics: ClassVar[tuple[str, ...]] = ("reward", "judge/correct", "judge/speedup", "judge/best_speedup")
    """What may choose the best model. The first does by default."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    lora: Lora | None = None
    muon: bool = False
    """Use Muon for the inner matrices. A model from scratch learns from far fewer steps with it."""
    max_seconds: float | None = Field(default=None, gt=0)
    """A wall-clock budget. The learning rate follows whichever is further along: the steps or the clock."""
    save_seconds: float = Field(default=300.0, gt=0)
    save_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    shard_megabytes: int | None = Field(default=None, ge=1)
    eval_data: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """What to validate on. By default: what curation held out, or else a few tasks that are taken from the data."""
    eval_tasks: int | None = Field(default=None, ge=1)
    """How many held-out tasks each validation answers."""
    keep_steps: int | None = Field(default=None, ge=1)
    """Keep the model of every so many steps for good."""
    keep_optimizer: bool = True
    """Keep the last step's checkpoint when the run ends, so that it can be extended as if it had never stopped."""
    allow_change: bool = False
    """Continue a run although its judge's rules or its reward have changed."""

    @model_validator(mode="before")
    @classmethod
    def _check_options(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        options = {key: value for key, value in values.items() if key not in cls.model_fields}
        for key in options.keys() & cls.refused.keys():
            raise ValueError(f"{key} cannot be set here: {cls.refused[key]}")
        return values | trainer_options(cls.trainer).model_validate(options).model_dump(exclude_unset=True)

    @model_validator(mode="after")
    def _check_validation(self) -> Self:
        if not self.validates and (self.eval_data or self.options.get("load_best_model_at_end")):
            raise ValueError("eval_data and load_best_model_at_end need validation: set eval_strategy and eval_steps")
        if self.validates and self.best_metric.removeprefix("eval_") not in self.validation_metrics:
            raise ValueError(f"metric_for_best_model: give one of {', '.join(self.validation_metrics)}")
        if self.options.get("save_strategy") == "best":
            raise ValueError("save_strategy: a run that validates always keeps its best model, in best/")
        return self

    @property
    def validates(self) -> bool:
        return self.options.get("eval_strategy", "no") != "no" or bool(self.options.get("eval_on_start"))

    @property
    def best_metric(self) -> str:
        return "eval_" + (self.options.get("metric_for_best_model") or self.validation_metrics[0]).removeprefix("eval_")

    @property
    def more_is_better(self) -> bool:
        said = self.options.get("greater_is_better")
        return self.best_metric != "eval_loss" if said is None else bool(said)

    @property
    def keeps_checkpoints(self) -> bool:
        """Whether the user asked for checkpoints, which then outlast the run."""
        return (
            bool({"save_steps", "save_total_limit"} & self.options.keys())
            or self.options.get("save_strategy") == "epoch"
        )

    @property
    def options(self) -> dict[str, Any]:
        return {"seed": self.seed, **deepcopy(self.model_extra or {})}  # TRL writes into the sections that it gets.

    def check(self, device: Device | None) -> None:
        """Refuse what this machine or this launch cannot do, without importing torch."""
        launch.check_launcher()
        for tracker in ("wandb", "tensorboard"):
            if tracker in str(self.options.get("report_to")) and find_spec(tracker) is None:
                raise UserError(f"report_to: {tracker} is not installed: pip install 'kernelloop[{tracker}]'")
        if self.options.get("fsdp") and launch.ranks() == 1:
            raise UserError("fsdp needs several processes: start the script with accelerate launch --multi_gpu")


def weights_to_load(model: str | Scratch, folder: Path) -> str | Scratch:
    """`model`, or if a pack left its weights out, what the run in `folder` has made of them."""
    if isinstance(model, str) and output.lost_weights(Path(model)) and output.has_progress(folder):
        return str(output.last_checkpoint(folder) or folder)
    return model


def check_model(model: str | Scratch, lora: Lora | None) -> None:
    """Refuse what can be seen to fail without loading anything."""
    if isinstance(model, Scratch):
        if lora:
            raise UserError("lora needs a trained model under it, not one from scratch")
    elif base_of(model) and lora:
        raise UserError(f"{model} is an adapter, which goes on training as it is: remove the key lora")


@cache
def _hub_base(model: str) -> str | None:
    return LocalModel(model).base


def base_of(model: str) -> str | None:
    """The model under `model`, if that is an adapter."""
    return LocalModel(model).base if Path(model).exists() else _hub_base(model)
