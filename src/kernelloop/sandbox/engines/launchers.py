"""Launching a plan's kernels: on the GPU from their binaries, or on the CPU from their IR."""

import ctypes
import itertools
import math
import struct
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from kernelloop.sandbox.engines.driver import checked, cuda
from kernelloop.sandbox.interpreter.arithmetic import Array, cast
from kernelloop.sandbox.interpreter.machine import Hang, Machine
from kernelloop.sandbox.interpreter.memory import Fault, Hazard, Memory, Race, address_of, descriptor
from kernelloop.sandbox.interpreter.ordering import FIELD
from kernelloop.sandbox.interpreter.parse import Beyond, Module, Op, parse
from kernelloop.sandbox.interpreter.pointers import ANYWHERE, origins
from kernelloop.sandbox.interpreter.races import RaceDetector
from kernelloop.sandbox.protocol.plan import ITEM_SIZE, Kernel, LaunchConfig, Plan, Scalar, TensorArg, TensorMap, View
from kernelloop.sandbox.protocol.sanitizing import Suspect
from kernelloop.sandbox.types import Refusal, Status

FORMATS = {"fp16": "e", "fp32": "f", "fp64": "d"}
TMA_WIDTHS = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # By CUtensorMapDataType.
WATCHED_CALLS = 3
"""For how many calls each launch, in each configuration, is searched for races."""


@dataclass
class Storages:
    """The memory of a plan's storages, as bytes."""

    plan: Plan
    memory: Mapping[int, Tensor]

    def bytes(self, number: int) -> Array:
        return self.memory[number].numpy()

    def name(self, number: int) -> str:
        storage, outputs = self.plan.storages[number], [view.storage for view in self.plan.outputs]
        if number in outputs:
            return f"output {outputs.index(number)}"
        return f"{storage.role} {storage.name}" if storage.name else f"a buffer of {storage.nbytes:,} bytes"


class Launcher(Protocol):
    """Runs the kernels of one plan."""

    def launch(self, config: LaunchConfig, tensors: Sequence[View], storages: Storages) -> None:
        """`tensors` are those of the configuration's step."""

    def resources(self, kernel: int) -> tuple[int | None, int | None]:
        """A thread's registers, and its bytes of local memory."""

    def close(self) -> None: ...


def _bytes(scalar: Scalar) -> bytes:
    """Eight little-endian bytes, of which the driver reads as many as the parameter has."""
    if scalar.type == "bf16":
        return torch.tensor([scalar.value], dtype=torch.bfloat16).view(torch.uint8).numpy().tobytes().ljust(8, b"\0")
    if scalar.type in FORMATS:
        with np.errstate(over="ignore"):
            return np.array(scalar.value, FORMATS[scalar.type]).tobytes().ljust(8, b"\0")
    return struct.pack("<Q", int(scalar.value) % 2**64)


class Parameters:
    """A configuration's parameters, with the scalars filled in once. The driver copies them at each launch."""

    def __init__(self, config: LaunchConfig) -> None:
        self._config = config  # Keeps its id from being reused.
        words = [int.from_bytes(_bytes(param), "little") if isinstance(param, Scalar) else 0 for param in config.params]
        self._words = (ctypes.c_uint64 * len(words))(*words)
        start = ctypes.addressof(self._words)
        self._table = (ctypes.c_void_p * len(words))(*(start + 8 * place for place in range(len(words))))
        self._refs = [(place, param) for place, param in enumerate(config.params) if isinstance(param, TensorArg)]
        self._maps: dict[int, Any] = {}

    def fill(self, addresses: Sequence[int]) -> int:
        """Write in the tensors' addresses, and return that of the table of pointers which the driver takes."""
        for place, param in self._refs:
            if isinstance(param, TensorMap):
                self._maps[place] = _encode_map(param, addresses[param.tensor])
                self._table[place] = ctypes.addressof(self._maps[place])
            else:
                self._words[place] = addresses[param.tensor]
        return ctypes.addressof(self._table)


