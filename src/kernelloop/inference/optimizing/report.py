"""What became of each fragment. This does not import torch."""

from dataclasses import dataclass, field, fields
from typing import Any

from kernelloop.core.progress import printable
from kernelloop.sandbox import Verdict


@dataclass
class FragmentReport:
    """One distinct fragment. Times are of one copy, with its backward pass if it has one, and None without a GPU."""

    name: str
    inputs: str
    count: int
    verdict: Verdict
    """`no_code` if nobody answered it; the message says why."""
    origin: str = ""
    file: str | None = None
    backward: Verdict | None = None
    """On the kernel for its gradients, where they are needed."""
    eager_ms: float | None = None
    compile_ms: float | None = None
    kernel_ms: float | None = None
    kept: bool = False
    note: str = ""
    """Why its kernel is not in use."""

    def as_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {
            key: each.model_dump(mode="json") if isinstance(each, Verdict) else each for key, each in values.items()
        }


@dataclass(repr=False, eq=False)
class Report(list[FragmentReport]):
    """The fragments, the costliest of each graph first. Printed, it is a table."""

    uncaptured: list[str] = field(default_factory=list)
    """Each line that runs in PyTorch, and why."""
    notes: list[str] = field(default_factory=list)
    """What was found of each graph as a whole."""

    @property
    def fragments(self) -> list[FragmentReport]:
        return list(self)

    def as_json(self) -> dict[str, Any]:
        fragments = [each.as_json() for each in self]
        return {"version": 1, "fragments": fragments, "uncaptured": self.uncaptured, "notes": self.notes}

    def __str__(self) -> str:
        rows = [["fragment", "input", "copies", "eager ms", "compile ms", "kernel ms", "origin", "verdict", "in use"]]
        for each in self:
            times = (
                "-" if time is None else f"{time:.4f}" for time in (each.eager_ms, each.compile_ms, each.kernel_ms)
            )
            verdict = each.verdict.status + (f", backward {each.backward.status}" if each.backward else "")
            used = "yes" if each.kept else f"no: {each.note[:100]}"
            rows.append([each.name, each.inputs, str(each.count), *times, each.origin or "-", verdict, used])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self else ["No fragments."]
        return "\n".join(map(printable, [*table, *(f"In PyTorch: {line}" for line in self.uncaptured), *self.notes]))
