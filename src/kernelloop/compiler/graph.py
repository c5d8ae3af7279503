"""A trace as nodes: what each op computes, along which axes, and whether a kernel or the host does it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from kernelloop.compiler.lowering import ALIASES, LOWERINGS, Lowering, NoRule, Place, Work
from kernelloop.graph.trace import Trace, TracedOp

Shape = tuple[int, ...]
MAX_OPS = 64
FLOATS = ("float32", "float16", "bfloat16")
NUMBER = re.compile(r"-?([\d.]+(e[-+]\d+)?|inf)")
PARTS: Shape = (0,)
"""Stands for the shape of partial results, which the schedule decides."""

VIEWS = "view reshape flatten unflatten squeeze unsqueeze transpose permute t narrow select expand chunk split unbind"
HOST = {name: f"{{0}}.{name}({{rest}})" for name in VIEWS.split()}
HOST |= {name: f"torch.{name}({{all}})" for name in ("cat", "stack", "zeros_like", "ones_like")}
HOST |= {"view": HOST["reshape"], "numpy_T": "{0}.T", "mT": "{0}.mT", "slice": "torch.ops.aten.slice({all})"}
MATMULS = {"linear": "x weight bias", "einsum": "equation tensors path"}
MATMULS |= dict.fromkeys(("matmul", "mm", "bmm", "mv"), "x weight")
CONVOLUTIONS = {
    "conv": "x weight bias stride padding dilation groups",
    "conv_transpose": "x weight bias stride padding output_padding groups dilation",
}
# Folding the folds of the parts gives the fold of the whole.
SECOND_STAGE = {"mean": "sum"} | {name: name for name in ("sum", "amax", "amin", "logsumexp", "linalg_vector_norm")}


@dataclass(frozen=True)
class Span:
    """The adjacent axes that make a row. With `groups`, each sample is cut into that many rows."""

    axes: Shape
    groups: int = 0
    written: Shape = field(default=(), compare=False)
    """The axes as the trace has them."""


@dataclass(frozen=True)
class Node:
    op: str
    work: Work | Literal["partial", "host", "matmul", "conv"]
    result: str
    code: str
    args: dict[str, str]
    reads: tuple[str, ...]
    """The tensors among the arguments."""
    span: Span | None = None
    place: Place | None = None


class Graph:
    def __init__(self, trace: Trace, source: str, library: bool) -> None:
        """With `library`, PyTorch does the matmuls and convolutions that the `library` policy leaves to it."""
        if len(trace.outputs) != 1 or not trace.inputs or not 0 < len(trace.ops) <= MAX_OPS:
            raise NoRule(f"no rule for anything but inputs, 1 to {MAX_OPS} ops and one output")
        self.weights, self._source, self._library = trace.weights, source, library and bool(trace.library)
        specs = trace.inputs | trace.weights | {name: spec for op in trace.ops for name, spec in op.results.items()}
        self.shapes = {name: spec.shape for name, spec in specs.items()}
        self.dtypes = {name: spec.dtype for name, spec in specs.items()}
        self.nodes = [node for op in _with_constants(trace.ops) for node in self._nodes(op)]
        self.output = self.nodes[-1].result
        made = {*trace.inputs, *trace.weights, *(node.result for node in self.nodes)}
        if str(specs[self.output]) != str(trace.outputs[0]) or any(set(node.reads) - made for node in self.nodes):
            raise NoRule("no rule for an op's second result, or for an output that the last op does not make")

    def _nodes(self, op: TracedOp) -> Iterator[Node]:
        name, result = re.sub(r"[123]d$", "", op.name), next(iter(op.results))
        if name == "broadcast_tensors":
            for each, given in zip(op.results, op.args[0][1:-1].split(", "), strict=True):
                yield self._lowered("detach", (given,), each)
        elif name in HOST:
            for index, each in enumerate(op.results):
                yield self._host(op, each, HOST[name] + f"[{index}]" * (name in ("chunk", "split", "unbind")))
        elif name in MATMULS or name in CONVOLUTIONS:
            yield self._call(op, result) if self._library else self._product(name, op.args, result)
        else:
            elementwise = name in ("max", "min") and len(op.args) == 2 and len(op.results) == 1
            node = self._lowered(f"{name}imum" if elementwise else ALIASES.get(name, name), op.args, result)
            if "reduction" not in node.args or node.args["reduction"] == "0":
                yield from self._in_stages(node)
                return
            shape = self.shapes[node.args["x"]]
            kept = tuple(size for axis, size in enumerate(shape) if not node.span or axis not in node.span.axes)
            yield replace(node, result=(each := self._helper("e", result, kept)))
            yield from self._in_stages(
                self._lowered("sum" if node.args["reduction"] == "2" else "mean", (each,), result)
            )

    def _helper(self, letter: str, result: str, shape: Shape) -> str:
        name = letter + result[1:]
        self.shapes[name], self.dtypes[name] = shape, "float32"
        return name

    def _in_stages(self, node: Node) -> Iterator[Node]:
        """One program would take too long over a whole tensor, and lose digits."""
        if node.op in SECOND_STAGE and not self.shapes[node.result] and len(self.shapes[node.args["x"]]) > 1:
            parts = self._helper("p", node.result, PARTS)
            yield replace(node, work="partial", result=parts, span=None)
            order = (f"ord={node.args['ord']}",) if "ord" in node.args else ()
            node = self._lowered(SECOND_STAGE[node.op], (parts, *order), node.result)
        yield node

    def _lowered(self, name: str, given: tuple[str, ...], result: str) -> Node:
        if name not in LOWERINGS:
            raise NoRule(f"no rule for {name}")
        for rule in LOWERINGS[name]:
            if (args := _bind(rule.signature, given)) is not None and self._fits(rule, args):
                break
        else:
            raise NoRule(f"no rule for {name}({', '.join(given)})")
        reads = tuple(value for key, value in args.items() if value in self.shapes and _used(key, rule))
        wanted = ("int64",) if name.startswith("arg") else (*FLOATS, "bool")
        if self.dtypes[result] not in wanted or args["x"] not in self.shapes:
            raise NoRule(f"no rule for {name} on {self.dtypes[result]}")
        if rule.place == "row" and self.dtypes[args["target"]] != "int64":
            raise NoRule(f"no rule for {name} with probabilities as targets")
        span = self._span(name, args) if rule.work in ("row", "reduce") or name == "flip" else None
        return Node(name, rule.work, result, rule.code, args, reads, span, rule.place)

    def _fits(self, rule: Lowering, args: dict[str, str]) -> bool:
        for key, _, default in (part.partition("=") for part in rule.signature.split()):
            if f"{{{key}}}" in rule.code:
                if args[key] not in self.shapes and not NUMBER.fullmatch(args[key]):
                    return False
            elif default and args[key] not in (default, f"{default}.0"):
                return False
        return True

    def _span(self, name: str, args: dict[str, str]) -> Span:
        rank = len(self.shapes[args["x"]])
        if name == "group_norm":
            return Span(tuple(range(1, rank)), int(args["groups"]))
        if trailing := numbers(args.get("normalized_shape") or args.get("output_size", "")):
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
        return Span(axes, written=written)

    def _host(self, op: TracedOp, result: str, code: str) -> Node:
        """`code` gets a field for each tensor, which the host fills with what it calls that tensor."""
        args: dict[str, str] = {}

        def slot(word: re.Match[str]) -> str:
            if word[0] in self.shapes:
                args[key := f"a{len(args)}"] = word[0]
                return f"{{{key}}}"
            if word[0] not in ("None", "True", "False") and not word[0].startswith("'"):
                raise NoRule(f"no rule for {op.name} with {word[0]}")
            return word[0]

        given = [re.sub(r"'[^'{}]*'|(?<![\w.])[A-Za-z_][\w.]*+(?!=)", slot, argument) for argument in op.args]
        code = code.format(given[0], rest=", ".join(given[1:]), all=", ".join(given))
        return Node(op.name, "host", result, code, args, tuple(args.values()))

    def _call(self, op: TracedOp, result: str) -> Node:
        """A layer that the task calls is called here too; anything else is spelled as the trace has it."""
        layer, _, attribute = op.args[1].partition(".")
        made = re.search(rf"self\.{re.escape(layer)} = (torch\.)?nn\.(Linear|Conv)", self._source)
        if attribute == "weight" and made and f"self.{layer}(" in self._source and op.name not in ("matmul", "mm"):
            return self._host(op, result, f"self.{layer}({{0}})")
        return self._host(op, result, ("nn.functional" if op.name == "linear" else "torch") + f".{op.name}({{all}})")

    def _product(self, name: str, given: tuple[str, ...], result: str) -> Node:
        args = _bind((MATMULS | CONVOLUTIONS)[name], given) or {}
        if name == "einsum" and args:
            args = _as_matmul(args["equation"].strip("'").replace(" ", ""), args["tensors"][1:-1].split(", "))
        if not {args.get("x"), args.get("weight")} <= set(self.shapes) or args.get("padding", "").startswith("'"):
            raise NoRule(f"no rule for {name}({', '.join(given)})")
        left, right = self.shapes[args["x"]], self.shapes[args["weight"]]
        if name == "linear":
            args["flipped"] = ".T"
        if name in MATMULS and "flipped" not in args and right[1:] in ((), (1,)):
            return self._lowered("matvec", (args["x"], args["weight"]), result)
        if len(left) < 2 or (name in CONVOLUTIONS and len(left) != len(right)):
            raise NoRule(f"no rule for {name} without a batch")
        reads = tuple(args[key] for key in ("x", "weight", "bias") if args.get(key) in self.shapes)
        code = "acc + {bias}" if len(reads) == 3 else "acc"
        if name in CONVOLUTIONS:
            return Node(name, "conv", result, code, args, reads, place="channel")
        return Node(name, "matmul", result, code, args, reads)


def _with_constants(ops: tuple[TracedOp, ...]) -> Iterator[TracedOp]:
    """A number that the task wraps in a tensor stands wherever that tensor is used."""
    values: dict[str, str] = {}
    for op in ops:
        args = tuple(key + sign + values.get(name, name) for key, sign, name in (a.rpartition("=") for a in op.args))
        result, spec = next(iter(op.results.items()))
        wraps = op.name in ("detach", "to") and NUMBER.fullmatch(args[0]) and op is not ops[-1]
        if wraps and (spec.dtype in FLOATS or (spec.dtype == "int64" and float(args[0]).is_integer())):
            values[result] = args[0]
        else:
            yield op.model_copy(update={"args": args})


def numbers(text: str) -> Shape:
    """Of `2`, `[2, 3]`, `None` or nothing."""
    value = None if text in ("", "None") else json.loads(text)
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)


def _used(key: str, rule: Lowering) -> bool:
    return key == "x" or f"{{{key}}}" in rule.code


def _bind(signature: str, given: tuple[str, ...]) -> dict[str, str] | None:
    """The arguments by name, as the trace spells them; None if the signature does not take them."""
    args = {key: default for key, _, default in (part.partition("=") for part in signature.split())}
    keys, named = list(args), set()
    for argument in sorted(given, key=lambda argument: "=" not in argument):
        key, _, value = argument.rpartition("=")
        key = key or next((key for key in keys if key not in named), "")
        if key not in args:
            return None
        args[key] = value
        named.add(key)
    return args


def _as_matmul(equation: str, tensors: list[str]) -> dict[str, str]:
    """The arguments of the matmul that an einsum is, if it is one."""
    match = re.fullmatch(r"(\w+)(\w),(\w*)(\w\w)->\1(\w)", equation)
    if not match or match[3] not in ("", match[1][:-1]) or set(match[4]) != {match[2], match[5]}:
        return {}
    if len(set(letters := match[1] + match[2] + match[5])) < len(letters):
        return {}
    return {"x": tensors[0], "weight": tensors[1]} | ({"flipped": ".mT"} if match[4][1] == match[2] else {})
