"""The kinds of op that every one of ATen's is lowered to."""

from dataclasses import dataclass, field
from typing import Literal

from kernelloop.compiler.schedule import KernelSchedule

Number = bool | int | float
Ints = tuple[int, ...]
ReductionKind = Literal["sum", "mean", "prod", "max", "min", "squares", "exps", "argmax", "argmin"]


@dataclass(frozen=True)
class TensorOp:
    """The base of all ops. An op holds settings; its operands and its shape are the `Tensor`'s."""

    unit: str = field(default="", kw_only=True, repr=False, compare=False)
    """The name of the unit whose choice made it so."""


@dataclass(frozen=True)
class Source(TensorOp):
    """An input, or a weight."""

    name: str
    strides: Ints


@dataclass(frozen=True)
class Table(TensorOp):
    """Numbers that are known now, in index order."""

    values: tuple[Number, ...]


@dataclass(frozen=True)
class Fill(TensorOp):
    """One number everywhere."""

    value: Number


@dataclass(frozen=True)
class Iota(TensorOp):
    """Each element's own index along `dim`."""

    dim: int


@dataclass(frozen=True)
class Map(TensorOp):
    """One of `scalars.FUNCTIONS`, element by element. Operands have the result's rank, and axes of 1 broadcast."""

    function: str


@dataclass(frozen=True)
class Copy(TensorOp):
    """The operand, stored with its axes in this order, from the outermost in memory to the innermost."""

    order: Ints


@dataclass(frozen=True)
class Part(Copy):
    """The operand, stored in its place in a `Joined` tensor, whose strides it has."""

    strides: Ints


@dataclass(frozen=True)
class Joined(TensorOp):
    """The memory in which its operands, all `Part`s, lie end to end along `dim`."""

    dim: int
    strides: Ints


@dataclass(frozen=True)
class HostView(TensorOp):
    """A view that `forward` takes, so that kernels which differ only in where they read can be one."""


@dataclass(frozen=True)
class Reindex(TensorOp):
    """The base of ops whose every element is one element of their operand."""


@dataclass(frozen=True)
class Reshape(Reindex):
    """The same elements in the same order."""


@dataclass(frozen=True)
class Expand(Reindex):
    """Axes of 1 are repeated."""


@dataclass(frozen=True)
class Permute(Reindex):
    """Axis `i` is the operand's axis `dims[i]`."""

    dims: Ints


@dataclass(frozen=True)
class Slice(Reindex):
    """Elements `start`, `start + step`, ... along `dim`. The step may be negative."""

    dim: int
    start: int
    step: int


@dataclass(frozen=True)
class Windows(Reindex):
    """Sliding windows over the last axes. The positions take those axes' places, and the taps follow them."""

    stride: Ints
    dilation: Ints


@dataclass(frozen=True)
class Pad(TensorOp):
    """The operand, with `before` elements ahead of it on each axis, and `value` wherever it is not."""

    before: Ints
    value: Number


@dataclass(frozen=True)
class Concat(TensorOp):
    """The operands, end to end along `dim`."""

    dim: int


@dataclass(frozen=True)
class Gather(TensorOp):
    """`x[i, j, ...]`: the first operand, at one index tensor for each of its axes. Those broadcast as in `Map`."""


@dataclass(frozen=True)
class Scatter(TensorOp):
    """`x[i, j, ...] = values`, or `+=`. The operands are `x`, `values`, and indices that broadcast to `values`."""

    accumulate: bool


@dataclass(frozen=True)
class Reduce(TensorOp):
    """A reduction that keeps its axes, as axes of 1.

    `squares` is the sum of `(x - mean) ** 2` and `exps` that of `exp(x - max)`. Their second operand, and that of
    `argmax` and `argmin`, is that mean or extreme, so that one pass can find both.
    A `serial` one is short, as a pool is: each lane loops over it alone.
    With a `chunk`, each run of that many terms has a result of its own, and these lie along the first of `dims`.
    """

    kind: ReductionKind
    dims: Ints
    serial: bool = False
    chunk: int = 0


@dataclass(frozen=True)
class Scan(TensorOp):
    """A running sum or product along `dim`."""

    kind: Literal["sum", "prod"]
    dim: int


@dataclass(frozen=True)
class Contraction(TensorOp):
    """The base of ops that tensor cores can do."""

    schedule: KernelSchedule = field(default=KernelSchedule(method="undecided"), kw_only=True)


@dataclass(frozen=True)
class Matmul(Contraction):
    """`[..., M, K] @ [K, N]`, or with the same leading axes on both sides. The library's may have a bias too."""

    of_sums: bool = False
    """Its operands are sums whose terms the reference multiplies one by one, so that its roundings average out."""


@dataclass(frozen=True)
class Scores(Matmul):
    """The product of an attention's queries and keys, which is computed inside its kernel."""


@dataclass(frozen=True)
class Conv(Contraction):
    """A convolution with no bias. A transposed one's output padding is in its shape."""

    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int = 1
    transposed: bool = False
    flat_weight: bool = False
    """The weight is a view of a matrix with a row for each output channel: taps, then channels, then zeros."""


@dataclass(frozen=True)
class FlashAttention(Contraction):
    """`softmax(scores) @ values`, without the scores ever being stored.

    With `causal`, every score right of the diagonal is known to be minus infinity.
    """

    causal: bool = False


@dataclass(frozen=True)
class Recurrence(TensorOp):
    """One direction of one layer of an RNN, from the inputs' share of its gates, `[T, B, gates * H]`.

    The other operands are the hidden weights, the hidden bias, and the first states, `[states, B, H]`. The result
    holds the states after each step: `[T, states, B, H]`.
    """

    cell: Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]
    reverse: bool
