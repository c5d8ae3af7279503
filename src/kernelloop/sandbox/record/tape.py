"""The tape: notes each PyTorch op on tensors that stand for the GPU's, and gives their storages numbers."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernelloop.sandbox.protocol import ops
from kernelloop.sandbox.protocol.plan import ITEM_SIZE, MAX_STEPS, Call, Launch, Span, TensorArg
from kernelloop.sandbox.record import library, meta
from kernelloop.sandbox.record.meta import META as META
from kernelloop.sandbox.record.source import at_line, current_line
from kernelloop.sandbox.record.stand_in import StandIn, is_cuda
from kernelloop.sandbox.record.steps import Layout, NotedStep, NotedView, Operands, plan_argument
from kernelloop.sandbox.record.tensors import leaves, map_tensors, torch_name
from kernelloop.sandbox.types import Refusal, Status

SMALL = 1 << 16
MAX_CONSTANTS = 32 << 20
MAX_OPS = 3 * MAX_STEPS
DTYPES = {getattr(torch, name) for name in ITEM_SIZE}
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
ALWAYS_VIEWS = {"chunk"}
"""Composites that never copy, and so need not be looked into."""
TAKES_HOST_TENSORS = {"copy", "_to_copy", "to", "index", "index_put", "_index_put_impl"}


class Mode(TorchDispatchMode):
    """The base of our dispatch modes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


def op_name(func: Any) -> str:
    return f"{func._opname}.{func._overloadname}"


@functools.cache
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


_ROUTES: dict[int, tuple[Any, str]] = {}


def _route(func: Any) -> str:
    """How an op on the GPU's tensors is recorded. It is looked up by identity, since an op's hash is slow Python."""
    if id(func) not in _ROUTES:
        if func.namespace != "aten":
            route = "custom"
        elif is_composite(func) and func._opname not in ALWAYS_VIEWS:
            route = "composite"
        elif func._opname in READS_VALUES:
            route = "reads values"
        else:
            route = "view" if func.is_view or torch.Tag.inplace_view in func.tags else "work"
        _ROUTES[id(func)] = func, route
    return _ROUTES[id(func)][1]


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """As `leaves`, but quicker: an op's arguments are nested one level at most."""
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, (list, tuple)):
            found += [part for part in argument if isinstance(part, Tensor)]
    return found


class Effect(NamedTuple):
    """What an op did to arguments of some layouts, and so will do again. Many meta kernels are slow Python."""

    form: Call | None
    """None if it only allocates."""
    results: tuple[Layout | int, ...]
    """A new tensor's layout, or the place among the given tensors of one that is handed back."""
    container: type | None
    """None for a single tensor."""


