"""A module or a function, through `torch.export`, to the task that it amounts to."""

import contextlib
import hashlib
import inspect
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from kernelloop.core.errors import UserError, first_line
from kernelloop.graph import Graph, ops
from kernelloop.graph.fragments import layout_of
from kernelloop.graph.packing import unpack
from kernelloop.graph.types import weight_name
from kernelloop.inference.agreement import gap, part_limit
from kernelloop.inference.calls import CallArguments, Function, cloned, in_eval_mode, name_of, preserved
from kernelloop.inference.standalone.file import ModuleState
from kernelloop.inference.standalone.runtime import load_source, weights_in
from kernelloop.sandbox.record.tensors import Weight, leaves, spec_of
from kernelloop.sandbox.record.trace import trace_call
from kernelloop.tasks import Task
from kernelloop.tasks.printing import print_task

WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
DEPEND_ON_THE_DEVICE = (torch.ops.aten._assert_tensor_metadata.default, torch.ops.aten.contiguous.default)
NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parent, Path(contextlib.__file__))


class Exported:
    """One call of a module, as `torch.export` gives it."""

    def __init__(self, module: nn.Module, call: CallArguments) -> None:
        self.program = torch.export.export(module, call.args, call.kwargs, strict=False)
        held = weights_in(module, every_name=True)
        first = {id(tensor): path for path, tensor in reversed(held.items())}
        given = iter(pytree.tree_leaves((call.args, call.kwargs)))
        inputs = {id(tensor): f"x{place}" for place, tensor in enumerate(call.tensors)}
        self.values: list[Any] = []
        self._labels: list[Any] = []
        """For each placeholder: a weight's path, an input's name, or a constant."""
        for spec in self.program.graph_signature.input_specs:
            if spec.kind not in WEIGHTS:
                value = next(given)
                label = inputs.get(id(value), ("constant", value))
            elif spec.target in held:
                value = held[spec.target]
                label = weight_name(first[id(value)])
            else:
                value = self.program.constants[spec.target]
                label = "constant", value.tolist()
            self.values.append(value)
            self._labels.append(label)
        self._held = {weight_name(path): path for path in first.values()}
        self.weights: list[str] = []
        """The paths of those that it reads, in the order of their first use."""
        lines = [[layout_of(spec_of(tensor)) for tensor in call.tensors], *self._lines(self.program.graph_module, True)]
        self.digest = hashlib.sha256(repr(lines).encode()).hexdigest()
        """Equal for calls that compute the same from their inputs and `weights`, on any device."""

    def unflatten(self, tensors: list[Tensor]) -> Any:
        """What the module returns, if these are the tensors in it."""
        remaining, specs = iter(tensors), self.program.graph_signature.output_specs
        flat = [next(remaining) if spec.arg.name else spec.arg.value for spec in specs]
        return pytree.tree_unflatten(flat, self.program.call_spec.out_spec)

    def _lines(self, module: fx.GraphModule, outermost: bool) -> Iterator[Any]:
        placeholders = module.graph.find_nodes(op="placeholder")
        given = dict(zip(placeholders, zip(self._labels, self.values, strict=True), strict=True)) if outermost else {}
        numbers = {node: -1 - place for place, node in enumerate(placeholders)}

        def operand(node: fx.Node) -> Any:
            if node.target is torch.ops.aten.contiguous.default:
                return operand(node.all_input_nodes[0])
            label, value = given.get(node, (numbers[node], None))
            if not isinstance(label, str) or label not in self._held:
                return [label]
            if self._held[label] not in self.weights:
                self.weights.append(self._held[label])
            return "weight", self.weights.index(self._held[label]), layout_of(spec_of(value))

        for node in module.graph.nodes:
            if node.op == "placeholder" or node.target in DEPEND_ON_THE_DEVICE:
                continue
            numbers[node] = len(numbers) - len(placeholders)
            if node.op == "get_attr":
                yield list(self._lines(getattr(module, str(node.target)), False))
                continue
            args = [each for each in node.args if not isinstance(each, torch.device) and each not in ("cpu", "cuda")]
            kwargs = {key: value for key, value in node.kwargs.items() if key not in ops.PLACEMENT}
            yield str(node.target), fx.node.map_arg((args, kwargs), operand)


@dataclass(frozen=True)
class Captured:
    """A module's task, and how the two belong together."""

    task: Task
    call: CallArguments
    """The examples, without their values."""
    digest: str
    weights: tuple[str, ...]
    """For each of `Exported.weights`, its path in the task's `Model`."""
    state: ModuleState


