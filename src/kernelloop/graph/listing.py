"""A graph as the reference called it, and as text. Text is printed here, last, and nothing reads it back."""

from collections.abc import Callable, Iterator

from kernelloop.graph.arguments import Argument, Number, Ref, TorchName
from kernelloop.graph.trace import Trace, TracedOp
from kernelloop.graph.types import Constant, Graph, Node, weight_path

MAX_LISTED = 2000
"""A trace lists this many ops. Prompts count them, so the figure cannot change."""

Written = list[tuple[str, Argument]]
"""A call's arguments in order, each with its keyword, or with an empty one."""


def trace_of(graph: Graph) -> Trace:
    """The view that a prompt shows. It has no updates, no order of outputs, and only the first ops."""
    names, specs = labels(graph), graph.specs()

    def shown(name: str) -> str:
        if name in graph.constants:
            number = shown_number(graph.constants[name])
            return "constant" if number is None else repr(number)
        if name in graph.weights:
            return "constant" if weight_path(name) in graph.inputs else weight_path(name)
        return name

    def listed(node: Node) -> TracedOp:
        args = call_text(as_called(graph, node), lambda name: shown(names.get(name, name)))
        return TracedOp(name=node.name, args=tuple(args), results=node.results)

    return Trace(
        inputs=graph.inputs,
        weights={weight_path(name): spec for name, spec in graph.weights.items()},
        ops=tuple(map(listed, graph.called()[:MAX_LISTED])),
        outputs=tuple(specs[ref.name] for ref in graph.outputs),
        library={str(kind): count for kind, count in graph.library.items()},
        precision=graph.precision,
    )


def labels(graph: Graph) -> dict[str, str]:
    """For each result that no call returned, the name of the tensor whose new content it is."""
    found: dict[str, str] = {}
    for node in graph.nodes:
        found |= {new: found.get(old, old) for old, new in node.writes.items() if new not in node.results}
        if node.stands_for is not None:
            found |= dict.fromkeys(node.results, node.stands_for)
    return found


def as_called(graph: Graph, node: Node) -> Written:
    """The arguments that a person would write: those at their defaults are left out."""
    defaults = graph.defaults.get(node.target, {})
    written: Written = []
    in_order = True
    for key, value in node.args.items():
        if key not in defaults or (in_order and isinstance(value, Ref)):
            written.append(("", value))
            continue
        in_order = False
        if repr(value) != repr(defaults[key]):  # 1.0 is written where the default is 1.
            written.append((key, value))
    return written


def call_text(written: Written, tensor: Callable[[str], str] = str) -> Iterator[str]:
    for keyword, value in written:
        yield f"{keyword}={text(value, tensor)}" if keyword else text(value, tensor)


def text(value: Argument, tensor: Callable[[str], str] = str) -> str:
    """An argument as a trace shows it. `tensor` gives the text for a tensor's name."""
    match value:
        case Ref(name):
            return tensor(name)
        case TorchName(name):
            return name
        case tuple():
            return f"[{', '.join(text(item, tensor) for item in value)}]"
    return repr(value)


def shown_number(constant: Constant) -> Number | None:
    """The value of a constant without axes. A float32 gets seven digits, so that 0.1 reads as it was written."""
    if constant.spec.shape or constant.values is None:
        return None
    number: Number = constant.values[0]
    return float(f"{number:.7g}") if constant.spec.dtype == "float32" and isinstance(number, float) else number
