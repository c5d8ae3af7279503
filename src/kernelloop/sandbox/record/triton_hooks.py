"""A Triton driver that compiles each launch for the target GPU and notes it. All use of Triton's internals is here."""

import contextlib
import linecache
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import _allocation
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError, TritonError
from triton.runtime.jit import JITFunction, TensorWrapper

from kernelloop.sandbox.protocol.jobs import Target
from kernelloop.sandbox.protocol.plan import (
    MAX_CONFIGS,
    MAX_KERNELS,
    Call,
    Config,
    Kernel,
    Launch,
    Ref,
    Scalar,
    TensorMap,
)
from kernelloop.sandbox.record.source import at_line, current_line, describe
from kernelloop.sandbox.record.stand_in import CUDA
from kernelloop.sandbox.record.tape import ADDRESSES, Tape, Tensors
from kernelloop.sandbox.types import Refusal, Status

SKIPPED_BY_AUTOTUNE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
TMA_ELEMENT = {8: 10, 9: 8, 10: 9}  # Where the device's codes differ from the host's.


class Driver:
    """Stands in for Triton's CUDA driver."""

    def __init__(self, target: Target, tape: Tape) -> None:
        self.target, self.tape = target, tape
        self.kernels: list[Kernel] = []
        self._numbers: dict[str, int] = {}
        self._tunings: dict[Any, int] = {}
        self._failed: set[Any] = set()
        self._trying = False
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
        Autotuner.run = lambda tuner, *args, **kwargs: self._tune(tuner, args, kwargs)
        try:
            yield
        finally:
            JITFunction.run, Autotuner.run = run, tune
            triton.runtime.driver.set_active(None)

    def _run(self, run: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return run(function, *args, **kwargs)
        except Exception as error:
            if isinstance(error, Refusal) or (self._trying and isinstance(error, SKIPPED_BY_AUTOTUNE)):
                raise
            refusal = launch_failure(error)
            self.tape.fail(refusal.status, refusal.message)

    def _launch(self, source: Any, metadata: Any, grid: tuple[int, int, int], args: Any) -> None:
        if min(grid) < 0 or grid[0] >= 1 << 31 or max(grid[1:]) > 65_535:
            raise ValueError(f"the grid {grid} is beyond CUDA's limits of (2147483647, 65535, 65535)")
        tensors = Tensors(self.tape)
        maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        params = [*self._params(tuple(source.signature.values()), args, tensors, maps)]
        scratch = None
        if metadata.global_scratch_size:
            size = grid[0] * grid[1] * grid[2] * metadata.num_ctas * metadata.global_scratch_size
            scratch = tensors.ref(_allocation._allocator.get()(size, metadata.global_scratch_align, 0))
        # After a kernel's own arguments come its scratch memory and the profiler's.
        config = Config(kernel=self._number(metadata), grid=grid, params=(*params, scratch, None))
        self.tape.add(Launch(configs=(config,), tensors=tuple(tensors.views), line=current_line()))

    def _params(self, kind: Any, value: Any, tensors: Tensors, maps: Iterator[Any]) -> Iterator[Any]:
        value = value.value if isinstance(value, triton.language.constexpr) else value
        if isinstance(kind, tuple):
            for part in zip(kind, value, strict=True):
                yield from self._params(*part, tensors, maps)
        elif type(value) is int and ADDRESSES <= value < ADDRESSES + (1 << 56):
            self.tape.unsupported("passes a tensor's address as a number")
        elif kind == "constexpr":
            return
        elif kind.startswith("*"):
            yield None if value is None else tensors.ref(_on_gpu(value))
        elif kind.startswith("tensordesc"):
            yield from self._descriptor(value, next(maps, None), tensors)
        else:
            yield Scalar(type=kind, value=float(value) if "f" in kind else int(value))

    def _descriptor(self, value: Any, layout: Any, tensors: Tensors) -> Iterator[Any]:
        if layout is None or layout["fp4_padded"] or layout.get("is_im2col") or getattr(value, "round_f32_to_tf32", 0):
            self.tape.unsupported("passes this kind of tensor descriptor")
        yield TensorMap(
            tensor=tensors.ref(_on_gpu(value.base)).tensor,
            shape=tuple(value.shape),
            strides=tuple(value.strides),
            box=tuple(layout["block_size"]),
            element=TMA_ELEMENT.get(layout["elem_type"], layout["elem_type"]),
            swizzle=layout["swizzle"],
            pad_with_nan=value.padding == "nan",
        )
        yield from (Scalar(type="i32", value=size) for size in value.shape)
        yield from (Scalar(type="i64", value=stride) for stride in value.strides)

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

    def _tune(self, tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record every configuration as one launch, for the worker to choose among."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        named = tuner.nargs | kwargs
        key = [named[name] for name in tuner.keys if name in named]
        key += [value.dtype for value in named.values() if hasattr(value, "dtype")]
        tuning = self._tunings.setdefault((tuner.base_fn.__code__, repr(key)), len(self._tunings) + 1)
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        if len(configs) > 1 and (tuner.user_defined_pre_hook or tuner.user_defined_post_hook):
            self.tape.unsupported("gives `triton.autotune` a hook of its own")
        tensors, result = Tensors(self.tape), None
        recorded: list[Config] = []
        steps, problem = self.tape.steps, None
        for config in configs:
            if len(recorded) == MAX_CONFIGS or (tuning, str(config)) in self._failed:
                continue
            if conflicts := kwargs.keys() & config.kwargs.keys():
                twice = f"{', '.join(sorted(conflicts))} is set both by the call and by `triton.autotune`"
                self.tape.fail(Status.RUNTIME_ERROR, at_line(current_line()) + twice)
            self.tape.steps, self._trying = [], True
            try:
                if config.pre_hook:
                    config.pre_hook(named | config.all_kwargs())
                result = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
                if not kwargs.get("warmup"):
                    recorded.append(self._merged(self.tape.steps, tensors, str(config)[:300]))
                tuner.best_config = config
            except SKIPPED_BY_AUTOTUNE as error:
                self._failed.add((tuning, str(config)))
                problem = launch_failure(error)
            finally:
                self.tape.steps, self._trying = steps, False
        if not recorded and problem:
            self.tape.fail(problem.status, problem.message)
        if recorded:
            zero, restore = (
                tuple(tensors.ref(named[name]) for name in names)
                for names in (tuner.reset_to_zero, tuner.restore_value)
            )
            self.tape.add(
                Launch(
                    configs=tuple(recorded),
                    tuning=tuning,
                    reset_to_zero=zero,
                    restore_value=restore,
                    tensors=tuple(tensors.views),
                    line=current_line(),
                )
            )
        return result

    def _merged(self, steps: list[Call | Launch], tensors: Tensors, label: str) -> Config:
        """One configuration's steps, with their tensors numbered among those of all configurations."""
        *hook, launch = steps
        if not isinstance(launch, Launch) or any(
            not isinstance(step, Call) or step.op != "zero_.default" for step in hook
        ):
            self.tape.unsupported("has a `pre_hook` that does more than `zero_()`")
        params = tuple(
            param.model_copy(update={"tensor": tensors.add(launch.tensors[param.tensor]).tensor})
            if isinstance(param, Ref)
            else param
            for param in launch.configs[0].params
        )
        zeroed = tuple(tensors.add(step.tensors[0]) for step in hook)
        return launch.configs[0].model_copy(update={"params": params, "zeroed": zeroed, "label": label})


def _on_gpu(value: Any) -> torch.Tensor:
    tensor = value.base if isinstance(value, TensorWrapper) else value
    if not isinstance(tensor, torch.Tensor) or not tensor.is_meta:
        raise ValueError("a pointer argument is not a tensor on the GPU (is it on the CPU?)")
    return tensor


def launch_failure(error: BaseException) -> Refusal:
    """For a compile error, the answer's line and the compiler's innermost words."""
    if not isinstance(error, CompilationError):
        compiling = isinstance(error, TritonError) or "PassManager" in str(error)
        where = "" if describe(error).startswith("line ") else at_line(current_line())
        return Refusal(Status.COMPILE_ERROR if compiling else Status.RUNTIME_ERROR, where + describe(error))
    source = "".join(linecache.getlines(str(Path.cwd() / "answer.py")))
    where, words = "", ""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, CompilationError):
            words = cause.error_message or words
            header = (cause.src or "\n").splitlines()[0]
            if header and header in source and hasattr(cause.node, "lineno"):
                where = at_line(source[: source.index(header)].count("\n") + cause.node.lineno)
        else:
            words = f"{type(cause).__name__}: {cause}"
        cause = cause.__cause__
    return Refusal(Status.COMPILE_ERROR, f"{where}{words or type(error).__name__}")


def watch_launches(seen: Callable[[list[Any]], None], failed: Callable[[Refusal], None]) -> None:
    """For the live engine: tell `seen` each launch's arguments, and `failed` each error that autotune won't skip."""
    run = JITFunction.run

    def watched(function: Any, *args: Any, **kwargs: Any) -> Any:
        seen([*args, *kwargs.values()])
        try:
            return run(function, *args, **kwargs)
        except Exception as error:
            if not isinstance(error, SKIPPED_BY_AUTOTUNE):
                failed(launch_failure(error))
            raise

    JITFunction.run = watched
