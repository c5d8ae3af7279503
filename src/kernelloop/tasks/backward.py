"""The task of a task's gradients: its own text, and a subclass of its model that asks autograd for them."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from kernelloop.core.errors import UserError
from kernelloop.core.syntax import parse, top_level_names
from kernelloop.graph import Graph, Ref, TensorSpec, Trace
from kernelloop.graph.types import Returns, weight_path
from kernelloop.tasks.task import Task

FLOATS = ("float16", "bfloat16", "float32", "float64")
RECURRENT = ("lstm", "gru", "rnn_relu", "rnn_tanh")
NEW_NAMES = {"Model": "Forward", "get_inputs": "get_forward_inputs"}
FLATTEN = '''\
def {name}(value):
    """What a call returned, as a list. Dictionaries and dataclasses go in the order of their names."""
    if hasattr(value, "__dataclass_fields__") and not hasattr(value, "keys"):
        value = {{name: getattr(value, name) for name in value.__dataclass_fields__}}
    if hasattr(value, "keys"):
        value = [value[key] for key in sorted(value.keys(), key=str)]
    if isinstance(value, (list, tuple)):
        return [leaf for part in value for leaf in {name}(part)]
    return [] if value is None else [value]'''


class ForwardCall(NamedTuple):
    """What must be known of a task to write its backward task. Tensors have the names that a graph gives them."""

    arguments: dict[str, str | None] | None
    """For each parameter of `forward`, its tensor, if it is one. None if tensors are nested, or that is unknown."""
    differentiated: Sequence[str]
    """The inputs whose gradients are returned."""
    weights: Sequence[str] | None
    """The paths of the parameters whose gradients are returned. None for all that are not frozen."""
    outputs: Sequence[tuple[str, tuple[int, ...]]]
    """The dtype and the shape of each."""
    returns: Returns
    updated: Collection[str] = ()
    """The inputs that it may change in place."""
    recurrent: bool = False


def backward_task(task: Task, graph: Graph | Trace, *, wrt: Collection[str] | None = None) -> Task:
    """The task whose inputs are `task`'s and then a gradient for each of its floating outputs.

    Its outputs are the gradients of the floating inputs, and then of the parameters that are not frozen; `wrt` keeps
    only those that it names. It has the same constructor and weights. The trace serves a task that has no graph.
    """
    inputs, weights = _floating(graph.inputs), _floating(graph.weights)
    if unknown := [name for name in wrt or () if name not in (*inputs, *weights)]:
        known = ", ".join([*inputs, *weights][:20]) or "none"
        raise UserError(f"{task.name} has no floating input or weight {unknown[0]!r}; it has {known}")
    if wrt is not None:
        inputs, weights = ([name for name in names if name in wrt] for names in (inputs, weights))
    if not inputs and not weights:
        raise UserError(f"{task.name} has no floating input or weight to take the gradient of")
    paths = None if wrt is None and weights else list(map(weight_path, weights))
    if isinstance(graph, Trace):
        outputs = [(spec.dtype, spec.shape) for spec in graph.outputs]
        recurrent = any(op.name in RECURRENT for op in graph.ops)
        call = ForwardCall(None, inputs, paths, outputs, "nested", graph.inputs, recurrent)
    else:
        specs, returns = graph.specs(), graph.signature.returns if graph.signature else "nested"
        outputs = [(specs[ref.name].dtype, specs[ref.name].shape) for ref in graph.outputs]
        recurrent = any(node.name in RECURRENT for node in graph.nodes)
        updated = [name for name in graph.updates if name in graph.inputs]
        call = ForwardCall(_arguments(graph), inputs, paths, outputs, returns, updated, recurrent)
    if not any(dtype in FLOATS for dtype, _ in outputs):
        raise UserError(f"{task.name} has no gradients: none of its outputs is floating")
    return Task(f"{task.name}_backward", backward_source(task.source, call), task.group)


def _floating(specs: dict[str, TensorSpec]) -> list[str]:
    return [name for name, spec in specs.items() if spec.dtype in FLOATS]


def _arguments(graph: Graph) -> dict[str, str | None] | None:
    if graph.signature is None or any(isinstance(value, tuple) for value in graph.signature.arguments.values()):
        return None
    return {name: value.name if isinstance(value, Ref) else None for name, value in graph.signature.arguments.items()}


def backward_source(source: str, call: ForwardCall) -> str:
    taken = set(re.findall(r"\w+", source))
    names = {old: _fresh(new, taken) for old, new in NEW_NAMES.items()}
    flatten, floats = _fresh("flattened", taken), [output for output in call.outputs if output[0] in FLOATS]
    local = {"self", "torch", "super", *(call.arguments or ())}
    grads = [_fresh(f"grad_output{place if len(floats) > 1 else ''}", local) for place in range(len(floats))]
    drawn = [
        f"torch.randn({', '.join(map(str, shape)) or '()'}{'' if dtype == 'float32' else f', dtype=torch.{dtype}'})"
        for dtype, shape in floats
    ]
    imports = [] if "torch" in top_level_names(source) else ["import torch"]
    if call.arguments is None:
        imports.append("from torch.utils import _pytree")
    parts = [
        _renamed(source, names).rstrip(),
        "\n".join(imports),
        FLATTEN.format(name=flatten) if call.returns == "nested" else "",
        f'class Model({names["Model"]}):\n    """The gradients of its inputs and weights, from its outputs\'."""\n\n'
        + "\n".join(f"    {line}" for line in _forward(call, grads, flatten, local)),
        f"def get_inputs():\n    return [*{names['get_inputs']}(), {', '.join(drawn)}]",
    ]
    return "\n\n\n".join(filter(None, parts)) + "\n"