def capture(module: nn.Module, call: CallArguments) -> Captured:
    """The module's forward in eval mode. The text is checked against the module itself, which is left as it was."""
    name = name_of(module)
    if not call.tensors:
        raise UserError(f"the examples for {name} hold no tensor")
    with in_eval_mode(module), torch.no_grad():
        with preserved(module), _ParametersInUse() as used:
            expected = leaves(call.run_example(module))
        if foreign := used.parameters.keys() - set(map(id, weights_in(module).values())):
            raise UserError(  # Export would build its present values in, and it would get no gradient.
                f"{name} uses a parameter of {spec_of(used.parameters[foreign.pop()])} that is not its own: "
                "pass it as an argument, or register it in a module"
            )
        try:
            exported = Exported(module, call := call.canonical(module))
            return _printed(name, module, call, exported, _graph(module, call, exported), expected)
        except Exception as error:  # The module's own code runs here.
            raise UserError(f"cannot turn {name} into a task ({explained(error)}): write it as a task file") from error


class _ParametersInUse(TorchFunctionMode):
    """Notes each parameter that an op is given, by its `id`."""

    def __init__(self) -> None:
        self.parameters: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.parameters |= {id(each): each for each in leaves((args, kwargs)) if isinstance(each, nn.Parameter)}
        return func(*args, **kwargs or {})


def explained(error: Exception) -> str:
    """The error's first line, after the last line of the user's that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not any(map(Path(each.filename).is_relative_to, NOT_THE_USERS))]
    where = f"{Path(own[-1].filename).name}, line {own[-1].lineno}, `{own[-1].line}`: " if own else ""
    return where + (
        first_line(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
    )


def _graph(module: nn.Module, call: CallArguments, exported: Exported) -> Graph:
    held = weights_in(module)
    copies = {id(tensor): cloned(tensor) for tensor in call.tensors}
    weights = {path: Weight(tensor, "parameter", module, path) for path, tensor in held.items()}
    values = [copies.get(id(value), value) for value in exported.values]

    def run(*_: Tensor) -> list[Tensor]:
        return leaves(exported.program.graph_module(*values))

    with preserved(module):
        graph = unpack(trace_call(Function(run), weights, list(copies.values()), False).packed_graph)
    if isinstance(graph, str):
        raise UserError(graph)
    if graph.data_dependent:
        raise UserError("what it does depends on its tensors' values")
    return graph


def _printed(
    name: str, module: nn.Module, call: CallArguments, exported: Exported, graph: Graph, expected: list[Tensor]
) -> Captured:
    held, saved = weights_in(module), module.state_dict(keep_vars=True)
    examples = dict(zip(graph.inputs, call.tensors, strict=True)) | {weight_name(p): each for p, each in held.items()}
    unsaved = [weight_name(path) for path, tensor in held.items() if not any(tensor is each for each in saved.values())]
    printed = print_task(graph, examples, _parameters(module, call), unsaved)
    task = Task(name, printed.source)
    if problem := task.problem():
        raise UserError(problem)
    paths = {id(examples[weight]): path for weight, path in printed.paths.items()}
    with torch.device("meta"):
        rebuilt = load_source(task.source).Model().eval()
    given = {path: examples[weight] for weight, path in printed.paths.items()}
    got = torch.func.functional_call(rebuilt, given, tuple(map(cloned, call.tensors)))
    if gap(leaves(got), expected) > part_limit(graph.precision):  # Export may take another route, and round otherwise.
        raise UserError("exported, it gives other results than when it is called: it may be random, or keep state")
    weights = tuple(paths.get(id(held[path]), "") for path in exported.weights)
    names = {key: paths.get(id(tensor)) for key, tensor in saved.items()}
    for key, path in [*names.items()]:
        counter = key.replace("running_mean", "num_batches_tracked")
        if path and path.endswith(".running_mean") and counter in names:  # The task's layer has one too.
            names[counter] = path.replace(".running_mean", ".num_batches_tracked")
    return Captured(task, call.on("meta"), exported.digest, weights, ModuleState(names, printed.faint))


def _parameters(module: nn.Module, call: CallArguments) -> list[str]:
    """A name for each of the call's tensors, from the parameter that it is passed as."""
    names: dict[int, str] = {}
    bound = call.bind(module)
    for key, value in bound.arguments.items():
        kind = bound.signature.parameters[key].kind
        for name, part in value.items() if kind is inspect.Parameter.VAR_KEYWORD else [(key, value)]:
            for place, tensor in enumerate(leaves(part)):
                names.setdefault(id(tensor), name if tensor is part else f"{name}_{place}")
    return [{"input": "x"}.get(names[id(tensor)], names[id(tensor)]) for tensor in call.tensors]
