"""The graph. It comes out of the jail, so every size is bounded and every reference is checked."""

import keyword
import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from kernelloop.core.record import Record
from kernelloop.graph.arguments import MAX_LIST, MAX_TEXT, Number, Ref, StoredArgument, refs
from kernelloop.graph.trace import Precision, TensorSpec

MAX_NODES = 50_000
MAX_TENSORS = 200_000
MAX_RANK = 64
MAX_ARGUMENTS = 64

Name = Annotated[str, Field(min_length=1, max_length=MAX_TEXT)]
Target = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+\.[A-Za-z0-9_]+\.[A-Za-z0-9_]+$", max_length=MAX_TEXT)]
Arguments = Annotated[
    dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,100}$")], StoredArgument], Field(max_length=MAX_ARGUMENTS)
]
Returns = Literal["tensor", "sequence", "nested"]
_DTYPE = re.compile(r"bool|(b?float|u?int|complex)\d{1,3}(_[a-z0-9_]{1,20})?")
_GENERATED_NAME = re.compile(r"(self\.)*[xtuc]\d+")


class Node(Record):
    """One call of an op. It changes no tensor: each result is a new one, of exactly its spec."""

    target: Target
    """The overload, as in `torch.ops`: `aten.cat.default`. An op that was called in place has its functional form."""
    args: Arguments
    """Every argument of the schema in its order, defaults too, but for those that say where the op runs."""
    results: dict[Name, TensorSpec]
    """What the reference's calls return is named t0, t1, ..., and any other result u0, u1, ..."""
    writes: dict[Name, Name] = Field(default_factory=dict)
    """For an op that has no functional form: each tensor that it works on a copy of, and the name of that copy."""
    stands_for: Name | None = None
    """Set if the reference did not call it: it carries a write between a view and its base. The name is the one
    that the tensor had before the write."""

    @property
    def name(self) -> str:
        """`add`, for `aten.add.Tensor` and `aten.add_.Tensor`."""
        name = self.target.split(".")[1]
        return name if name.endswith("__") else name.removesuffix("_")

    def reads(self) -> list[str]:
        """The names of the tensors among its arguments, in order."""
        return [ref.name for value in self.args.values() for ref in refs(value)]

    def makes(self) -> list[str]:
        return list(dict.fromkeys([*self.results, *self.writes.values()]))


class Constant(Record):
    """A tensor that is no input, weight or result, such as `torch.tensor(0.5)`. They are named c0, c1, ..."""

    spec: TensorSpec
    values: StoredArgument = None
    """A flat tuple, in index order. None if there are too many, or tracing had none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_spec("a constant", self.spec)
        if self.values is not None:
            numbers = isinstance(self.values, tuple) and all(isinstance(value, Number) for value in self.values)
            if not numbers or len(self.values) != math.prod(self.spec.shape):
                raise ValueError(f"a constant of {self.spec} needs one number for each element")
        return self


class Signature(Record):
    """How `forward` is called, and how it hands back its outputs."""

    arguments: dict[Name, StoredArgument] = Field(max_length=MAX_LIST)
    """By the names of its parameters, in order: a `Ref`, a tuple of those nested in it, or None if it holds none."""
    returns: Returns
    """`sequence` is a list or a tuple of nothing but tensors."""
    numbers: dict[Name, bool | int | FiniteFloat] = Field(default_factory=dict, max_length=MAX_LIST)
    """The arguments that are plain numbers, which the graph's nodes have built in."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in self.arguments):
            raise ValueError("a parameter's name is no identifier")
        return self


