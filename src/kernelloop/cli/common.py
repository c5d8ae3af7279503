"""What all commands share: the judge's options, and how errors reach the user."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.progress import printable
from kernelloop.sandbox import Settings
from kernelloop.sandbox.types import Baseline, Device, Engine, Policy, Protocol

DeviceOption = Annotated[Device | None, typer.Option(help="Where answers run.", show_default="cuda if present")]
TimeoutOption = Annotated[float | None, typer.Option(help="Seconds for each stage of an answer.", show_default="60")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line, and all else on stderr.")]
EngineOption = Annotated[Engine | None, typer.Option(show_default="replay on a GPU, else interpret")]
PolicyOption = Annotated[Policy | None, typer.Option(help="What may be left to PyTorch.", show_default="library")]
ProtocolOption = Annotated[
    Protocol | None, typer.Option(help="Whose checks and timing to use.", show_default="kernelloop")
]
BaselineOption = Annotated[Baseline | None, typer.Option(help="What speedups are over.", show_default="eager")]
ExtraShapesOption = Annotated[int | None, typer.Option(help="Also check this many shapes that the task does not show.")]
SanitizeOption = Annotated[
    bool | None, typer.Option("--sanitize", help="On a GPU too, look for races, stray reads and false hints.")
]
NarrowProductsOption = Annotated[
    bool | None, typer.Option("--narrow-products", help="Allow products narrower than the task's precision.")
]
JudgeOption = Annotated[
    str | None,
    typer.Option("--judge", metavar="URL", help="A `kernelloop serve` or a Dask scheduler.", show_default="in-process"),
]
OutageOption = Annotated[
    float | None, typer.Option(help="How long to wait for a --judge that has gone away.", show_default="300")
]
NoJailOption = Annotated[
    bool | None, typer.Option("--unsafe-no-jail", help="Run tasks and answers with all of your rights.")
]


def settings(base: Settings | None = None, **options: Any) -> Settings:
    """`base`, or the defaults, with the options that the user gave."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return Settings(**(base.model_dump(exclude_unset=True) if base else {}) | given)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def run_main(command: Callable[[], object]) -> None:
    """Run a command; bad input ends it with one line and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name or a message may hold what the locale cannot spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except UserError as error:
        print("error:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
