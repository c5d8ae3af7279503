"""A whole task: the constructor, `forward`, and the inputs."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kernelloop.graph import Graph, TensorSpec, ops
from kernelloop.graph.types import weight_path
from kernelloop.tasks.printing import draws
from kernelloop.tasks.printing.calls import CallPrinter, literal, tensor_literal
from kernelloop.tasks.printing.layers import Layer, layer_for

TASK = """\
import torch
import torch.nn as nn
{functional}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
{init}
    def forward({parameters}):
{forward}

{helpers}def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return []
"""
RESERVED = frozenset([*keyword.kwlist, "self", "torch", "nn", "F", "float"])
MAX_LISTED_VALUES = 16_384


class PrintedTask(NamedTuple):
    """A task's text."""

    source: str
    paths: dict[str, str]
    """Where its `Model` keeps each of the graph's weights."""
    kinds: tuple[tuple[str, ...], ...]
    """For each input, whether it is drawn as a mask or with padding."""
    faint: dict[str, float]
    """The parameters that start at 1 in the task, so that it can be checked, and at this value in the original."""


def print_task(
    graph: Graph,
    examples: Mapping[str, Tensor],
    parameters: Sequence[str] = (),
    unsaved: Collection[str] = (),
    pinned: bool = False,
) -> PrintedTask:
    """The task that computes `graph`. Inputs and weights are drawn like those of `examples` that there are.

    `parameters` name the inputs. The `unsaved` weights are in no state dict, so the text must hold their values.
    If `pinned`, the text states how attention's results lie in memory, since that depends on the device.
    """
    specs, uses, variables = graph.specs(), draws.uses_of(graph), set(RESERVED | graph.specs().keys())
    names = {name: _fresh(wanted, variables) for name, wanted in zip(graph.inputs, parameters, strict=False)}
    constructor = _Constructor(graph, examples, unsaved, uses)
    names |= {name: f"self.{path}" for name, path in constructor.paths.items()}

    def name_of(name: str) -> str:
        return names.get(name, name)

    printer = CallPrinter(specs, name_of, f"{name_of(next(iter(graph.inputs | graph.weights)))}.device")
    lines = [f"{name} = {printer.constant(constant)}" for name, constant in graph.constants.items()]
    for place, node in enumerate(graph.nodes):
        if place in constructor.layers:
            attribute, layer = constructor.layers[place]
            lines.append(f"{next(iter(node.results))} = self.{attribute}({name_of(layer.operand)})")
        else:
            lines += printer.lines(node)
    lines += [f"{name_of(name)}.copy_({name_of(ref.name)})" for name, ref in graph.updates.items()]
    attends = ops.family([node.name for node in graph.nodes]) == "attention"
    results = (name_of(ref.name) + (_in_order(specs[ref.name]) if pinned and attends else "") for ref in graph.outputs)
    lines.append(f"return {', '.join(results)}")
    inputs = [draws.draw(spec, examples.get(name), uses.get(name, draws.Use())) for name, spec in graph.inputs.items()]
    source = TASK.format(
        functional="import torch.nn.functional as F\n" if any("F." in line for line in lines) else "",
        init=indented(constructor.lines, 2),
        parameters=", ".join(["self", *map(name_of, graph.inputs)]),
        forward=indented(lines, 2),
        helpers="".join(f"{draws.HELPERS[name]}\n\n" for name in draws.kind_of(" ".join(inputs + constructor.lines))),
        inputs=inputs[0] if len(inputs) == 1 else "\n" + indented((f"{text}," for text in inputs), 2) + "    ",
    )
    return PrintedTask(source, constructor.paths, tuple(map(draws.kind_of, inputs)), constructor.faint)


def _in_order(spec: TensorSpec) -> str:
    """Calls that give a tensor the order of axes in memory that `spec` has."""
    axes = [*range(len(spec.shape))]
    order = sorted(axes, key=lambda axis: -spec.stride[axis])
    return "" if order == axes else f".permute({order}).contiguous().permute({[*map(order.index, axes)]})"


def indented(lines: Iterable[str], depth: int) -> str:
    return "".join(f"{'    ' * depth}{line}\n" for line in lines)


