"""What a computation in the compiler's own form means, in PyTorch and float64: the oracle for its rewrites."""

import torch
import torch.nn.functional as F

from kernelloop.compiler.ir import ops

RENAMED = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "bitwise_not", "remainder": "fmod"}
FOLDS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def evaluate(computation, sources):
    values = {}
    for tensor in computation.tensors():
        value = _value(tensor, [values[arg] for arg in tensor.args], sources)
        values[tensor] = value.to(torch.float64 if tensor.is_float else getattr(torch, tensor.dtype))
        assert values[tensor].shape == tensor.shape, tensor
    return [values[output] for output in computation.outputs]


def _value(tensor, args, sources):
    x = args[0] if args else None
    match tensor.op:
        case ops.Source(name):
            return sources[name]
        case ops.Fill(value):
            return torch.full(tensor.shape, value, dtype=torch.float64)
        case ops.Iota():
            return torch.arange(tensor.numel).view(tensor.shape)
        case ops.Copy() | ops.HostView() | ops.Map("convert" | "round"):
            return x
        case ops.Map(function):
            return getattr(torch, RENAMED.get(function, function))(*args)
        case ops.Reshape():
            return x.reshape(tensor.shape)
        case ops.Expand():
            return x.expand(tensor.shape)
        case ops.Permute(dims):
            return x.permute(dims)
        case ops.Slice(dim, start, step):
            return x.index_select(dim, start + step * torch.arange(tensor.shape[dim]))
        case ops.Windows(stride, dilation):
            for axis, (s, d) in enumerate(zip(stride, dilation, strict=True), x.dim() - len(stride)):
                reach = (tensor.shape[axis + len(stride)] - 1) * d + 1
                x = x.unfold(axis, reach, s)[..., ::d].narrow(axis, 0, tensor.shape[axis])
            return x
        case ops.Pad(before, value):
            sides = zip(before[::-1], x.shape[::-1], tensor.shape[::-1], strict=True)
            return F.pad(x, [side for first, old, new in sides for side in (first, new - old - first)], value=value)
        case ops.Reduce():
            return _reduced(tensor, *args)
        case ops.Matmul():
            return x @ args[1] + sum(args[2:])
        case ops.FlashAttention(causal):
            hidden = torch.ones(x.shape[-2:], dtype=torch.bool).triu(1) & causal
            return x.masked_fill(hidden, -torch.inf).softmax(-1) @ args[1]
        case ops.Conv(stride, padding, dilation, groups, transposed):
            axes = zip(tensor.shape[2:], x.shape[2:], args[1].shape[2:], stride, padding, dilation, strict=True)
            extra = [(o - (i - 1) * s + 2 * p - d * (k - 1) - 1) * transposed for o, i, k, s, p, d in axes]
            return torch.convolution(x, args[1], None, stride, padding, dilation, transposed, extra, groups)
    raise NotImplementedError(tensor.op)


def _reduced(tensor, x, center=None):
    op = tensor.op
    kept = [axis for axis in range(x.dim()) if axis not in op.dims]
    rows = x.permute(*kept, *op.dims).flatten(len(kept))
    parts = []
    for number, terms in enumerate(rows.split(op.chunk or rows.shape[-1], -1)):
        if center is not None:
            terms = terms - center.narrow(op.dims[0], number, 1).reshape(*terms.shape[:-1], 1)
            terms = terms.square() if op.kind == "squares" else terms.exp()
        shape = [1 if axis in op.dims else size for axis, size in enumerate(x.shape)]
        parts.append(FOLDS.get(op.kind, torch.sum)(terms, -1).reshape(shape))
    return torch.cat(parts, op.dims[0])
