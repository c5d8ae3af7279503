"""Nodes that one of `torch.nn`'s layers would call. Models know weights in that form."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from kernelloop.graph import Argument, Node, Ref, TensorSpec

WEIGHTS = ("weight", "bias", "running_mean", "running_var")


class Layer(NamedTuple):
    """A layer that stands for one node."""

    constructor: str
    operand: str
    weights: dict[str, str]
    """For each of its attributes, the graph's weight."""
    initial: dict[str, tuple[float, float]]
    """The mean and the standard deviation that it gives each."""


def layer_for(node: Node, specs: Mapping[str, TensorSpec]) -> Layer | None:
    weights = {key: value.name for key in WEIGHTS if isinstance(value := node.args.get(key), Ref)}
    operands = [name for name in node.reads() if name not in weights.values()]
    if "weight" not in weights or len(operands) != 1 or node.writes:
        return None
    dtypes, shape = {specs[name].dtype for name in weights.values()}, specs[weights["weight"]].shape
    found = _constructor(node, shape, len(specs[operands[0]].shape), set(weights))
    if found is None or len(dtypes) > 1:
        return None
    if node.name.endswith("norm"):
        initial = {key: (float(key in ("weight", "running_var")), 0.0) for key in weights}
    else:
        spread = 1.0 if node.name == "embedding" else (3 * math.prod(shape[1:])) ** -0.5
        initial = dict.fromkeys(weights, (0.0, spread))
    cast = "" if dtypes == {"float32"} else f".to(torch.{dtypes.pop()})"
    return Layer(f"nn.{found}{cast}", operands[0], weights, initial)


def _constructor(node: Node, shape: tuple[int, ...], rank: int, has: set[str]) -> str | None:
    args = node.args
    bias = [] if "bias" in has else ["bias=False"]
    eps = [] if args.get("eps") == 1e-5 else [f"eps={args.get('eps')!r}"]
    match node.name:
        case "linear" if len(shape) == 2:
            return _call("Linear", shape[1], shape[0], *bias)
        case "conv1d" | "conv2d" | "conv3d":
            channels = shape[1] * args["groups"], shape[0]
            return _call(f"Conv{node.name[-2:]}", *channels, *_window(args, shape[2:]), *bias)
        case "conv_transpose1d" | "conv_transpose2d" | "conv_transpose3d":
            channels = shape[0], shape[1] * args["groups"]
            return _call(f"ConvTranspose{node.name[-2:]}", *channels, *_window(args, shape[2:]), *bias)
        case "layer_norm":
            return _call("LayerNorm", shape[0] if len(shape) == 1 else shape, *eps, *bias)
        case "rms_norm":
            return _call("RMSNorm", shape[0] if len(shape) == 1 else shape, f"eps={args['eps']!r}")
        case "group_norm" if not bias:
            return _call("GroupNorm", args["num_groups"], shape[0], *eps)
        case "batch_norm" if has == set(WEIGHTS) and not args["training"] and rank <= 5:
            return _call(f"BatchNorm{max(rank - 2, 1)}d", shape[0], *eps)
        case "embedding":
            return _call("Embedding", *shape)
    return None


def _window(args: Mapping[str, Argument], size: tuple[int, ...]) -> list[str]:
    settings = [f"kernel_size={size}"]
    for key, default in {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}.items():
        value = args.get(key, default)
        if isinstance(value, tuple) and len(value) == 1:
            value *= len(size)
        if value not in (default, (default,) * len(size)):
            settings.append(f"{key}={value!r}")
    return settings


def _call(name: str, *arguments: object) -> str:
    return f"{name}({', '.join(map(str, arguments))})"
