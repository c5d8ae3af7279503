"""Ending a whole run in good order, at a time limit or on SIGTERM.

Outside training, work is saved as it is done, so the run ends at once. A trainer first finishes its batch, and saves.
"""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

EXIT_STATUS = 75
"""`EX_TEMPFAIL`: try again."""


class Stopped(KeyboardInterrupt):
    """The run was told to stop, and can continue. As an interrupt, it passes every handler of errors."""


@dataclass
class _Limit:
    """This process's state."""

    deadline: float = math.inf
    reason: str = "the time limit was reached"
    training: bool = False


_limit = _Limit()


@contextmanager
def limited(seconds: float | None) -> Iterator[None]:
    """Within the block, SIGTERM or the end of `seconds` leads to `Stopped`. Only for the main thread."""
    global _limit

    def stop(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            first, _limit.deadline, _limit.reason = not due(), -math.inf, "it got SIGTERM"
            signal.setitimer(signal.ITIMER_REAL, 0)
            if not first:  # It is stopping already, and must be left to tidy up.
                return
        if not _limit.training:
            raise stopped()

    def try_again(lost: Any) -> None:
        """Python drops an exception that is raised within a finalizer."""
        if isinstance(lost.exc_value, Stopped):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        else:
            report(lost)

    report, sys.unraisablehook = sys.unraisablehook, try_again
    before = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGALRM)}
    timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        if seconds is not None:
            _limit.deadline = time.monotonic() + seconds
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        for number, handler in before.items():
            signal.signal(number, handler)
        sys.unraisablehook, _limit = report, _Limit()


@contextmanager
def deferred() -> Iterator[None]:
    """A block that asks `due` by itself, and is not interrupted."""
    _limit.training = True
    try:
        yield
    except Exception as error:
        if _limit.deadline > -math.inf:
            raise
        raise stopped() from error  # A SIGTERM to the whole job ends the data loader's workers too.
    else:
        if due():
            raise stopped()
    finally:
        _limit.training = False


def due(within: float = 0.0) -> bool:
    """Whether the run must have stopped that many seconds from now."""
    return time.monotonic() + within >= _limit.deadline


def stopped(saved: str = "") -> Stopped:
    signal.setitimer(signal.ITIMER_REAL, 0)  # A trainer stops ahead of the limit, which must not strike again.
    return Stopped(f"Stopped, since {_limit.reason}. {saved}The same command continues the run.")
