"""A task's operator graph, without what a copy changes: names, sizes, constants, spelling and statement order."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from kernelloop.sandbox import Trace, TracedOp

REPEATED = 1.5
"""A graph with this many operators for each distinct one is a stack of layers."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRANSPOSES = _words("t transpose permute movedim swapaxes numpy_T mT")
# Whether these appear at all can depend on the sizes.
_PASSES_ON = _TRANSPOSES | _words("""
    view view_as _unsafe_view reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as broadcast_to
    as_strided alias slice select narrow split split_with_sizes chunk unbind contiguous clone detach lift_fresh to
    _to_copy type_as dropout feature_dropout alpha_dropout
""")
_SPELLINGS = {
    "matmul": "mm bmm mv dot",
    "mul": "multiply",
    "sub": "subtract rsub",
    "div": "divide true_divide",
    "neg": "negative",
    "abs": "absolute",
    "pow": "square",
    "clamp": "clip clamp_min clamp_max hardtanh relu6",
    "max": "amax maximum",
    "min": "amin minimum",
    "cat": "concat concatenate",
    "sigmoid": "special_expit",
    "softmax": "_softmax special_softmax",
    "log_softmax": "_log_softmax special_log_softmax",
    "logsumexp": "special_logsumexp",
    "norm": "linalg_norm linalg_vector_norm frobenius_norm",
}
_NAME = {other: name for name, others in _SPELLINGS.items() for other in others.split()}
_COMMUTES = _words("add mul max min eq ne")
_HAS_AXIS = _words("sum mean max min prod softmax log_softmax logsumexp cumsum cumprod argmax argmin var std")
_SETTINGS = _words("stride dilation groups approximate is_causal reduction")
_TOKEN = re.compile(r"[^\s,=\[\]]+(?![^\s,\[\]]*=)")


class Graph(NamedTuple):
    matching: tuple[str, ...]
    """Tasks that share any of these match. The first is the whole graph; a stack has a second, for any depth."""
    exact: str
    """Shared by duplicates, which also agree in axes, transposes, input types and a few settings."""
    operators: int


def graph_of(trace: Trace) -> Graph:
    nodes, local = _hashes(trace, exact=False)
    moves = [] if nodes else [op.name for op in trace.ops]
    matching = [_hash(sorted(nodes), moves)]
    if len(nodes) >= REPEATED * len(set(local)) > 0:
        matching.append(_hash(sorted(set(local))))
    exact = _hash(matching[0], sorted(_hashes(trace, exact=True)[0]))
    return Graph(tuple(matching), exact, len(nodes) or len(moves[:1]))


class _Value(NamedTuple):
    whole: str
    """A hash of all that led to it."""
    last: str
    """The operator that made it."""
    identity: str
    inputs: frozenset[str] = frozenset()
    """Those that it depends on."""


def _hashes(trace: Trace, exact: bool) -> tuple[list[str], list[str]]:
    """For each operator, a hash of all that led to it, and one of only it and its operands' operators."""
    values = {name: _Value("weight", "weight", name) for name in trace.weights}
    for name, spec in trace.inputs.items():
        values[name] = _Value(spec.dtype if exact else "input", "input", name, frozenset([name]))
    ranks = {name: len(spec.shape) for name, spec in (trace.inputs | trace.weights).items()}
    nodes, local = [], []

    def apply(name: str, given: list[_Value], details: object = None) -> _Value:
        operands = [value for value in given if value.last != "weight"]
        operands = sorted(operands) if name in _COMMUTES else operands
        shape = name, len(operands) < len(given), len({value.identity for value in operands})
        inputs = frozenset[str]().union(*(value.inputs for value in operands))
        nodes.append(_hash(shape, len(inputs), [value.whole for value in operands], details))
        local.append(_hash(shape, sorted(value.last for value in operands)))
        return _Value(nodes[-1], name, str(len(nodes)), inputs)

    for op in trace.ops:
        given = [values[token] for argument in op.args for token in _TOKEN.findall(argument) if token in values]
        name = _NAME.get(op.name, op.name)
        if name in _PASSES_ON:
            result = given[0] if given else _Value("weight", "weight", "constant")
            if exact and name in _TRANSPOSES:
                result = result._replace(whole=_hash("transposed", result.whole))
        elif name == "silu":
            result = apply("mul", [*given, apply("sigmoid", given, [] if exact else None)], [] if exact else None)
        else:
            result = apply(name, given, list(_details(name, op, ranks)) if exact else None)
        values |= dict.fromkeys(op.results, result)
        ranks |= {key: len(spec.shape) for key, spec in op.results.items()}
    return nodes, local


def _details(name: str, op: TracedOp, ranks: dict[str, int]) -> Iterable[object]:
    """What calls for another kernel, and does not follow from the sizes."""
    for argument in op.args[1:]:
        keyword, _, value = argument.rpartition("=")
        if keyword in _SETTINGS and not re.fullmatch(r"\[1(, 1)*\]", value):
            yield keyword
    if name == "pow":
        yield "2" if op.name == "square" else op.args[-1] in ranks or op.args[-1].removesuffix(".0")
    if name in _HAS_AXIS and op.args[1:] and (axes := re.fullmatch(r"(?:dim=)?\[?([-\d, ]+)\]?", op.args[1])):
        rank = ranks.get(op.args[0]) or 1
        yield sorted(int(axis) % rank == rank - 1 for axis in axes[1].split(","))


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