class _Constructor:
    """The lines that make a graph's weights, with the values or the distribution that the examples have."""

    def __init__(
        self, graph: Graph, examples: Mapping[str, Tensor], unsaved: Collection[str], uses: Mapping[str, draws.Use]
    ) -> None:
        self._examples, self._unsaved, self._uses = examples, unsaved, uses
        self._taken = {*keyword.kwlist, *dir(nn.Module()), "forward"}
        self.lines: list[str] = []
        self.paths: dict[str, str] = {}
        self.faint: dict[str, float] = {}
        self.layers: dict[int, tuple[str, Layer]] = {}
        specs, readers = graph.specs(), Counter(name for node in graph.nodes for name in node.reads())
        own = {name for name, spec in graph.weights.items() if readers[name] == 1 and spec.is_contiguous}
        own -= {*unsaved, *graph.updates}
        found = {
            name: (place, layer)
            for place, node in enumerate(graph.nodes)
            if (layer := layer_for(node, specs)) and own.issuperset(layer.weights.values())
            for name in layer.weights.values()
        }
        for name, spec in graph.weights.items():
            if name in found and name not in self.paths:
                self._add_layer(*found[name])
            elif name not in found and (readers[name] or name in {ref.name for ref in graph.outputs}):
                self._add_weight(name, spec)

    def _add_layer(self, place: int, layer: Layer) -> None:
        owner = weight_path(layer.weights["weight"]).rpartition(".")[0]
        attribute = _fresh(owner or str(len(self.layers)), self._taken)
        self.layers[place] = attribute, layer
        self.lines.append(f"self.{attribute} = {layer.constructor}")
        for key, name in layer.weights.items():
            self.paths[name] = f"{attribute}.{key}"
            if name in self._examples:
                self.lines += _initialisation(f"self.{attribute}.{key}", self._examples[name], *layer.initial[key])

    def _add_weight(self, name: str, spec: TensorSpec) -> None:
        attribute = self.paths[name] = _fresh(weight_path(name), self._taken)
        example = self._examples.get(name)
        trained = "float" in spec.dtype if example is None else isinstance(example, nn.Parameter)
        if trained and example is not None and len(values := example.unique()) == 1 and 0 < abs(values) <= draws.FAINT:
            self.faint[attribute], example = values.item(), torch.ones_like(example)
        exact = None if example is None else _exactly(example, spec, listed=not trained)
        text = exact or draws.draw(spec, example, self._uses.get(name, draws.Use()))
        if trained and "float" in spec.dtype:
            self.lines.append(f"self.{attribute} = nn.Parameter({text})")
        else:  # One whose values are too many to list is saved, so that a state dict without it does not load.
            unsaved = ", persistent=False" if exact and name in self._unsaved else ""
            self.lines.append(f"self.register_buffer({attribute!r}, {text}{unsaved})")


def _exactly(example: Tensor, spec: TensorSpec, listed: bool) -> str | None:
    """Code that gives just these values, if they follow a simple rule or may be `listed`."""
    values, dtype = example.detach(), f"dtype=torch.{spec.dtype}"
    flat = values.reshape(-1)
    if len(flat) and bool((flat == flat[0]).all()):
        text = f"torch.full({spec.shape}, {literal(flat[0].item())}, {dtype})"
    elif not listed:
        return None
    elif values.dim() > 1 and torch.equal(values, torch.ones_like(values).tril()):
        text = f"torch.ones({spec.shape}, {dtype}).tril()"
    elif not values.is_floating_point() and torch.equal(flat.long(), torch.arange(len(flat), device=flat.device)):
        text = f"torch.arange({len(flat)}, {dtype}).view({spec.shape})"
    elif len(flat) <= MAX_LISTED_VALUES:
        text = tensor_literal(tuple(flat.tolist()), spec)
    else:
        return None
    return text if 0 in spec.stride else draws.laid_out(text, spec)


def _initialisation(target: str, example: Tensor, mean: float, spread: float) -> Iterator[str]:
    """A line for a layer's weight whose values are not such as the layer gives it."""
    values = example.detach().float()
    own_mean, own_spread = values.mean().item(), values.std(correction=0).item()
    luck = 4 / math.sqrt(values.numel())
    near = abs(own_mean - mean) <= spread * (0.1 + luck) and abs(own_spread - spread) <= spread * (0.1 + luck / 2)
    if near and (own_spread or not spread or values.numel() == 1):
        return
    if not own_spread:
        yield f"nn.init.constant_({target}, {own_mean!r})"
    elif values.min() > 0:
        yield f"nn.init.uniform_({target}, {values.min().item():.3g}, {values.max().item():.3g})"
    else:
        yield f"nn.init.normal_({target}, {0 if abs(own_mean) < luck * own_spread else own_mean:.2g}, {own_spread:.2g})"


def _fresh(wanted: str, taken: set[str]) -> str:
    """An identifier like `wanted` that is not yet taken."""
    name = re.sub(r"^(?=\d)", "layer_", re.sub(r"\W|^_+", "_", wanted, flags=re.ASCII))
    while name in taken:
        name += "_"
    taken.add(name)
    return name
