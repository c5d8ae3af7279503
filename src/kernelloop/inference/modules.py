"""Between a user's `nn.Module` and text: the task that it amounts to, and an answer as a module again."""

import ast
import copy
import inspect
import linecache
import re
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from kernelloop.core.errors import UserError, first_line
from kernelloop.core.syntax import parse
from kernelloop.sandbox.record import matching
from kernelloop.sandbox.record.tensors import output_leaves, registration_order, spec_of, weights_of
from kernelloop.tasks import Task
from kernelloop.tasks.task import construct

TASK = """\
import math
from math import inf

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{init}
{forward}


def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return []
"""


def task_of(module: nn.Module, example_inputs: Sequence[Any] | None) -> Task:
    """The module's forward in eval mode, as `torch.fx` traces it. The text is checked against the module itself."""
    if not isinstance(module, nn.Module):
        raise UserError(f"expected a Task or an nn.Module, not a {type(module).__name__}")
    if example_inputs is None:
        raise UserError("a module needs example_inputs")
    inputs = [example_inputs] if isinstance(example_inputs, Tensor) else list(example_inputs)
    name = type(module).__name__
    for form in dict.fromkeys([_enclosed(module), module]):  # Not every layer can be made again from its repr.
        try:
            return _checked(name, copy.deepcopy(form).eval(), inputs)
        except Exception as error:  # The module's own code runs here.
            reason = f"{type(error).__name__}: {first_line(error)}"
    raise UserError(f"cannot turn {name} into a task ({reason}): write it as a task file")


def _checked(name: str, module: nn.Module, inputs: list[Any]) -> Task:
    task = Task(name, _source(copy.deepcopy(module), inputs))
    with torch.no_grad():
        rebuilt = _reference(task, module)[0]
        got, expected = (output_leaves(each(*copy.deepcopy(inputs))) for each in (rebuilt, module))
    torch.testing.assert_close(got, expected, equal_nan=True)
    return task


def load(task: Task, answer: str, module: nn.Module) -> nn.Module:
    reference, arguments = _reference(task, module)
    with registration_order() as order:
        model: nn.Module = construct(_imported(answer).ModelNew, arguments)
    theirs, ours = weights_of(reference), weights_of(model, order)
    specs = {name: spec_of(weight.tensor) for name, weight in theirs.items()}
    kinds = {name: weight.kind for name, weight in theirs.items()}
    named, ordered = (matching.pair(specs, kinds, ours, use_names) for use_names in (True, False))
    if named != ordered:
        raise UserError("the answer's weights pair differently by name and by order: load them yourself")
    for own, name in named.items():
        ours[own].tensor.data = matching.fitted(theirs[name].tensor.data, ours[own].tensor).contiguous().clone()
    return model.eval().to(next((weight.tensor.device for weight in theirs.values()), None))


def _reference(task: Task, module: nn.Module) -> tuple[nn.Module, list[Any]]:
    """The task's `Model` with the module's weights, and its constructor's arguments."""
    names = _imported(task.source)
    reference: nn.Module = construct(names.Model, arguments := names.get_init_inputs())
    given = {_flat(name): w.tensor for each in (module, _enclosed(module)) for name, w in weights_of(each).items()}
    for name, weight in weights_of(reference).items():
        if _flat(name) not in given or given[_flat(name)].shape != weight.tensor.shape:
            raise UserError(f"the module has no weight {name} of shape {list(weight.tensor.shape)}")
        weight.tensor.data = given[_flat(name)].data
    return reference.eval(), arguments


def _enclosed(module: nn.Module) -> nn.Module:
    """One of PyTorch's own layers stays a layer, and is not traced into its weights and private functions."""
    return nn.Sequential(module) if fx.Tracer().is_leaf_module(module, "") else module


def _source(module: nn.Module, inputs: list[Any]) -> str:
    graph, made = fx.Tracer().trace(module), {}
    for node in graph.nodes:
        node.type = None
        if node.op in ("call_module", "get_attr"):
            owner, _, attribute = str(node.target).rpartition(".")
            value = getattr(module.get_submodule(owner), attribute)
            node.target = _flat(str(node.target))
            made[node.target] = _definition(node.target, value)
    code = re.sub(r";  [\w =]+ = None$", "", graph.python_code("self").src.strip(), flags=re.MULTILINE)
    return TASK.format(
        init="".join(f"        {line}\n" for line in made.values()),
        forward="\n".join(f"    {line}" for line in code.splitlines() if line.strip()),
        inputs=", ".join(map(_drawn, inputs)),
    )


def _definition(name: str, value: nn.Module | Tensor) -> str:
    if isinstance(value, nn.Parameter):
        return f"self.{name} = nn.Parameter({_drawn(value)})"
    if isinstance(value, Tensor):
        return f"self.register_buffer({name!r}, {_drawn(value)})"
    dtype = next((weight.dtype for weight in value.parameters()), torch.float32)
    return f"self.{name} = nn.{_constructor(value)}" + (f".to({dtype})" if dtype != torch.float32 else "")


def _constructor(layer: nn.Module) -> str:
    """Its `repr`, less the arguments that have their default."""
    defaults = {name: each.default for name, each in inspect.signature(type(layer)).parameters.items()}
    call: Any = parse(repr(layer)).body[0]

    def matters(argument: ast.keyword) -> bool:
        values = argument.value.elts if isinstance(argument.value, ast.Tuple) else [argument.value]
        return {*map(ast.unparse, values)} != {repr(defaults.get(argument.arg or ""))}

    call.value.keywords = [*filter(matters, call.value.keywords)]
    for argument in call.value.keywords:  # Some layers print `padding=same` without its quotes.
        if isinstance(argument.value, ast.Name) and argument.value.id != "inf":
            argument.value = ast.Constant(argument.value.id)
    return ast.unparse(call)


def _drawn(value: Any) -> str:
    """Code that draws values like these."""
    if not isinstance(value, Tensor):
        return f"[{', '.join(map(_drawn, value))}]" if isinstance(value, list | tuple) else repr(value)
    shape = tuple(value.shape)
    if value.dtype == torch.bool:
        return f"torch.rand({shape}) < {value.float().mean().item():.3g}"
    if not value.is_floating_point():
        return f"torch.randint({int(value.min())}, {int(value.max()) + 1}, {shape}, dtype={value.dtype})"
    dtype = "" if value.dtype == torch.float32 else f", dtype={value.dtype}"
    return f"torch.{'rand' if value.min() >= 0 else 'randn'}({shape}{dtype})"


def _flat(name: str) -> str:
    return re.sub(r"^(?=\d)", "layer_", name.replace(".", "_"))


def _imported(source: str) -> Any:
    """Triton reads a kernel's text back, so that goes into `linecache`."""
    name = f"<kernelloop {Task('', source).digest[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
    return module
