"""Applies the rules to a graph's nodes."""

from typing import Any

from kernelloop.compiler.errors import NoRule
from kernelloop.compiler.ir import build, ops
from kernelloop.compiler.ir.index import derived_strides
from kernelloop.compiler.ir.sizes import Size, shown
from kernelloop.compiler.ir.tensor import ITEM_SIZE, Computation, Tensor
from kernelloop.compiler.lower.rules import NO_EFFECT, RULES, require
from kernelloop.graph import Argument, Constant, Graph, Node, Ref, TensorSpec, TorchName
from kernelloop.graph.arguments import refs
from kernelloop.graph.ops import PASSES_ON, SYNONYMS, without_rank

MAX_DECOMPOSITIONS = 8
"""How deep one of PyTorch's decompositions may lead to another."""


def lower(graph: Graph) -> Computation:
    """Raises `NoRule`, with the op and the reason."""
    require(not graph.data_dependent, "a reference that looks at tensor values")
    values = {}
    for name, spec in (graph.inputs | graph.weights).items():
        shape = shown(spec.shape)
        values[name] = Tensor(ops.Source(name, derived_strides(shape, spec.stride)), (), shape, spec.dtype)
    outputs = _run(graph, values, 0)
    updates = tuple((values[name], values[_name(new)]) for name, new in graph.updates.items())
    program = Computation(tuple(outputs), updates).rewritten(lambda *_: None)
    for tensor in program.tensors():
        require(tensor.dtype in ITEM_SIZE, f"tensors of {tensor.dtype}")
        require(tensor.numel, "tensors with no elements")
    return program


def _run(graph: Graph, values: dict[str, Tensor], depth: int) -> list[Tensor]:
    values |= {name: _constant(constant) for name, constant in graph.constants.items()}
    live, needed = _live(graph)
    for node in live:
        try:
            results = _lower(node, values, depth)
        except NoRule as error:
            if depth:
                raise
            raise NoRule(str(error) if node.target in str(error) else f"{node.target}: {error}") from None
        values |= zip([*node.results, *node.writes.values()], results, strict=False)
        require(all(name in values for name in needed.intersection(node.makes())), f"a later result of {node.target}")
    return [values[_name(output)] for output in graph.outputs]


def _live(graph: Graph) -> tuple[list[Node], set[str]]:
    """The nodes and the tensors that reach a result. Other work is dropped first, so that it needs no rule."""
    needed = {ref.name for ref in refs((*graph.outputs, *graph.updates.values()))}
    live = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.makes()):
            needed.update(node.reads())
            live.append(node)
    return live[::-1], needed


def _lower(node: Node, values: dict[str, Tensor], depth: int) -> list[Tensor]:
    """Its results, and then what it writes to its arguments, as far as its rule gives them."""
    specs: list[TensorSpec | Tensor] = [*node.results.values(), *(values[name] for name in node.writes)]
    results = _by_rule(node, values, next(iter(node.results.values())))
    if results is None:
        from kernelloop.compiler.lower.decompose import decomposed  # It imports torch.

        require(depth < MAX_DECOMPOSITIONS, node.target)
        operands = [values[name] for name in dict.fromkeys(node.reads())]
        inner = decomposed(node, operands)
        results = _run(inner, dict(zip(inner.inputs, operands, strict=True)), depth + 1)
    specs = specs[: len(results)]
    if [result.shape for result in results] != [spec.shape for spec in specs]:
        raise NoRule(f"its rule gives the shapes {[list(result.shape) for result in results]}")
    if not depth:
        for result in results:
            result.shape = shown(result.shape)
        if node.name not in PASSES_ON:
            _computed(results[0]).named(without_rank(node.name).strip("_"))
    return [build.convert(result, spec.dtype) for result, spec in zip(results, specs, strict=True)]


def _by_rule(node: Node, values: dict[str, Tensor], out: TensorSpec) -> list[Tensor] | None:
    namespace, _, overload = node.target.split(".")
    name = SYNONYMS.get(node.name, node.name)
    found = RULES.get(f"{name}.{overload}") or RULES.get(name)
    if found is None or namespace != "aten":
        return None
    (_, first), *rest = ((key, _decoded(value, values)) for key, value in node.args.items())
    args = {key: value for key, value in rest if key not in NO_EFFECT}
    if not args.keys() <= found.names:
        return None
    if "out" in found.names:
        args["out"] = out.model_copy(update={"shape": shown(out.shape)})
    results = found.function(first, **args)
    return [results] if isinstance(results, Tensor) else list(results)


def _decoded(value: Argument, values: dict[str, Tensor]) -> Any:
    match value:
        case Ref(name):
            return values[name]
        case TorchName(name):
            return name
        case int() if not isinstance(value, bool):
            return Size(value)
        case tuple():
            return tuple(_decoded(item, values) for item in value)
    require(not isinstance(value, complex), "complex numbers")
    return value


def _computed(tensor: Tensor) -> Tensor:
    while isinstance(tensor.op, ops.Reshape) or tensor.op == ops.Map("convert"):
        tensor = tensor.args[0]
    return tensor


def _constant(constant: Constant) -> Tensor:
    spec, values = constant.spec, _decoded(constant.values, {})
    require(values is not None, f"a constant of {spec}, whose values the graph does not hold")
    dtype = "float32" if spec.dtype == "float64" and not spec.shape else spec.dtype  # A Python number.
    if len(set(values)) == 1:
        return build.fill(values[0], dtype, spec.shape)
    return Tensor(ops.Table(values), (), spec.shape, dtype, "table")


def _name(ref: Argument) -> str:
    assert isinstance(ref, Ref)
    return ref.name
