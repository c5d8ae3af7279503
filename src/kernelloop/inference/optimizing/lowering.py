"""A graph from `torch.compile`, as stretches of pure ATen ops that may be cut, between nodes that stay as they are.

Each node is run once, on copies of real inputs. One that writes to memory that others can see, draws random numbers,
switches a mode or has a backward pass of its own is copied unchanged, and nothing moves across it.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from kernelloop.graph import Argument, Graph, Node, Ref, ops
from kernelloop.graph.fragments import PRODUCTS, is_view, layout_of
from kernelloop.graph.schemas import encode, functional_form, schema_of, tensors_in
from kernelloop.graph.trace import Precision, TensorSpec
from kernelloop.inference.calls import cloned, same_draws
from kernelloop.sandbox.record.tensors import leaves, spec_of

NOT_PLAIN = ("torch.autograd", "torch.amp", "torch.utils", "torch.distributed", "torch._dynamo", "torch._C._autograd")
NOT_PURE = ("empty", "new_empty", "as_strided", "lift_fresh", "resize", "set")
STAY_IN_PLACE = ("copy", "fill", "zero")
ONLY_LOOK = ("size", "stride", "dim", "numel", "contiguous", "getattr", "sym_size", "sym_max", "sym_min", "sym_float")


class NotLowered(Exception):
    """The graph goes to Inductor whole."""


class Lowered(NamedTuple):
    """`module` computes what the given graph does, at these sizes. Tensors in `stretches` have its nodes' names."""

    module: fx.GraphModule
    stretches: list[Graph]


@dataclass
class _Held:
    """The node that holds a tensor's present values."""

    node: fx.Node
    stretch: int | None = None
    """The stretch that made it, as long as no other tensor shares its memory."""


def lower(module: fx.GraphModule, args: Sequence[Any], device: torch.device) -> Lowered:
    if any(type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided for each in leaves(args)):
        raise NotLowered("it takes a tensor that is sparse, or of a subclass")
    for node in module.graph.nodes:
        if node.target in ("item", "tolist") or any(map(_is_unbacked, tree_leaves(node.meta.get("example_value")))):
            raise NotLowered("it reads a tensor's values, or takes a number that changes from call to call")
        if any(part in _home(node) for part in ("functorch", "forward_ad", "distributed", "c10d")):
            raise NotLowered("it uses a function transform or a collective")
    lowering, kind = _Lowering(module, args, device), device.type
    # Without autograd, `linear` and its like reach the dispatch mode whole.
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
    with same_draws(), autocast, torch.inference_mode():
        lowering.run(*copies_of(args))
    stretches = [lowering.graph_of(_sunk(stretch)) for stretch in lowering.stretches if stretch]
    return Lowered(fx.GraphModule(module, lowering.flat), stretches)


def _sunk(stretch: list[tuple[fx.Node, Node]]) -> list[tuple[fx.Node, Node]]:
    """Move each elementwise op that only one other reads past the products between them, as a gate's SiLU is.

    Inductor fuses the two. In separate fragments each would be held to a kernel that Inductor never launches.
    """
    nodes = dict(stretch)
    elementwise = {call for call, node in stretch if _is_elementwise(call, node)}
    products = [call for call, node in stretch if ops.family([node.name]) in PRODUCTS]
    for call in reversed(nodes):
        if call not in elementwise or len(call.users) != 1 or (reader := next(iter(call.users))) not in elementwise:
            continue
        if any(call < product < reader for product in products):
            reader.prepend(call)
    return [(call, nodes[call]) for call in sorted(nodes)]


def _is_elementwise(call: fx.Node, node: Node) -> bool:
    scales = node.name == "batch_norm" and not node.args["training"]
    return len(node.results) == 1 and (scales or torch.Tag.pointwise in getattr(call.target, "tags", ()))


def copies_of(args: Sequence[Any]) -> list[Any]:
    """Arguments that a call may change. Parameters are large, and `lower` refuses a graph that writes to one."""
    return [cloned(each) if type(each) is Tensor else each for each in args]


def precision_of(specs: Sequence[TensorSpec], names: Sequence[str]) -> Precision:
    dtypes, products = {spec.dtype for spec in specs}, ops.family(names) in PRODUCTS
    return (
        "bfloat16" if "bfloat16" in dtypes else "float16" if "float16" in dtypes else "tf32" if products else "float32"
    )


