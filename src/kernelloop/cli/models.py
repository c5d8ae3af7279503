"""The options that say where a command's model runs."""

from typing import Annotated

import typer

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.policy import SHIPPED, Generator, ModelSpec, open_model
from kernelloop.sandbox.types import Device

UrlOption = Annotated[str | None, typer.Option(help="An OpenAI-compatible server of --model.", show_default="local")]
VllmOption = Annotated[bool, typer.Option("--vllm", help="Generate with vLLM, on one GPU.")]


def opened(model: str, url: str | None, vllm: bool, device: Device | None) -> Generator:
    if url and model == SHIPPED:
        raise UserError("--model-url needs --model: the name that the server has for it")
    spec = validate(ModelSpec, {"model": model, "url": url, "vllm": vllm}, "--model-url" if url else "--model")
    return open_model(spec, device)
