"""The workers, as the judge sees them: each is kept warm, and replaced in the background when it is spent."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from kernelloop.sandbox.process import cgroup
from kernelloop.sandbox.process.fork_server import START_SECONDS, Child, ForkServer
from kernelloop.sandbox.process.jail import Limits
from kernelloop.sandbox.process.wire import Broken
from kernelloop.sandbox.protocol.jobs import MIN_TASK_SECONDS, Job, JobReply, OutOfMemory, WorkerConfig

T = TypeVar("T")
BACKSTOP_TIMEOUTS = 10
"""A worker keeps its own time limits. This is for one that cannot, and counts each neighbour that it may wait for."""


class FairQueue(Generic[T]):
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
class WorkerSlot:
    """A place for one worker."""

    gpu: int | None
    child: Child | None = None
    """None until it is first needed, or if it could not be started."""


class Pool:
    """Hands each job to a free worker."""

    def __init__(self, fork_server: ForkServer, config: WorkerConfig, gpus: Sequence[int | None]) -> None:
        self._fork_server, self._config, self.size = fork_server, config, len(gpus)
        self._free: FairQueue[WorkerSlot] = FairQueue()
        for gpu in gpus:
            self._renew(WorkerSlot(gpu))

    @contextlib.contextmanager
    def slot(self) -> Iterator[WorkerSlot]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            if slot.child is None:
                self._renew(slot)
            else:
                self._free.put(slot)

    def run(self, slot: WorkerSlot, job: Job, blob: bytes = b"", fds: Sequence[int] = ()) -> tuple[JobReply, bytes]:
        child = self._hand_over(slot, job, blob, fds)
        try:
            patience = BACKSTOP_TIMEOUTS * max(self._config.settings.timeout, MIN_TASK_SECONDS) * self.size
            message = child.channel.receive(timeout=patience)
            reply = JobReply.model_validate_json(message.text)
        except (Broken, TimeoutError, ValueError):
            slot.child, ending = None, child.stop(dying=True)
            raise WorkerLost(f"the worker {ending.reason or 'stopped answering'}. {ending.output[-1200:]}") from None
        if reply.spent:
            self.retire(slot, wait=isinstance(reply.result, OutOfMemory))
        return reply, message.blob

    def _hand_over(self, slot: WorkerSlot, job: Job, blob: bytes, fds: Sequence[int]) -> Child:
        """A worker that died while it was idle is replaced, at no cost to the job."""
        while True:
            fresh = slot.child is None
            child = slot.child = slot.child or self._start(slot.gpu)
            try:
                child.channel.send(job, blob, fds)
                child.channel.receive(timeout=START_SECONDS)
                return child
            except (Broken, TimeoutError):
                self.retire(slot)
                if fresh:
                    raise WorkerLost("a new worker did not take its job") from None

    def close(self) -> None:
        """Ends each worker once it is free."""
        for _ in range(self.size):
            self.retire(self._free.get())

    def retire(self, slot: WorkerSlot, wait: bool = False) -> None:
        """End its worker. With `wait`, its memory is free when this returns."""
        child, slot.child = slot.child, None
        if child is not None and wait:
            child.stop()
        elif child is not None:
            threading.Thread(target=child.stop, daemon=True).start()

    def _renew(self, slot: WorkerSlot) -> None:
        """A CUDA context takes a second or two, during which the other workers carry on."""

        def start() -> None:
            with contextlib.suppress(WorkerLost, Broken, OSError):  # The next job tries again, and reports it.
                slot.child = self._start(slot.gpu)
            self._free.put(slot)

        if slot.gpu is None:
            self._free.put(slot)
        else:
            threading.Thread(target=start, daemon=True).start()

    def _start(self, gpu: int | None) -> Child:
        memory = cgroup.memory() // 2
        child = self._fork_server.start(
            "work", Limits(memory=memory, disk=8 << 30, tasks=256, output=None, gpu=gpu, trusted=True)
        )
        names = [] if gpu is None else [f"gpu{gpu}.gate", f"gpu{gpu}.room"]
        locks = [self._fork_server.open_lock(name) for name in names]
        try:
            child.channel.send(self._config, fds=locks)
            child.channel.receive(timeout=START_SECONDS)
        except (Broken, TimeoutError):
            ending = child.stop(dying=True)
            raise WorkerLost(f"a worker could not start: it {ending.reason}. {ending.output[-1200:]}") from None
        finally:
            for lock in locks:
                os.close(lock)
        return child
