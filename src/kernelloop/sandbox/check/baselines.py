"""Timing the reference, in the ways that an answer is held against it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from kernelloop.sandbox.check import tolerance
from kernelloop.sandbox.check.admission import secret
from kernelloop.sandbox.check.gpu_lock import GpuLock
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.timing import repeat, typical
from kernelloop.sandbox.engines import clock
from kernelloop.sandbox.engines.base import Tensors
from kernelloop.sandbox.process.wire import MAX_BLOB
from kernelloop.sandbox.protocol.jobs import BaselineTime, Variant
from kernelloop.sandbox.record.tensors import spec_bytes
from kernelloop.sandbox.types import Baseline, Baselines, Refusal

COPIED_BYTES, LARGE_WEIGHTS = 1 << 30, 3 << 30
INDUCTOR_OPTIONS: dict[str, Any] = {"autotune_local_cache": False}
"""Saved code would keep that cache's path, in one worker's folder, and write to it from another worker's jail."""
MAX_AUTOTUNE = {"max_autotune": True, "coordinate_descent_tuning": True}
"""What that mode sets, but for its CUDA graph: the judge makes its own."""
PARKED_BYTES = 5 << 30
"""A worker that holds no more than this leaves the GPU to others while Inductor tunes a kernel."""


def time_one(reference: Reference, baseline: Baseline, gpu_lock: GpuLock, graph: bool) -> BaselineTime:
    clock.trim_memory()
    variant = Variant(seed=secret())
    with tolerance.libraries(reference.info.trace.precision, reference.as_kernelbench):
        if baseline == "eager":
            model, inputs = reference.model(), reference.inputs(variant)
            reference.forward(model, inputs)
        else:
            model, inputs = compile_aside(reference, variant, gpu_lock, baseline == "max-autotune")

        def work() -> None:
            reference.forward(model, inputs)

        graphed = graph and not waits_for_host(work)
        clock.trim_memory()
        call = clock.TimedGraph(work).time if graphed else lambda: clock.wall(work)
        with gpu_lock.alone():
            times = repeat(call, reference.as_kernelbench)
    return BaselineTime(milliseconds=typical(times, reference.as_kernelbench), graphed=graphed)


def compile_aside(
    reference: Reference, variant: Variant, gpu_lock: GpuLock, max_autotune: bool = False
) -> tuple[Any, Tensors]:
    """The compiled model after its first call, and its inputs. Others have the GPU while the host compiles.

    That call is made alone, since Inductor times its kernels in it. A job that needs the whole GPU would be in the way
    of the next such job, so its inputs give up their memory meanwhile. With large weights it keeps the GPU.
    """
    large, model = gpu_lock.is_alone, reference.model()
    stays = large and sum(map(spec_bytes, reference.info.trace.weights.values())) > LARGE_WEIGHTS
    with contextlib.nullcontext() if stays else gpu_lock.away():
        model = compiled(model, max_autotune)
    inputs, compiling = reference.inputs(variant), contextlib.ExitStack()

    def leave(_: object) -> None:
        nonlocal stays
        if stays:
            return
        if large:
            compiling.enter_context(_emptied(inputs, lambda: reference.inputs(variant)))
            stays = True  # After a graph break, the tensors between the graphs hold memory too.
        compiling.enter_context(gpu_lock.away())

    torch._dynamo.on_compile_start(leave)
    torch._dynamo.on_compile_end(lambda _: compiling.close())
    try:
        with _tuning_in_turns(gpu_lock), gpu_lock.alone():
            reference.forward(model, inputs)
    finally:
        torch._dynamo.callback_handler.clear()
    return model, inputs


@contextlib.contextmanager
def _tuning_in_turns(gpu_lock: GpuLock) -> Iterator[None]:
    """Inductor has the GPU alone whenever it times a kernel, and leaves it while it compiles the next to try."""
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    benchmark, descend = benchmarker.benchmark_gpu, CachingAutotuner.coordinate_descent_tuning

    def benchmark_alone(*args: Any, **kwargs: Any) -> Any:
        with gpu_lock.alone():
            return benchmark(*args, **kwargs)

    def descend_aside(*args: Any, **kwargs: Any) -> Any:
        torch.cuda.empty_cache()
        with gpu_lock.away() if clock.memory("reserved") <= PARKED_BYTES else contextlib.nullcontext():
            return descend(*args, **kwargs)

    with (
        mock.patch.object(benchmarker, "benchmark_gpu", benchmark_alone),
        mock.patch.object(CachingAutotuner, "coordinate_descent_tuning", descend_aside),
    ):
        yield


@contextlib.contextmanager
def _emptied(tensors: Tensors, again: Callable[[], Tensors]) -> Iterator[None]:
    """Within this they have their shapes and strides, but no memory. `again` gives their values anew."""
    sizes = {name: tensor.untyped_storage().nbytes() for name, tensor in tensors.items()}
    sizes = {name: size for name, size in sizes.items() if tensors[name].untyped_storage().resizable()}
    for name in sizes:
        tensors[name].untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    try:
        yield
    finally:
        values = again()
        for name, size in sizes.items():
            tensors[name].untyped_storage().resize_(size).copy_(values.pop(name).untyped_storage())


def compiled(model: Any, max_autotune: bool = False) -> Any:
    """A deep model may name a method that it repeats, since compiling each call of it anew takes minutes."""
    torch.compiler.reset()
    name, options = getattr(model, "repeated_method", None), INDUCTOR_OPTIONS | (MAX_AUTOTUNE if max_autotune else {})
    if name is None:
        return torch.compile(model, dynamic=False, options=options)
    setattr(model, name, torch.compile(getattr(model, name), dynamic=False, options=options))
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
    """Of a kernel that reads and writes. In a graph, `copy_` would go to a copy engine, which is a fifth slower."""
    source, target = torch.rand(2, COPIED_BYTES // 4, device="cuda")
    call = clock.TimedGraph(lambda: torch.neg(source, out=target)).time
    with gpu_lock.alone():
        return 2 * COPIED_BYTES / typical(repeat(call, False), False) / 1e9
