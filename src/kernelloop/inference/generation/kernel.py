"""Turns a printed kernel into a module that runs: compiled on a GPU, and in the judge's interpreter on a CPU."""

import functools
import hashlib
import linecache
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from kernelloop.compiler.decoder import DecoderVariant
from kernelloop.sandbox.interpreter.arithmetic import Array, cast
from kernelloop.sandbox.interpreter.machine import Machine
from kernelloop.sandbox.interpreter.memory import Memory, address_of
from kernelloop.sandbox.interpreter.parse import Module, parse
from kernelloop.tasks.decoder import Config

TARGET = GPUTarget("cuda", 90, 32)
StandIn = Callable[[Any], Any]


def empty_step(
    config: Config, variant: DecoderVariant, context: int, dtype: torch.dtype, stand_in: StandIn | None
) -> Any:
    """The module of a variant that generates, without its weights."""
    sizes = config.layers, config.hidden, config.intermediate, config.heads, config.kv_heads, config.head_dim
    module = load_source(variant.kernel("Stack"), stand_in)
    with torch.device("meta"):
        return module.ModelNew(config.vocab, *sizes, context, config.qk_norm, config.eps, None, None, dtype)


@functools.lru_cache(maxsize=32)
def load_source(source: str, stand_in: StandIn | None = None) -> Any:
    """A printed file as a module. Its looped kernel is launched by Triton, or else by what `stand_in` makes of it."""
    name = f"looped_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    # Triton reads a kernel's source by its file's name.
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(keepends=True), f"{name}.py"
    module: Any = ModuleType(name)
    exec(compile(source, f"{name}.py", "exec"), vars(module))
    if stand_in:
        module.decode_step = stand_in(module.decode_step)
    return module


@dataclass
class HostBuffers:
    """The storages of one launch's tensors, for the interpreter."""

    storages: list[torch.UntypedStorage] = field(default_factory=list)

    def address(self, tensor: torch.Tensor) -> int:
        starts = [storage.data_ptr() for storage in self.storages]
        if (start := tensor.untyped_storage().data_ptr()) not in starts:
            self.storages.append(tensor.untyped_storage())
        return address_of([*starts, start].index(start)) + tensor.data_ptr() - start

    def bytes(self, number: int) -> Array:
        return torch.empty(0, dtype=torch.uint8).set_(self.storages[number]).numpy()

    def name(self, number: int) -> str:
        return f"a buffer of {self.storages[number].nbytes():,} bytes"


class InterpretedKernel:
    """Stands in for a Triton kernel, and runs its IR on tensors of the host."""

    def __init__(self, function: Any) -> None:
        self._function, self._backend = function, make_backend(TARGET)
        self._bind = create_function_from_signature(function.signature, function.params, self._backend)
        self._modules: dict[str, Module] = {}

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return functools.partial(self.launch, (grid[0], 1, 1))

    def source(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        """What Triton would compile for these arguments, and with which options."""
        parsed, *signature = self._function._pack_args(self._backend, options, *self._bind(*args, **options))
        return ASTSource(self._function, *signature), parsed

    def launch(self, grid: tuple[int, int, int], *args: Any, **options: Any) -> None:
        source, parsed = self.source(*args, **options)
        if (key := source.hash()) not in self._modules:
            self._modules[key] = parse(self._ir(source, parsed))
        buffers = HostBuffers()
        arguments = list(_flatten(tuple(source.signature.values()), args, buffers))
        Machine(self._modules[key], Memory(buffers), grid, math.inf, None).run(arguments, range(grid[0]))

    def _ir(self, source: Any, options: Any) -> str:
        """The compiler's first stage alone: the later ones take most of its time."""
        backend, context, stages = self._backend, ir.context(), dict[str, Any]()
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, options, source.language)
        module = source.make_ir(
            TARGET, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
        return str(stages["ttir"](module, {}))


def _flatten(kind: Any, value: Any, buffers: HostBuffers) -> Iterator[Array]:
    if isinstance(kind, tuple):
        for part in zip(kind, value, strict=True):
            yield from _flatten(*part, buffers)
    elif kind.startswith("*"):
        yield np.array([buffers.address(value)], np.int64)
    elif kind != "constexpr":
        yield cast(np.array([value]), "f32" if kind == "fp32" else kind)
