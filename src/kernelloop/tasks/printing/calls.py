"""A node as the line of PyTorch that a person would write for it."""

import math
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType

import torch

from kernelloop.core.errors import UserError
from kernelloop.graph import Argument, Constant, Node, Ref, TensorSpec, TorchName
from kernelloop.graph.schemas import overload_of, schema_of

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@"}
METHODS = {"view": "reshape", "_unsafe_view": "reshape", "lift_fresh_copy": "clone", "lift_fresh": "clone"} | {
    name: name
    for name in """reshape permute transpose t unsqueeze squeeze expand expand_as flatten unflatten contiguous clone
    detach chunk unbind repeat masked_fill type_as""".split()  # noqa: SIM905
}
FUNCTIONAL = frozenset(
    """linear gelu silu mish leaky_relu elu hardswish hardsigmoid hardtanh softplus glu relu6 layer_norm group_norm
    rms_norm scaled_dot_product_attention avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d""".split()  # noqa: SIM905
)
TAKE_NONE_AS_INDEX = ("index", "index_put")
END = 2**63 - 1


class CallPrinter:
    """Prints the nodes of one graph. `name_of` gives the text for a tensor, and new tensors go to `device`."""

    def __init__(self, specs: Mapping[str, TensorSpec], name_of: Callable[[str], str], device: str) -> None:
        self._specs, self._name_of, self._device = specs, name_of, device

    def lines(self, node: Node) -> Iterator[str]:
        for old, new in node.writes.items():
            yield f"{self._name_of(new)} = {self._name_of(old)}.clone()"
        targets = [*map(self._name_of, node.results)]
        if (overload := overload_of(node.target)) is None:
            raise UserError(f"{node.target} is not one of PyTorch's own ops")
        returns = overload._schema.returns
        in_list = len(targets) == 1 and (len(returns) > 1 or isinstance(returns[0].type, torch.ListType))
        call = self._call(node, overload)
        yield f"{', '.join(targets)}{',' if in_list else ''} = {call}" if targets else call

    def constant(self, constant: Constant) -> str:
        if constant.values is None:
            raise UserError(f"the graph does not hold the values of a constant of {constant.spec}")
        return tensor_literal(constant.values, constant.spec, f", device={self._device}")

    def _call(self, node: Node, overload: torch._ops.OpOverload) -> str:
        def text(value: Argument) -> str:
            return literal(value, lambda name: self._name_of(node.writes.get(name, name)))

        name, args = node.target.split(".")[1], node.args
        if name in ("to", "_to_copy"):
            return self._cast(node)
        if name == "slice" and not any(isinstance(value, Ref) for value in list(args.values())[1:]):
            return f"{text(args['self'])}[{self._subscript(node)}]"
        given = list(self._arguments(node, overload, text))
        if name in OPERATORS and len(given) == 2:
            call = f" {OPERATORS[name]} ".join(given)
        elif name in METHODS and node.target != "aten.view.dtype":
            return f"{given[0]}.{METHODS[name]}({', '.join(given[1:])})"
        else:
            call = f"{_function(node, name)}({', '.join(given)})"
        return self._rounded(node, call, overload)

    def _arguments(self, node: Node, overload: torch._ops.OpOverload, text: Callable[[Argument], str]) -> Iterator[str]:
        """Those at their defaults are left out, and any after such a one goes by keyword."""
        defaults, in_order = schema_of(overload).defaults, True
        placed = {"device": self._device, "cudnn_enabled": "True"}
        for argument in overload._schema.arguments:
            key, value = argument.name, node.args.get(argument.name)
            # Python's bindings take a missing `reduction` for none, where the schema says the mean.
            at_default = key in defaults and repr(value) == repr(defaults[key]) and key != "reduction"
            if at_default or key not in node.args.keys() | placed.keys():
                in_order = False
                continue
            in_order &= not argument.kwarg_only and (key not in defaults or isinstance(value, Ref))
            yield ("" if in_order else f"{key}=") + (placed.get(key) or text(value))

    def _cast(self, node: Node) -> str:
        source, (result,) = node.reads()[0], node.results.values()
        layout = node.args.get("memory_format")
        options = [] if layout is None else [f"memory_format={literal(layout)}"]
        if result.dtype == self._specs[source].dtype:
            return f"{self._name_of(source)}.clone({', '.join(options)})"
        return f"{self._name_of(source)}.to({', '.join([f'torch.{result.dtype}', *options])})"

    def _subscript(self, node: Node) -> str:
        args, rank = node.args, len(self._specs[node.reads()[0]].shape)
        start = "" if args["start"] in (None, 0) else args["start"]
        end = "" if args["end"] in (None, END) else args["end"]
        part = f"{start}:{end}" + ("" if args["step"] == 1 else f":{args['step']}")
        axis = args["dim"] % rank
        return f"..., {part}" if 0 < axis == rank - 1 else ", ".join([":"] * axis + [part])

    def _rounded(self, node: Node, call: str, overload: torch._ops.OpOverload) -> str:
        """An op that was called in place kept its first operand's type, where its functional form promotes."""
        if torch.Tag.pointwise not in overload.tags or len(node.results) != 1:
            return call
        (result,) = (getattr(torch, spec.dtype) for spec in node.results.values())
        operands = (getattr(torch, self._specs[name].dtype) for name in node.reads())
        wider = any(each.is_floating_point and each != result and each.itemsize >= result.itemsize for each in operands)
        return f"({call}).to({result})" if wider and result.is_floating_point else call


def literal(value: Argument, name_of: Callable[[str], str] = str) -> str:
    match value:
        case Ref(name):
            return name_of(name)
        case TorchName(name):
            return f"torch.{name}"
        case tuple():
            return f"[{', '.join(literal(item, name_of) for item in value)}]"
        case float() if not math.isfinite(value):
            return f'float("{value}")'
    return repr(value)


def tensor_literal(values: tuple[Argument, ...], spec: TensorSpec, options: str = "") -> str:
    text = f"torch.tensor({literal(values if spec.shape else values[0])}, dtype=torch.{spec.dtype}{options})"
    return f"{text}.view({spec.shape})" if len(spec.shape) > 1 else text


def _function(node: Node, name: str) -> str:
    if name in FUNCTIONAL:
        return f"F.{name}"
    public = not name.startswith("_") and isinstance(getattr(torch, name, None), BuiltinFunctionType)
    return f"torch.{name}" if public and name not in TAKE_NONE_AS_INDEX else f"torch.ops.{node.target}"
