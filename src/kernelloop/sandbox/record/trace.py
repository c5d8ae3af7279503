"""Tracing the reference: its ops and shapes for the prompt, and its library calls for the policy."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from kernelloop.graph.trace import Precision, Trace, TracedOp
from kernelloop.sandbox.protocol import ops
from kernelloop.sandbox.protocol.jobs import TaskInfo
from kernelloop.sandbox.record.tape import FILLS, Mode, does_work, is_composite, op_name, storage_key
from kernelloop.sandbox.record.tensors import Weight, leaves, named_inputs, output_leaves, spec_of, torch_name

MAX_TRACED = 2000


class Tracer(Mode):
    """Lists ops as they were called, and counts the kinds of work that they decompose to."""

    def __init__(self, names: dict[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in names.items()}
        self.alive = list(names.values())
        self.ops: list[TracedOp] = []
        self.kinds: Counter[str] = Counter()
        self.dtypes: set[torch.dtype] = set()
        self._inside = False
        self._count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, inside = kwargs or {}, self._inside
        given = leaves((args, kwargs))
        if is_composite(func):
            self._inside = True
            try:
                with self:
                    result = func.decompose(*args, **kwargs)
            finally:
                self._inside = inside
        else:
            result = func(*args, **kwargs)
            if does_work(func, given, leaves(result)) and func._opname not in FILLS:
                self.kinds[ops.kind_of(op_name(func)) or "other"] += 1
            if func._opname in ops.RECURRENT:  # Two products for each step, layer and direction.
                self.kinds["matmul"] += 2 * result[1].shape[0] * result[0].shape[int(args[-1] is True)]
        self.dtypes.update(tensor.dtype for tensor in leaves(result))
        unchanged = len(leaves(result)) == 1 and given and leaves(result)[0] is given[0] and not func._schema.is_mutable
        if not inside and leaves(result) and not unchanged and len(self.ops) < MAX_TRACED:
            self._list(func, args, kwargs, leaves(result))
        return result

    def _list(self, func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        written, in_order = [], True
        for place, argument in enumerate(func._schema.arguments):
            value = args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
            if argument.name in ("device", "layout", "pin_memory", "cudnn_enable", "cudnn_enabled"):
                continue
            if not argument.has_default_value() or (in_order and isinstance(value, Tensor)):
                written.append(self._text(value))
                continue
            in_order = False
            given = place < len(args) or argument.name in kwargs
            if given and self._text(value) != self._text(argument.default_value):
                written.append(f"{argument.name}={self._text(value)}")
        named = {}
        for result in results:
            self.names[id(result)] = f"t{self._count}"
            named[f"t{self._count}"] = spec_of(result)
            self._count += 1
        self.alive += results
        self.ops.append(TracedOp(name=ops.base_name(func._opname), args=tuple(written), results=named))

    def _text(self, value: Any) -> str:
        if isinstance(value, Tensor):
            aliases = (
                self.names[id(known)] for known in reversed(self.alive) if storage_key(known) == storage_key(value)
            )
            return self.names.get(id(value)) or next(aliases, None) or _constant(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        return torch_name(repr(value))


def _constant(tensor: Tensor) -> str:
    """A tensor that no op made. A single number shows its value."""
    if tensor.is_meta or tensor.dim():
        return "constant"
    number = tensor.item()
    return repr(float(f"{number:.7g}") if tensor.dtype == torch.float32 else number)


def info(model: nn.Module, weights: dict[str, Weight], inputs: list[Any], differentiates: bool) -> TaskInfo:
    held, given = {name: weight.tensor for name, weight in weights.items()}, named_inputs(inputs)
    specs = {name: spec_of(tensor) for name, tensor in given.items()}
    with torch.enable_grad() if differentiates else torch.inference_mode(), Tracer(held | given) as tracer:
        outputs = output_leaves(model(*inputs))
    if not outputs:
        raise TypeError("forward returned no tensor")
    library = {kind: tracer.kinds[kind] for kind in ops.LIBRARY if tracer.kinds[kind]}
    dtypes = tracer.dtypes | {tensor.dtype for tensor in given.values()}
    precision: Precision = "tf32" if library and torch.float32 in dtypes else "float32"
    precision = "bfloat16" if torch.bfloat16 in dtypes else "float16" if torch.float16 in dtypes else precision
    trace = Trace(
        inputs=specs,
        weights={name: spec_of(tensor) for name, tensor in held.items()},
        ops=tuple(tracer.ops),
        outputs=tuple(map(spec_of, outputs)),
        library={str(kind): count for kind, count in library.items()} if tracer.kinds["other"] else {},
        precision=precision,
    )
    return TaskInfo(
        trace=trace, kinds={name: weight.kind for name, weight in weights.items()}, differentiates=differentiates
    )
