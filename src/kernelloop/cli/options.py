"""Options that several commands take alike: the judge's, and where a model runs."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kernelloop.cli import common
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.policy import SHIPPED, Generator, ModelSpec, open_model
from kernelloop.sandbox.types import Device

UrlOption = Annotated[str | None, typer.Option(help="An OpenAI-compatible server of --model.", show_default="local")]
VllmOption = Annotated[bool, typer.Option("--vllm", help="Generate with vLLM, on one GPU.")]
CHECKS = {
    "policy": common.PolicyOption,
    "sanitize": common.SanitizeOption,
    "narrow_products": common.NarrowProductsOption,
}


def judging(**further: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the judge's usual options and `further` ones. Its first parameter gets their values."""
    types = {"device": common.DeviceOption, "timeout": common.TimeoutOption, **further}
    types |= {"url": common.JudgeOption, "unsafe_no_jail": common.NoJailOption}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            command({name: values.pop(name) for name in types}, **values)

        _, *own = inspect.signature(command).parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, kind, default=None, annotation=option) for name, option in types.items()]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return run

    return decorate


def opened(model: str, url: str | None, vllm: bool, device: Device | None) -> Generator:
    if url and model == SHIPPED:
        raise UserError("--model-url needs --model: the name that the server has for it")
    spec = validate(ModelSpec, {"model": model, "url": url, "vllm": vllm}, "--model-url" if url else "--model")
    return open_model(spec, device)
