"""The plan: all that an answer does on the GPU, as plain data.

It comes from the answer's own process, so it is hostile input: every size is bounded and every reference checked.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    StrictBool,
    StrictFloat,
    StrictInt,
    model_validator,
)

from kernelloop.core.record import Record

MAX_STEPS = 150_000
MAX_KERNELS = 512
MAX_CONFIGS = 16
MAX_BYTES = 1 << 37
ITEM_SIZE = {
    **dict.fromkeys(["bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64", "complex64"], 8),
    "complex128": 16,
}
SYMBOLS = {*ITEM_SIZE, "device", "strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"}

Index = Annotated[StrictInt, Field(ge=0, lt=1 << 20)]
Size = Annotated[StrictInt, Field(ge=0, le=MAX_BYTES)]
Sizes = Annotated[tuple[Size, ...], Field(max_length=12)]
Name = Annotated[str, Field(max_length=300)]
Integer = Annotated[StrictInt, Field(ge=-(1 << 63), lt=1 << 64)]


class Span(Record):
    """A part of the bytes that follow the plan's text."""

    start: Size
    size: Size

    def of(self, blob: bytes) -> bytes:
        return blob[self.start : self.start + self.size]


class Storage(Record):
    """One allocation on the GPU, and where its contents come from."""

    nbytes: Size
    role: Literal["input", "weight", "constant", "kept", "scratch"]
    """`kept` is left by preparation for every call; `scratch` lives within preparation, or within one call."""
    name: Name = ""
    """The reference's name for an input or a weight."""
    data: Span | None = None


class View(Record):
    """A tensor: a window on a storage. The offset and the strides count elements."""

    storage: Index
    dtype: Name
    offset: Size
    shape: Sizes
    stride: Sizes

    def end(self) -> int:
        """One past the last byte that it reaches."""
        last = self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else (last + 1) * ITEM_SIZE[self.dtype]


class TensorArg(Record):
    """An argument that is a tensor."""

    tensor: Index
    """Its place among its step's `tensors`."""


class Symbol(Record):
    """An argument that is a dtype, a layout, a memory format or the device."""

    symbol: Name


Atom = StrictBool | Integer | StrictFloat | Name | TensorArg | Symbol | None
Argument = Atom | Annotated[tuple[Atom, ...], Field(max_length=4096)]


class Scalar(Record):
    """A kernel's argument that is a number."""

    type: Literal["i1", "i8", "i16", "i32", "i64", "u1", "u8", "u16", "u32", "u64", "fp16", "bf16", "fp32", "fp64"]
    value: Integer | StrictFloat


class TensorMap(TensorArg):
    """A TMA descriptor made on the host; `element` and `swizzle` are CUDA's own codes."""

    shape: Sizes
    strides: Sizes
    box: Sizes
    element: Index
    swizzle: Index
    pad_with_nan: bool


class Kernel(Record):
    """A compiled kernel, and what its launches need."""

    name: Name
    binary: Span
    ir: Span
    threads: Annotated[int, Field(ge=1, le=1024)]
    shared: Annotated[int, Field(ge=0, le=1 << 20)]
    cluster: Annotated[int, Field(ge=1, le=16)]
    cooperative: bool
    overlapped: bool
    """Programmatic dependent launch."""


class LaunchConfig(Record):
    """One way to make a launch: an autotuned one has several."""

    kernel: Index
    grid: tuple[
        Annotated[int, Field(ge=0, lt=1 << 31)], Annotated[Index, Field(le=65535)], Annotated[Index, Field(le=65535)]
    ]
    params: Annotated[tuple[TensorArg | Scalar | TensorMap | None, ...], Field(max_length=512)]
    zeroed: tuple[TensorArg, ...] = ()
    """What its `pre_hook` clears."""
    label: Name = ""


class Step(Record):
    """What ops and launches share: their tensors, and their line in the answer."""

    tensors: Annotated[tuple[View, ...], Field(max_length=4096)]
    line: Index = 0

    def refs(self) -> Iterator[object]:
        raise NotImplementedError

    def form(self) -> tuple[int, ...]:
        """A key that a step shares with its repeats, which hold the very same objects but for their tensors."""
        return *[id(value) for name, value in vars(self).items() if name != "tensors"], len(self.tensors)


class Call(Step):
    """A PyTorch op."""

    kind: Literal["call"] = "call"
    op: Annotated[str, Field(pattern=r"^\w{1,80}\.\w{1,80}$")]
    args: Annotated[tuple[Argument, ...], Field(max_length=32)]
    kwargs: Annotated[dict[Name, Argument], Field(max_length=32)]
    results: Annotated[tuple[TensorArg | None, ...], Field(max_length=4096)]
    """Those in new storage."""

    def refs(self) -> Iterator[object]:
        for argument in (*self.args, *self.kwargs.values(), self.results):
            yield from argument if isinstance(argument, tuple) else [argument]


class Launch(Step):
    """A launch of one of the answer's kernels."""

    kind: Literal["launch"] = "launch"
    configs: Annotated[tuple[LaunchConfig, ...], Field(min_length=1, max_length=MAX_CONFIGS)]
    tuning: Index = 0
    """Launches with the same number share one choice of configuration."""
    reset_to_zero: tuple[TensorArg, ...] = ()
    restore_value: tuple[TensorArg, ...] = ()

    def refs(self) -> Iterator[object]:
        yield from (*self.reset_to_zero, *self.restore_value)
        for config in self.configs:
            yield from (*config.params, *config.zeroed)


AnyStep = Annotated[Call | Launch, Field(discriminator="kind")]
Repeat = Annotated[tuple[Size, ...], Field(min_length=1)]
"""An earlier step again: that step's place, then a storage and an offset for each of its tensors."""


