"""All that `optimize` and `Written.load` ask of a GPU in the user's process."""

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from kernelloop.inference.standalone.runtime import load_source
from kernelloop.sandbox.check.baselines import waits_for_host

UNORDERED = "deterministic algorithms are asked for, and a kernel uses atomics"
TIMED_MS = 3
WALL_CALLS, WALL_ROUNDS = 5, 5


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def breaks_determinism(answer: str) -> bool:
    return torch.are_deterministic_algorithms_enabled() and "atomic_" in answer


def kernel_module(answer: str, device: torch.device) -> nn.Module:
    """The answer to a task that has no weights."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    # Inductor sets this at its first kernel, so what ran before would decide where a later process looks.
    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index or 0))
    model: nn.Module = load_source(answer).ModelNew()
    return model.eval().to(device)


def inductor(module: fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Callable[..., Any]:
    """Within `torch.compile`'s back end, just what it would do by itself. Elsewhere, the same for these shapes."""
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    compiled: Any
    if torch._guards.TracingContext.try_get():
        compiled = compile_fx(module, inputs, config_patches=dict(settings))
    else:
        with torch._guards.tracing(torch._guards.TracingContext(FakeTensorMode(shape_env=ShapeEnv()))):
            compiled = compile_fx(copy_of(module), inputs, config_patches=dict(settings), ignore_shape_env=True)
    return compiled


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Inductor changes the graph that it is given. The copy shares the module's tensors."""
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def device_ms(work: Callable[[], object]) -> float:
    """One call's time in a CUDA graph, unless it waits for the host and so cannot be in one."""
    from triton.testing import do_bench_cudagraph

    work()
    if waits_for_host(work):
        return wall_ms(work)
    torch.cuda.synchronize()  # The graph is made on another stream.
    return float(do_bench_cudagraph(work, rep=TIMED_MS, return_mode="median"))


def wall_ms(work: Callable[[], object]) -> float:
    """One call's time, with the host's share."""

    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(WALL_CALLS):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / WALL_CALLS

    return min(once() for _ in range(WALL_ROUNDS))
