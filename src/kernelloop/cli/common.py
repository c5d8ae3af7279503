"""What all commands share: the options for the judge and the model, and how errors reach the user."""

import functools
import inspect
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.progress import printable
from kernelloop.policy import SHIPPED, Generator, ModelSpec, open_model
from kernelloop.sandbox import Settings
from kernelloop.sandbox.types import Baseline, Device, Engine, Policy, Protocol

Command = Callable[..., None]
DeviceOption = Annotated[Device | None, typer.Option(help="Where answers run.", show_default="cuda if present")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line, and all else on stderr.")]
UrlOption = Annotated[str | None, typer.Option(help="An OpenAI-compatible server of --model.", show_default="local")]
VllmOption = Annotated[bool, typer.Option("--vllm", help="Generate with vLLM, on one GPU.")]

_JUDGE_OPTIONS = {
    "engine": (Engine, typer.Option(show_default="replay on a GPU, else interpret")),
    "policy": (Policy, typer.Option(help="What may be left to PyTorch.", show_default="library")),
    "protocol": (Protocol, typer.Option(help="Whose checks and timing to use.", show_default="kernelloop")),
    "baseline": (Baseline, typer.Option(help="What speedups are over.", show_default="eager")),
    "extra_shapes": (int, typer.Option(help="Also check this many shapes that the task does not show.")),
    "sanitize": (bool, typer.Option("--sanitize", help="On a GPU too, look for races, stray reads and false hints.")),
    "narrow_products": (bool, typer.Option("--narrow-products", help="Allow products below the task's precision.")),
    "timeout": (float, typer.Option(help="Seconds for each stage of an answer.", show_default="60")),
    "workers_per_gpu": (int, typer.Option("--workers", help="The judge's workers on each GPU.", show_default="6")),
    "url": (str, typer.Option("--judge", metavar="URL", help="Judge at a `kernelloop serve` or a Dask scheduler.")),
    "outage_seconds": (float, typer.Option(help="How long to wait for a --judge that is away.", show_default="300")),
    "unsafe_no_jail": (bool, typer.Option("--unsafe-no-jail", help="Run tasks and answers with all of your rights.")),
}
CHECKS = ("policy", "sanitize", "narrow_products")


def judging(*further: str) -> Callable[[Command], Command]:
    """Give a command the judge's usual options and `further` ones. Its first parameter gets their values."""
    types: dict[str, Any] = {"device": DeviceOption}
    for name in ("timeout", *further, "url", "unsafe_no_jail"):
        kind, option = _JUDGE_OPTIONS[name]
        types[name] = Annotated[kind | None, option]  # type: ignore[operator]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            command({name: values.pop(name) for name in types}, **values)

        _, *own = inspect.signature(command).parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None, annotation=option) for name, option in types.items()]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return run

    return decorate


def given(**options: Any) -> dict[str, Any]:
    """The options that the user did not leave out."""
    return {name: value for name, value in options.items() if value is not None}


def parse_levels(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--levels takes numbers such as 1,2, not '{text}'") from None


def settings(base: Settings | None = None, **options: Any) -> Settings:
    """`base`, or the defaults, with the options that the user gave."""
    return validate(Settings, (base.model_dump(exclude_unset=True) if base else {}) | given(**options), "options")


def opened(model: str, url: str | None, vllm: bool, device: Device | None) -> Generator:
    return open_model(model_spec(model, url, vllm), device)


def model_spec(model: str, url: str | None, vllm: bool) -> ModelSpec:
    if url and model == SHIPPED:
        raise UserError("--model-url needs --model: the name that the server has for it")
    return validate(ModelSpec, {"model": model, "url": url, "vllm": vllm}, "--model-url" if url else "--model")


@contextmanager
def errors_as_lines() -> Iterator[None]:
    """Around a command, or as its decorator: bad input ends it with one line and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name or a message may hold what the locale cannot spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except UserError as error:
        print("error:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def run_main(command: Callable[[], object]) -> None:
    with errors_as_lines():
        command()
