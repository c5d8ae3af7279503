"""`torch.compile(model, backend="kernelloop")`."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from kernelloop.core.config import validate
from kernelloop.core.progress import say
from kernelloop.inference import gpu
from kernelloop.inference.optimizing.lowering import allows_tf32
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.optimizing.planning import Compiled, Planner
from kernelloop.inference.optimizing.report import Report
from kernelloop.inference.optimizing.solutions import Solutions
from kernelloop.inference.standalone.runtime import sharing_memory
from kernelloop.inference.twin import FallbackWarning
from kernelloop.sandbox.record.tensors import leaves

MAX_SIZES = 8


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Compiled:
    """The back end. Its `options` are `OptimizeOptions`, and `mode` is Inductor's."""
    chosen = validate(OptimizeOptions, dict(options or {}), "torch.compile's options")
    settings = dict(torch._inductor.list_mode_options(mode) if mode else {})
    if settings.pop("triton.cudagraphs", False):
        warnings.warn("kernelloop makes no CUDA graphs: capture calls yourself, with cuda_graphs=True", stacklevel=1)

    def new_planner() -> Planner:
        return Planner(chosen, Solutions(chosen), settings)

    def plan(module: fx.GraphModule, args: Sequence[Any], plain: Compiled) -> Compiled:
        planner = new_planner()
        try:
            return planner.plan(module, args, plain)
        finally:
            planner.solutions.close()
            if not chosen.quiet and (planner.report or planner.report.notes):
                show(planner.report)

    return PlannedGraph(module, inputs, plan, new_planner())


def show(report: Report) -> None:
    for line in str(report).splitlines():
        say(line)


def _compiled_when_called(module: fx.GraphModule, settings: Mapping[str, Any]) -> Compiled:
    compiled: list[Compiled] = []

    def call(*args: Any) -> Any:
        if not compiled:
            with torch.set_grad_enabled(torch.is_grad_enabled()):  # Tracing leaves the mode that the graph ends in.
                compiled.append(gpu.inductor(module, args, settings))
        return compiled[0](*args)

    return call


class PlannedGraph:
    """A graph that is planned when it is first called, and again for each new size if its sizes are dynamic."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        plan: Callable[[fx.GraphModule, Sequence[Any], Compiled], Compiled],
        planner: Planner,
    ) -> None:
        self._module, self._plan = gpu.copy_of(module), plan
        on_gpu = any(gpu.runs_kernels(each.device) for each in leaves(inputs))
        self._dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
        traced = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
        self._written = {place for place, each in enumerate(traced) if isinstance(each, Tensor) and each._version}
        self._shared = self._written and self._written & sharing_memory(inputs)
        self._plain: Compiled
        if not on_gpu:
            self._plain = module.forward
        elif not self._dynamic and planner.was_faster(self._module, inputs):
            self._plain = _compiled_when_called(self._module, planner.inductor_settings)
        else:
            self._plain = gpu.inductor(module, inputs, planner.inductor_settings)
        self._by_sizes: dict[Hashable, Compiled] = {}
        self._warned = False

    def __call__(self, *args: Any) -> Any:
        # Dynamo's guards miss both this and cuDNN's leave to use TF32.
        if self._written and self._written & sharing_memory(args) != self._shared:
            self._warn("kernelloop leaves a call to PyTorch, since it writes to an input that shares another's memory")
            return self._module(*args)
        sizes = tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in args) if self._dynamic else ()
        if (key := (sizes, allows_tf32("convolution"))) not in self._by_sizes:
            if len(self._by_sizes) == MAX_SIZES:
                self._warn(f"kernelloop has verified a graph at {MAX_SIZES} sizes, and leaves others to PyTorch")
                return self._plain(*args)
            self._by_sizes[key] = self._plan(self._module, args, self._plain)
        return self._by_sizes[key](*args)

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, FallbackWarning, stacklevel=1)
