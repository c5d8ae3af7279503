"""Reductions in two stages: where one would leave the GPU idle, or where a product's tile can do the first."""

import math
from collections import Counter

from kernelloop.compiler.ir import access, build, ops
from kernelloop.compiler.ir.build import add, apply, div, mul, sub
from kernelloop.compiler.ir.index import ZERO, variables, vars_of
from kernelloop.compiler.ir.ops import Ints
from kernelloop.compiler.ir.spelling import plainly_divides
from kernelloop.compiler.ir.tensor import Computation, Tensor
from kernelloop.compiler.plan.frame import MAX_WHOLE, MIN_WHOLE
from kernelloop.compiler.plan.strides import Strides
from kernelloop.compiler.schedule import Chooser, KernelSchedule, cdiv, power_of_two

BUSY = 1024
"""Programs that keep a large GPU busy."""


def split_reductions(program: Computation, chooser: Chooser, strides: Strides) -> Computation:
    splitter = Splitter(chooser, strides)
    split = program.rewritten(splitter.rule)
    return split.rewritten(lambda *_: None) if splitter.changed else split


class Splitter:
    """The rule of `split_reductions`."""

    def __init__(self, chooser: Chooser, strides: Strides) -> None:
        self._chooser, self._strides = chooser, strides
        self._towards_product: dict[Tensor, Tensor] = {}
        """For a tensor in the tail of one of our products, the operand that leads there."""
        self.changed = False

    def rule(self, tensor: Tensor, _: Counter[Tensor]) -> Tensor | None:
        op, new = tensor.op, None
        if isinstance(op, ops.Reduce) and not op.serial:
            new = self._in_product(tensor, op) or self._in_memory(tensor, op)
            self.changed |= new is not None
        self._follow(new or tensor)
        return new

    def _follow(self, tensor: Tensor) -> None:
        op = tensor.op
        if isinstance(op, ops.Matmul | ops.Conv) and op.schedule.tiles and op.schedule.splits == 1:
            self._towards_product[tensor] = tensor
        elif isinstance(op, ops.Map | ops.Reindex) or (isinstance(op, ops.Reduce) and op.serial):
            for arg in tensor.args:
                if arg in self._towards_product and arg.numel >= tensor.numel:
                    self._towards_product.setdefault(tensor, arg)

    def _in_product(self, tensor: Tensor, op: ops.Reduce) -> Tensor | None:
        x = product = tensor.args[0]
        if x not in self._towards_product:
            return None
        start = at = variables(x.shape)
        while not isinstance(product.op, ops.Contraction):
            if isinstance(product.op, ops.Reindex):
                at = access.through_view(product, at)
            elif isinstance(product.op, ops.Reduce):
                at = access.replaced(at, product.op.dims, [ZERO] * len(product.op.dims))
            product = self._towards_product[product]
        rows, columns = product.op.schedule.tiles[:2]
        m = vars_of(access.roles(product, at).m)
        along_rows = tuple(dim for dim in op.dims if start[dim].vars <= m)
        count = math.prod(x.shape[dim] for dim in along_rows or op.dims)
        if not along_rows:
            return self._staged(tensor, op.dims, columns, product.op.unit) if count > MAX_WHOLE else tensor
        if count < MIN_WHOLE:
            if along_rows == op.dims and len(tensor.args) == 1 and tensor.numel >= BUSY * rows:
                return build.reduce(op.kind, x, op.dims, serial=True)
        elif not any(phase.vars for phase in access.phases(product, at)):
            return self._staged(tensor, along_rows, rows, product.op.unit)
        return None

    def _in_memory(self, tensor: Tensor, op: ops.Reduce) -> Tensor | None:
        x = tensor.args[0]
        steps = {axis: abs(step) or math.inf for axis, step in enumerate(self._strides(x)) if x.shape[axis] > 1}
        dims = tuple(dim for dim in op.dims if steps[dim] >= steps[op.dims[-1]])
        if math.prod(x.shape[dim] for dim in dims) < 64:
            dims = op.dims
        count = math.prod(x.shape[dim] for dim in dims)
        rows, inner = x.numel // count, min(steps, key=steps.__getitem__) in dims
        programs, least = (rows, 4096) if inner else (cdiv(rows, 64), 128)
        if programs >= 4 * BUSY or count < 4 * least:
            return self._staged(tensor, dims, count, "") if dims != op.dims else None
        most = power_of_two(count // least + 1) // 2
        wanted = [power_of_two(BUSY * times // programs) for times in (2, 8, 1)]
        busy = count <= 1 << 15 if inner else programs >= BUSY // 2
        busy |= programs >= BUSY // 2 and count < 1 << 18
        counts = [1, *wanted] if busy and dims == op.dims else [max(wanted[0], 4), *wanted]
        if programs >= BUSY // 8 or count <= 16 * least:  # Otherwise it could hold the GPU for seconds.
            counts.append(1)
        options = [KernelSchedule(method="split", splits=min(splits, most)) for splits in counts]
        unit = self._chooser.choose("inner_reduction" if inner else "outer_reduction", (rows, count), dims, options)
        # A power of two, so that every tile divides it and none reaches into the next chunk.
        chunk = count if unit.choice.splits == 1 else power_of_two(cdiv(count, unit.choice.splits) + 1) // 2
        return self._staged(tensor, dims, chunk, unit.name)

    def _staged(self, tensor: Tensor, dims: Ints, chunk: int, unit: str) -> Tensor:
        """First over `dims`, in runs of `chunk` terms, and then over what is left."""
        op, x = tensor.op, tensor.args[0]
        assert isinstance(op, ops.Reduce)
        count = math.prod(x.shape[dim] for dim in dims)
        parts = cdiv(count, chunk)
        if parts == 1 and dims == op.dims:
            return tensor
        shape = build.resized(tuple(1 if axis in dims else size for axis, size in enumerate(x.shape)), dims[0], parts)

        def first(kind: ops.ReductionKind, *center: Tensor) -> Tensor:
            partial = ops.Reduce(kind, dims, chunk=chunk if parts > 1 else 0, unit=unit)
            return Tensor(
                partial, (x, *center), shape, "int64" if kind.startswith("arg") else x.dtype, f"partial_{kind}"
            )

        def second(kind: ops.ReductionKind, terms: Tensor) -> Tensor:
            whole = build.reduce(kind, terms, op.dims)
            assert isinstance(whole.op, ops.Reduce)
            return self._in_memory(whole, whole.op) or whole

        sizes: build.Operand = min(chunk, count)
        if parts > 1 and not plainly_divides(chunk, count):
            left = sub(count, mul(build.iota(shape, dims[0]), chunk))
            sizes = build.convert(apply("minimum", left, chunk), "float32").named("size")
        match op.kind:
            case "mean":
                return div(second("sum", mul(first("mean"), sizes)), x.numel // tensor.numel)
            case "squares":
                means = first("mean")
                shift = sub(means, tensor.args[1]).named("shift")
                return second("sum", add(first("squares", means), mul(mul(shift, shift), sizes)))
            case "argmax" | "argmin":
                peaks = first("max" if op.kind == "argmax" else "min")
                return second(
                    "min",
                    build.where(
                        apply("or", apply("eq", peaks, tensor.args[1]), apply("ne", peaks, peaks)),
                        first(op.kind, peaks),
                        count - 1,
                    ),
                )
            case "exps":
                peaks = first("max")
                rescaled = mul(first("exps", peaks), apply("exp", sub(peaks, tensor.args[1])))
                return second("sum", rescaled)
        return second(op.kind, first(op.kind))
