"""Timing the reference, in the ways that an answer is held against it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from kernelloop.sandbox.check import tolerance
from kernelloop.sandbox.check.admission import secret
from kernelloop.sandbox.check.gpu_lock import GpuLock
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.timing import repeat, typical
from kernelloop.sandbox.engines import clock
from kernelloop.sandbox.process.wire import MAX_BLOB
from kernelloop.sandbox.protocol.jobs import BaselineTime, Variant
from kernelloop.sandbox.types import Baseline, Baselines, Refusal

COPIED_BYTES = 1 << 30
INDUCTOR_OPTIONS: dict[str, Any] = {"autotune_local_cache": False}
"""Saved code would keep that cache's path, in one worker's folder, and write to it from another worker's jail."""


def time_one(reference: Reference, baseline: Baseline, gpu_lock: GpuLock, graph: bool) -> BaselineTime:
    clock.trim_memory()
    model: Any = reference.model()
    inputs = reference.inputs(Variant(seed=secret()))
    if baseline == "compile":
        model = compiled(model)

    def work() -> None:
        reference.forward(model, inputs)

    with tolerance.libraries(reference.info.trace.precision, reference.as_kernelbench):
        # A job that is alone is large, and would leave its tensors in the way of the next.
        with gpu_lock.away() if baseline == "compile" and not gpu_lock.is_alone else contextlib.nullcontext():
            work()
        graphed = graph and not waits_for_host(work)
        clock.trim_memory()
        call = clock.TimedGraph(work).time if graphed else lambda: clock.wall(work)
        with gpu_lock.alone():
            times = repeat(call, reference.as_kernelbench)
    return BaselineTime(milliseconds=typical(times, reference.as_kernelbench), graphed=graphed)


def compiled(model: Any) -> Any:
    """A deep model may name a method that it repeats, since compiling each call of it anew takes minutes."""
    torch.compiler.reset()
    name = getattr(model, "repeated_method", None)
    if name is None:
        return torch.compile(model, dynamic=False, options=INDUCTOR_OPTIONS)
    setattr(model, name, torch.compile(getattr(model, name), dynamic=False, options=INDUCTOR_OPTIONS))
    return model


def load_compiled(compiled: bytes) -> None:
    """Fill Inductor's caches from `save_compiled`, and forget what earlier tasks left to be saved."""
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.clear()
    if compiled:
        torch.compiler.load_cache_artifacts(compiled)


def save_compiled() -> bytes:
    saved = torch.compiler.save_cache_artifacts()
    return saved[0] if saved and len(saved[0]) <= MAX_BLOB else b""


def waits_for_host(work: Callable[[], object]) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except Exception:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def time_all(reference: Reference, gpu_lock: GpuLock) -> Baselines:
    eager, graph = (time_one(reference, "eager", gpu_lock, graph).milliseconds for graph in (False, True))
    try:
        fused = time_one(reference, "compile", gpu_lock, graph=True).milliseconds
    except Refusal:
        fused = None
    return Baselines(eager_ms=eager, graph_ms=graph, compile_ms=fused, copy_tb_s=_copy_rate(gpu_lock))


def _copy_rate(gpu_lock: GpuLock) -> float:
    source, target = torch.rand(2, COPIED_BYTES // 4, device="cuda")
    call = clock.TimedGraph(lambda: target.copy_(source)).time
    with gpu_lock.alone():
        return 2 * COPIED_BYTES / typical(repeat(call, False), False) / 1e9
