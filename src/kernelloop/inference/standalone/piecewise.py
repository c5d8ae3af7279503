"""The kernels' part of a file for a task that was answered in fragments."""

import ast
import io
import itertools
import symtable
import tokenize
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelloop.core.syntax import parse
from kernelloop.graph import Graph
from kernelloop.graph.fragments import Fragment
from kernelloop.graph.trace import TensorSpec
from kernelloop.graph.types import weight_path
from kernelloop.tasks.printing.calls import CallPrinter
from kernelloop.tasks.printing.task import indented

GLUE = '''\
{answers}


import torch.nn.functional as F


def laid_out(tensor, stride):
    """Itself, or a copy with the strides that the kernels which read it were written for."""
    if 0 in stride or all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), stride)):
        return tensor
    return torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class Fragments:
    """The task's forward, as calls of its fragments."""

    def __init__(self, weights):
{init}
    def __call__(self, weights, *args):
        [{inputs}] = tensors_among(args)
{forward}

def build_kernels(weights, *args, **kwargs):
    return Fragments(weights)'''


class FragmentAnswer(NamedTuple):
    """What answers a fragment and its copies."""

    code: str
    paths: Mapping[str, str]
    """Where the fragment's task keeps each of its weights."""
    options: str
    """The keywords of its `KernelModule`."""


def joined(graph: Graph, fragments: Sequence[Fragment], answers: Mapping[str, FragmentAnswer]) -> str:
    """`answers` are by digest. PyTorch takes the views and makes the copies between the fragments."""

    def name_of(name: str) -> str:
        return f"weights[{weight_path(name)!r}]" if name in graph.weights else name

    numbers = {digest: number for number, digest in enumerate(answers)}
    init = [f"blank_{number} = ModelNew_{number}()" for number in numbers.values()]
    makers = {name: (place, fragment) for place, fragment in enumerate(fragments) for name in fragment.outputs}
    specs = graph.specs()
    printer = CallPrinter(specs, name_of, f"{name_of(next(iter(graph.inputs | graph.weights)))}.device")
    needed = {ref.name for ref in (*graph.outputs, *graph.updates.values())}
    lines: list[str] = []
    for node in reversed(graph.nodes):
        place, fragment = next((makers[name] for name in node.makes() if name in makers), (0, None))
        if fragment is None and not needed.isdisjoint(node.makes()):
            if node.target == "aten.copy.default":  # The op itself would clone all the memory that a view lies in.
                old, new = name_of(node.reads()[0]), name_of(node.reads()[-1])
                lines.insert(0, f"{node.makes()[0]} = torch.empty_like({old}).copy_({new})")
            else:
                lines[:0] = printer.lines(node)
            needed.update(node.reads())
        elif fragment and not any(name in fragment.outputs for name in _made_before(graph, fragment, node.makes())):
            answer, own = answers[fragment.digest], dict(zip(fragment.graph.weights, fragment.weights, strict=True))
            weights = ", ".join(f"{path!r}: {name_of(own[name])}" for name, path in answer.paths.items())
            blank = f"blank_{numbers[fragment.digest]}"
            init.append(f"self.fragment_{place} = KernelModule({blank}, {{{weights}}}, {answer.options})")
            inputs = map(_laid_out, map(name_of, fragment.inputs), fragment.graph.inputs.values())
            call = f"self.fragment_{place}({', '.join([f'{{{weights}}}', *inputs])})"
            lines[:0] = [f"{name} = {_laid_out(name, specs[name])}" for name in fragment.outputs]
            lines.insert(0, f"[{', '.join(fragment.outputs)}] = tensors_among({call})")
            needed.update(fragment.inputs)
    lines[:0] = [f"{name} = {printer.constant(each)}" for name, each in graph.constants.items() if name in needed]
    lines += [f"{name_of(name)}.copy_({name_of(ref.name)})" for name, ref in graph.updates.items()]
    lines.append(f"return {', '.join(name_of(ref.name) for ref in graph.outputs)}")
    return GLUE.format(
        answers="\n\n\n".join(_suffixed(answers[digest].code, f"_{number}") for digest, number in numbers.items()),
        init=indented(init, 2),
        inputs=", ".join(graph.inputs),
        forward=indented(lines, 2),
    )


def _laid_out(name: str, spec: TensorSpec) -> str:
    return f"laid_out({name}, {spec.stride})"


def _made_before(graph: Graph, fragment: Fragment, names: Sequence[str]) -> list[str]:
    """What the fragment makes before these. It is called in the place of its first output."""
    made = [name for place in fragment.places for name in graph.nodes[place].makes()]
    return made[: made.index(names[0])]


def _suffixed(code: str, suffix: str) -> str:
    """With the suffix on each name that it defines at its top level, so that several answers fit in one file."""
    defined = {
        each.get_name() for each in symtable.symtable(code, "answer", "exec").get_symbols() if each.is_assigned()
    }
    keywords = {(node.lineno, node.col_offset) for node in ast.walk(parse(code)) if isinstance(node, ast.keyword)}
    lines, tokens = code.split("\n"), list(tokenize.generate_tokens(io.StringIO(code).readline))
    for before, token in reversed(list(itertools.pairwise(tokens))):
        if token.string in defined and before.string != "." and token.start not in keywords:
            row, column = token.end
            lines[row - 1] = lines[row - 1][:column] + suffix + lines[row - 1][column:]
    return "\n".join(lines).strip()
