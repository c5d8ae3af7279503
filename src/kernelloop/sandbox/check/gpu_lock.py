"""How the workers of one GPU share it: they check side by side, and each times alone."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Callable, Iterator

import torch

from kernelloop.sandbox.types import Refusal, Status


class Watchdog:
    """Calls `expire` from a thread of its own when a time limit passes. A GPU kernel cannot be interrupted."""

    def __init__(self, expire: Callable[[Refusal], None]) -> None:
        self._limits: list[tuple[float, Refusal]] = []
        self._waited = 0.0
        self._paused = False
        threading.Thread(target=self._watch, args=[expire], daemon=True).start()

    def _now(self) -> float:
        return time.monotonic() - self._waited

    def _watch(self, expire: Callable[[Refusal], None]) -> None:
        while True:
            time.sleep(0.1)
            for deadline, refusal in list(self._limits):
                if not self._paused and self._now() > deadline:
                    expire(refusal)

    @contextlib.contextmanager
    def limit(self, seconds: float, status: Status, what: str) -> Iterator[None]:
        self._limits.append((self._now() + seconds, Refusal(status, f"{what} did not finish within {seconds:.3g} s")))
        try:
            yield
        finally:
            self._limits.pop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused, start = True, time.monotonic()
        try:
            yield
        finally:
            self._waited += time.monotonic() - start
            self._paused = False

    @property
    def waited(self) -> float:
        return self._waited


class GpuLock:
    """A reader-writer lock from two file locks, which are freed if a worker dies. Without files it does nothing."""

    def __init__(self, fds: list[int], watchdog: Watchdog) -> None:
        self._fds, self._watchdog = fds, watchdog
        self._mode = fcntl.LOCK_UN

    def _take(self, mode: int) -> None:
        """Those who want to be alone hold the gate open for each other and shut to the rest, who then enter together.

        Checks and timings thus come in batches. Taking turns one by one would leave the checks nothing to overlap with.
        """
        if self._fds and mode != self._mode:
            gate, room = self._fds
            with contextlib.suppress(RuntimeError):
                torch.cuda.synchronize()
            with self._watchdog.paused():
                fcntl.flock(room, fcntl.LOCK_UN)
                fcntl.flock(gate, fcntl.LOCK_UN)
                if mode != fcntl.LOCK_UN:
                    fcntl.flock(gate, fcntl.LOCK_SH if mode == fcntl.LOCK_EX else fcntl.LOCK_EX)
                    fcntl.flock(room, mode)
                if mode == fcntl.LOCK_SH:
                    fcntl.flock(gate, fcntl.LOCK_UN)
        self._mode = mode

    @contextlib.contextmanager
    def _holding(self, mode: int) -> Iterator[None]:
        before = self._mode
        self._take(mode)
        try:
            yield
        finally:
            self._take(before)

    @property
    def is_alone(self) -> bool:
        return self._mode == fcntl.LOCK_EX

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_EX)

    def away(self) -> contextlib.AbstractContextManager[None]:
        """For long work on the host."""
        return self._holding(fcntl.LOCK_UN)

    def together(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_SH)
