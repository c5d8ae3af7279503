"""Pairing the answer's weights with the reference's, and loading them."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from kernelloop.graph.canonical import numbered
from kernelloop.graph.trace import TensorSpec
from kernelloop.sandbox.protocol.jobs import Matching, TaskInfo
from kernelloop.sandbox.record.tensors import Weight, spec_of


def match(info: TaskInfo, own: dict[str, Weight], by_order: bool) -> tuple[dict[str, str], Matching]:
    """Map the answer's names to the reference's: by name or number, then the rest by order and size."""
    named, ordered = (pair(info.trace.weights, info.kinds, own, use_names) for use_names in (True, False))
    pairs = ordered if by_order else named
    theirs = [name for name, kind in info.kinds.items() if kind != "attribute"]
    ours = [name for name, weight in own.items() if weight.kind != "attribute"]
    if set(theirs) == set(ours) and all(named.get(name) == name for name in ours):
        return named, Matching()
    reference = ", ".join(f"{name} {info.trace.weights[name]}" for name in theirs)
    answer = ", ".join(f"{name} {spec_of(own[name].tensor)} <- {pairs.get(name, 'nothing')}" for name in ours)
    note = f"The reference's weights: {reference[:600] or 'none'}. "
    note += f"The answer's, with what was loaded: {answer[:600] or 'none'}."
    return pairs, Matching(note=note, ambiguous=named != ordered)


def pair(
    specs: Mapping[str, TensorSpec], kinds: Mapping[str, str], own: dict[str, Weight], use_names: bool
) -> dict[str, str]:
    def same_shape(ours: str, theirs: str) -> bool:
        return tuple(own[ours].tensor.shape) == specs[theirs].shape

    def saved(ours: str, theirs: str) -> bool:
        floats = own[ours].tensor.is_floating_point() == ("float" in specs[theirs].dtype)
        return floats and "attribute" not in (own[ours].kind, kinds[theirs])

    def same_size(ours: str, theirs: str) -> bool:
        return saved(ours, theirs) and own[ours].tensor.numel() == math.prod(specs[theirs].shape)

    # An answer that saw only the graph knows a weight by its place: w0, w1, ...
    places = {numbered(place): name for place, name in enumerate(specs)}
    by_place = all(name in places and same_shape(name, places[name]) for name in own)
    by_name = all(name in specs and same_shape(name, name) for name in own)
    if use_names and by_place and not by_name:
        return {name: places[name] for name in own}

    rules: list[Callable[[str, str], bool]] = [
        lambda ours, theirs: same_size(ours, theirs) and own[ours].kind == kinds[theirs],
        same_size,
    ]
    pairs = {
        name: name
        for name in own
        if name in specs and same_shape(name, name) and (use_names or kinds[name] == "attribute")
    }
    for rule in rules:
        free = [name for name in specs if name not in set(pairs.values())]
        for ours in (name for name in own if name not in pairs):
            theirs = next((name for name in free if rule(ours, name)), None)
            if theirs is not None:
                pairs[ours] = theirs
                free.remove(theirs)
    return pairs


def fitted(source: Tensor, target: Tensor) -> Tensor:
    """A reference weight in the shape of the answer's: transposed if the answer keeps the matrix that way round."""
    transposed = source.dim() == 2 and source.shape != target.shape and source.shape[::-1] == target.shape
    return source.t() if transposed else source.reshape(target.shape)
