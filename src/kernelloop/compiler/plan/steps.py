"""A whole answer as steps, for one schedule."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.access import is_library
from kernelloop.compiler.ir.tensor import Computation, Tensor
from kernelloop.compiler.plan.fusion import FusedKernel, Step, fuse
from kernelloop.compiler.plan.joins import join_in_place
from kernelloop.compiler.plan.kernels import Tiling, signature, tiling_for, title
from kernelloop.compiler.plan.methods import choose_methods
from kernelloop.compiler.plan.splits import split_reductions
from kernelloop.compiler.plan.strides import Strides, copied, has_order, order_of
from kernelloop.compiler.schedule import Chooser, KernelSchedule, Schedule, Unit, cdiv, power_of_two
from kernelloop.graph import TensorSpec

MAX_DIRECT_STEP = 1 << 22
"""Multiplications for each gate of an RNN's step. Up to here, latency counts for more than tensor cores."""


@dataclass
class SharedKernel:
    """A Triton function, and the first of the launches that use it."""

    name: str
    kernel: FusedKernel
    tiling: Tiling


@dataclass(frozen=True)
class RecurrentStep:
    """The kernel for one time step of an RNN."""

    cell: str
    choice: KernelSchedule

    @property
    def name(self) -> str:
        return f"{self.cell}_step" if self.choice.method == "step" else f"{self.cell}_{self.choice.method}_step"


class AnswerPlan:
    """The launches and calls of `forward`. `outputs` gives the layouts that the reference returns."""

    def __init__(
        self, program: Computation, outputs: Sequence[TensorSpec], budget: Mapping[str, float], schedule: Schedule
    ) -> None:
        self.strides, chooser = Strides(), Chooser(schedule)
        program = choose_methods(program, chooser, self.strides, budget)
        program = split_reductions(program, chooser, self.strides)
        self.program = join_in_place(self._with_layouts(program, outputs), self.strides)
        self.in_place = self._scatters_in_place()
        """The source that each of these scatters writes to. Nothing else reads what it held before."""
        self.steps: list[Step] = fuse(self.program, self.strides)
        self.shared: dict[int, SharedKernel] = {}
        """By a step's place."""
        self.recurrences: dict[int, RecurrentStep] = {}
        """By a step's place."""
        self._names: dict[str, int] = defaultdict(int)
        self.units = self._share_kernels(chooser)

    def _with_layouts(self, program: Computation, specs: Sequence[TensorSpec]) -> Computation:
        """Each output lies in memory as the reference's does, and shares none with an input or another output."""
        outputs: list[Tensor] = []
        for tensor, spec in zip(program.outputs, specs, strict=True):
            order = order_of(spec.shape, spec.stride)
            order = order if has_order(spec.shape, spec.stride, order) else tuple(range(tensor.rank))
            own = not isinstance(tensor.base.op, ops.Source | ops.HostView) and all(
                tensor.base is not each.base for each in outputs
            )
            outputs.append(tensor if own and self.strides.lies_in(tensor, order) else copied(tensor, order))
        updates = []
        for target, new in program.updates:
            own = not isinstance(new.base.op, ops.Source | ops.HostView) and self.strides.is_strided(new)
            updates.append((target, new if own else copied(new, range(new.rank))))
        return Computation(tuple(outputs), tuple(updates))

    def _scatters_in_place(self) -> dict[Tensor, Tensor]:
        updates = [(target, new) for target, new in self.program.updates if isinstance(new.op, ops.Scatter)]
        updates = [pair for pair in updates if all(pair[1] is not output.base for output in self.program.outputs)]
        uses = self.program.uses() if updates else Counter()
        return {
            new: new.args[0]
            for target, new in updates
            if new.args[0].op == target.op and uses[new.args[0]] == 1 and self.strides(new) == self.strides(target)
        }

    def _share_kernels(self, chooser: Chooser) -> list[Unit]:
        known: dict[tuple[object, ...], SharedKernel] = {}
        decides: dict[str, dict[str, None]] = defaultdict(dict)
        for place, step in enumerate(self.steps):
            if isinstance(step, FusedKernel):
                key = signature(step, self.strides)
                if key not in known:
                    known[key] = SharedKernel(self._name(title(step)), step, tiling_for(step, key, chooser))
                shared = self.shared[place] = known[key]
                for unit in (*(tensor.op.unit for tensor in step.inside), shared.tiling.unit):
                    decides[unit][shared.name] = None
            elif is_library(step):
                decides[step.op.unit][library_name(step)] = None
            elif isinstance(step.op, ops.Recurrence):
                found = _recurrence_unit(step, chooser)
                recurrent = self.recurrences[place] = RecurrentStep(step.op.cell, found.choice)
                decides[found.name][recurrent.name] = None
        order = [*(name for name in decides if name), *(name for name in chooser.units if name not in decides)]
        return [replace(chooser.units[name], steps=tuple(decides[name])) for name in order]

    def _name(self, wanted: str) -> str:
        self._names[wanted] += 1
        return f"{wanted}_kernel{self._names[wanted] if self._names[wanted] > 1 else ''}"


def library_name(product: Tensor) -> str:
    """The op that a profile shows for it."""
    if isinstance(product.op, ops.Conv):
        return "convolution"
    return (
        "linear"
        if len(product.args) > 2 or (isinstance(product.args[1].op, ops.Permute) and product.args[1].rank == 2)
        else "matmul"
    )


def _recurrence_unit(states: Tensor, chooser: Chooser) -> Unit:
    batch, width = states.shape[2:]
    tiles = [(16, 32, 64, 4), (16, 16, 64, 4), (16, 16, 128, 4), (32, 32, 32, 4), (64, 32, 32, 4)]
    tiles.sort(key=lambda tile: cdiv(batch, tile[0]) * cdiv(width, tile[1]) > 528)
    options = [KernelSchedule(method="step", tiles=tile[:3], warps=tile[3], stages=3) for tile in tiles]
    if width <= 1024:
        rows, depth = min(4, power_of_two(batch)), power_of_two(width)
        direct = [
            KernelSchedule(method=method, tiles=(rows, 1, depth), warps=warps)
            for warps in (1, 2)
            for method in ("overlapped", "direct")
        ]
        options = direct + options if batch * width * width <= MAX_DIRECT_STEP else options + direct[:1]
    return chooser.choose(getattr(states.op, "cell", ""), (batch, width), states.dtype, options)
