"""What a user may set. This does not import torch."""

from pathlib import Path

from pydantic import Field

from kernelloop.core.record import Record
from kernelloop.search.writer import MAX_BUDGET


class OptimizeOptions(Record):
    """The keywords of `optimize`, and the `options` of the back end. `docs/optimize.md` explains each."""

    seconds: float = Field(default=120, ge=0)
    """No fragment's search starts after this long. With 0, only saved kernels are used."""
    verdicts: int = Field(default=6, ge=1, le=MAX_BUDGET)
    folder: Path | None = None
    model: str | None = None
    """Asked for the fragments that the writer cannot answer."""
    cuda_graphs: bool = False
    """The caller captures calls in a CUDA graph, so the host's time does not count."""
    quiet: bool = False
