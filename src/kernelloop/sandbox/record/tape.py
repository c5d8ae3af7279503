"""The tape: notes each PyTorch op on tensors that stand for the GPU's, and gives their storages numbers."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernelloop.sandbox.protocol import ops
from kernelloop.sandbox.protocol.plan import ITEM_SIZE, MAX_STEPS, Call, Launch, Ref, Span, Symbol, View
from kernelloop.sandbox.record.source import at_line, current_line
from kernelloop.sandbox.record.stand_in import is_cuda
from kernelloop.sandbox.record.tensors import leaves, map_tensors, torch_name
from kernelloop.sandbox.types import Refusal, Status

META = torch.device("meta")
SMALL = 1 << 16
MAX_CONSTANTS = 32 << 20
MAX_OPS = 10 * MAX_STEPS
ADDRESSES = 0x6B << 56
"""Where the made-up addresses of storages begin: far from any size or stride."""

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
FILLS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], lambda args: 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda args: 1),
    **dict.fromkeys(["full", "full_like", "new_full", "scalar_tensor"], lambda args: args[-1]),
}
READS_VALUES = {
    "_local_scalar_dense",
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "bincount",
}
TAKES_HOST_TENSORS = {"copy", "_to_copy", "to", "index", "index_put", "_index_put_impl"}


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


def op_name(func: Any) -> str:
    return f"{func._opname}.{func._overloadname}"


def is_composite(func: Any) -> bool:
    """Whether it is recorded as the ops that it decomposes to."""
    whole = func.namespace != "aten" or func._opname in ops.WHOLE
    return not whole and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def does_work(func: Any, given: list[Tensor], results: list[Tensor]) -> bool:
    """False for allocations, views and questions about a tensor's layout."""
    if func._opname in ALLOCATIONS or torch.Tag.inplace_view in func.tags:
        return False
    return func._schema.is_mutable or not {*map(storage_key, results)} <= {*map(storage_key, given)}


class Tensors:
    """Collects the tensors of one step."""

    def __init__(self, tape: "Tape") -> None:
        self.tape = tape
        self.views: list[View] = []

    def ref(self, tensor: Tensor) -> Ref:
        return self.add(self.tape.view(tensor))

    def add(self, view: View) -> Ref:
        if view not in self.views:
            self.views.append(view)
        return Ref(tensor=self.views.index(view))

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.ref(value)
        if isinstance(value, list | tuple):
            return tuple(map(self.encode, value))
        if isinstance(value, torch.device):
            return Symbol(symbol="device")
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return Symbol(symbol=torch_name(value))
        if value is None or isinstance(value, int | float | str):
            return value
        self.tape.unsupported(f"passes a {type(value).__name__} to PyTorch")