class Tape(Mode):
    """Tensors on the host are real and go unrecorded; those that reach the GPU are captured by value.

    While `building`, large tensors are made on meta even if they are meant for the host, since nobody needs the
    values that a constructor gives its weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.building = True
        self.steps: list[NotedStep] = []
        self.storages: list[torch.UntypedStorage] = []
        self.constants: dict[int, Span] = {}
        self.blob = bytearray()
        self.failure: Refusal | None = None
        self._numbers: dict[int, int] = {}
        self._captured: dict[tuple[Any, ...], Tensor] = {}
        self._effects: dict[tuple[Any, ...], Effect] = {}
        self._forms: dict[str, Call] = {}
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

    def pop_steps(self) -> list[NotedStep]:
        """The steps since the last time."""
        steps, self.steps, self._count = self.steps, [], 0
        return steps

    def operands(self) -> Operands:
        return Operands(self.view, self.unsupported)

    def add(self, form: Call | Launch, operands: Operands) -> None:
        if len(self.steps) >= MAX_STEPS:
            self.unsupported(f"makes more than {MAX_STEPS:,} launches and PyTorch calls")
        self.steps.append(NotedStep(form, tuple(operands.views), current_line()))

    def attach(self, data: bytes) -> Span:
        self.blob += data
        return Span(start=len(self.blob) - len(data), size=len(data))

    def number(self, tensor: Tensor, anew: bool = False) -> int:
        """Its storage's number. `anew` cuts the storage off from all that was recorded of it."""
        storage = tensor.untyped_storage()
        if anew or (number := self._numbers.get(storage._cdata)) is None:
            number = self._numbers[storage._cdata] = len(self.storages)
            self.storages.append(storage)
        return number

    def address(self, tensor: Tensor) -> int:
        return ADDRESSES + (self.number(tensor) << 38) + int(tensor.storage_offset()) * tensor.element_size()

    def view(self, tensor: Tensor) -> NotedView:
        layout = meta.layout_of(tensor) if tensor.layout is torch.strided else None
        if layout is None or layout[0] not in DTYPES or tensor.is_conj():
            self.unsupported(f"uses a {torch_name(tensor.layout)} tensor of {torch_name(tensor.dtype)}")
        return self.number(tensor), int(tensor.storage_offset()), layout

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, route = dict(kwargs or {}), _route(func)
        given = tensors_in((*args, *kwargs.values()))
        on_device = [tensor.is_meta for tensor in given]
        if not kwargs and given and all(on_device) and route in ("view", "work") and self._count < MAX_OPS:
            self._count += 1  # Nearly every op of a long call ends here.
            return func(*args) if route == "view" else self._note(func, args, kwargs, given)
        if is_cuda(kwargs.get("device")) or (self.building and not given and _makes_much(args, kwargs)):
            kwargs["device"] = META
        if not any(on_device) and META not in [kwargs.get("device"), *_devices(args)]:
            return func(*args, **kwargs)
        self._count += 1
        if self._count > MAX_OPS:
            self.fail(Status.TIMEOUT, f"{at_line(current_line())}one call ran more than {MAX_OPS:,} PyTorch ops")
        if route == "custom":
            return self._custom(func, args, kwargs)
        if route == "composite":
            with self:
                return func.decompose(*args, **kwargs)
        to_host = not all(on_device) and func._schema.is_mutable and isinstance(args[0], Tensor) and not args[0].is_meta
        made_on_host = kwargs.get("device") not in (None, META)
        if route == "reads values" or to_host or (made_on_host and func._opname == "_to_copy"):
            self.reads_values()
        if made_on_host:
            return func(*args, **kwargs)
        if not all(on_device):
            name = ops.base_name(func._opname)
            args, kwargs = map_tensors(lambda tensor: self._on_device(tensor, name), (args, kwargs))
            given = leaves((args, kwargs))
        return func(*args, **kwargs) if route == "view" else self._note(func, args, kwargs, given)

    def _custom(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Look through an op that the answer registered with `torch.library`."""
        if not library.is_python(func, "CUDA"):
            self.unsupported(f"calls the op {func._name}")
        with StandIn(self.address, self.reads_values), self:
            return library.run_python(func, "CUDA", args, kwargs)

    def _on_device(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.is_meta:
            return tensor
        if tensor.dim() and not self.building and name not in TAKES_HOST_TENSORS:
            raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")
        return self.constant(tensor)

    def constant(self, tensor: Tensor) -> Tensor:
        """A tensor on the GPU with the values of this one on the host."""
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

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        if func._opname in ALLOCATIONS and not given:  # These have quick kernels.
            return func(*args, **kwargs)
        operands = self.operands()
        arguments = repr((operands.encode(args), kwargs and [(k, operands.encode(v)) for k, v in kwargs.items()]))
        signature = (id(func), arguments, torch.get_default_dtype(), *[view[2] for view in operands.views])
        effect = self._effects.get(signature)
        if effect is None:
            return self._note_first(func, args, kwargs, given, signature)
        if func._opname in FILLS:
            operands = self.operands()
        results = []
        for result in effect.results:
            if isinstance(result, int):
                results.append(given[result])
            else:
                results.append(meta.allocate(result))
                operands.add((self.number(results[-1]), 0, result))
        if effect.form is not None:
            self.add(effect.form, operands)
        return effect.container(results) if effect.container else results[0]

    def _note_first(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor], signature: Any) -> Any:
        """Run an op that has not met such arguments yet, and keep its effect if that can be repeated."""
        before, known = [*map(self.view, given)], {*map(storage_key, given)}
        returned = self._run(func, args, kwargs)
        results, operands, form = leaves(returned), self.operands(), None
        if func._opname in FILLS:
            form = self._form("fill_.Scalar", operands.encode((returned, FILLS[func._opname](args))), {}, ())
        elif does_work(func, given, results):  # Encoded anew, since an `out=` argument may have been resized.
            encoded, named = operands.encode(args), {key: operands.encode(value) for key, value in kwargs.items()}
            made = tuple(None if storage_key(result) in known else operands.index(result) for result in results)
            form = self._form(op_name(func), encoded, named, made)
        if form is not None:
            self.add(form, operands)
        places = {id(tensor): place for place, tensor in enumerate(given)}
        new = [result for result in results if id(result) not in places]
        container = type(returned) if type(returned) in (list, tuple) else None
        if (
            len(results) == (len(returned) if container else 1)
            and len({*map(storage_key, new)} - known) == len(new)
            and not any(result.storage_offset() for result in new)
            and before == [*map(self.view, given)]
            and (len(new) == len(results) or (len(places) == len(given) and func._opname not in FILLS))
        ):
            outcome = tuple(places.get(id(result), meta.layout_of(result)) for result in results)
            self._effects[signature] = Effect(form, outcome, container)
        return returned

    def _form(self, op: str, args: Any, kwargs: dict[str, Any], results: tuple[int | None, ...]) -> Call:
        key = repr((op, args, kwargs, results))
        if key not in self._forms:
            self._forms[key] = Call(
                op=op,
                args=plan_argument(args),
                kwargs={name: plan_argument(value) for name, value in kwargs.items()},
                results=tuple(None if index is None else TensorArg(tensor=index) for index in results),
                tensors=(),
            )
        return self._forms[key]

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return meta.run(func, args, kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
                self.unsupported(f"calls aten.{func._opname}, whose result depends on tensor values")
            raise


def _devices(args: Any) -> list[torch.device]:
    return [argument for argument in args if isinstance(argument, torch.device)]


def _makes_much(args: Any, kwargs: dict[str, Any]) -> bool:
    size = next((argument for argument in args if isinstance(argument, list)), [])
    return "device" in kwargs and all(type(part) is int for part in size) and math.prod(size) > SMALL
