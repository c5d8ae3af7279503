"""Makes code that was written for a GPU run where there is none."""

import contextlib
import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelloop.sandbox.protocol.jobs import Target
from kernelloop.sandbox.record.tensors import map_tensors

CUDA = torch.device("cuda", 0)
FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
AUTOCAST_LOW = re.compile(
    r"linear|matmul|__matmul__|einsum|(add|badd)?b?mm|mv|conv(_transpose)?\dd|scaled_dot_product.*"
)
AUTOCAST_HIGH = re.compile(r"(log_)?softmax|(layer_|group_)?norm|(cum)?(sum|prod)|exp|log|pow|rsqrt|softplus|logsumexp")


def is_cuda(value: object) -> bool:
    return value.type == "cuda" if isinstance(value, torch.device) else isinstance(value, str) and value[:4] == "cuda"


class Redirect(TorchFunctionMode):
    """Sends what is meant for a GPU to `device` instead."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = torch.device(device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0].to(self.device, memory_format=kwargs.get("memory_format", torch.preserve_format))
        if func is Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        if func is Tensor.to and len(args) > 1 and (is_cuda(args[1]) or type(args[1]) is int):
            args = (args[0], self.device, *args[2:])
        if func is not torch.device and (is_cuda(kwargs.get("device")) or type(kwargs.get("device")) is int):
            kwargs["device"] = self.device
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class StandIn(Redirect):
    """Has meta tensors pass for CUDA tensors."""

    def __init__(self, address: Callable[[Tensor], int], reads_values: Callable[[], Any]) -> None:
        super().__init__("meta")
        tensor: Any = Tensor
        self._answers: dict[Any, Callable[..., Any]] = {
            tensor.device.__get__: lambda _: CUDA,
            tensor.is_cuda.__get__: lambda _: True,
            Tensor.get_device: lambda _: 0,
            Tensor.data_ptr: address,
            Tensor.record_stream: lambda *_: None,
            **dict.fromkeys([Tensor.tolist, Tensor.numpy, Tensor.__array__], lambda *_, **__: reads_values()),
        }
        self._special = {*self._answers, *FROM_DATA, Tensor.cuda, Tensor.pin_memory, Tensor.to, tensor.data.__set__}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and func in self._answers and args[0].is_meta:
            return self._answers[func](*args)
        kwargs = kwargs or {}
        if "device" in kwargs or "pin_memory" in kwargs or func in self._special or torch.is_autocast_enabled("cuda"):
            return super().__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in self._answers and args[0].is_meta:
            return self._answers[func](*args, **kwargs)
        if func in FROM_DATA:
            # Made on the host and then moved, so that the values are there to be recorded.
            like = args[0].device if func is Tensor.new_tensor else None
            if (kwargs.get("device") or like) == self.device:
                if any(isinstance(part, Tensor) and part.is_meta for part in args[-1:]):
                    return args[-1].to(kwargs.get("dtype") or args[-1].dtype, copy=func is not torch.as_tensor)
                return func(*args, **kwargs | {"device": "cpu"}).to(self.device)
        if func == Tensor.data.__set__ and args[0].is_meta != args[1].is_meta:  # type: ignore[attr-defined]
            return move_in_place(args[0], args[1].to(self.device))
        if torch.is_autocast_enabled("cuda"):
            args, kwargs = _autocast(getattr(func, "__name__", ""), (args, kwargs))
        return func(*args, **kwargs)


def _autocast(name: str, arguments: Any) -> Any:
    """CUDA's autocast, which does not act on meta tensors."""
    if not AUTOCAST_LOW.fullmatch(name) and not AUTOCAST_HIGH.fullmatch(name):
        return arguments
    dtype = torch.get_autocast_dtype("cuda") if AUTOCAST_LOW.fullmatch(name) else torch.float32
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, arguments)


def move_in_place(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, which PyTorch refuses between the CPU and meta."""
    values = values.detach()
    torch.utils.swap_tensors(
        tensor, torch.nn.Parameter(values, tensor.requires_grad) if type(tensor) is torch.nn.Parameter else values
    )


class Inert(contextlib.nullcontext[None]):
    """A stream, an event or a device context. The plan has one stream, so there is nothing to wait for."""

    cuda_stream = 0
    device = CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: {"elapsed_time": 1.0, "query": True, "record_event": self}.get(name)


def _returning(answer: Any, original: Any) -> Callable[..., Any]:
    """A function under the name of `original`, which libraries look at as they are imported."""
    return functools.wraps(original)(lambda *args, **kwargs: answer)


def pretend(target: Target, unsupported: Callable[[str], Any]) -> None:
    """Answer for `target` whatever this process asks of `torch.cuda`."""
    properties = SimpleNamespace(
        name=target.name,
        major=target.capability[0],
        minor=target.capability[1],
        multi_processor_count=target.multiprocessors,
        total_memory=target.memory,
        L2_cache_size=target.l2_size,
        shared_memory_per_block=49_152,
        shared_memory_per_block_optin=target.shared_memory,
        shared_memory_per_multiprocessor=target.shared_memory + 1024,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65_536,
        warp_size=32,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": target.capability >= (8, 0),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_name": target.name,
        "get_device_capability": target.capability,
        "get_device_properties": properties,
        "mem_get_info": (target.memory, target.memory),
        **dict.fromkeys(["current_device", "memory_allocated", "max_memory_allocated"], 0),
        **dict.fromkeys(["_lazy_init", "init", "synchronize", "empty_cache", "set_device", "set_stream"], None),
        **dict.fromkeys(["_exchange_device", "_maybe_exchange_device"], 0),
    }
    for name in "Stream", "Event", "device", "device_of":
        setattr(torch.cuda, name, type(name, (Inert,), {}))
    answers |= dict.fromkeys(["current_stream", "default_stream", "stream"], torch.cuda.Stream())
    for name, answer in answers.items():
        setattr(torch.cuda, name, _returning(answer, getattr(torch.cuda, name)))

    from torch.utils import cpp_extension  # Not at the top: its import counts the GPUs.

    def as_written(function: Any = None, *args: Any, **kwargs: Any) -> Any:
        return as_written if function is None else function

    class CUDAGraph:
        """A class still, since libraries name it in annotations and derive from it."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            unsupported("captures a CUDA graph of its own")

    def empty_strided_cuda(shape: Any, stride: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, stride, dtype=dtype, device=CUDA)

    replacements: list[tuple[Any, str, Any]] = [
        (torch.backends.cudnn, "is_acceptable", lambda _: False),
        (torch, "compile", as_written),
        (torch.jit, "script", as_written),
        (torch.cuda, "CUDAGraph", CUDAGraph),
        (torch._C, "_cuda_getCurrentRawStream", lambda _: 0),
        (torch._C._dynamo.guards, "_empty_strided_cuda", empty_strided_cuda),
        (torch.cuda, "_compile_kernel", lambda *_, **__: unsupported("builds CUDA C++")),
        (cpp_extension, "load_inline", lambda *_, **__: unsupported("builds CUDA C++")),
        (cpp_extension, "load", lambda *_, **__: unsupported("builds CUDA C++")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
