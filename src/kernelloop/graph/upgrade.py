"""The migration from the first release, which stored a task's trace and no graph.

It is the one place that reads op text. A trace does not say what a task returns or changes in place, so the graph
returns what the last op makes, and has no updates. Where a judge is at hand, trace the task again instead.
"""

import ast
import math
from typing import Any

from pydantic import ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.syntax import parse
from kernelloop.graph import ops
from kernelloop.graph.arguments import Argument, Ref, TorchName
from kernelloop.graph.listing import MAX_LISTED, trace_of
from kernelloop.graph.schemas import overloads, schema_of
from kernelloop.graph.trace import TensorSpec, Trace, TracedOp
from kernelloop.graph.types import Constant, Graph, Node

_WORDS: dict[str, Argument] = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_NUMBER_TYPES = {bool: "bool", int: "int64", float: "float64"}
_ACCEPTS = {Ref: "Tensor", str: "str", bool: "bool number", int: "int number float", float: "float number"}


def graph_from_trace(trace: Trace) -> Graph:
    """A graph whose trace is this one. Raises `UserError` if the trace says too little."""
    last = list(trace.ops[-1].results.items())[:1] if trace.ops else []
    if len(trace.ops) >= MAX_LISTED or [str(spec) for _, spec in last] != list(map(str, trace.outputs)):
        raise UserError("its trace does not show what it returns")
    names = {*trace.inputs, *trace.weights, *(name for op in trace.ops for name in op.results)}
    constants: dict[str, Constant] = {}
    defaults: dict[str, dict[str, Argument]] = {}
    try:
        nodes = [_node(op, names, constants, defaults) for op in trace.ops]
        graph = Graph.model_validate(
            trace.model_dump(include={"inputs", "weights", "library", "precision"})
            | {"constants": constants, "nodes": nodes, "outputs": [Ref(last[0][0])], "defaults": defaults}
        )
    except ValidationError as error:
        raise UserError(f"its trace makes no graph: {explain(error)}") from None
    if trace_of(graph).ops != trace.ops:
        raise UserError("its trace does not fit the schemas of this PyTorch")
    return graph


def _node(
    op: TracedOp, names: set[str], constants: dict[str, Constant], defaults: dict[str, dict[str, Argument]]
) -> Node:
    positional, keywords = [], {}
    for text in op.args:
        key, sign, value = text.partition("=")
        if sign and key.isidentifier():
            keywords[key] = _argument(value, names)
        else:
            positional.append(_argument(text, names))
    fitting = []
    for overload in overloads(op.name):
        if (args := _bound(overload, positional, keywords, len(op.results))) is not None:
            types = {argument.name: str(argument.type) for argument in overload._schema.arguments}
            wrapped = [key for key, value in args.items() if type(value) in _NUMBER_TYPES and "Tensor" in types[key]]
            if all(key in wrapped or _accepts(types[key], value) for key, value in args.items()):
                fitting.append((wrapped, schema_of(overload), args))
    if not fitting:
        raise UserError(f"no overload of {op.name} takes ({', '.join(op.args)})")
    wrapped, schema, args = min(fitting, key=lambda each: len(each[0]))
    for key in wrapped:  # The trace shows a tensor of one number as that number.
        spec = TensorSpec(dtype=_NUMBER_TYPES[type(args[key])], shape=(), stride=())
        constants[name := f"c{len(constants)}"] = Constant(spec=spec, values=(args[key],))
        args[key] = Ref(name)
    defaults[schema.target] = schema.defaults
    return Node(target=schema.target, args=args, results=op.results)


def _bound(overload: Any, positional: list[Argument], keywords: dict[str, Argument], results: int) -> Any:
    """The arguments by name; None if this overload would not have been printed so."""
    schema, returns = schema_of(overload), [str(each.type) for each in overload._schema.returns]
    free = [key for key in schema.names if key not in keywords and key not in ops.PLACEMENT]
    required = {key for key in schema.names if key not in schema.defaults and key not in ops.PLACEMENT}
    if schema.written or returns not in (["Tensor"] * results, ["List[Tensor]"]) or len(positional) > len(free):
        return None
    given = dict(zip(free, positional, strict=False))
    optional = (value for key, value in given.items() if key not in required)
    if required - given.keys() or keywords.keys() - schema.defaults.keys():
        return None
    return schema.bind((), given | keywords) if all(isinstance(value, Ref) for value in optional) else None


def _accepts(kind: str, value: Argument) -> bool:
    if value is None:
        return kind.startswith("Optional")
    if isinstance(value, tuple):
        item = kind.partition("List[")[2]
        return bool(item) and all(_accepts(item, each) for each in value)
    return "List" not in kind and any(word in kind for word in _ACCEPTS.get(type(value), "int").split())


def _argument(text: str, names: set[str]) -> Argument:
    if text in names:
        return Ref(text)
    if text in _WORDS:
        return _WORDS[text]
    if text.startswith("["):
        return tuple(_argument(item, names) for item in text[1:-1].split(", ") if item)
    if text == "constant":
        raise UserError("its trace does not hold the values of a constant")
    try:
        value: Argument = ast.literal_eval(parse(text).body[0].value)  # type: ignore[attr-defined]
    except (SyntaxError, ValueError, AttributeError, IndexError):
        return TorchName(text)
    return value
