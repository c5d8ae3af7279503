"""A graph as operations: what each op computes, along which axes, and whether a kernel or the host does it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from kernelloop.compiler.chains.lowering import ALIASES, LOWERINGS, Lowering, Place, Work
from kernelloop.compiler.errors import NoRule
from kernelloop.graph import Argument, Graph, Node, Ref, TorchName, ops
from kernelloop.graph.arguments import map_refs, refs
from kernelloop.graph.listing import Written, as_called, call_text, shown_number, text

Shape = tuple[int, ...]
MAX_OPS = 64
FLOATS = ("float32", "float16", "bfloat16")
PARTS: Shape = (0,)
"""Stands for the shape of partial results, which the schedule decides."""

# How the host spells each op that it does itself.
METHODS = "reshape flatten unflatten squeeze unsqueeze transpose permute t narrow select expand chunk split unbind"
HOST = {name: f"{{0}}.{name}({{rest}})" for name in METHODS.split()}
HOST |= {name: f"torch.{name}({{all}})" for name in ("cat", "stack", "zeros_like", "ones_like")}
HOST |= {"view": HOST["reshape"], "numpy_T": "{0}.T", "mT": "{0}.mT", "slice": "torch.ops.aten.slice({all})"}
MATMULS = {"linear": "x weight bias", "einsum": "equation tensors path"}
MATMULS |= dict.fromkeys(("matmul", "mm", "bmm", "mv"), "x weight")
CONVOLUTIONS = {
    "conv": "x weight bias stride padding dilation groups",
    "conv_transpose": "x weight bias stride padding output_padding groups dilation",
}


@dataclass(frozen=True)
class RowAxes:
    """The adjacent axes that make a row. With `groups`, each sample is cut into that many rows."""

    axes: Shape
    groups: int = 0
    written: Shape = field(default=(), compare=False)
    """The axes as the trace has them."""


@dataclass(frozen=True)
class Operation:
    """One line or a few of the answer, which give one tensor. `args` go by the names of the fields in `code`."""

    op: str
    work: Work | Literal["partial", "host", "matmul", "conv"]
    result: str
    code: str
    args: dict[str, Argument]
    reads: tuple[str, ...]
    """The tensors among the arguments."""
    span: RowAxes | None = None
    place: Place | None = None
    flipped: str = ""
    """What transposes the second factor of a product, if it must be."""

    def tensor(self, key: str = "x") -> str:
        """The name of the tensor that is this argument."""
        return text(self.args[key])


class LoweredGraph:
    """A graph's operations, in order, with the shapes and types of their tensors."""

    def __init__(self, graph: Graph, source: str, library: bool) -> None:
        """With `library`, PyTorch does the matmuls and convolutions that the `library` policy leaves to it."""
        if len(graph.outputs) != 1 or not graph.inputs or not 0 < len(graph.nodes) <= MAX_OPS:
            raise NoRule(f"no rule for anything but inputs, 1 to {MAX_OPS} ops and one output")
        if graph.updates:
            raise NoRule(f"no rule for changing {next(iter(graph.updates))} in place")
        self.inputs, self.weights = graph.inputs, graph.weights
        self._source, self._library = source, library and bool(graph.library)
        specs = {name: spec for name, spec in graph.specs().items() if name not in graph.constants}
        self.shapes = {name: spec.shape for name, spec in specs.items()}
        self.dtypes = {name: spec.dtype for name, spec in specs.items()}
        self.nodes = [each for node, given in _with_constants(graph) for each in self._operations(node, given)]
        self.output = self.nodes[-1].result
        made = {*graph.inputs, *graph.weights, *(node.result for node in self.nodes)}
        if Ref(self.output) != graph.outputs[0] or any(set(node.reads) - made for node in self.nodes):
            raise NoRule("no rule for an op's second result, or for an output that the last op does not make")

    def _operations(self, node: Node, given: Written) -> Iterator[Operation]:
        name, result = ops.without_rank(node.name), next(iter(node.results))
        if name == "broadcast_tensors":
            for each, tensor in zip(node.results, node.reads(), strict=True):
                yield self._lowered("detach", [("", Ref(tensor))], each)
        elif name in HOST:
            for index, each in enumerate(node.results):
                yield _host(node, given, each, f"{HOST[name]}[{index}]" if name in ops.SPLITS else HOST[name])
        elif name in MATMULS or name in CONVOLUTIONS:
            yield self._call(node, given, result) if self._library else self._product(name, given, result)
        else:
            elementwise = name in ("max", "min") and len(given) == 2 and len(node.results) == 1
            first = self._lowered(f"{name}imum" if elementwise else ALIASES.get(name, name), given, result)
            if first.args.get("reduction", 0) == 0:
                yield from self._in_stages(first)
                return
            shape = self.shapes[first.tensor()]
            kept = tuple(size for axis, size in enumerate(shape) if not first.span or axis not in first.span.axes)
            yield replace(first, result=(each := self._helper("e", result, kept)))
            fold = "sum" if first.args["reduction"] == 2 else "mean"
            yield from self._in_stages(self._lowered(fold, [("", Ref(each))], result))

    def _helper(self, letter: str, result: str, shape: Shape) -> str:
        name = letter + result[1:]
        self.shapes[name], self.dtypes[name] = shape, "float32"
        return name

    def _in_stages(self, node: Operation) -> Iterator[Operation]:
        """One program would take too long over a whole tensor, and lose digits."""
        if node.op in ops.SECOND_STAGE and not self.shapes[node.result] and len(self.shapes[node.tensor()]) > 1:
            parts = self._helper("p", node.result, PARTS)
            yield replace(node, work="partial", result=parts, span=None)
            order = [("ord", node.args["ord"])] if "ord" in node.args else []
            node = self._lowered(ops.SECOND_STAGE[node.op], [("", Ref(parts)), *order], node.result)
        yield node

    def _lowered(self, name: str, given: Written, result: str) -> Operation:
        if name not in LOWERINGS:
            raise NoRule(f"no rule for {name}")
        for rule in LOWERINGS[name]:
            if (args := _bind(rule.parameters, given)) is not None and _fits(rule, args):
                break
        else:
            raise NoRule(f"no rule for {name}({', '.join(call_text(given))})")
        reads = tuple(value.name for key, value in args.items() if isinstance(value, Ref) and rule.uses(key))
        wanted = ("int64",) if name.startswith("arg") else (*FLOATS, "bool")
        if self.dtypes[result] not in wanted or not isinstance(args["x"], Ref):
            raise NoRule(f"no rule for {name} on {self.dtypes[result]}")
        node = Operation(name, rule.work, result, rule.code, args, reads, place=rule.place)
        if rule.place == "row" and self.dtypes[node.tensor("target")] != "int64":
            raise NoRule(f"no rule for {name} with probabilities as targets")
        return replace(node, span=self._span(node)) if rule.work in ("row", "reduce") or name == "flip" else node

    def _span(self, node: Operation) -> RowAxes:
        name, args, rank = node.op, node.args, len(self.shapes[node.tensor()])
        if name == "group_norm":
            return RowAxes(tuple(range(1, rank)), numbers(args["groups"])[0])
        if trailing := numbers(args.get("normalized_shape") or args.get("output_size")):
            if "output_size" in args and set(trailing) != {1}:
                raise NoRule(f"no rule for {name} to any size but 1")
            written = tuple(range(-len(trailing), 0))
        elif name == "instance_norm":
            written = tuple(range(2, rank))
        elif "dim" in args:
            written = numbers(args["dim"]) or ((1,) if name == "cosine_similarity" else tuple(range(rank)))
        else:
            written = (1,) if "target" in args else (-1,)
        if not rank:
            raise NoRule(f"no rule for {name} of a single number")
        written = tuple(sorted(written, key=lambda axis: axis % rank))
        axes = tuple(axis % rank for axis in written)
        if axes[-1] - axes[0] >= len(axes) or (name == "flip" and len(axes) > 1):
            raise NoRule(f"no rule for {name} over the axes {list(written)}")
        return RowAxes(axes, written=written)

    def _call(self, node: Node, given: Written, result: str) -> Operation:
        """A layer that the task calls is called here too; anything else is spelled as the trace has it."""
        weight = given[1][1]
        layer, _, attribute = weight.name.partition(".") if isinstance(weight, Ref) else ("", "", "")
        made = re.search(rf"self\.{re.escape(layer)} = (torch\.)?nn\.(Linear|Conv)", self._source)
        if attribute == "weight" and made and f"self.{layer}(" in self._source and node.name not in ("matmul", "mm"):
            return _host(node, given, result, f"self.{layer}({{0}})")
        module = "nn.functional" if node.name == "linear" else "torch"
        return _host(node, given, result, f"{module}.{node.name}({{all}})")

    def _product(self, name: str, given: Written, result: str) -> Operation:
        args = _bind(dict.fromkeys((MATMULS | CONVOLUTIONS)[name].split()), given) or {}
        flipped = ".T" if name == "linear" else ""
        if name == "einsum" and args:
            args, flipped = _as_matmul(str(args["equation"]), list(refs(args["tensors"])))
        x, weight = args.get("x"), args.get("weight")
        if not isinstance(x, Ref) or not isinstance(weight, Ref) or isinstance(args.get("padding"), str):
            raise NoRule(f"no rule for {name}({', '.join(call_text(given))})")
        left, right = self.shapes[x.name], self.shapes[weight.name]
        if name in MATMULS and not flipped and right[1:] in ((), (1,)):
            return self._lowered("matvec", [("", x), ("", weight)], result)
        if len(left) < 2 or (name in CONVOLUTIONS and len(left) != len(right)):
            raise NoRule(f"no rule for {name} without a batch")
        reads = tuple(ref.name for ref in refs((x, weight, args.get("bias"))))
        code = "acc + {bias}" if len(reads) == 3 else "acc"
        if name in CONVOLUTIONS:
            return Operation(name, "conv", result, code, args, reads, place="channel")
        return Operation(name, "matmul", result, code, args, reads, flipped=flipped)


