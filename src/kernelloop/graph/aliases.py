"""What the builder knows of the running reference's tensors, and of which share a storage."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from kernelloop.graph.types import Node
from kernelloop.graph.views import Geometry


@dataclass(eq=False)
class TracedStorage:
    """One storage."""

    storage: StorageWeakRef
    """Keeps its address from being given to another, and lets its data go."""
    varies: bool
    """Whether what it holds depends on an input or a weight."""
    aliases: dict[Geometry, "Alias"] = field(default_factory=dict)
    roots: list["Alias"] = field(default_factory=list)
    """Its tensors that are not known as views of another."""
    label: str = ""
    """That of its latest tensor."""
    version: int = 0


@dataclass(eq=False)
class Alias:
    """One tensor of the running reference."""

    memory: TracedStorage
    geometry: Geometry
    label: str
    """What the trace calls it."""
    name: str
    """The graph's tensor that it equalled when its storage was at `version`."""
    version: int
    bases: dict[str, "Alias"] = field(default_factory=dict)
    """For a view: the arguments of `node` that share its storage."""
    node: Node | None = None
    place: int = 0
    """Which of that node's results it is."""


def geometry_of(tensor: Tensor) -> Geometry:
    dtype, lazy = str(tensor.dtype).removeprefix("torch."), (tensor.is_conj(), tensor.is_neg())
    return Geometry(dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), lazy)


def fills_its_storage(tensor: Tensor) -> bool:
    return not tensor.storage_offset() and tensor.nbytes == tensor.untyped_storage().nbytes()