class CudaLauncher:
    """Runs kernels on the GPU from their binaries."""

    def __init__(self, kernels: Sequence[Kernel], blob: bytes) -> None:
        self._kernels, self._blob = kernels, blob
        self._modules: list[Any] = []
        self._functions: dict[int, Any] = {}
        self._prepared: dict[tuple[int, int], tuple[Parameters, Any]] = {}

    def _function(self, number: int) -> Any:
        if number not in self._functions:
            kernel, attribute = self._kernels[number], cuda.CUfunction_attribute
            self._modules.append(checked(cuda.cuModuleLoadData(kernel.binary.of(self._blob) + b"\0")))
            function = checked(cuda.cuModuleGetFunction(self._modules[-1], kernel.name.encode()))
            if kernel.shared > 49_152:
                checked(cuda.cuFuncSetCacheConfig(function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED))
                checked(
                    cuda.cuFuncSetAttribute(
                        function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared
                    )
                )
            if kernel.cluster > 8:
                checked(
                    cuda.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
                )
            self._functions[number] = function
        return self._functions[number]

    def launch(self, config: LaunchConfig, tensors: Sequence[View], storages: Storages) -> None:
        key = id(config), torch._C._cuda_getCurrentRawStream(0)
        if key not in self._prepared:
            self._prepared[key] = Parameters(config), launch_settings(self._kernels[config.kernel], config.grid, key[1])
        parameters, settings = self._prepared[key]
        table = parameters.fill([storages.memory[view.storage].data_ptr() + _offset(view) for view in tensors])
        checked(cuda.cuLaunchKernelEx(settings, self._function(config.kernel), table, 0))

    def resources(self, kernel: int) -> tuple[int | None, int | None]:
        names = cuda.CUfunction_attribute
        asked = names.CU_FUNC_ATTRIBUTE_NUM_REGS, names.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        registers, local = (int(checked(cuda.cuFuncGetAttribute(name, self._function(kernel)))) for name in asked)
        return registers, local

    def close(self) -> None:
        while self._modules:
            cuda.cuModuleUnload(self._modules.pop())


def launch_settings(kernel: Kernel, grid: tuple[int, int, int], stream: int) -> Any:
    settings, attributes = cuda.CUlaunchConfig(), []

    def attribute(name: str) -> Any:
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if kernel.cooperative:
        attribute("COOPERATIVE").cooperative = 1
    if kernel.overlapped:
        attribute("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if kernel.cluster > 1:
        cluster = attribute("CLUSTER_DIMENSION").clusterDim
        cluster.x, cluster.y, cluster.z = kernel.cluster, 1, 1
    settings.gridDimX, settings.gridDimY, settings.gridDimZ = grid[0] * kernel.cluster, grid[1], grid[2]
    settings.blockDimX, settings.blockDimY, settings.blockDimZ = kernel.threads, 1, 1
    settings.sharedMemBytes, settings.hStream = kernel.shared, cuda.CUstream(stream)
    settings.attrs, settings.numAttrs = attributes, len(attributes)
    return settings


def _encode_map(param: TensorMap, address: int) -> Any:
    """Called directly, since the bindings do not give a map the 64-byte alignment that the driver asks for."""
    room = ctypes.create_string_buffer(192)
    encoded = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    rank, width = len(param.shape), TMA_WIDTHS[param.element]
    status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
        encoded,
        param.element,
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*reversed(param.shape)),
        (ctypes.c_uint64 * rank)(*(stride * width for stride in reversed(param.strides[:-1]))),
        (ctypes.c_uint32 * rank)(*reversed(param.box)),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        param.swizzle,
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(param.pad_with_nan),
    )
    checked((cuda.CUresult(status),))
    return encoded


class SanitizerRefusal(Refusal):
    """The sanitizer's refusal of an answer: for a stray access, a race or a false hint."""

    def __init__(self, hazard: Hazard, line: int, kernel: str, label: str) -> None:
        super().__init__(Status.WRONG, f"line {line}, in {kernel}: {hazard}")
        lines = frozenset({line, hazard.line} if isinstance(hazard, Race) else {line})
        race = isinstance(hazard, Race)
        self.suspect = Suspect(message=self.message, kernel=kernel, lines=lines, race=race, label=label)