def _forward(call: ForwardCall, grads: list[str], flatten: str, local: set[str]) -> Iterator[str]:
    if call.arguments is None:
        tensors = {name: f"tensors[{name.removeprefix('x')}]" for name in (*call.updated, *call.differentiated)}
        yield "def forward(self, *arguments):"
        yield f"    *arguments, {', '.join(grads)} = arguments"
        yield "    tensors = [leaf for leaf in _pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]"
    else:
        tensors = {tensor: name for name, tensor in call.arguments.items() if tensor}
        yield f"def forward(self, {', '.join([*call.arguments, *grads])}):"
    wanted = [tensors[name] for name in call.differentiated]
    yield from (f"    {tensor} = {tensor}.detach().requires_grad_()" for tensor in wanted)
    if call.weights is None:
        weights = _fresh("weights", local)
        yield f"    {weights} = [weight for weight in self.parameters() if weight.requires_grad]"
        wanted.append(f"*{weights}")
    else:
        wanted += [f"self.get_parameter({path!r}).requires_grad_()" for path in call.weights]
    if call.recurrent:
        yield "    # cuDNN differentiates a recurrent layer only in training mode."
    yield f"    with torch.enable_grad(){', torch.backends.cudnn.flags(enabled=False)' if call.recurrent else ''}:"
    if call.arguments is None:
        yield f"        given = {'(tensor.clone() for tensor in tensors)' if call.updated else 'iter(tensors)'}"
        passed = "*_pytree.tree_map_only(torch.Tensor, lambda _: next(given), arguments)"
    else:
        passed = ", ".join(f"{name}.clone()" if x in call.updated else name for name, x in call.arguments.items())
    output, result = _fresh("output" if call.returns == "tensor" else "outputs", local), f"super().forward({passed})"
    yield f"        {output} = {f'{flatten}({result})' if call.returns == 'nested' else result}"
    grad = grads[0]
    if call.returns != "tensor":
        grad, kept, given = _fresh("grads", local), _fresh("kept", local), iter(grads)
        tracked = "y.requires_grad" if call.returns == "sequence" else 'getattr(y, "requires_grad", False)'
        yield f"    {grad} = [{', '.join(next(given) if dtype in FLOATS else 'None' for dtype, _ in call.outputs)}]"
        yield f"    {kept} = [i for i, y in enumerate({output}) if {tracked}]"
        yield f"    {output}, {grad} = [{output}[i] for i in {kept}], [{grad}[i] for i in {kept}]"
    yield f"    return torch.autograd.grad({output}, [{', '.join(wanted)}], {grad}, materialize_grads=True)"


def _fresh(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _renamed(source: str, names: dict[str, str]) -> str:
    """The text with these top-level names changed wherever they are used, and with its comments kept."""
    source = source.replace("\r\n", "\n").replace("\r", "\n")
    tree, lines = parse(source), [line.encode() for line in source.split("\n")]
    places = {
        (node.lineno, node.col_offset, node.name)
        for node in tree.body
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name in names
    }
    defined = {name for _, _, name in places}
    places |= {(n.lineno, n.col_offset, n.id) for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id in defined}
    for number, column, name in sorted(places, reverse=True):
        before, rest = lines[number - 1][:column], lines[number - 1][column:]
        lines[number - 1] = before + rest.replace(name.encode(), names[name].encode(), 1)
    aliases = [f"{new} = {old}" for old, new in names.items() if old not in defined]
    return "\n".join([b"\n".join(lines).decode().rstrip(), *aliases])
