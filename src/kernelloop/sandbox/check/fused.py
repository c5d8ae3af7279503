"""The checks' own GPU kernels: each does in one pass what takes PyTorch five or more, over gigabytes.

They are launched through the driver, since Triton's launcher needs a C compiler.
"""

import ctypes
import functools
from collections.abc import Collection
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice

from kernelloop.sandbox.engines.driver import checked, cuda

POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float64: "*fp64",
    torch.int64: "*i64",
}
WARPS, MOST_PROGRAMS = 8, 1056
BLOCK = tl.constexpr(4096)


@triton.jit
def _scramble(
    x_ptr: tl.tensor, n: tl.tensor, frequency: tl.tensor, factor: tl.tensor, heaviest: tl.tensor, signed: tl.tensor
) -> None:
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, n, tl.num_programs(0) * BLOCK):
        offsets = tl.arange(0, BLOCK)
        inside = offsets < n - start
        x = tl.load(x_ptr + start + offsets, inside).to(tl.float32)
        turns = x * (frequency / 3.141592653589793)
        cauchy = libdevice.fast_tanf((turns - libdevice.rint(turns)) * 3.141592653589793)
        if heaviest > 0:
            x *= tl.clamp(tl.where(signed != 0, cauchy, tl.abs(cauchy)), -heaviest, heaviest)
        elif signed != 0:
            x = tl.where(cauchy < 0, -tl.abs(x), tl.abs(x))
        tl.store(x_ptr + start + offsets, x * factor, inside)


@triton.jit
def _difference(
    got_ptr: tl.tensor, expected_ptr: tl.tensor, totals_ptr: tl.tensor, n: tl.tensor, scale: tl.tensor, each: tl.tensor
) -> None:
    beyond, worst, squares = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, n, tl.num_programs(0) * BLOCK):
        offsets = tl.arange(0, BLOCK)
        got = tl.load(got_ptr + start + offsets, offsets < n - start, 0).to(tl.float32)
        expected = tl.load(expected_ptr + start + offsets, offsets < n - start, 0).to(tl.float32)
        error = tl.where(got == expected, 0.0, tl.abs(got - expected) / (tl.abs(expected) + scale))
        within = error <= each  # A NaN is not.
        error = tl.where(within, error, 0.0)
        beyond += tl.where(within, 0, 1)
        worst = tl.maximum(worst, error)
        squares += error * error
    tl.atomic_add(totals_ptr, tl.sum(beyond).to(tl.float64))
    tl.atomic_max(totals_ptr + 1, tl.max(worst).to(tl.float64))
    tl.atomic_add(totals_ptr + 2, tl.sum(squares).to(tl.float64))


@triton.jit
def _fingerprint(x_ptr: tl.tensor, total_ptr: tl.tensor, n: tl.tensor, key: tl.tensor) -> None:
    total = tl.zeros([BLOCK], tl.uint64)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, n, tl.num_programs(0) * BLOCK):
        offsets = tl.arange(0, BLOCK)
        bits = tl.load(x_ptr + start + offsets, offsets < n - start, 0).to(tl.float32).to(tl.uint32, bitcast=True)
        place = (start + offsets).to(tl.uint32) * key.to(tl.uint32)
        mixed = (bits ^ place) * 0x2C1B3C6D
        total += (mixed ^ (mixed >> 15)).to(tl.uint64) * ((place + (key >> 32).to(tl.uint32)) | 1).to(tl.uint64)
    tl.atomic_add(total_ptr, tl.sum(total).to(tl.int64))


def takes(*tensors: Tensor) -> bool:
    """Whether these are dense floats on the GPU, all laid out alike."""
    first = tensors[0]
    if not first.is_cuda or first.dtype not in (torch.float32, torch.float16, torch.bfloat16) or not first.numel():
        return False
    order = sorted(range(first.ndim), key=lambda dim: -first.stride()[dim])
    return all(x.is_cuda and x.dtype == first.dtype and x.permute(order).is_contiguous() for x in tensors)


def scramble(tensor: Tensor, frequency: float, factor: float, heaviest: float, signed: bool) -> None:
    """As `variation.scramble`."""
    _launch(_scramble, tensor.numel(), tensor, tensor.numel(), frequency, factor, heaviest, int(signed))


def difference(got: Tensor, expected: Tensor, scale: float, each: float) -> tuple[int, float, float]:
    """How many errors exceed `each`; and of the others, the largest and the sum of squares."""
    totals = torch.zeros(3, dtype=torch.float64, device=got.device)
    _launch(_difference, got.numel(), got, expected, totals, got.numel(), float(scale), float(each))
    beyond, worst, squares = totals.tolist()
    return int(beyond), worst, squares


def fingerprints(tensors: Collection[Tensor], key: int) -> Tensor:
    """A number for each tensor that changes with any of its bits, and that nobody can work out without `key`."""
    totals = torch.zeros(len(tensors), dtype=torch.int64, device="cuda")
    for place, tensor in enumerate(tensors):
        _launch(_fingerprint, tensor.numel(), tensor, totals[place], tensor.numel(), key | 1)
    return totals


def compiled(kernel: Any, types: tuple[str, ...], capability: tuple[int, int]) -> Any:
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
    return triton.compile(source, GPUTarget("cuda", 10 * capability[0] + capability[1], 32), {"num_warps": WARPS})


@functools.cache
def _loaded(kernel: Any, types: tuple[str, ...]) -> tuple[Any, int]:
    """The driver's handle, and the bytes of shared memory."""
    binary = compiled(kernel, types, torch.cuda.get_device_capability())
    module = checked(cuda.cuModuleLoadData(binary.asm["cubin"] + b"\0"))
    return checked(cuda.cuModuleGetFunction(module, binary.metadata.name.encode())), binary.metadata.shared


def _parameter(value: Tensor | int | float) -> tuple[str, Any]:
    if isinstance(value, Tensor):
        return POINTERS[value.dtype], ctypes.c_void_p(value.data_ptr())
    return ("i64", ctypes.c_int64(value)) if isinstance(value, int) else ("fp32", ctypes.c_float(value))


def _launch(kernel: Any, elements: int, *arguments: Tensor | int | float) -> None:
    types, values = zip(*map(_parameter, arguments), strict=True)
    values = (*values, ctypes.c_void_p(), ctypes.c_void_p())  # Triton adds two pointers to scratch memory.
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function, shared = _loaded(kernel, types)
    grid, block = (min(-(-elements // BLOCK.value), MOST_PROGRAMS), 1, 1), (32 * WARPS, 1, 1)
    stream = cuda.CUstream(torch.cuda.current_stream().cuda_stream)
    checked(cuda.cuLaunchKernel(function, *grid, *block, shared, stream, ctypes.addressof(pointers), 0))