def allows_tf32(family: str) -> bool:
    backends: Any = torch.backends
    return bool((backends.cudnn.conv if family == "convolution" else backends.cuda.matmul).fp32_precision == "tf32")


def _is_unbacked(value: Any) -> bool:
    return isinstance(value, Tensor | torch.SymInt | torch.SymFloat) and bool(free_unbacked_symbols(value))


def _home(node: fx.Node) -> str:
    return getattr(node.target, "__module__", None) or ""


class _Lowering(fx.Interpreter):
    """Builds `flat` as it runs the graph."""

    def __init__(self, module: fx.GraphModule, args: Sequence[Any], device: torch.device) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.flat, self.device = fx.Graph(), device
        self.stretches: list[list[tuple[fx.Node, Node]]] = [[]]
        self.held: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.parameters = {_memory(each) for each in args if isinstance(each, nn.Parameter) and each.numel()}
        self._copied: dict[fx.Node, fx.Node] = {}

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "output":
            self.flat.output(fx.node.map_arg(n.args[0], self._operand))
            return None
        if not _is_plain(n):
            return self._copy(n, super().run_node(n))
        with _Recorder(self) as recorder:
            value = super().run_node(n)
        name = n.target if isinstance(n.target, str) else getattr(n.target, "__name__", "")
        only_looks = name in ONLY_LOOK or (_home(n) in (operator.getitem.__module__, math.__name__))
        known = all(id(each) in recorder.held or each in self.held for each in leaves(value))
        if recorder.pure and known and value is not None and (recorder.called or only_looks):
            self.stretches[-1] += recorder.nodes
            self.held.update(recorder.held.values())
            return value
        for node in reversed(recorder.emitted):
            self.flat.erase_node(node)
        return self._copy(n, value)

    def graph_of(self, stretch: list[tuple[fx.Node, Node]]) -> Graph:
        by_name = {node.name: node for node in self.flat.nodes}
        nodes = [node for _, node in stretch]
        made = {name: spec for node in nodes for name, spec in node.results.items()}
        inside = {call for call, _ in stretch}
        inputs = {name: by_name[name].meta["spec"] for node in nodes for name in node.reads() if name not in made}
        return Graph.model_construct(
            inputs=inputs,
            weights={},
            nodes=tuple(nodes),
            outputs=tuple(Ref(name) for name in made if not inside.issuperset(by_name[name].users)),
            library={},
            precision="float32",
        )

    def _operand(self, old: fx.Node) -> Any:
        value = self.env[old]
        if old in self._copied and not isinstance(value, Tensor) and old.op != "placeholder":
            return self._copied[old]
        found = tree_map_only(Tensor, lambda tensor: self.held[tensor].node, value)
        return tuple(found) if isinstance(found, tuple) else found

    def _copy(self, old: fx.Node, value: Any) -> Any:
        new = self._copied[old] = self.flat.node_copy(old, self._operand)
        new.meta, new.type = {}, None
        self.stretches.append([])
        if isinstance(value, Tensor):
            # A custom function may return its operand, and yet have a gradient of its own.
            value = value.detach() if value in self.held else value
            self.held[value], new.meta["spec"] = _Held(new), spec_of(value)
        elif isinstance(value, tuple | list):
            value = tree_map_only(Tensor, Tensor.detach, value)
        return value


