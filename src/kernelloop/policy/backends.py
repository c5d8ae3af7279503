"""The one place that chooses a generation back end, for teachers, `write` and evaluation."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from kernelloop.policy.checkpoint import LocalModel
from kernelloop.policy.generation import Generator
from kernelloop.policy.remote import RemoteModel
from kernelloop.policy.server import Server, ServerOptions
from kernelloop.policy.vllm import VllmModel
from kernelloop.sandbox.types import Device


class ModelSpec(ServerOptions):
    """A model and where it runs: on the server at `url`, under vLLM, or else with `transformers` in this process."""

    model: str = Field(min_length=1, coerce_numbers_to_str=True)
    url: str | None = None
    vllm: bool = False
    device: Device | None = None

    @model_validator(mode="after")
    def _one_back_end(self) -> Self:
        if self.url and self.vllm:
            raise ValueError("vllm runs the model here, so it does not go with a server's address")
        return self


def open_model(model: str | Path | ModelSpec | Generator, device: Device | None = None) -> Generator:
    """The back end for a model's name or `ModelSpec`. `device` holds unless the spec has its own.

    No weights are loaded, but a model that does not exist and a key that is not set are refused.
    """
    if isinstance(model, str | Path):
        return LocalModel(model, device)
    if not isinstance(model, ModelSpec):
        return model
    if model.url:
        return RemoteModel(Server(**model.model_dump(include=set(Server.model_fields))))
    return (VllmModel if model.vllm else LocalModel)(model.model, model.device or device)
