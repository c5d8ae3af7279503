"""`optimize`: a whole model under `torch.compile`, with kernels for the calls that it was shown."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx, nn

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError, first_line
from kernelloop.core.progress import say
from kernelloop.inference import gpu
from kernelloop.inference.agreement import gap, whole_limit
from kernelloop.inference.calls import CallArguments, as_module, cloned, preserved
from kernelloop.inference.optimizing.backend import PlannedGraph, show
from kernelloop.inference.optimizing.dynamic import at_other_sizes
from kernelloop.inference.optimizing.lowering import precision_of
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.optimizing.planning import Compiled, Planner
from kernelloop.inference.optimizing.report import Report
from kernelloop.inference.optimizing.solutions import Solutions
from kernelloop.inference.optimizing.tracing import TracedForward, noting_breaks
from kernelloop.inference.standalone.runtime import global_hooks
from kernelloop.inference.twin import Runner, original_of, twin_of
from kernelloop.sandbox import Judge
from kernelloop.sandbox.record.tensors import leaves, spec_of

RECOMPILES = 8
"""How often the model may be compiled again, as it is for another autograd mode or a changed setting."""


def optimize(
    module: nn.Module | Callable[..., Any],
    args: Sequence[Any] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    sizes: Sequence[int] | None = None,
    judge: Judge | None = None,
    **options: Any,
) -> nn.Module:
    """A module to use in this one's place, with the same weights and `state_dict`. Its `report` lists the fragments.

    Kernels serve calls like the examples, in the module's present mode. Any other call runs in PyTorch, with one
    warning. Axes that `torch._dynamo.mark_dynamic` marks are also verified at `sizes`. `options` are `OptimizeOptions`.
    """
    chosen = validate(OptimizeOptions, options, "optimize")
    runner = OptimizedRunner(as_module(original_of(module)), chosen, judge)
    runner.prepare(CallArguments.of(args, kwargs), sizes)
    if not chosen.quiet:
        show(runner.report)
    return twin_of(runner)


class OptimizedRunner(Runner):
    """Gives calls like the examples to `torch.compile`, whose guards see to all that the module's Python depends on."""

    report: Report

    def __init__(self, module: nn.Module, options: OptimizeOptions, judge: Judge | None) -> None:
        super().__init__(module)
        self._planner = Planner(options, Solutions(options, judge))
        self.report = self._planner.report
        self._verified: dict[Hashable, bool] = {}
        """For each form of call, whether it goes to the compiled module."""
        self._described, self._training, self._prepared = "", module.training, False
        self._compiled: Compiled | None = None
        self._hooks = global_hooks()
        self._graphs = self._later_graphs = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None, "_later_graphs": 0}

    def prepare(self, example: CallArguments, sizes: Sequence[int] | None) -> None:
        if not example.tensors:
            raise UserError("the examples hold no tensor")
        calls = [example, *at_other_sizes(example, sizes)]
        for call in calls:
            with preserved(self.module), torch.no_grad():
                call.run_example(self.in_pytorch)
        self._described = example.describe()
        trains = self.module.training or any(each.requires_grad for each in example.tensors)
        needing = any(each.requires_grad for each in (*example.tensors, *self.module.parameters()))
        modes = [False, True] if trains and needing and torch.is_grad_enabled() else [False]
        on_gpu = any(gpu.runs_kernels(each.device) for each in example.tensors)
        try:
            for call in calls:
                agrees = all(self._compile_for(call, gradients, on_gpu) for gradients in modes)
                self._verified[self._form(call)] = agrees and on_gpu
        finally:
            self._planner.solutions.stop_searching()
        if not on_gpu:
            self.report.notes.append("The examples are not on a GPU, so nothing was timed, and calls run in PyTorch.")
        self._prepared = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if global_hooks() != self._hooks:  # Dynamo has no guard for them.
            self.warn("a hook for all modules was added or removed")
            return self.in_pytorch(*args, **kwargs)
        call = CallArguments(args, kwargs)
        form = self.module.training, call.signature()
        if form not in self._verified:
            if (canonical := self._form(call)) not in self._verified:
                mode = f"{'train' if self._training else 'eval'} mode"
                same_mode = self.module.training == self._training
                self.warn(f"it is verified for {f'{self._described}, not {call.describe()}' if same_mode else mode}")
                return self.in_pytorch(*args, **kwargs)
            self._verified[form] = self._verified[canonical]
        return self._run(*args, **kwargs) if self._verified[form] else self.in_pytorch(*args, **kwargs)

    def _form(self, call: CallArguments) -> Hashable:
        return self.module.training, call.canonical(self.module, defaults=True).signature()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is None:
            self._compiled = TracedForward(self.module, backend=self._backend)
        return self._compiled(*args, **kwargs)

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        return PlannedGraph(module, inputs, self._plan, self._planner)

    def _plan(self, module: fx.GraphModule, args: Sequence[Any], plain: Compiled) -> Compiled:
        if not self._prepared:
            self._graphs += 1
            return self._planner.plan(module, args, plain)
        self._later_graphs += 1
        if self._later_graphs > RECOMPILES * self._graphs:
            self.warn("something that its Python depends on keeps changing, such as a cache's length")
            self._verified = dict.fromkeys(self._verified, False)
            return plain
        later = Planner(self._planner.options, self._planner.solutions)
        planned = later.plan(module, args, plain)
        known = {(row.name, row.inputs, row.verdict.status) for row in self.report}
        if any((row.name, row.inputs, row.verdict.status) not in known for row in later.report):
            self.warn("a setting, a weight's type or autocast is not as it was verified")
        elif any(row.backward for row in later.report) and not any(row.backward for row in self.report):
            say("kernelloop: gradients come from PyTorch's own ops. For the kernels, call under torch.no_grad()")
        return planned

    def _compile_for(self, call: CallArguments, gradients: bool, on_gpu: bool) -> bool:
        """Whether the whole model can be compiled for this call, and then agrees with the original."""

        def run(function: Compiled, skipped_draws: int = 0) -> list[Tensor]:
            with preserved(self.module), torch.set_grad_enabled(gradients):
                given = call.map(cloned)
                torch.rand(skipped_draws, device=given.tensors[0].device)
                return [each.detach() for each in leaves(function(*given.args, **given.kwargs)) + given.tensors]

        first = len(self.report)
        try:
            with noting_breaks(self.module, call, self.report.uncaptured):
                got = run(self._run)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.report.notes.append(f"torch.compile fails on the model, which runs in PyTorch: {first_line(error)}")
            return False
        if not on_gpu or not any(row.kept for row in self.report[first:]):
            return True
        expected = run(self.in_pytorch)
        limit = whole_limit(precision_of([*map(spec_of, (*expected, *self.module.parameters()))], ["matmul"]))
        off = gap(got, expected)
        # A random model has no one result.
        if off <= limit or gap(run(self.in_pytorch, skipped_draws=1), expected) > limit / 10:
            return True
        self.report.notes.append(f"The whole model is off by {off:.2g} from the original, so it runs in PyTorch.")
        self.warn(f"compiled, it is off by {off:.2g} from the original")
        for row in self.report[first:]:
            row.kept, row.note = False, row.note or "the whole model disagrees"
        return False
