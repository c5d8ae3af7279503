"""SFT's settings."""

from typing import ClassVar

from pydantic import Field

from kernelloop.training.config import TrainConfig

_OWN_LABELS = "the labels are always the reply and its end token"


class SftConfig(TrainConfig):
    """These keys and every field of TRL's `SFTConfig`. A sample over `max_length` is left out, never cut."""

    trainer: ClassVar[str] = "sft"
    refused: ClassVar[dict[str, str]] = TrainConfig.refused | {
        "assistant_only_loss": _OWN_LABELS,
        "completion_only_loss": _OWN_LABELS,
        "dataset_kwargs": _OWN_LABELS,
        "dataset_text_field": _OWN_LABELS,
        "chat_template_path": "the model's own template is used",
        "packing_strategy": "the others cut samples",
        "eos_token": "the chat template decides it",
    }
    validation_metrics: ClassVar[tuple[str, ...]] = ("loss", "mean_token_accuracy", *TrainConfig.validation_metrics)

    eval_judge: bool = True
    """Validation also has the model's answers judged. Without that it measures only the loss."""
    renamed_copies: int | None = Field(default=None, ge=1, le=64)
    compile_layers: bool = False
    """Compile one layer for any length, and use it for all."""
