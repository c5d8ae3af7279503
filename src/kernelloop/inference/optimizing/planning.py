"""Which of a graph's fragments get a kernel: one that passed the judge, agrees on the real values, and is faster."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from kernelloop.core.errors import first_line
from kernelloop.inference import gpu
from kernelloop.inference.agreement import outcome, outcome_gap, part_limit, whole_limit
from kernelloop.inference.calls import same_draws
from kernelloop.inference.optimizing.kernel import FragmentKernel, run_fragment, swapped
from kernelloop.inference.optimizing.lowering import Lowered, copies_of, lower, precision_of
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.optimizing.report import FragmentReport, Report
from kernelloop.inference.optimizing.solutions import GraphTimes, Solution, Solutions, Times
from kernelloop.inference.optimizing.survey import DistinctFragment, survey
from kernelloop.sandbox.process.cgroup import cores
from kernelloop.sandbox.record.tensors import leaves, spec_of

FASTER = 0.98
"""A kernel must take at most this share of Inductor's time."""
NO_GPU = "calls run in PyTorch without a GPU"
Compiled = Callable[..., Any]


@dataclass
class Planner:
    """Plans graphs for one model, and adds what it finds to `report`."""

    options: OptimizeOptions
    solutions: Solutions
    inductor_settings: Mapping[str, Any] = field(default_factory=dict)
    report: Report = field(default_factory=Report)

    def plan(self, module: fx.GraphModule, args: Sequence[Any], plain: Compiled) -> Compiled:
        """What to call at these sizes: the graph with kernels in it, or else `plain`, which is Inductor's own."""
        device = _device_of(args)
        with torch.cuda.device(device if device.type == "cuda" else -1), same_draws():
            with self._failure_noted("A graph goes to PyTorch whole") as failed:
                lowered = lower(module, args, device)
                parts = survey(lowered, args)
                times = self._eager_times(parts, device)
            if failed:
                return plain
            rows, kernels = self._choose(parts, times, device)
            self.report += rows
            if not kernels:
                return plain
            with self._failure_noted("The kernels are not used") as failed:
                fast = self._whole(module, lowered, kernels, args, plain)
        for row in rows:
            if failed and row.kept:
                row.kept, row.note = False, "the graph as a whole is better without"
        return plain if failed else fast

    def was_faster(self, module: fx.GraphModule, args: Sequence[Any]) -> bool:
        """Whether an earlier process found this graph faster with kernels, so that Inductor's own may not be needed."""
        saved = self.solutions.times(GraphTimes, self._graph_key(module, args), _device_of(args))
        return saved is not None and saved.faster

    def _graph_key(self, module: fx.GraphModule, args: Sequence[Any]) -> str:
        kind = _device_of(args).type
        given = [(repr(spec_of(each)), each.requires_grad) for each in leaves(args)]
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        return repr((module.code, given, modes, self.options.cuda_graphs, self.inductor_settings))

    @contextlib.contextmanager
    def _failure_noted(self, what: str) -> Iterator[list[Exception]]:
        failed: list[Exception] = []
        try:
            yield failed
        except Exception as error:  # Inductor's graph is always there to fall back on.
            failed.append(error)
            self.report.notes.append(f"{what}: {first_line(error) or type(error).__name__}")

    def _choose(
        self, parts: list[DistinctFragment], times: Mapping[DistinctFragment, Times], device: torch.device
    ) -> tuple[list[FragmentReport], list[tuple[DistinctFragment, FragmentKernel]]]:
        with torch.autocast(device.type, enabled=False):
            parts = sorted(parts, key=lambda part: -len(part.copies) * (times[part].eager if times else part.traffic))
            fused = {part: functools.cache(functools.partial(self._fused, part)) for part in parts}
            # Inductor may not run on a thread beside the writer, so it fills the waits for verdicts.
            # With a mode of its own, Inductor times kernels as it compiles, and would disturb the judge.
            chores = (fused[part] for part in parts if times and not times[part].compile and not self.inductor_settings)
            tasks = {key: task for part in parts for key, task in part.tasks.items()}
            found = self.solutions.find(tasks, device, chores)
            solutions = {part: [found[key] for key in part.tasks] for part in parts}
            rows = {part: _row(part, solutions[part], times[part].eager if times else None) for part in parts}
            for part, row in rows.items():
                unordered = any(gpu.breaks_determinism(each.answer) for each in solutions[part])
                row.note = row.note or (NO_GPU if not times else gpu.UNORDERED if unordered else "")
            kernels = {part: _kernel(part, solutions[part]) for part in parts if not rows[part].note}
            _compile({part: kernel for part, kernel in kernels.items() if times[part].kernel_key != kernel.key})
            for part, kernel in kernels.items():
                rows[part].note = self._tried(part, kernel, fused[part], times[part], rows[part])
                rows[part].kept = not rows[part].note
        return [*rows.values()], [(part, kernel) for part, kernel in kernels.items() if rows[part].kept]

    def _fused(self, part: DistinctFragment) -> Compiled:
        return gpu.inductor(part.reference, part.arguments(), self.inductor_settings)

    def _times_key(self, part: DistinctFragment) -> str:
        return f"{[*part.tasks]} {self.inductor_settings}"

    def _eager_times(self, parts: list[DistinctFragment], device: torch.device) -> dict[DistinctFragment, Times]:
        """Empty without a GPU."""
        keys, found = {part: self._times_key(part) for part in parts}, {}
        if not gpu.runs_kernels(device):
            return {}
        for part, key in keys.items():
            if not (times := self.solutions.times(Times, key, device)):
                with torch.autocast(device.type, enabled=False):
                    times = Times(eager=_time(part.reference, part))
                self.solutions.save_times(key, device, times)
            found[part] = times
        return found

    def _tried(
        self,
        part: DistinctFragment,
        kernel: FragmentKernel,
        fused: Callable[[], Compiled],
        times: Times,
        row: FragmentReport,
    ) -> str:
        """Why the kernel is of no use, if it is not."""

        def call(*tensors: Tensor) -> Any:
            return run_fragment([*tensors], kernel.key)

        try:
            if times.kernel_key != kernel.key or not times.kernel or not times.compile:
                baseline = fused()
                measured = {"kernel": _time(call, part), "compile": _time(baseline, part), "kernel_key": kernel.key}
                times = times.model_copy(update=measured)
                self.solutions.save_times(self._times_key(part), part.values[0].device, times)
            row.kernel_ms, row.compile_ms = times.kernel, times.compile
            if (times.kernel or 0) > FASTER * (times.compile or 0):
                return "Inductor is as fast"
            gap = outcome_gap(*(outcome(each, part.arguments()) for each in (call, part.reference)))
        except Exception as error:
            return f"it fails here ({type(error).__name__}: {first_line(error)})"
        return f"on the model's own values it is off by {gap:.2g}" if gap > part_limit(part.precision) else ""

    def _whole(
        self,
        module: fx.GraphModule,
        lowered: Lowered,
        kernels: Sequence[tuple[DistinctFragment, FragmentKernel]],
        args: Sequence[Any],
        plain: Compiled,
    ) -> Compiled:
        """Raises an error unless the graph with its kernels gives the original's results, sooner than `plain`."""
        key, device, used = self._graph_key(module, args), _device_of(args), tuple(each.key for _, each in kernels)
        saved = self.solutions.times(GraphTimes, key, device)
        times = saved if saved is not None and set(saved.kernels) == set(used) else None
        if times is not None and not times.faster:
            raise ValueError(f"with them the graph takes {times}")
        hybrid = swapped(lowered.module, [(copy, kernel) for part, kernel in kernels for copy in part.copies])
        specs = [spec for graph in lowered.stretches for spec in graph.specs().values()]
        limit = whole_limit(precision_of(specs, [node.name for graph in lowered.stretches for node in graph.nodes]))

        def result_of(function: Compiled) -> Any:
            with torch.set_grad_enabled(torch.is_grad_enabled()):  # A graph may end in another mode than it began.
                return outcome(function, copies_of(args))

        expected = result_of(module)
        if (gap := outcome_gap(result_of(hybrid), expected)) > limit:
            raise ValueError(f"with them the graph's results are off by {gap:.2g}")
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            fast = gpu.inductor(hybrid, args, self.inductor_settings)
        # Inductor draws other random numbers than eager PyTorch, and then is itself far off.
        if (off := outcome_gap(result_of(fast), expected)) > limit and off > 2 * outcome_gap(
            result_of(plain), expected
        ):
            raise ValueError(f"compiled with them, the graph's results are off by {off:.2g}")
        if times is None:
            times = GraphTimes(kernels=used, clocks=self._raced(fast, plain, args))
            self.solutions.save_times(key, device, times)
        if not times.faster:
            raise ValueError(f"with them the graph takes {times}")
        self.report.notes.append(f"With its kernels a graph is within {gap:.1g} of the original: {times}")
        return fast

    def _raced(self, fast: Compiled, plain: Compiled, args: Sequence[Any]) -> dict[str, tuple[float, float]]:
        def timed(clock: Callable[[Callable[[], object]], float], function: Compiled) -> float:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                return clock(_work(function, copies_of(args)))

        clocks = {"in a CUDA graph": gpu.device_ms} | ({} if self.options.cuda_graphs else {"called": gpu.wall_ms})
        return {how: (timed(clock, fast), timed(clock, plain)) for how, clock in clocks.items()}


