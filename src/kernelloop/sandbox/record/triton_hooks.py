"""A Triton driver that compiles each launch for the target GPU and notes it."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import _allocation
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, TensorWrapper

from kernelloop.sandbox.protocol.jobs import Target
from kernelloop.sandbox.protocol.plan import (
    MAX_KERNELS,
    Kernel,
    Launch,
    LaunchConfig,
    Scalar,
    TensorArg,
    TensorMap,
)
from kernelloop.sandbox.record import compiling
from kernelloop.sandbox.record.autotuning import Autotuning
from kernelloop.sandbox.record.launch_errors import SKIPPED_BY_AUTOTUNE, launch_failure
from kernelloop.sandbox.record.repeats import Repeats
from kernelloop.sandbox.record.stand_in import CUDA
from kernelloop.sandbox.record.steps import Operands
from kernelloop.sandbox.record.tape import ADDRESSES, Tape
from kernelloop.sandbox.types import Refusal

TMA_ELEMENT = {8: 10, 9: 8, 10: 9}  # Where the device's codes differ from the host's.

Param = int | tuple[str, int | float] | TensorMap | None
"""A tensor's index among its step's, a scalar's type and value, a descriptor, or a null pointer."""


class Driver:
    """Stands in for Triton's CUDA driver."""

    def __init__(self, target: Target, tape: Tape) -> None:
        self.target, self.tape = target, tape
        self.kernels: list[Kernel] = []
        self._numbers: dict[str, int] = {}
        self._forms: dict[tuple[Any, ...], Launch] = {}
        self._repeats = Repeats(tape)
        self.autotuning = Autotuning(tape)
        properties = {
            "max_shared_mem": target.shared_memory,
            "multiprocessor_count": target.multiprocessors,
            "max_num_regs": 65_536,
            "warpSize": 32,
        }
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: properties,
            load_binary=lambda name, *_: (name, name, 128, 0, 1024),
            unload_module=lambda _: None,
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return CUDA

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.target.capability[0] * 10 + self.target.capability[1], 32)

    def get_device_interface(self) -> Any:
        self.tape.unsupported("benchmarks its own kernels")

    get_benchmarker = get_device_interface

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, *rest: Any) -> None:
            grid = operator.index(x), operator.index(y), operator.index(z)
            self._launch(source, metadata, grid, rest[-len(source.signature) :] if source.signature else ())

        return launch

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        run, tune = JITFunction.run, Autotuner.run
        triton.runtime.driver.set_active(self)
        JITFunction.run = lambda function, *args, **kwargs: self._run(run, function, args, kwargs)
        Autotuner.run = lambda tuner, *args, **kwargs: self.autotuning.run(tuner, args, kwargs)
        try:
            with compiling.shortcuts():
                yield
        finally:
            JITFunction.run, Autotuner.run = run, tune
            triton.runtime.driver.set_active(None)

    def _run(self, run: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._repeats.launch(run, function, args, kwargs)
        except Exception as error:
            if isinstance(error, Refusal) or (self.autotuning.trying and isinstance(error, SKIPPED_BY_AUTOTUNE)):
                raise
            refusal = launch_failure(error)
            self.tape.fail(refusal.status, refusal.message)

    def _launch(self, source: Any, metadata: Any, grid: tuple[int, int, int], args: Any) -> None:
        if min(grid) < 0 or grid[0] >= 1 << 31 or max(grid[1:]) > 65_535:
            raise ValueError(f"the grid {grid} is beyond CUDA's limits of (2147483647, 65535, 65535)")
        operands = self.tape.operands()
        maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        params: list[Param] = []
        with torch._C.DisableTorchFunction():
            for kind, value in zip(source.signature.values(), args, strict=True):
                if kind == "i32" and type(value) is int:  # Most are, and this is the recorder's hottest loop.
                    params.append((kind, value))
                else:
                    params += self._params(kind, value, operands, maps)
        scratch = None
        if metadata.global_scratch_size:
            size = grid[0] * grid[1] * grid[2] * metadata.num_ctas * metadata.global_scratch_size
            scratch = operands.index(_allocation._allocator.get()(size, metadata.global_scratch_align, 0))
        params += scratch, None  # After a kernel's own arguments come its scratch memory and the profiler's.
        key = (metadata.hash, grid, repr(params))
        if key not in self._forms:
            config = LaunchConfig(kernel=self._number(metadata), grid=grid, params=tuple(map(_plan_param, params)))
            self._forms[key] = Launch(configs=(config,), tensors=())
        self.tape.add(self._forms[key], operands)

    def _params(self, kind: Any, value: Any, operands: Operands, maps: Iterator[Any]) -> Iterator[Param]:
        value = value.value if isinstance(value, triton.language.constexpr) else value
        if isinstance(kind, tuple):
            for part in zip(kind, value, strict=True):
                yield from self._params(*part, operands, maps)
        elif type(value) is int and ADDRESSES <= value < ADDRESSES + (1 << 56):
            self.tape.unsupported("passes a tensor's address as a number")
        elif kind == "constexpr":
            return
        elif kind.startswith("*"):
            yield None if value is None else operands.index(_on_gpu(value))
        elif kind.startswith("tensordesc"):
            yield from self._descriptor(value, next(maps, None), operands)
        else:
            yield kind, float(value) if "f" in kind else int(value)

    def _descriptor(self, value: Any, layout: Any, operands: Operands) -> Iterator[Param]:
        base = operands.index(_on_gpu(value.base))
        if getattr(value, "round_f32_to_tf32", 0) or (layout and (layout["fp4_padded"] or layout.get("is_im2col"))):
            self.tape.unsupported("passes this kind of tensor descriptor")
        if layout is None:  # Before Hopper there is no TMA, and Triton passes the descriptor's parts.
            yield base
            yield from (("i64", number) for number in (*value.shape, *value.strides))
            yield "i1", int(value.padding == "nan")
        else:
            yield TensorMap(
                tensor=base,
                shape=tuple(value.shape),
                strides=tuple(value.strides),
                box=tuple(layout["block_size"]),
                element=TMA_ELEMENT.get(layout["elem_type"], layout["elem_type"]),
                swizzle=layout["swizzle"],
                pad_with_nan=value.padding == "nan",
            )
        yield from (("i32", size) for size in value.shape)
        yield from (("i64", stride) for stride in value.strides)

    def _number(self, metadata: Any) -> int:
        if metadata.hash not in self._numbers:
            if len(self.kernels) == MAX_KERNELS:
                self.tape.unsupported(f"compiles more than {MAX_KERNELS} kernels")
            cache = triton.runtime.cache.get_cache_manager(metadata.hash)
            files = [cache.get_file(f"{metadata.name[:150]}.{stage}") for stage in ("cubin", "ttir")]
            binary, ir = (self.tape.attach(Path(file).read_bytes() if file else b"") for file in files)
            self._numbers[metadata.hash] = len(self.kernels)
            self.kernels.append(
                Kernel(
                    name=metadata.name,
                    binary=binary,
                    ir=ir,
                    threads=32 * metadata.num_warps,
                    shared=metadata.shared,
                    cluster=metadata.num_ctas,
                    cooperative=metadata.launch_cooperative_grid,
                    overlapped=metadata.launch_pdl,
                )
            )
        return self._numbers[metadata.hash]

    def ir(self, kernel: int) -> str:
        return self.kernels[kernel].ir.of(bytes(self.tape.blob)).decode()


def _plan_param(param: Param) -> TensorArg | Scalar | None:
    if isinstance(param, tuple):
        return Scalar.model_validate({"type": param[0], "value": param[1]})
    return TensorArg(tensor=param) if isinstance(param, int) else param


def _on_gpu(value: Any) -> torch.Tensor:
    tensor = value.base if isinstance(value, TensorWrapper) else value
    if not isinstance(tensor, torch.Tensor) or not tensor.is_meta:
        raise ValueError("a pointer argument is not a tensor on the GPU (is it on the CPU?)")
    return tensor


def watch_launches(
    seen: Callable[[list[Any]], None], launched: Callable[[Any], None], failed: Callable[[Refusal], None]
) -> None:
    """For the live engine: report each launch's arguments, then its kernel or any error that autotune won't skip."""
    run = JITFunction.run

    def watched(function: Any, *args: Any, **kwargs: Any) -> Any:
        seen([*args, *kwargs.values()])
        try:
            kernel = run(function, *args, **kwargs)
        except Exception as error:
            if not isinstance(error, SKIPPED_BY_AUTOTUNE):
                failed(launch_failure(error))
            raise
        launched(kernel)
        return kernel

    JITFunction.run = watched
