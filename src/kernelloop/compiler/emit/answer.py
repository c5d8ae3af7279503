"""A whole answer: imports, kernels, and `ModelNew`."""

import keyword
from collections.abc import Iterator

from kernelloop.compiler.emit.forward import ForwardWriter
from kernelloop.compiler.emit.helpers import helpers_for
from kernelloop.compiler.emit.kernel import KernelSource, write_kernel
from kernelloop.compiler.emit.model_class import ModelClass
from kernelloop.compiler.emit.recurrent import step_kernel
from kernelloop.compiler.emit.text import Names, as_tuple, called, indented, listed
from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.index import derived_strides
from kernelloop.compiler.ir.sizes import shown
from kernelloop.compiler.plan.steps import AnswerPlan
from kernelloop.graph import Argument, Graph, Ref, TensorSpec
from kernelloop.graph.types import weight_path

OWN_NAMES = ("device", "previous", "step", "pieces")


def input_names(graph: Graph, model: ModelClass) -> dict[str, str]:
    """What `forward` calls each input."""
    arguments = _arguments(graph, model)
    names = Names([*OWN_NAMES, *arguments])
    return {
        name: wanted if wanted == path and wanted not in OWN_NAMES else names.new(wanted)
        for name, wanted, path in _inputs(arguments)
    }


def write_answer(graph: Graph, model: ModelClass, steps: AnswerPlan) -> str:
    distinct = {shared.name: shared for shared in steps.shared.values()}
    kernels = {name: write_kernel(name, each.kernel, each.tiling, steps.strides) for name, each in distinct.items()}
    definitions = [kernel.text for kernel in kernels.values()]
    definitions += dict.fromkeys(
        step_kernel(each.name, each.cell, each.choice.method) for each in steps.recurrences.values()
    )
    definitions = [*helpers_for(definitions), *definitions]
    imports = ["import torch", "import torch.nn as nn", "import triton", "import triton.language as tl"]
    if any("libdevice." in text for text in definitions):
        imports.append("from triton.language.extra import libdevice")
    if any(each.choice.method == "overlapped" for each in steps.recurrences.values()):
        imports.append("from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait")
    if any(descriptor for kernel in kernels.values() for _, descriptor in kernel.operands):
        imports.append("from triton.tools.tensor_descriptor import TensorDescriptor")
    taken = [text for text in model.definitions if not text.startswith(("import ", "from "))]
    imports = [*(text for text in model.definitions if text not in taken and text not in imports), *imports]
    forward = _forward(graph, model, steps, kernels)
    members = [line for member in (*model.members, forward) for line in ("", *member.split("\n"))]
    module = "\n".join([f"class ModelNew({model.bases}):", *indented(members[1:])])
    return "\n\n\n".join(text.rstrip("\n") for text in ("\n".join(imports), *taken, *definitions, module)) + "\n"


def _forward(graph: Graph, model: ModelClass, steps: AnswerPlan, kernels: dict[str, KernelSource]) -> str:
    arguments, inputs = _arguments(graph, model), input_names(graph, model)
    read = {each.op.name for each in steps.program.tensors() if isinstance(each.op, ops.Source)} | set(graph.updates)
    numbers = graph.signature.numbers if graph.signature else {}
    lines = [f"assert {name} == {numbers[name]!r}" for name in arguments if name in numbers]
    for name in (name for name, value in arguments.items() if isinstance(value, tuple)):
        lines.append(f"{name} = [leaf for leaf in torch.utils._pytree.tree_leaves({name}) if torch.is_tensor(leaf)]")
    for name, _, path in _inputs(arguments):
        if name in read:
            lines += _checked(inputs[name], path, graph.inputs[name], name in graph.updates)

    def source(name: str) -> str:
        if name in inputs:
            return inputs[name]
        spec, path = graph.weights[name], _attribute(weight_path(name))
        may_be_channels_last = len(spec.shape) > 3 and spec.is_contiguous and name not in graph.updates
        return f"{path}.contiguous()" if may_be_channels_last else path

    first = next((name for name in (*graph.inputs, *graph.weights) if name in read), None)
    paths = {name: path for name, _, path in _inputs(arguments)}
    held = inputs.get(first or "") or (_attribute(weight_path(first)) if first else next(iter(paths.values()), ""))
    lines.append(f"device = {held}.device" if held else 'device = "cuda"')
    writer = ForwardWriter(steps, kernels, source, Names([*OWN_NAMES, *arguments, *inputs.values(), *kernels]))
    outputs = writer.write()
    single = len(outputs) == 1 and (graph.signature is None or graph.signature.returns == "tensor")
    returned = [f"return {outputs[0]}"] if single else called("return ", [*outputs, *[""] * (len(outputs) == 1)], 8)
    if len(returned) == 1 and len(outputs) > 1:
        returned = [f"return {', '.join(outputs)}"]
    header = called("def forward", ["self", *arguments, *([] if graph.signature else ["*args"])], 4, ":")
    return "\n".join([*header, *indented([*lines, *writer.lines, *returned])])


def _arguments(graph: Graph, model: ModelClass) -> dict[str, Argument]:
    if graph.signature:
        return dict(graph.signature.arguments)
    names = model.parameters if len(model.parameters) == len(graph.inputs) else graph.inputs
    return {name: Ref(held) for name, held in zip(names, graph.inputs, strict=True)}


def _inputs(arguments: dict[str, Argument]) -> Iterator[tuple[str, str, str]]:
    """Each input's name in the graph, a name for it, and the expression that gives it."""

    def within(value: Argument, name: str, path: str) -> Iterator[tuple[str, str, str]]:
        if isinstance(value, Ref):
            yield value.name, name, path
        elif isinstance(value, tuple):
            for place, item in enumerate(value):
                yield from within(item, f"{name}_{place}", f"{path}[{place}]")

    for name, value in arguments.items():
        yield from within(value, name, name)


def _checked(name: str, path: str, spec: TensorSpec, is_updated: bool) -> list[str]:
    """The kernels hold the sizes as constants, so any other tensor must be refused."""
    lines = [f"assert {path}.shape == {spec.shape} and {path}.dtype == torch.{spec.dtype}"]
    if spec.is_contiguous and not is_updated:
        return [*lines, f"{name} = {path}.contiguous()"]
    strides = derived_strides(shown(spec.shape), spec.stride)
    steps = [f"{path}.stride({axis}) == {text}" for axis, text in enumerate(listed(strides)) if spec.shape[axis] > 1]
    if len(steps) == len(spec.shape):
        steps = [f"{path}.stride() == {as_tuple(strides)}"]
    return [
        *lines,
        *([f"assert {' and '.join(steps)}"] if steps else []),
        *([f"{name} = {path}"] if name != path else []),
    ]


def _attribute(path: str) -> str:
    text = "self"
    for part in path.split("."):
        if part.isdecimal() and text != "self":
            text = f"{text}[{int(part)}]"
        else:
            text = (
                f"{text}.{part}"
                if part.isidentifier() and not keyword.iskeyword(part)
                else f"getattr({text}, {part!r})"
            )
    return text