def _device_of(args: Sequence[Any]) -> torch.device:
    devices = [each.device for each in leaves(args)] or [torch.device("cpu")]
    return next(filter(gpu.runs_kernels, devices), devices[0])


def _compile(kernels: Mapping[DistinctFragment, FragmentKernel]) -> None:
    """A first call of each, side by side: Triton compiles without Python's lock. A failure shows in the next call."""
    with ThreadPoolExecutor(cores()) as threads:
        for part, kernel in kernels.items():
            threads.submit(kernel.run, part.values)


def _row(part: DistinctFragment, solutions: Sequence[Solution], eager_ms: float | None) -> FragmentReport:
    forward, *backward = solutions
    failed = next((each.verdict for each in solutions if not each.answer), None)
    return FragmentReport(
        name=part.fragment.name,
        inputs=str(part.inputs[0]),
        count=len(part.copies),
        verdict=forward.verdict,
        origin=forward.origin,
        file=forward.file,
        backward=backward[0].verdict if backward else None,
        eager_ms=eager_ms,
        note=" ".join((failed.message or failed.status).split()) if failed else "",
    )


def _kernel(part: DistinctFragment, solutions: Sequence[Solution]) -> FragmentKernel:
    forward, *rest = solutions
    backward = [FragmentKernel(each.answer, part.gradient_inputs, part.gradient_outputs) for each in rest]
    return FragmentKernel(forward.answer, part.inputs, part.outputs, next(iter(backward), None), part.differentiated)


def _time(function: Compiled, part: DistinctFragment) -> float:
    return gpu.device_ms(_work(function, part.arguments()))


def _work(function: Compiled, args: Sequence[Any]) -> Callable[[], object]:
    """One call, with its backward pass if it has one."""

    def fresh(value: Any) -> Any:
        """A leaf remembers the stream of its first use, which a CUDA graph cannot wait for."""
        if not isinstance(value, Tensor) or not value.requires_grad or not torch.is_grad_enabled():
            return value
        return nn.Parameter(value.detach()) if isinstance(value, nn.Parameter) else value.detach().requires_grad_()

    def work() -> None:
        given = [*map(fresh, args)]
        if results := [each for each in leaves(function(*given)) if each.requires_grad and each.grad_fn]:
            wanted = [each for each in given if isinstance(each, Tensor) and each.requires_grad]
            torch.autograd.grad(results, wanted, [each.detach() for each in results], allow_unused=True)

    return work
