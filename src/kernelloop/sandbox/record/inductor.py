"""Code that Inductor wrote. Its kernels have an autotuner of their own, which goes around Triton's `JITFunction`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton

from kernelloop.sandbox.record.autotuning import Autotuning


def is_used(source: str) -> bool:
    """Inductor takes seconds to import, so it is adapted only for answers that name it."""
    return "_inductor" in source


def record_launches(autotuning: Autotuning) -> None:
    """Inductor compiles its configurations as it always does. They are then noted as one launch, and none is timed."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers, triton_heuristics

    def run(tuner: Any, *args: Any, stream: int, **kwargs: Any) -> None:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        if not tuner.launchers:
            tuner.precompile()
        named = dict(zip(tuner.fn.arg_names, args, strict=False)) | kwargs
        autotuning.note(
            tuner,
            [(part.config, functools.partial(part, *args, **kwargs, stream=stream)) for part in tuner.launchers],
            zero=[named[name] for name in tuner.reset_to_zero_arg_names],
            restore=[named[name] for name in tuner.mutated_arg_names],
        )

    for name in "current_device", "device_count", "synchronize", "get_device_properties":
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))  # It holds the real ones.
    for name in "exchange_device", "maybe_exchange_device", "get_raw_stream":
        setattr(CudaInterface, name, staticmethod(lambda _: 0))
    config.use_static_triton_launcher = config.use_static_cuda_launcher = False
    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.run = run  # type: ignore[assignment]


def watch_launches(seen: Callable[[list[Any]], None]) -> None:
    """For the live engine: tell `seen` each launch's arguments."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    run = CachingAutotuner.run

    def watched(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        seen([*args, *kwargs.values()])
        return run(tuner, *args, **kwargs)

    CachingAutotuner.run = watched  # type: ignore[assignment]
