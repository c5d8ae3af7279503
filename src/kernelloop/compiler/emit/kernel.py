"""One fused kernel as a Triton function."""

import math
import re
from dataclasses import dataclass

from kernelloop.compiler.emit.body import Body, Expression
from kernelloop.compiler.emit.descriptors import Descriptor, Descriptors
from kernelloop.compiler.emit.products import Products
from kernelloop.compiler.emit.reductions import Reductions
from kernelloop.compiler.emit.text import Names, called, indented, noun
from kernelloop.compiler.emit.values import Values, working_type
from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.access import Read, broadcast
from kernelloop.compiler.ir.index import Var, offset, vars_of
from kernelloop.compiler.ir.scalars import ATOM
from kernelloop.compiler.ir.sizes import named
from kernelloop.compiler.ir.spelling import plainly_divides, spelled
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.plan.frame import INT32_LIMIT
from kernelloop.compiler.plan.fusion import FusedKernel
from kernelloop.compiler.plan.kernels import Tiling
from kernelloop.compiler.plan.strides import Strides
from kernelloop.compiler.schedule import cdiv, power_of_two

LENGTHS = {"index": "BLOCK", "row": "ROWS", "col": "COLS", "pixel": "PIXELS", "channel": "CHANNELS"}
GROUP = 8
"""Rows of tiles that neighbouring programs share, so that both operands of a large product stay in the L2 cache."""


@dataclass(frozen=True)
class KernelSource:
    """A kernel's definition, and what its launch needs beside the tensors."""

    text: str
    programs: int
    operands: tuple[tuple[int, Descriptor | None], ...]
    """For each of its first parameters: a place among the kernel's reads, and the descriptor if it takes one."""
    options: tuple[str, ...]


def write_kernel(name: str, kernel: FusedKernel, tiling: Tiling, strides: Strides) -> KernelSource:
    return KernelWriter(kernel, tiling, strides).source(name)