class Steps(Sequence[Call | Launch]):
    """Steps with their repeats packed, as they travel. They are unpacked when they are first read.

    An RNN has a hundred thousand, and the judge's own process needs only `forms`.
    """

    def __init__(self, entries: Iterable[Call | Launch | Repeat]) -> None:
        self.entries = tuple(entries)
        self.forms: list[Call | Launch] = []
        """For each step, the one that it equals but for its tensors' storages and offsets."""
        for entry in self.entries:
            if isinstance(entry, tuple):
                _require(entry[0] < len(self.forms), "a repeat names no earlier step")
                _require(len(entry) == 1 + 2 * len(self.forms[entry[0]].tensors), "a repeat has other tensors")
            self.forms.append(self.forms[entry[0]] if isinstance(entry, tuple) else entry)

    @functools.cached_property
    def _unpacked(self) -> list[Call | Launch]:
        steps, view = [], functools.cache(View)
        for form, entry in zip(self.forms, self.entries, strict=True):
            if isinstance(entry, tuple):
                places = zip(form.tensors, entry[1::2], entry[2::2], strict=True)
                moved = (
                    view(storage=storage, dtype=like.dtype, offset=offset, shape=like.shape, stride=like.stride)
                    for like, storage, offset in places
                )
                entry = form.model_copy(update={"tensors": tuple(moved)})
            steps.append(entry)
        return steps

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Call | Launch]:
        return iter(self._unpacked)

    def __getitem__(self, place: Any) -> Any:
        return self._unpacked[place]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steps) and self.entries == other.entries


def _storages(entries: Sequence[Storage | int]) -> tuple[Storage, ...]:
    scratch = functools.cache(lambda nbytes: Storage(nbytes=nbytes, role="scratch"))
    return tuple(scratch(entry) if isinstance(entry, int) else entry for entry in entries)


def _travels_as(entry: Any, most: int) -> GetPydanticSchema:
    entries = Annotated[tuple[Annotated[entry, Field(union_mode="left_to_right")], ...], Field(max_length=most)]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(entries))


PackedSteps = Annotated[
    Steps, _travels_as(Repeat | AnyStep, MAX_STEPS), AfterValidator(Steps), PlainSerializer(lambda steps: steps.entries)
]
PackedStorages = Annotated[
    tuple[Storage, ...],
    _travels_as(Size | Storage, 4 * MAX_STEPS),
    AfterValidator(_storages),
    PlainSerializer(lambda storages: [each.nbytes if each.role == "scratch" else each for each in storages]),
]
"""A scratch storage travels as its size."""


class Plan(Record):
    """An answer's storages and kernels, and the steps that use them."""

    version: Literal[1] = 1
    storages: PackedStorages
    kernels: Annotated[tuple[Kernel, ...], Field(max_length=MAX_KERNELS)]
    prepare: PackedSteps
    """Runs once for each set of weights, and never sees an input."""
    forward: PackedSteps
    outputs: Annotated[tuple[View, ...], Field(max_length=1024)]

    @property
    def launches(self) -> list[Launch]:
        """The form of each."""
        return [step for step in self.forward.forms if isinstance(step, Launch) and 0 not in step.configs[0].grid]

    def spans(self) -> list[Span]:
        spans = [storage.data for storage in self.storages if storage.data]
        return spans + [span for kernel in self.kernels for span in (kernel.binary, kernel.ir)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for storage in self.storages:
            _require(
                (storage.data.size if storage.data else None)
                == (storage.nbytes if storage.role == "constant" else None),
                "a constant lacks its data",
            )
        for view in self.outputs:
            self._check_places([_reach(view)], [view.storage], [view.offset])
        for steps in self.prepare, self.forward:
            reaches, results = {}, {}
            for form, entry in zip(steps.forms, steps.entries, strict=True):
                if isinstance(entry, tuple):
                    numbers, offsets = entry[1::2], entry[2::2]
                else:
                    self._check_form(form)
                    reaches[id(form)] = [*map(_reach, form.tensors)]
                    results[id(form)] = {ref.tensor for ref in form.results if ref} if isinstance(form, Call) else ()
                    numbers, offsets = (tuple(map(attrgetter(name), form.tensors)) for name in ("storage", "offset"))
                self._check_places(reaches[id(form)], numbers, offsets)
                for place in results[id(form)]:
                    role = self.storages[numbers[place]].role
                    _require(role in ("scratch", "kept"), "a result is not in new storage")
                if steps is self.prepare:
                    _require(all(self.storages[each].role != "input" for each in numbers), "preparation uses an input")
        return self

    def _check_form(self, step: Call | Launch) -> None:
        for ref in step.refs():
            _require(not isinstance(ref, TensorArg) or ref.tensor < len(step.tensors), "an argument names no tensor")
            _require(not isinstance(ref, Symbol) or ref.symbol in SYMBOLS, "an argument is an unknown symbol")
        if isinstance(step, Launch):
            _require(all(config.kernel < len(self.kernels) for config in step.configs), "a launch names no kernel")

    def _check_places(self, reaches: list[tuple[int, int]], numbers: Sequence[int], offsets: Sequence[int]) -> None:
        storages = self.storages
        for (start, step), number, offset in zip(reaches, numbers, offsets, strict=True):
            if number >= len(storages):
                raise ValueError("a view names no storage")
            if start + step * offset > storages[number].nbytes:
                raise ValueError("a view reaches beyond its storage")


def _reach(view: View) -> tuple[int, int]:
    """Where a view of this layout ends with no offset, and how many bytes each element of offset adds."""
    _require(view.dtype in ITEM_SIZE and len(view.shape) == len(view.stride), "a view is malformed")
    step = 0 if 0 in view.shape else ITEM_SIZE[view.dtype]
    return view.end() - step * view.offset, step


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
