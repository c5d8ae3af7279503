"""Which tensors are stored, and which kernel stores each.

Everything is computed inside the kernel that reads it, but for three reasons to store a tensor: something needs it in
memory, its reader cannot be one kernel with it, or several kernels would repeat costly work. Then each stored tensor
moves into the first kernel that reads it, if that kernel goes over it whole anyway. Last, elementwise kernels that read
the same memory become one.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeGuard

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.access import is_library
from kernelloop.compiler.ir.tensor import Computation, Tensor, operands_first
from kernelloop.compiler.plan.frame import KernelFrame, check, frame_for
from kernelloop.compiler.plan.strides import Strides
from kernelloop.compiler.plan.survey import CannotFuse, Survey, is_anchor

MAX_FUSED = 90
"""Ops in one kernel."""
MAX_PIECES = 8
"""A kernel reads a concatenation of up to this many tensors in place."""
MAX_OVERLAP = 2.5
"""Windows that read each element more often than this read it from memory."""
NEARBY = 6
"""Steps that may lie between two kernels that become one."""


@dataclass
class FusedKernel:
    """One launch."""

    frame: KernelFrame
    inside: list[Tensor]
    """What it computes, operands first."""
    reads: list[Tensor]

    @property
    def writes(self) -> list[Tensor]:
        return [store.tensor for store in self.frame.stores]


Step = FusedKernel | Tensor
"""A tensor stands for the call that makes it."""


def is_called(tensor: Tensor) -> bool:
    """Whether `forward` makes it by a call, and not by a fused kernel."""
    if isinstance(tensor.op, ops.Concat):
        return len(tensor.args) > MAX_PIECES
    return isinstance(tensor.op, ops.Table | ops.HostView | ops.Joined | ops.Recurrence) or is_library(tensor)


def fuse(program: Computation, strides: Strides) -> list[Step]:
    return Fusion(program, strides).steps()


class Fusion:
    """The state of `fuse`."""

    def __init__(self, program: Computation, strides: Strides) -> None:
        self._tensors, self._strides = _centers_paired(program.tensors()), strides
        self._results = {result.base for result in program.results}
        self._stored = set(self._results)
        self._place = {tensor: place for place, tensor in enumerate(self._tensors)}
        self._cones: dict[Tensor, frozenset[Tensor]] = {}
        """For each tensor, what a kernel would compute for it. It may hold more, once more is stored."""
        for tensor in self._tensors:
            self._stored.update(_needs_in_memory(tensor))
        for tensor in self._tensors:
            self._cut_before(tensor)
        self._store_shared()

    def steps(self) -> list[Step]:
        frames = self._frames()
        steps: dict[Tensor, Step] = {}
        unread: dict[Tensor, Tensor] = {}
        """The root of its kernel, for each tensor of a kernel that nothing has read from yet."""
        for tensor in self._tensors:
            if is_called(tensor):
                steps[tensor] = tensor
            elif tensor in frames:
                steps[tensor] = self._with_producers(self._kernel(frames[tensor]), steps, unread)
            else:
                continue
            for read in reads_of(steps[tensor]):
                if read in unread:
                    for sibling in writes_of(steps[unread[read]]):
                        del unread[sibling]
            if tensor in frames and not isinstance(tensor.op, ops.Scatter):
                unread |= dict.fromkeys(writes_of(steps[tensor]), tensor)
        needed = self._results.union(*map(reads_of, steps.values()))
        for step in steps.values():
            if isinstance(step, FusedKernel):
                step.frame.stores = [store for store in step.frame.stores if store.tensor in needed]
        self._stored &= needed
        merged: list[Step] = []
        for step in steps.values():
            merged.append(self._with_sibling(step, merged) if self._is_elementwise(step) else step)
        return merged

    def _is_elementwise(self, step: Step) -> TypeGuard[FusedKernel]:
        if not isinstance(step, FusedKernel) or any(
            is_anchor(each) or isinstance(each.op, ops.Scatter) for each in step.inside
        ):
            return False
        return len({(each.shape, self._strides(each)) for each in step.writes}) == 1

    def _with_sibling(self, kernel: FusedKernel, earlier: list[Step]) -> FusedKernel:
        """It takes over one of the `earlier` that reads the same large tensor, if nothing needs that one sooner."""
        root, needed = kernel.writes[-1], set(kernel.reads)
        for place in range(len(earlier) - 1, max(len(earlier) - NEARBY, 0) - 1, -1):
            other = earlier[place]
            if self._is_elementwise(other) and needed.isdisjoint(other.writes):
                alike = (other.writes[-1].shape, self._strides(other.writes[-1])) == (root.shape, self._strides(root))
                shares = any(read in kernel.reads and read.numel == root.numel for read in other.reads)
                if alike and shares and len(other.inside) + len(kernel.inside) <= MAX_FUSED:
                    with contextlib.suppress(CannotFuse):
                        frame = frame_for(
                            [*other.writes, *kernel.writes], self._stored.__contains__, self._strides, True
                        )
                        del earlier[place]
                        return self._kernel(frame)
            needed.update(reads_of(other))
        return kernel

    def _cut_before(self, tensor: Tensor) -> None:
        """Stores operands until one kernel can compute `tensor`. So each kernel takes as long a tail as it can."""
        pending = [arg for arg in dict.fromkeys(tensor.args) if self._anchors(arg)]
        in_scores = [arg for arg in pending if any(isinstance(each.op, ops.Scores) for each in self._anchors(arg))]
        if in_scores or isinstance(tensor.op, ops.Pad | ops.Concat | ops.Gather | ops.Scatter):
            self._stored.update(arg.base for arg in pending if arg not in in_scores)
        elif pending and not isinstance(tensor.op, ops.Reindex) and not self._follows(tensor, pending):
            while (misfit := self._misfit(tensor)) and (pending := [arg for arg in pending if self._anchors(arg)]):
                blamed = [arg for arg in pending if misfit in self._anchors(arg)] or pending
                self._stored.add(min(blamed, key=self._place.__getitem__).base)
        inner = (self._cones[arg] for arg in tensor.args if arg.base not in self._stored)
        cone = frozenset({tensor}).union(*inner)
        if isinstance(tensor.op, ops.FlashAttention):
            cone = frozenset({tensor})
        if len(cone) > MAX_FUSED:
            self._stored.add(tensor.base)
        self._cones[tensor] = cone

    def _follows(self, tensor: Tensor, pending: list[Tensor]) -> bool:
        """Whether it plainly fits wherever its operands do."""
        if is_anchor(tensor) or any(arg.shape != tensor.shape or isinstance(arg.op, ops.Reindex) for arg in pending):
            return False
        return len(pending) == 1 or any(all(arg in self._cones[last] for arg in pending) for last in pending)

    def _anchors(self, tensor: Tensor) -> list[Tensor]:
        if tensor.base in self._stored:
            return []
        return [each for each in self._cones[tensor] if each not in self._stored and is_anchor(each)]

    def _misfit(self, tensor: Tensor) -> Tensor | None:
        try:
            check(Survey(tensor, self._stored.__contains__))
        except CannotFuse as misfit:
            return misfit.tensor
        return None

    def _store_shared(self) -> None:
        kernels: dict[Tensor, set[Tensor]] = defaultdict(set)
        for tensor in reversed(self._tensors):
            if tensor not in self._stored and len(kernels[tensor]) > 1 and self._is_costly(tensor):
                self._stored.add(tensor)
            for arg in tensor.args:
                kernels[arg] |= {tensor} if tensor in self._stored else kernels[tensor]

    def _is_costly(self, tensor: Tensor) -> bool:
        if isinstance(tensor.op, ops.Reindex) or not tensor.reads_memory:
            return False
        inside, reads = self._cone([tensor])
        for anchor in filter(is_anchor, inside):
            if not (isinstance(anchor.op, ops.Contraction) and anchor.op.schedule.method.endswith("twice")):
                return True
        if any(map(is_anchor, inside)):
            return False
        return sum(min(read.nbytes, read.nbytes * tensor.numel // read.numel) for read in reads) >= 2 * tensor.nbytes

    def _frames(self) -> dict[Tensor, KernelFrame]:
        """Readers come first, since one may yet need more to be stored."""
        frames: dict[Tensor, KernelFrame] = {}
        while left := [each for each in reversed(self._tensors) if self._has_kernel(each) and each not in frames]:
            for tensor in left:
                try:
                    frames[tensor] = frame_for([tensor], self._stored.__contains__, self._strides)
                except CannotFuse as misfit:
                    others = [each for each in self._cone([tensor])[0] if is_anchor(each) and each is not tensor]
                    self._stored.add(others[-1] if misfit.tensor is tensor else misfit.tensor)
                    frames = {}
                    break
        return frames

    def _has_kernel(self, tensor: Tensor) -> bool:
        return tensor in self._stored and not is_called(tensor) and not isinstance(tensor.op, ops.Source)

    def _with_producers(
        self, kernel: FusedKernel, steps: dict[Tensor, Step], unread: dict[Tensor, Tensor]
    ) -> FusedKernel:
        tried: set[Tensor] = set()
        while root := next(
            (unread[read] for read in kernel.reads if read in unread and unread[read] not in tried), None
        ):
            tried.add(root)
            joined = [*writes_of(steps[root]), *kernel.writes]
            inside = self._cone(joined)[0]
            if len(inside) > MAX_FUSED or any(each in joined for op in inside for each in _operands_in_memory(op)):
                continue
            try:
                kernel = self._kernel(frame_for(joined, self._stored.__contains__, self._strides))
            except CannotFuse:
                continue
            for written in writes_of(steps.pop(root)):
                del unread[written]
        return kernel

    def _kernel(self, frame: KernelFrame) -> FusedKernel:
        return FusedKernel(frame, *self._cone([store.tensor for store in frame.stores]))

    def _cone(self, roots: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        found = operands_first(roots, lambda tensor: tensor in roots or tensor not in self._stored)
        reads = [tensor for tensor in found if tensor in self._stored and tensor not in roots]
        return [tensor for tensor in found if tensor not in reads], reads


def reads_of(step: Step) -> list[Tensor]:
    return step.reads if isinstance(step, FusedKernel) else [arg.base for arg in step.args]


def writes_of(step: Step) -> list[Tensor]:
    return step.writes if isinstance(step, FusedKernel) else [step]


def _centers_paired(tensors: list[Tensor]) -> list[Tensor]:
    """With each `squares` or `exps` right behind its mean or maximum, so that one kernel can take both."""
    partners = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor.op, ops.Reduce) and len(tensor.args) > 1 and tensor.args[1].args[:1] == tensor.args[:1]:
            partners[tensor.args[1]].append(tensor)
    return list(dict.fromkeys(each for tensor in tensors for each in (tensor, *partners.get(tensor, ()))))


def _needs_in_memory(tensor: Tensor) -> list[Tensor]:
    op = tensor.op
    itself = (
        is_called(tensor)
        or isinstance(op, ops.Source | ops.Copy | ops.Scatter)
        or (isinstance(op, ops.Reduce) and op.chunk > 0)
    )
    if isinstance(op, ops.Contraction) and op.schedule.splits > 1:
        itself = True
    return [*([tensor] if itself else []), *_operands_in_memory(tensor)]


def _operands_in_memory(tensor: Tensor) -> list[Tensor]:
    op, args = tensor.op, tensor.args
    if isinstance(op, ops.FlashAttention):
        return [args[1].base]
    if isinstance(op, ops.Contraction) or is_called(tensor):
        return [arg.base for arg in args]
    if isinstance(op, ops.Scatter):
        return [] if isinstance(args[0].op, ops.Fill) else [args[0].base]
    if isinstance(op, ops.Windows) and tensor.numel > MAX_OVERLAP * args[0].numel:
        source = args[0].base
        while isinstance(source.op, ops.Pad):
            source = source.args[0].base
        return [source] if source.reads_memory else []
    return []