class KernelWriter:
    """The state of `write_kernel`."""

    def __init__(self, kernel: FusedKernel, tiling: Tiling, strides: Strides) -> None:
        self._kernel, self._frame, self._tiling, self._strides = kernel, kernel.frame, tiling, strides
        frame = self._frame
        self._blocks = dict(zip(frame.tiles, tiling.blocks, strict=True))
        self._order = frame.tiles[::-1] if tiling.swapped else frame.tiles
        self._lengths = {axis: LENGTHS[var.name] for axis, var in enumerate(self._order)}
        names = Names([*(var.name for var in frame.tiles), *LENGTHS.values(), "program", "pair"])
        stems = Names()
        self._reads = {tensor: f"{stems.new(noun(tensor))}_ptr" for tensor in kernel.reads}
        self._writes = {each: f"{stems.new(noun(each))}_ptr" for each in kernel.writes[:-1]}
        self._writes[kernel.writes[-1]] = f"{stems.new('out')}_ptr"
        names.taken |= {*self._reads.values(), *self._writes.values()}
        self._body = Body(names, len(frame.tiles), frame.names)
        self._values = Values(self._body, strides, self._reads, kernel.inside, kernel.writes)
        axis = self._order.index(frame.across) if frame.across else 0
        block = self._blocks[frame.across] if frame.across else 1
        self._reductions = Reductions(self._values, kernel, axis, self._lengths.get(axis, ""), block)
        self._descriptors = Descriptors(self._values, strides)
        products = Products(self._values, self._descriptors, self._lengths, int(tiling.swapped))
        self._values.loopers = {
            ops.Reduce: self._reductions.reduce,
            ops.Scan: self._reductions.scan,
            ops.Matmul: products.matmul,
            ops.Scores: products.matmul,
            ops.Conv: products.conv,
            ops.FlashAttention: products.attention,
        }

    def source(self, name: str) -> KernelSource:
        programs = self._place_program()
        self._store_all()
        self._body.drop_unused()
        lengths = [LENGTHS[var.name] for var in self._frame.tiles]
        used, reads = set(re.findall(r"\w+_ptr", "\n".join(self._body.scopes[0].lines))), self._kernel.reads
        operands: dict[str, tuple[int, Descriptor | None]] = {
            text: (reads.index(descriptor.tensor), descriptor) for descriptor, text in self._descriptors.names.items()
        }
        operands |= {text: (place, None) for place, text in enumerate(self._reads.values()) if text in used}
        parameters = [*operands, *self._writes.values(), *(f"{each}: tl.constexpr" for each in lengths)]
        lines = ["@triton.jit", *called(f"def {name}", parameters, 0, ":")]
        lines += indented([f'"""{self._summary()}"""', *self._body.scopes[0].lines])
        options = [f"{LENGTHS[var.name]}={self._block_text(var)}" for var in self._frame.tiles]
        options.append(f"num_warps={self._tiling.warps}")
        if self._frame.products:
            options.append(f"num_stages={self._tiling.stages}")
        return KernelSource("\n".join(lines) + "\n", programs, tuple(operands.values()), tuple(options))

    def _block_text(self, var: Var) -> str:
        """A tile that is made to hold its whole axis says so."""
        size, block = self._frame.length if var is self._frame.across else var.size, self._blocks[var]
        text = spelled(size).text
        if block == power_of_two(size) and (block > max(size, 16) or not text.isdigit()):
            return f"triton.next_power_of_2({text})"
        return str(block)

    def _summary(self) -> str:
        root = self._kernel.writes[-1]
        largest = max(self._reads, key=lambda tensor: tensor.numel, default=None)
        return (f"From {list(largest.shape)} to " if largest else "Fills ") + f"{list(root.shape)}."

    def _place_program(self) -> int:
        """Binds the frame's variables, and returns how many programs there are."""
        frame, body = self._frame, self._body
        tiled = [var for var in frame.tiles if var is not frame.across]
        outer = [var for var in frame.scalars if var is not frame.part]
        nested = [*outer, *([frame.part] if frame.part else []), *tiled[:1], *frame.phases, *tiled[1:]]
        counts = {var: cdiv(var.size, self._blocks.get(var, 1)) for var in nested}
        programs = math.prod(counts.values())
        counts |= {var: cdiv(var.size, named(self._blocks[var], LENGTHS[var.name])) for var in tiled}
        several = sum(count > 1 for count in counts.values()) > 1
        program = "program" if several else "tl.program_id(0)"
        if several:
            body.add("program = tl.program_id(0)")
        places = {}
        tiles = {}
        for var in tiled:
            body.size(var.size)  # Counts within its size are no tiles, and get their own names first.
            tiles[var] = body.size(counts[var], f"{var.name.upper()}_TILES").text
        for place, (var, count) in enumerate(counts.items()):
            inner = math.prod(counts[each] for each in nested[place + 1 :])
            quotient = f" // {body.size(inner).within(ATOM)}" if inner > 1 else ""
            remainder = f" % {body.size(count).within(ATOM)}" if count * inner < programs else ""
            places[var] = f"{program}{quotient}{remainder}" if count > 1 else ""
        if len(tiled) == 2 and frame.products and min(counts[var] for var in tiled) > GROUP:
            rows, columns = (body.names.new(f"{var.name}_tile") for var in tiled)
            body.call(f"{rows}, {columns} = tl.swizzle2d", *(places[var] for var in tiled), *tiles.values(), str(GROUP))
            places |= dict(zip(tiled, (rows, columns), strict=True))
        for var in nested:
            if var in self._blocks:
                self._bind_tile(var, places[var])
            else:
                body.bind(
                    var, body.assign("part" if var is frame.part else var.name, Expression(places[var] or "0")).text
                )
        if frame.across and not self._reductions.looped:
            self._bind_tile(frame.across, body.bindings[frame.part].text if frame.part else "")
        return programs

    def _bind_tile(self, var: Var, tile: str) -> None:
        axis = self._order.index(var)
        length, lanes = self._lengths[axis], self._body.lanes(self._lengths[axis], axis)
        if tile and var.size >= INT32_LIMIT:
            tile = f"tl.cast({tile}, tl.int64)"
        start = f"{tile} * {length}" if tile else "0"
        if var.size > 1:
            self._body.add(f"{var.name} = {start} + {lanes}" if tile else f"{var.name} = {lanes}")
        block = self._blocks[var]
        self._body.bind(var, var.name, {axis: length}, not plainly_divides(block, var.size), start, block)

    def _store_all(self) -> None:
        stores, reductions = self._frame.stores, self._reductions
        in_passes = [store for store in stores if reductions.looped and self._frame.across in vars_of(store.at)]

        def store_known(level: float) -> None:
            for store in [store for store in in_passes if reductions.levels[store.tensor] < level]:
                in_passes.remove(store)
                self._store(store)

        reductions.in_pass = store_known
        for store in [store for store in stores if store not in in_passes]:
            self._store(store)
        if in_passes:
            last, in_passes[:] = in_passes[-1], in_passes[:-1]
            with reductions.each_tile():
                self._store(last)
                store_known(math.inf)

    def _store(self, store: Read) -> None:
        tensor, at, guards = store
        if isinstance(tensor.op, ops.Scatter):
            self._scatter(tensor, tensor.op, store)
            return
        value = self._values(tensor, at, guards)
        if value.is_literal and tensor.dtype != "float32":
            value = Expression(f"tl.full((), {value.text}, {working_type(tensor)})")
        self._values.store(self._writes[tensor], tensor, at, guards, value)

    def _scatter(self, tensor: Tensor, op: ops.Scatter, store: Read) -> None:
        body, (_, terms, *indices) = self._body, tensor.args
        places = zip(indices, tensor.shape, strict=True)
        target = tuple(self._values.indirect(index, broadcast(index, store.at), (), size) for index, size in places)
        value, used = self._values(terms, store.at), vars_of(store.at)
        mask, axes = body.mask(used | vars_of(target)), body.axes(used)
        arguments = [body.pointer(self._writes[tensor], offset(target, self._strides(tensor)), axes), value.text]
        arguments += [f"mask={mask.text}"] if mask else []
        if op.accumulate:
            body.call("tl.atomic_add", *arguments, 'sem="relaxed"')
        else:
            body.call("tl.store", *arguments)
