"""The host's loop: it queues launches, and reads the tokens that they chose."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

QUEUED_STEPS = 4
"""The host keeps this many launches ahead of the tokens that it has read."""


class Steps:
    """Launches up to `count` steps, and yields the tokens of each. A GPU never waits for the reader."""

    def __init__(self, step: Any, first: list[int], count: int, device: torch.device) -> None:
        self._step, self._count, self._device = step, count, device
        # Each row starts on 16 bytes, since Triton compiles anew for an argument that does not.
        self._tokens = torch.zeros(count + 1, 8, dtype=torch.int64, device=device)[:, : len(first)]
        self._tokens[0] = torch.tensor(first)
        self.started = 0.0
        """When the first step began, by `time.perf_counter`."""

    def __iter__(self) -> Iterator[list[int]]:
        return self._on_gpu() if self._device.type == "cuda" else self._on_cpu()

    def _on_cpu(self) -> Iterator[list[int]]:
        self.started = time.perf_counter()
        for index in range(self._count):
            self._step(self._tokens[index], self._tokens[index + 1])
            yield self._tokens[index + 1].tolist()

    def _on_gpu(self) -> Iterator[list[int]]:
        queued: deque[torch.cuda.Event] = deque()
        launches, reads = torch.cuda.current_stream(self._device), torch.cuda.Stream(self._device)
        launches.synchronize()
        for done in range(self._count):
            for index in range(done + len(queued), min(done + QUEUED_STEPS, self._count)):
                with torch.cuda.stream(launches), torch.cuda.device(self._device):
                    self._step(self._tokens[index], self._tokens[index + 1])
                if index == 0:
                    self.started = time.perf_counter()  # The kernel has been compiled, and is just starting.
                queued.append(launches.record_event())
            queued.popleft().synchronize()
            with torch.cuda.stream(reads):  # So that the copy does not wait for the steps that are queued.
                chosen = self._tokens[done + 1].tolist()
            yield chosen