def _with_constants(graph: Graph) -> Iterator[tuple[Node, Written]]:
    """Nodes with their arguments as written. A number that the task wraps in a tensor stands wherever that is used."""
    values: dict[str, Argument] = {name: shown_number(constant) for name, constant in graph.constants.items()}

    def inlined(ref: Ref) -> Argument:
        if ref.name in values and values[ref.name] is None:
            raise NoRule("no rule for a constant tensor")
        return values.get(ref.name, ref)

    for node in graph.nodes:
        if node.writes:
            raise NoRule(f"no rule for {node.name} in place")
        given = [(keyword, map_refs(inlined, value)) for keyword, value in as_called(graph, node)]
        result, spec = next(iter(node.results.items()))
        wraps = node.name in ("detach", "to") and _is_number(given[0][1]) and node is not graph.nodes[-1]
        if wraps and (spec.dtype in FLOATS or (spec.dtype == "int64" and float(given[0][1]).is_integer())):
            values[result] = given[0][1]
        elif values.keys() & {
            ref.name for value in node.args.values() if isinstance(value, tuple) for ref in refs(value)
        }:
            raise NoRule(f"no rule for {node.name} of a constant")
        else:
            yield node, given


def _host(node: Node, given: Written, result: str, code: str) -> Operation:
    """`code` gets a field for each tensor, which the host fills with what it calls that tensor."""
    args: dict[str, Argument] = {}

    def slot(name: str) -> str:
        args[key := f"a{len(args)}"] = Ref(name)
        return f"{{{key}}}"

    for _, value in given:
        if isinstance(value, TorchName):
            raise NoRule(f"no rule for {node.name} with {value.name}")
    texts = list(call_text(given, slot))
    code = code.format(texts[0], rest=", ".join(texts[1:]), all=", ".join(texts))
    return Operation(node.name, "host", result, code, args, tuple(map(text, args.values())))


