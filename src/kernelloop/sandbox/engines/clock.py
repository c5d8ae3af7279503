"""Device time, by one method for the answer and the baseline: a CUDA graph, on a cold L2."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

from kernelloop.sandbox.engines.driver import checked, cuda

T = TypeVar("T")
KEPT_MEMORY, KEPT_BY_ALL = 2 << 30, 12 << 30
"""Cached memory that a worker may keep between jobs, and that all of a GPU's may."""
_kept = KEPT_MEMORY


@functools.cache
@torch.inference_mode(False)  # Tasks that differentiate are judged outside it, and share this.
def _ballast() -> Tensor:
    return torch.zeros(3 * torch.cuda.get_device_properties().L2_cache_size // 4, device="cuda")


@functools.cache
def _anchor() -> torch.cuda.CUDAGraph:
    """A graph whose memory all the others borrow, which saves each a trip to the driver."""
    graph, ballast = torch.cuda.CUDAGraph(), _ballast()
    graph.capture_begin()
    ballast[0].zero_()
    graph.capture_end()
    return graph


@functools.cache
def _has_persisting_l2() -> bool:
    """Cards before Ampere and MIG slices have none, and refuse to reset it."""
    size = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE
    if not checked(cuda.cuDeviceGetAttribute(size, checked(cuda.cuCtxGetDevice()))):
        return False
    return bool(cuda.cuCtxResetPersistingL2Cache()[0] == cuda.CUresult.CUDA_SUCCESS)


def chill() -> None:
    """Push everything out of L2 by reading: writing would leave dirty lines for the timed code to pay for."""
    _ballast().sum()


def events(external: bool = False) -> tuple[Any, Any]:
    start, end = (torch.cuda.Event(enable_timing=True, external=external) for _ in range(2))
    return start, end


@contextlib.contextmanager
def stopwatch(readings: list[tuple[Any, Any]]) -> Iterator[None]:
    """Time one stretch on a cold L2. Outside a graph, the host's delays count if they outlast the clearing of it."""
    start, end = events(external=torch.cuda.is_current_stream_capturing())
    chill()
    start.record()
    yield
    end.record()
    readings.append((start, end))


def milliseconds(readings: list[tuple[Any, Any]]) -> list[float]:
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in readings]


class TimedGraph(Generic[T]):
    """`work` between two events, all inside the graph, where a busy host cannot stretch the gap."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._start, self._end = events(external=True)
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool=_anchor().pool())
        try:
            chill()
            self._start.record()
            self.result = work()
            self._end.record()
        finally:
            self._graph.capture_end()

    def time(self) -> float:
        if _has_persisting_l2():
            checked(cuda.cuCtxResetPersistingL2Cache())
        self._graph.replay()
        torch.cuda.current_stream().synchronize()
        return float(self._start.elapsed_time(self._end))


def memory(kind: Literal["reserved", "allocated"]) -> int:
    """As `torch.cuda.memory_reserved` and its sibling, which take half a millisecond to flatten all statistics."""
    return int(torch.cuda.memory_stats_as_nested_dict()[f"{kind}_bytes"]["all"]["current"])


def share_memory(workers: int) -> None:
    """So that more workers leave a large task no less room."""
    global _kept
    _kept = min(KEPT_MEMORY, KEPT_BY_ALL // workers)


def trim_memory() -> None:
    """Hand back cached memory once there is much of it: graphs, other tensors and other workers cannot share it."""
    if memory("reserved") > _kept:
        _anchor.cache_clear()
        torch.cuda.empty_cache()


def wall(work: Callable[[], object]) -> float:
    """Milliseconds for code that cannot be a graph, as KernelBench takes them: the host's share counts."""
    start, end = events()
    torch.cuda.synchronize()
    _ballast().fill_(0)
    start.record()
    work()
    end.record()
    return milliseconds([(start, end)])[0]
