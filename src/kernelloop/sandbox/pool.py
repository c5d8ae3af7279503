"""The workers, as the judge sees them: each is kept warm, and replaced in the background when it is spent."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from kernelloop.sandbox.jobs import MIN_TASK_SECONDS, Job, Reply, Shift
from kernelloop.sandbox.process.jail import Limits
from kernelloop.sandbox.process.nursery import START_SECONDS, Child, Nursery
from kernelloop.sandbox.process.wire import Broken

T = TypeVar("T")
BACKSTOP_TIMEOUTS = 10
"""A worker keeps its own time limits. This is for one that cannot, and counts each neighbour that it may wait for."""


class Line(Generic[T]):
    """Hands things out in the order in which they were asked for. With a `Queue`, a busy thread can starve the rest."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = list(items)
        self._waiting: deque[Future[T]] = deque()
        self._lock = threading.Lock()

    def get(self) -> T:
        with self._lock:
            if self._items:
                return self._items.pop()  # The one that was used last is the warmest.
            self._waiting.append(turn := Future[T]())
        return turn.result()

    def put(self, item: T) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().set_result(item)
            else:
                self._items.append(item)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[T]:
        item = self.get()
        try:
            yield item
        finally:
            self.put(item)


class WorkerLost(Exception):
    """A worker died or fell silent."""


@dataclass
class Seat:
    gpu: int | None
    child: Child | None = None
    """None until it is first needed, or if it could not be started."""


class Pool:
    def __init__(self, nursery: Nursery, shift: Shift, gpus: Sequence[int | None]) -> None:
        self._nursery, self._shift, self.size = nursery, shift, len(gpus)
        self._free: Line[Seat] = Line()
        for gpu in gpus:
            self._renew(Seat(gpu))

    @contextlib.contextmanager
    def seat(self) -> Iterator[Seat]:
        seat = self._free.get()
        try:
            yield seat
        finally:
            if seat.child is None:
                self._renew(seat)
            else:
                self._free.put(seat)

    def run(self, seat: Seat, job: Job, blob: bytes = b"", fds: Sequence[int] = ()) -> Reply:
        child = self._hand_over(seat, job, blob, fds)
        try:
            patience = BACKSTOP_TIMEOUTS * max(self._shift.settings.timeout, MIN_TASK_SECONDS) * self.size
            reply = Reply.model_validate_json(child.channel.receive(timeout=patience).text)
        except (Broken, TimeoutError, ValueError):
            seat.child, ending = None, child.stop(dying=True)
            raise WorkerLost(f"the worker {ending.reason or 'stopped answering'}. {ending.output[-1200:]}") from None
        if reply.spent:
            self.retire(seat)
        return reply

    def _hand_over(self, seat: Seat, job: Job, blob: bytes, fds: Sequence[int]) -> Child:
        """A worker that died while it was idle is replaced, at no cost to the job."""
        while True:
            fresh = seat.child is None
            child = seat.child = seat.child or self._start(seat.gpu)
            try:
                child.channel.send(job, blob, fds)
                child.channel.receive(timeout=START_SECONDS)
                return child
            except (Broken, TimeoutError):
                self.retire(seat)
                if fresh:
                    raise WorkerLost("a new worker did not take its job") from None

    def close(self) -> None:
        """Ends each worker once it is free."""
        for _ in range(self.size):
            self.retire(self._free.get())

    def retire(self, seat: Seat) -> None:
        child, seat.child = seat.child, None
        if child is not None:
            threading.Thread(target=child.stop, daemon=True).start()

    def _renew(self, seat: Seat) -> None:
        """A CUDA context takes a second or two, during which the other workers carry on."""

        def start() -> None:
            with contextlib.suppress(WorkerLost, Broken, OSError):  # The next job tries again, and reports it.
                seat.child = self._start(seat.gpu)
            self._free.put(seat)

        if seat.gpu is None:
            self._free.put(seat)
        else:
            threading.Thread(target=start, daemon=True).start()

    def _start(self, gpu: int | None) -> Child:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        child = self._nursery.start(
            "work", Limits(memory=memory, disk=8 << 30, tasks=256, output=None, gpu=gpu, trusted=True)
        )
        names = [] if gpu is None else [f"gpu{gpu}.gate", f"gpu{gpu}.room"]
        locks = [os.open(self._nursery.root / name, os.O_CREAT | os.O_RDONLY | os.O_CLOEXEC, 0o600) for name in names]
        try:
            child.channel.send(self._shift, fds=locks)
            child.channel.receive(timeout=START_SECONDS)
        except (Broken, TimeoutError):
            ending = child.stop(dying=True)
            raise WorkerLost(f"a worker could not start: it {ending.reason}. {ending.output[-1200:]}") from None
        finally:
            for lock in locks:
                os.close(lock)
        return child