def numbers(value: Argument) -> Shape:
    """Of 2, (2, 3) or None."""
    return tuple(item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, int))


def _is_number(value: Argument) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)


def _fits(rule: Lowering, args: dict[str, Argument]) -> bool:
    for key, value in args.items():
        if f"{{{key}}}" in rule.code:
            if not isinstance(value, Ref) and not _is_number(value):
                return False
        elif key in rule.defaults and value != rule.defaults[key]:
            return False
    return True


def _bind(parameters: dict[str, Argument], given: Written) -> dict[str, Argument] | None:
    """The arguments by a rule's own names, with its defaults; None if it does not take them."""
    named = {keyword: value for keyword, value in given if keyword}
    positional = [value for keyword, value in given if not keyword]
    free = [key for key in parameters if key not in named]
    if named.keys() - parameters.keys() or len(positional) > len(free):
        return None
    return parameters | named | dict(zip(free, positional, strict=False))


def _as_matmul(equation: str, tensors: list[Ref]) -> tuple[dict[str, Argument], str]:
    """The arguments of the matmul that an einsum is, if it is one, and what transposes its second factor."""
    match = re.fullmatch(r"(\w+)(\w),(\w*)(\w\w)->\1(\w)", "".join(equation.split()))
    if not match or match[3] not in ("", match[1][:-1]) or set(match[4]) != {match[2], match[5]}:
        return {}, ""
    if len(set(letters := match[1] + match[2] + match[5])) < len(letters):
        return {}, ""
    return {"x": tensors[0], "weight": tensors[1]}, ".mT" if match[4][1] == match[2] else ""
