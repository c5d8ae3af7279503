"""Follows one element of a kernel's result back to the memory that it reads, to see whether one kernel can do it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

from kernelloop.compiler.ir import access, ops
from kernelloop.compiler.ir.access import InRange, Read, broadcast
from kernelloop.compiler.ir.index import ZERO, Index, Indices, Var, flatten, variables, vars_of, volume
from kernelloop.compiler.ir.tensor import Tensor

MAX_VISITS = 1500
MAX_REPEATS = 1.3
"""How often, on average, a kernel may compute each element of a product or a reduction."""
AXIS_NAMES = {1: "i", 2: "ij", 3: "bij", 4: "nchw", 5: "ncdhw"}


class CannotFuse(Exception):
    """The kernel cannot compute `tensor`, which must come from memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Divide(Exception):
    """An axis of the result plays two parts, as the channels of a group norm do, and needs a variable for each."""

    def __init__(self, var: Var, by: int, is_phase: bool = False) -> None:
        self.var, self.by, self.is_phase = var, by, is_phase


def is_anchor(tensor: Tensor) -> bool:
    """Whether it has a loop of its own, so that a kernel is built around it."""
    return isinstance(tensor.op, ops.Contraction | ops.Reduce | ops.Scan)


class Survey:
    """What computing `root` touches, with a variable for each axis. Raises `CannotFuse`.

    `siblings` have its shape, and are computed at the same places.
    """

    def __init__(self, root: Tensor, is_loaded: Callable[[Tensor], bool], siblings: Iterable[Tensor] = ()) -> None:
        self.root, self._is_loaded, self._siblings = root, is_loaded, tuple(siblings)
        shape = root.args[1].shape if isinstance(root.op, ops.Scatter) else root.shape
        names = AXIS_NAMES.get(len(shape)) or [f"i{axis}" for axis in range(len(shape))]
        self.at = tuple(Var(name, size).index if size > 1 else ZERO for name, size in zip(names, shape, strict=True))
        self.own = [var for part in self.at for var in part.vars]
        """The variables of `at`, from the first axis to the last."""
        self.phases: list[Var] = []
        while True:
            try:
                self._walk()
                break
            except _Divide as request:
                self._divide(request.var, request.by, request.is_phase)
        guards = (InRange(part, size) for part, size in zip(self.at, shape, strict=True))
        self.guards = tuple(guard for guard in guards if not guard.always)

    @cached_property
    def nested(self) -> Tensor | None:
        """A reduction that differs at each step of a serial loop, where that loop runs along the reduced axis.

        Taken in passes, it would need a whole pass inside each step of another.
        """
        inner = {var for var, at in self.loops.items() if not vars_of(at).isdisjoint(self.across)}
        return next((read.tensor for read in self.reductions if not inner.isdisjoint(vars_of(read.at))), None)

    def _walk(self) -> None:
        self.loads: list[Read] = []
        self.products: list[Read] = []
        self.reductions: list[Read] = []
        """Those that run across a tile, and scans."""
        self.across: list[Var] = []
        """The variables that they run over."""
        self.part: Var | None = None
        self.covered: dict[Tensor, Indices] = {}
        """Where the kernel computes every element of a tensor."""
        self.loops: dict[Var, Indices] = {}
        """The taps of serial loops, each with the place of its loop's result."""
        self._seen: set[tuple[Tensor, Indices, bool]] = set()
        self._computed: Counter[Tensor] = Counter()
        self._counted: set[tuple[Tensor, Indices]] = set()
        if isinstance(self.root.op, ops.Scatter):
            for arg in self.root.args[1:]:
                self._visit(arg, broadcast(arg, self.at), False)
        else:
            for tensor in self.root, *self._siblings:
                self._visit(tensor, self.at, True)

    def _divide(self, var: Var, by: int, is_phase: bool) -> None:
        count = -(-var.size // by)
        high = [Var(f"{var.name}_outer", count)] if count > 1 else []
        low = Var(f"{var.name}_phase" if is_phase else f"{var.name}_inner", min(by, var.size))
        value = high[0].index * by + low.index if high else low.index
        self.at = tuple(part.substitute({var: value}) for part in self.at)
        place = self.own.index(var)
        self.own[place : place + 1] = [*high, low]
        if is_phase:
            self.phases.append(low)

    def _visit(self, tensor: Tensor, at: Indices, covers: bool) -> None:
        if (tensor, at, covers) in self._seen:
            return
        self._seen.add((tensor, at, covers))
        if tensor is not self.root and self._is_loaded(tensor):
            self.loads.append(Read(tensor, at))
            return
        if len(self._seen) > MAX_VISITS and tensor.base.args and not self._is_loaded(tensor.base):
            raise CannotFuse(tensor.base)
        if covers:
            self.covered.setdefault(tensor, at)
        match tensor.op:
            case ops.Map() | ops.Copy():
                for arg in tensor.args:
                    self._visit(arg, at if arg.shape == tensor.shape else broadcast(arg, at), covers)
            case ops.Reindex():
                whole = not isinstance(tensor.op, ops.Slice | ops.Windows)
                self._visit(tensor.args[0], access.through_view(tensor, at), covers and whole)
            case ops.Pad() | ops.Concat():
                for piece in access.pieces(tensor, at):
                    self._visit(piece.tensor, piece.at, False)
            case ops.Gather():
                self._gather(tensor, at)
            case ops.Reduce(dims=dims, serial=True):
                self._count(tensor, at, self.own)
                taps = variables(access.reduced_shape(tensor))
                self.loops |= dict.fromkeys(vars_of(taps), at)
                self._visit(tensor.args[0], access.replaced(at, dims, taps), False)
            case ops.Reduce():
                self._reduce(tensor, at, covers)
            case ops.Scan(dim=dim):
                self._scan(tensor, at, dim, covers)
            case ops.Contraction():
                self._product(tensor, at)

    def _gather(self, tensor: Tensor, at: Indices) -> None:
        source, found = tensor.args[0], []
        for size, index in zip(source.shape, tensor.args[1:], strict=True):
            self._visit(index, broadcast(index, at), False)
            found.append(access.plain_index(index, broadcast(index, at)) or Var("index", size).index)
        self._visit(source, tuple(found), False)

    def _reduce(self, tensor: Tensor, at: Indices, covers: bool) -> None:
        assert isinstance(tensor.op, ops.Reduce)
        self._divide_for(at)
        shape, used = access.reduced_shape(tensor), vars_of(at)
        if not self.reductions:
            fresh = [Var("r", size) for size in shape]
            self.across = [var for var in self.own if var not in used] or fresh
            if tensor.op.chunk:
                part = at[tensor.op.dims[0]].atom
                if not isinstance(part, Var) or part not in self.own:
                    raise CannotFuse(tensor)
                self.part = part
        elif tensor.op.chunk != getattr(self.reductions[0].tensor.op, "chunk", 0):
            raise CannotFuse(tensor)
        if volume(self.across) != math.prod(shape) or not used.isdisjoint(self.across):
            raise CannotFuse(tensor)
        if self.part and at[tensor.op.dims[0]] != self.part.index:
            raise CannotFuse(tensor)
        self._count(tensor, at, [var for var in self.own if var not in self.across])
        self.reductions.append(Read(tensor, at))
        position = flatten([var.index for var in self.across], [var.size for var in self.across])
        self._visit(tensor.args[0], access.reduced_at(tensor, at, position), covers)
        for center in tensor.args[1:]:
            self._visit(center, at, covers)

    def _scan(self, tensor: Tensor, at: Indices, dim: int, covers: bool) -> None:
        var = at[dim].atom
        if not covers or not isinstance(var, Var) or var in vars_of(at[:dim] + at[dim + 1 :]) or self.part:
            raise CannotFuse(tensor)
        if var.size != tensor.shape[dim] or (self.reductions and self.across != [var]):
            raise CannotFuse(tensor)
        self.across = [var]
        self._count(tensor, at, self.own)
        self.reductions.append(Read(tensor, at))
        self._visit(tensor.args[0], at, covers)

    def _product(self, tensor: Tensor, at: Indices) -> None:
        roles = access.roles(tensor, at)
        self._divide_for((*roles.batch, *roles.m, roles.n))
        if isinstance(tensor.op, ops.Conv):
            for phase, stride in zip(access.phases(tensor, at), tensor.op.stride, strict=False):
                for var in self.own:
                    if var in phase.vars and var not in self.phases:
                        raise _Divide(var, stride, is_phase=True)
        self._count(tensor, at, [var for var in self.own if var not in self.phases])
        self.products.append(Read(tensor, at))

    def _divide_for(self, index: Iterable[Index]) -> None:
        for atom in (atom for part in index for atom in part.atoms() if not isinstance(atom, Var)):
            var = atom.of.atom
            if isinstance(var, Var) and var in self.own and var not in self.phases and var.size % atom.by == 0:
                raise _Divide(var, atom.by)

    def _count(self, tensor: Tensor, at: Indices, context: list[Var]) -> None:
        if (tensor, at) not in self._counted and tensor is not self.root:
            self._counted.add((tensor, at))
            self._computed[tensor] += volume(vars_of(at).union(var for var in context if var is not self.part))
            ragged = math.prod(var.size for var in self.phases if not all(map(_fills, self.at, self.root.shape)))
            if self._computed[tensor] > MAX_REPEATS * ragged * tensor.numel:
                raise CannotFuse(tensor)


def _fills(part: Index, size: int) -> bool:
    return part.bounds[1] < size