class Tape(Mode):
    """Tensors on the host are real and go unrecorded; those that reach the GPU are captured by value.

    While `building`, large tensors are made on meta even if they are meant for the host, since nobody needs the
    values that a constructor gives its weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.building = True
        self.steps: list[Call | Launch] = []
        self.storages: list[torch.UntypedStorage] = []
        self.constants: dict[int, Span] = {}
        self.blob = bytearray()
        self.failure: Refusal | None = None
        self._numbers: dict[int, int] = {}
        self._captured: dict[tuple[Any, ...], Tensor] = {}
        self._layouts: dict[str, Any] = {}
        self._count = 0

    def fail(self, status: Status, message: str) -> NoReturn:
        """End the recording, even if the answer catches the error."""
        self.failure = self.failure or Refusal(status, message)
        raise self.failure

    def unsupported(self, what: str) -> NoReturn:
        message = f"{at_line(current_line())}the answer {what}, which cannot be recorded; the `live` engine can run it"
        self.fail(Status.UNSUPPORTED, message)

    def reads_values(self) -> NoReturn:
        self.unsupported("reads a GPU tensor's values on the host")

    def take(self) -> list[Call | Launch]:
        """The steps since the last time."""
        steps, self.steps, self._count = self.steps, [], 0
        return steps

    def add(self, step: Call | Launch) -> None:
        if len(self.steps) >= MAX_STEPS:
            self.unsupported(f"makes more than {MAX_STEPS:,} launches and PyTorch calls")
        self.steps.append(step)

    def attach(self, data: bytes) -> Span:
        self.blob += data
        return Span(start=len(self.blob) - len(data), size=len(data))

    def number(self, tensor: Tensor, anew: bool = False) -> int:
        """Its storage's number. `anew` cuts the storage off from all that was recorded of it."""
        storage = tensor.untyped_storage()
        if anew or storage._cdata not in self._numbers:
            self._numbers[storage._cdata] = len(self.storages)
            self.storages.append(storage)
        return self._numbers[storage._cdata]

    def address(self, tensor: Tensor) -> int:
        return ADDRESSES + (self.number(tensor) << 38) + int(tensor.storage_offset()) * tensor.element_size()

    def view(self, tensor: Tensor) -> View:
        dtype = torch_name(tensor.dtype)
        if dtype not in ITEM_SIZE or tensor.layout != torch.strided or tensor.is_conj():
            self.unsupported(f"uses a {torch_name(tensor.layout)} tensor of {dtype}")
        offset, shape = int(tensor.storage_offset()), tuple(tensor.shape)
        return View(storage=self.number(tensor), dtype=dtype, offset=offset, shape=shape, stride=tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), ops.base_name(func._opname)
        given = leaves((args, kwargs))
        if is_cuda(kwargs.get("device")) or (self.building and not given and _makes_much(func, args, kwargs)):
            kwargs["device"] = META
        if not any(tensor.is_meta for tensor in given) and META not in [kwargs.get("device"), *_devices(args)]:
            return func(*args, **kwargs)
        self._count += 1
        if self._count > MAX_OPS:
            self.fail(Status.TIMEOUT, f"{at_line(current_line())}one call ran more than {MAX_OPS:,} PyTorch ops")
        with self:
            if func.namespace != "aten":
                return self._custom(func, args, kwargs)
            if is_composite(func):
                return func.decompose(*args, **kwargs)
        to_host = func._schema.is_mutable and isinstance(args[0], Tensor) and not args[0].is_meta
        if name in READS_VALUES or to_host or (kwargs.get("device") not in (None, META) and name == "_to_copy"):
            self.reads_values()
        if kwargs.get("device") not in (None, META):
            return func(*args, **kwargs)
        if not all(tensor.is_meta for tensor in given):
            args, kwargs = map_tensors(lambda tensor: self._on_device(tensor, name), (args, kwargs))
        return self._note(func, args, kwargs)

    def _custom(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Look through an op that the answer registered with `torch.library`."""
        definition = torch._library.custom_ops.OPDEFS.get(func._name)
        if func.namespace == "profiler" or definition is None:
            self.unsupported(f"calls the op {func._name}")
        return definition._init_fn(*args, **kwargs)

    def _on_device(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.is_meta:
            return tensor
        if tensor.dim() and not self.building and name not in TAKES_HOST_TENSORS:
            raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")
        if len(self.blob) + tensor.nbytes > MAX_CONSTANTS:
            self.unsupported(f"moves more than {MAX_CONSTANTS >> 20} MiB from the host to the GPU")
        data = (
            tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        )
        key = (data, tensor.dtype, tensor.shape)
        if key not in self._captured:
            self._captured[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
            self.constants[self.number(self._captured[key])] = self.attach(data)
        return self._captured[key]

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or func._opname in ALLOCATIONS or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = Tensors(self)
        if func._opname in FILLS:
            result = func(*args, **kwargs)
            fill = (tensors.ref(result), tensors.encode(FILLS[func._opname](args)))
            self._add_call("fill_.Scalar", fill, {}, (), tensors)
            return result
        encoded, named = tensors.encode(args), {key: tensors.encode(value) for key, value in kwargs.items()}
        given = leaves((args, kwargs))
        known = {*map(storage_key, given)}
        # Many meta kernels are slow Python, and every call after the first repeats the same ones.
        signature = repr((func, encoded, named, [(view.dtype, view.shape, view.stride) for view in tensors.views]))
        if signature in self._layouts:
            result = map_tensors(_like, self._layouts[signature])
        else:
            result = self._run(func, args, kwargs)
            if not func._schema.is_mutable and known.isdisjoint(map(storage_key, leaves(result))):
                self._layouts[signature] = map_tensors(_like, result)
        if does_work(func, given, leaves(result)):
            if func._schema.is_mutable:  # An `out=` argument may have been resized.
                tensors = Tensors(self)
                encoded, named = tensors.encode(args), {key: tensors.encode(value) for key, value in kwargs.items()}
            results = tuple(None if storage_key(leaf) in known else tensors.ref(leaf) for leaf in leaves(result))
            self._add_call(op_name(func), encoded, named, results, tensors)
        return result

    def _add_call(self, op: str, args: Any, kwargs: dict[str, Any], results: Any, tensors: Tensors) -> None:
        views = tuple(tensors.views)
        self.add(Call(op=op, args=args, kwargs=kwargs, results=results, tensors=views, line=current_line()))

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return _in_gpu_layout(func._opname, args, func(*args, **kwargs))
        except (NotImplementedError, RuntimeError) as error:
            if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
                self.unsupported(f"calls aten.{func._opname}, whose result depends on tensor values")
            raise


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _devices(args: Any) -> list[torch.device]:
    return [argument for argument in args if isinstance(argument, torch.device)]


def _makes_much(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    size = next((argument for argument in args if isinstance(argument, list)), [])
    return "device" in kwargs and all(type(part) is int for part in size) and math.prod(size) > SMALL


def _in_gpu_layout(name: str, args: Any, result: Any) -> Any:
    """Give a result the strides that it would have on a GPU, where meta's are known to differ."""
    if name == "convolution" and result.dim() in (4, 5):
        layout = torch.channels_last if result.dim() == 4 else torch.channels_last_3d
        if any(part.is_contiguous(memory_format=layout) and not part.is_contiguous() for part in args[:2]):
            return torch.empty_like(result, memory_format=layout)
    return result