class Graph(Record):
    """One call of a reference, as a function from inputs and weights to outputs and updates."""

    version: Literal[1] = 1
    inputs: dict[Name, TensorSpec]
    """Named x0, x1, ..., in the order of the tensors among the arguments of `forward`."""
    weights: dict[Name, TensorSpec]
    """Named by `weight_name`."""
    constants: dict[Name, Constant] = Field(default_factory=dict)
    nodes: tuple[Node, ...] = Field(max_length=MAX_NODES)
    outputs: tuple[StoredArgument, ...] = Field(min_length=1, max_length=MAX_LIST)
    """A `Ref` for each tensor that is returned, in order."""
    updates: dict[Name, StoredArgument] = Field(default_factory=dict)
    """For each input or weight that changes in place, a `Ref` to what it holds afterwards."""
    defaults: dict[Target, Arguments] = Field(default_factory=dict, max_length=MAX_NODES)
    """For each target, the defaults in its schema."""
    library: dict[Literal["matmul", "convolution", "attention"], Annotated[int, Field(ge=0, lt=2**63)]]
    """How many such calls the `library` policy leaves to PyTorch."""
    precision: Precision
    data_dependent: bool = False
    """The reference looked at values, so these nodes and shapes may hold only for the data that it was traced on."""
    signature: Signature | None = None
    """None in graphs that were stored without one."""

    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor, by name."""
        found = self.inputs | self.weights | {name: constant.spec for name, constant in self.constants.items()}
        for node in self.nodes:
            found |= {new: found[old] for old, new in node.writes.items()} | node.results
        return found

    def called(self) -> list[Node]:
        """The nodes that the reference called and got a tensor from."""
        return [node for node in self.nodes if node.stands_for is None and node.results]

    def _names(self) -> Iterator[str]:
        yield from (*self.inputs, *self.weights, *self.constants)
        for node in self.nodes:
            yield from node.makes()

    @model_validator(mode="after")
    def _check(self) -> Self:
        known: set[str] = set()
        for name in self._names():
            if name in known:
                raise ValueError(f"two tensors are named {name!r}")
            if len(known) == MAX_TENSORS:
                raise ValueError(f"it has more than the limit of {MAX_TENSORS:,} tensors")
            known.add(name)
        made = {*self.inputs, *self.weights, *self.constants}
        for node in self.nodes:
            reads = set(node.reads())
            if unknown := reads - made:
                raise ValueError(f"{node.target} reads {min(unknown)[:100]!r}, which nothing before it makes")
            if not reads >= node.writes.keys() or len(set(node.writes.values())) < len(node.writes):
                raise ValueError(f"{node.target} must write to its own arguments, and give each copy its own name")
            made.update(node.makes())
        if self.signature:
            passed = [ref.name for value in self.signature.arguments.values() for ref in refs(value)]
            if passed != list(self.inputs):
                raise ValueError("its signature does not pass its inputs in their order")
        specs = self.specs()
        for name, spec in specs.items():
            _check_spec(repr(name), spec)
        if not all(isinstance(ref, Ref) and ref.name in specs for ref in (*self.outputs, *self.updates.values())):
            raise ValueError("an output or an update is not one of its tensors")
        for name, ref in self.updates.items():
            old, new = self.inputs.get(name) or self.weights.get(name), specs[ref.name]
            if old is None or (old.dtype, old.shape) != (new.dtype, new.shape):
                raise ValueError(f"{name!r} is updated, but is no input or weight of {new}")
        return self


def weight_name(path: str) -> str:
    """A weight's name in a graph: its path in the model, or `self.t0` for one that looks like another tensor's."""
    return f"self.{path}" if _GENERATED_NAME.fullmatch(path) else path


def weight_path(name: str) -> str:
    """The inverse of `weight_name`."""
    return name.removeprefix("self.") if _GENERATED_NAME.fullmatch(name) else name


def _check_spec(what: str, spec: TensorSpec) -> None:
    if not _DTYPE.fullmatch(spec.dtype):
        raise ValueError(f"{what} has an unknown dtype")
    if not len(spec.shape) == len(spec.stride) <= MAX_RANK:
        raise ValueError(f"{what} needs one stride for each of at most {MAX_RANK} axes")
    if not all(0 <= size < 2**63 for size in (*spec.shape, *spec.stride)) or math.prod(spec.shape) >= 2**63:
        raise ValueError(f"{what} has a size or a stride that no tensor can have")
