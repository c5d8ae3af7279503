"""Progress on standard error: a bar in a terminal, and an occasional plain line in a log."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from rich import progress as bars
from rich.console import Console

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 20.0
_UNITS = ((86_400, "days"), (3600, "h"), (60, "min"))
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, line breaks, marks that reverse text, and halves of characters, which cannot be encoded."""


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would act on."""
    return UNPRINTABLE.sub(" ", text)


def say(text: str) -> None:
    """One line of plain text on standard error, above any bar."""
    print(printable(text), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """In the largest unit of which it is at least two."""
    size, unit = next((pair for pair in _UNITS if seconds >= 2 * pair[0]), (1, "s"))
    return f"{seconds / size:.3g} {unit}"


class Progress:
    """Counts work up to `total`, of which an earlier run finished `done`.

    with Progress("Judging", total=100) as progress:
        progress.advance(note="62% correct")
    """

    def __init__(self, title: str, total: int | None = None, done: int = 0) -> None:
        self.title, self.total, self.done, self.note = title, total, done, ""
        self._started = self._printed = time.monotonic()
        self._bar = _make_bar() if sys.stderr.isatty() else None
        if self._bar is not None:
            self._row = self._bar.add_task(printable(title), total=total, completed=done, note="")

    def advance(self, count: int = 1, note: str | None = None) -> None:
        self.done += count
        self.note = self.note if note is None else printable(note)
        if self._bar is not None:
            self._bar.update(self._row, completed=self.done, note=self.note)
        elif self.done != self.total and time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
            self._print()

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif error is None:
            self._print()

    def _print(self) -> None:
        self._printed = time.monotonic()
        count = f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"
        say(f"{self.title}: {count} in {self._printed - self._started:.0f} s{', ' if self.note else ''}{self.note}")


def track(items: Iterable[T], title: str, total: int | None = None, done: int = 0) -> Iterator[T]:
    """`items`, counted as they pass."""
    with Progress(title, total, done) as progress:
        for item in items:
            yield item
            progress.advance()


def _make_bar() -> bars.Progress:
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