def _is_plain(node: fx.Node) -> bool:
    """Whether it is one of PyTorch's own functions, which its ATen ops can stand for."""
    if node.op != "call_function":
        return node.op == "call_method" and node.target not in ("requires_grad_", "backward", "register_hook")
    home = _home(node)
    own = home.partition(".")[0] in ("torch", "_operator", "builtins", "math") and not home.startswith(NOT_PLAIN)
    return own and not isinstance(node.target, torch._ops.HigherOrderOperator)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Recorder(TorchDispatchMode):
    """Adds the ops of one node to the flat graph, for as long as they are pure."""

    def __init__(self, lowering: _Lowering) -> None:
        super().__init__()
        self._lowering, self._stretch = lowering, len(lowering.stretches)
        self.pure, self.called = True, False
        self.held: dict[int, tuple[Tensor, _Held]] = {}
        self.emitted: list[fx.Node] = []
        self.nodes: list[tuple[fx.Node, Node]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema, self.called = kwargs or {}, schema_of(func), True
        bound, given = schema.bind(args, kwargs), tensors_in([*args, *kwargs.values()])
        written = [each for key in schema.writes_to(bound) for each in tensors_in(bound[key])]
        if not self._lowering.parameters.isdisjoint(map(_memory, written)):
            raise NotLowered(f"{schema.target} writes to a parameter")
        self.pure &= func.namespace == "aten" and all(map(self._find, given))
        functional = self._functional(func, args, kwargs, written) if self.pure and written else func
        result = func(*args, **kwargs)
        if self.pure and not (given and result is given[0] and not written):
            self.pure = functional is not None and self._add(functional, args, kwargs, bound, result)
        return result

    def _find(self, tensor: Tensor) -> _Held | None:
        held: _Held | None = self.held[id(tensor)][1] if id(tensor) in self.held else self._lowering.held.get(tensor)
        return held

    def _functional(self, func: Any, args: Any, kwargs: Mapping[str, Any], written: list[Tensor]) -> Any:
        """The op to stand for one in place, if nothing else can see the tensor that it changes."""
        functional, held = functional_form(func), self._find(written[0])
        if functional is None or held is None or held.stretch != self._stretch or torch.Tag.inplace_view in func.tags:
            return None
        if functional._opname in STAY_IN_PLACE or torch.Tag.nondeterministic_seeded in func.tags:
            return None
        return functional if layout_of(spec_of(functional(*args, **kwargs))) == layout_of(spec_of(written[0])) else None

    def _add(self, func: Any, args: Any, kwargs: Mapping[str, Any], bound: Mapping[str, Any], result: Any) -> bool:
        given, results, flat = tensors_in([*args, *kwargs.values()]), tensors_in(result), self._lowering.flat
        if not self._may_move(func, bound, given, result):
            return False
        holder = {id(tensor): held for tensor in given if (held := self._find(tensor))}

        def operand(value: Any) -> Argument:
            self.pure &= isinstance(value, Tensor)
            return Ref(holder[id(value)].node.name) if self.pure else None

        encoded = {key: encode(value, operand) for key, value in bound.items()}
        operands = tree_map(lambda each: holder[id(each)].node if isinstance(each, Tensor) else each, (args, kwargs))
        call = flat.call_function(func, *operands)
        single = isinstance(result, Tensor)
        parts = [call] if single else [flat.call_function(operator.getitem, (call, n)) for n in range(len(results))]
        for each in dict.fromkeys([call, *parts]):
            each.meta["pure"] = True
            self.emitted.append(each)
        shared = [each for each in given if any(_memory(each) == _memory(r) and r is not each for r in results)]
        for tensor in shared:
            holder[id(tensor)].stretch = None
        for tensor, part in zip(results, parts, strict=True):
            self.held[id(tensor)] = tensor, _Held(part, None if shared else self._stretch)
            part.meta["spec"] = spec_of(tensor)
        made = {part.name: part.meta["spec"] for part in parts}
        node = Node.model_construct(target=schema_of(func).target, args=encoded, results=made)
        self.nodes.append((call, node))
        specs = {held.node.name: held.node.meta["spec"] for held in holder.values()}
        return self.pure and (not shared or is_view(node, specs))

    def _may_move(self, func: Any, bound: Mapping[str, Any], given: list[Tensor], result: Any) -> bool:
        results, device = tensors_in(result), self._lowering.device
        if not results or len(results) != len(tree_leaves(result)) or func._opname.startswith(NOT_PURE):
            return False
        switched_off = bound.get("dropout_p") == 0 or (func._opname == "dropout" and not bound["train"])
        if torch.Tag.nondeterministic_seeded in func.tags and not switched_off:
            return False
        if any(each.device != device or each.is_complex() or not each.numel() for each in (*given, *results)):
            return False
        # The judge allows TF32 in float32 products, so these stay with PyTorch unless the user allows it too.
        family = ops.family([func._opname])
        if device.type == "cuda" and family in PRODUCTS and results[0].dtype == torch.float32:
            return allows_tf32(family)
        return True