class Uninterpretable(Refusal):
    """A kernel needs more than the interpreter has, which is no fault of the answer's."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.UNCHECKED, f"it compiles, but {reason}: judge it on a GPU")
        self.reason = reason


class Interpreter:
    """Runs kernels on the CPU from their IR, and sanitizes them as it goes."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        blob: bytes,
        seconds: float,
        watched_calls: int = WATCHED_CALLS,
        suspect: Suspect | None = None,
    ) -> None:
        """With a `suspect`, only a sample of each launch's programs runs, in search of that finding."""
        self._watched_calls, self._suspect = watched_calls, suspect
        self._kernels, self._blob, self._deadline = kernels, blob, time.monotonic() + seconds
        self._modules: dict[int, tuple[Module, dict[Op, set[str]]]] = {}
        self._launches: Counter[tuple[int, tuple[int, ...]]] = Counter()

    def launch(self, config: LaunchConfig, tensors: Sequence[View], storages: Storages) -> None:
        kernel = self._kernels[config.kernel]
        try:
            addresses = [address_of(view.storage) + _offset(view) for view in tensors]
            machine = self._machine(config, tensors, Memory(storages))
            programs = _sample(config.grid) if self._suspect else range(math.prod(config.grid))
            machine.run([_argument(param, addresses) for param in config.params], programs)
        except Hazard as hazard:
            raise SanitizerRefusal(hazard, machine.line, kernel.name, config.label) from None
        except Fault as fault:
            raise Refusal(Status.RUNTIME_ERROR, f"line {machine.line}, in {kernel.name}: {fault}") from None
        except Hang:
            raise Refusal(Status.TIMEOUT, f"a loop in {kernel.name} did not end within the time limit") from None
        except Exception as error:
            lack = error if isinstance(error, Beyond) else f"what the interpreter fails on ({error!r})"
            raise Uninterpretable(f"{kernel.name} needs {lack}") from None

    def _machine(self, config: LaunchConfig, tensors: Sequence[View], memory: Memory) -> Machine:
        kernel = self._kernels[config.kernel]
        if config.kernel not in self._modules:
            module = parse(kernel.ir.of(self._blob).decode())
            self._modules[config.kernel] = module, origins(module)
        (module, pointers), races = self._modules[config.kernel], None
        key = id(config), tuple(view.storage for view in tensors)  # Steps that repeat share their configuration.
        self._launches[key] += 1
        if self._launches[key] <= self._watched_calls and math.prod(config.grid) <= FIELD + 1:
            given = zip(module.entry.operands, config.params, strict=False)
            buffers = {name: tensors[param.tensor].storage for name, param in given if isinstance(param, TensorArg)}
            reach: dict[Op, set[int | str]] = {
                op: {buffers.get(name, ANYWHERE) for name in names} for op, names in pointers.items()
            }
            races = RaceDetector(module, memory, reach, config.grid, kernel.threads)
            if self._suspect:
                races.focus(self._suspect.lines)
        return Machine(module, memory, config.grid, self._deadline, races)

    def resources(self, kernel: int) -> tuple[int | None, int | None]:
        return None, None

    def close(self) -> None:
        self._modules.clear()


def _sample(grid: tuple[int, int, int]) -> list[int]:
    """The programs where faults show: the grid's corners first, then their neighbours, then some evenly spaced."""
    ends = [[size - 1, 0] for size in grid]
    near = [[0, 1 % size, (size - 2) % size, size - 1] for size in grid]
    ids = [*itertools.product(*ends), *itertools.product(*near)]
    spaced = range(0, math.prod(grid), max(math.prod(grid) // 16, 1))
    return list(dict.fromkeys([*(x + grid[0] * (y + grid[1] * z) for x, y, z in ids), *spaced]))


def _offset(view: View) -> int:
    return view.offset * ITEM_SIZE[view.dtype]


def _argument(param: TensorArg | Scalar | None, addresses: Sequence[int]) -> Array:
    if isinstance(param, TensorMap):
        parts = (addresses[param.tensor], *param.shape, *param.strides)
        return descriptor([np.array([part]) for part in parts], param.pad_with_nan)
    if isinstance(param, Scalar):
        return cast(np.array([param.value]), param.type.replace("fp", "f").replace("u", "i"))
    return np.array([addresses[param.tensor] if param else 0], np.int64)
