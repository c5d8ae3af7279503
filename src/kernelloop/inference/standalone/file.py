"""Putting a standalone file together."""

import ast
import inspect
import pprint
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from kernelloop.core.syntax import parse
from kernelloop.graph import TensorSpec
from kernelloop.inference.standalone import runtime
from kernelloop.inference.standalone.purity import only_reads_weights
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task
from kernelloop.tasks.printing.task import indented
from kernelloop.tasks.resize import resized

ALWAYS_TRAINING = "\n\nModel.train = lambda self, mode=True: __import__('torch').nn.Module.train(self, True)\n"
FILE = '''\
{header}

{kernels}


# What follows ties the kernels to the original's weights, and checks each call.

{runtime}

TASK = """\\
{task}
"""
VERIFIED = [
{verified}]
{names}

class ModelNew(load_source(TASK).Model):
    """The task's model with the kernels above, for inference.

    It raises an error for inputs and settings that they were not verified for, and for a backward pass.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._guard = InputGuard(self, (args, kwargs), VERIFIED, eval_only={eval_only}, writes={writes})
        with torch.random.fork_rng([]):
            self._kernels = build_kernels(weights_in(self), *args, **kwargs)
{from_module}
    def forward(self, *args, **kwargs):
        if "_kernels" not in vars(self):  # The original's constructor is calling.
            return super().forward(*args, **kwargs)
        args, weights = self._guard(self, args, kwargs), weights_in(self)
        return for_inference(lambda: self._kernels(weights, *args), (args, weights))
'''
ONE_ANSWER = """\
{answer}


def build_kernels(weights, *args, **kwargs):
    return KernelModule(Kernels(*args, **kwargs), weights, {options})"""


@dataclass(frozen=True)
class ModuleState:
    """How a module's weights differ from those of the task that was made from it."""

    names: Mapping[str, str | None]
    """For each key of its state dict, the path in the task's `Model`; None if that has no use for it."""
    initial: Mapping[str, float]
    """The values of the parameters that the task starts otherwise."""


@dataclass(frozen=True)
class Coverage:
    """What a task's kernels are verified for."""

    tasks: Sequence[tuple[Task, Sequence[TensorSpec]]]
    """The task with its inputs, and then the same at the further sizes that the judge checks."""
    eval_only: bool
    writes: bool
    """Whether it may change an input or a weight."""
    state: ModuleState | None


def coverage_of(task: Task, judge: Judge, state: ModuleState | None) -> Coverage:
    found = {task: judge.trace(task)}
    for other in resized(task) if judge.settings.extra_shapes else ():
        if len(found) > judge.settings.extra_shapes:
            break
        (trace,) = judge.trace_many([other])
        if trace and all(trace.inputs != each.inputs for each in found.values()) and judge.admit(other).admitted:
            found[other] = trace
    eval_only = state is not None or next(judge.trace_many([Task("", task.source + ALWAYS_TRAINING)])) != found[task]
    (graph,), tasks = judge.graph_many([task]), [(each, [*trace.inputs.values()]) for each, trace in found.items()]
    return Coverage(tasks, eval_only, graph is None or bool(graph.updates), state)


def one_answer(code: str, copies: bool, weights: Iterable[str] = ()) -> str:
    """The kernels' part of a file. The arguments are those of `binding`."""
    if copies and len(re.findall(r"\bModelNew\b", code)) == 1:  # A model's text stays as it wrote it.
        answer = f'{code.strip()}\n\n\nKernels = ModelNew\nKernels.__qualname__ = "Kernels"'
    else:
        answer = re.sub(r"\bModelNew\b", "Kernels", code.strip())
    return ONE_ANSWER.format(answer=answer, options=binding(code, copies, weights))


def binding(code: str, copies: bool, weights: Iterable[str]) -> str:
    """The keywords of an answer's `KernelModule`.

    `copies` is for an answer that may keep or change its weights. `weights` are the task's, in the judge's order.
    """
    numbered = f", numbered={[*weights]}" if re.search(r"\bw\d+\b", code) else ""
    return f"copies={copies}{numbered}" + (", only_reads=True" if copies and only_reads_weights(code) else "")


def standalone_file(header: str, kernels: str, coverage: Coverage) -> str:
    task, names = coverage.tasks[0][0], coverage.state and coverage.state.names
    verified = (
        f"    ({'TASK' if each is task else repr(each.source)}, {[*map(_form, inputs)]}),\n"
        for each, inputs in coverage.tasks
    )
    return FILE.format(
        header=textwrap.fill(header, 120, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False),
        kernels=kernels,
        runtime=inspect.getsource(runtime).partition("\n\n")[2],
        task=ast.unparse(parse(task.source)).replace("\\", "\\\\").replace('"""', '\\"\\"\\"'),
        verified="".join(verified),
        names=f"STATE_KEYS = {pprint.pformat(names, width=100, sort_dicts=False)}\n" if names else "",
        eval_only=coverage.eval_only,
        writes=coverage.writes,
        from_module=indented(_for_a_module(coverage.state), 2) if coverage.state else "",
    )


def _for_a_module(state: ModuleState) -> Iterator[str]:
    yield from (f"torch.nn.init.constant_(self.{path}, {value!r})" for path, value in state.initial.items())
    if state.names:
        yield "rename_state(self, STATE_KEYS)"
    yield "self.eval()"


def _form(spec: TensorSpec) -> tuple[str, tuple[int, ...], tuple[int, ...] | None]:
    return spec.dtype, spec.shape, runtime.strides_of(torch.empty_strided(spec.shape, spec.stride, device="meta"))
