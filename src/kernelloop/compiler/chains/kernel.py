"""One group of nodes as a Triton kernel and its launch."""

import math
import re
from collections.abc import Iterator

from kernelloop.compiler.chains import layouts
from kernelloop.compiler.chains.fusion import PRODUCTS, Group, padded
from kernelloop.compiler.chains.layouts import Launch, Layout
from kernelloop.compiler.chains.operations import LoweredGraph, Operation, RowAxes, numbers
from kernelloop.compiler.errors import NoRule
from kernelloop.graph import Argument, Ref

MAX_PER_THREAD = 32  # beyond this, a kernel is slow to compile
MAX_ROW = 32 * 16 * MAX_PER_THREAD
MAX_STRIDED_ROW = 256  # a longer one leaves a tile too few rows to read together
INT32 = 2**31 - 2**13

FOLD = re.compile(r"\b(SUM|MAX|MIN)\[\[(.*?)\]\]")
SCAN = re.compile(r"CUM(SUM|PROD)\[\[(.*?)\]\]")
NEUTRAL = {"SUM": "0.0", "MAX": '-float("inf")', "MIN": 'float("inf")', "PROD": "1.0"}
COMBINE = {"SUM": "acc += {}", "MAX": "acc = tl.maximum(acc, {})", "MIN": "acc = tl.minimum(acc, {})"}
POINTERS = {"weight": "w", "bias": "b", "running_mean": "m", "running_var": "v"}


class KernelText:
    """The text of one kernel and of its launch.

    `held` says what the host calls a tensor. The source is always `x` there, and the result `y`.
    """

    def __init__(self, graph: LoweredGraph, group: Group, simple: bool, held: dict[str, str]) -> None:
        self._graph, self._group, self._held = graph, group, held
        self._work = group.lead.work if group.lead else "point"
        self._span = group.lead.span if group.lead else None
        self._wide = not simple or max(map(math.prod, graph.shapes.values())) > INT32
        self.layout = self._layout(simple)
        self._arguments = {"x_ptr": "x", "y_ptr": "y"} | ({"w_ptr": "w"} if self._work in PRODUCTS else {})
        self._indices: dict[tuple[str, int, int], str] = {}
        self._loaded: dict[str, bool] = {}
        self._lines: list[tuple[str, bool]] = []
        """Each with whether it is about a folded value."""
        if self._work not in PRODUCTS:
            self._value(group.nodes[0], "x", group.source, False)
        for node in group.nodes:
            self._lower(node)

    def _layout(self, simple: bool) -> Layout:
        lead, shape, span = self._group.lead, self._group.shape, self._span
        if lead and lead.work in ("conv", "pool") and math.prod(self._graph.shapes[lead.tensor()][1:]) > INT32:
            raise NoRule(f"no rule for {lead.op} on a sample of more than {INT32:,} elements")
        if span is None:
            conv = layouts.TRANSPOSED_CONV if lead and "transpose" in lead.op else layouts.CONV
            others = {"pool": layouts.POOL, "partial": layouts.PARTIAL, "matmul": layouts.MATMUL, "conv": conv}
            return others.get(self._work, layouts.FLAT)
        # One number of the trace decides this, and never a product that a reader would have to work out.
        length, strided = shape[span.axes[0]], span.axes[-1] < len(shape) - 1
        if len(span.axes) > 1 or not 0 < length <= (MAX_STRIDED_ROW if strided and not simple else MAX_ROW):
            return layouts.LOOP
        return layouts.ROW if simple else layouts.ROWS

    @property
    def launches(self) -> list[Launch]:
        length = self._group.shape[self._span.axes[0]] if self._span else 0
        return [
            (block, warps) for block, warps in self.layout.launches if block or length <= 32 * warps * MAX_PER_THREAD
        ]

    def reason(self) -> str:
        span = self._span or RowAxes(())
        along = f"dim {span.written[0]}" if len(span.written) == 1 else f"dims {list(span.written)}"
        result = "one value" if self._group.result in self._group.folded else "a whole row"
        return self.layout.reason.format(span="a group" if span.groups else along, result=result)

    def _lower(self, node: Operation) -> None:
        folded = node.result in self._group.folded
        outer = folded and node.work == "point"
        fields = {"y": node.result}
        for key in dict.fromkeys(re.findall(r"\{(\w+)\}", node.code)):
            if key in ("across", "down"):
                axis = len(self._graph.shapes[node.result]) - (1 if key == "across" else 2)
                fields[key] = self._index(node, outer, axis, axis)
            elif key == "mirrored" and node.span:
                c = self._index(node, outer, node.span.axes[0], node.span.axes[0])
                fields[key] = f"tl.load(x_ptr + i + ({c.upper()}N - 1 - 2 * {c}) * {c.upper()}S, mask)"
            elif key != "y":
                value = node.args[key]
                fields[key] = self._value(node, key, value.name, outer) if isinstance(value, Ref) else _number(value)
        self._lines += [(f"{node.result} = {line}", folded) for line in node.code.format(**fields).split("\n")]

    def _value(self, node: Operation, key: str, name: str, outer: bool) -> str:
        """A weight is loaded where it is used. Any other tensor gets a line, and the name that the trace gives it."""
        group, weight = self._group, name in self._graph.weights
        if name in group.results:
            return name
        placed = node.place if key in (*POINTERS, "target") else None
        variable = "w0" if weight and name == group.source else name
        if not placed and self._loaded.get(variable) == outer:
            return variable
        if name == group.source and not self._loaded and self._work not in PRODUCTS:
            load = "tl.load(x_ptr + i, mask)"
        else:
            load = self._load(node, key, name, outer or placed == "row", placed)
        if self._graph.dtypes[name] in ("float16", "bfloat16"):
            load += ".to(tl.float32)"
        if placed or variable in self._loaded or (weight and variable == name):
            return load
        self._loaded[variable] = outer
        self._lines.append((f"{variable} = {load}", outer))
        return variable

    def _load(self, node: Operation, key: str, name: str, outer: bool, placed: str | None) -> str:
        stem = POINTERS.get(key, "p") if name in self._graph.weights else name
        pointers = (f"{stem}_ptr", *(f"{stem}{number}_ptr" for number in range(2, 256)))
        pointer = next(pointer for pointer in pointers if pointer not in self._arguments)
        self._arguments[pointer] = self._held[name]
        whole = self._graph.shapes[node.result] if outer else self._group.shape
        shape = self._graph.shapes[name]
        if placed == "channel":
            shape += (1,) * (len(whole) - 2)
        shape = padded(shape, len(whole))
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if not axes:
            return f"tl.load({pointer})"
        if placed in ("j", "row"):
            index = placed
        elif shape == whole:
            index = "row" if outer else "i"
        elif shape[axes[0] : axes[-1]] == whole[axes[0] : axes[-1]]:
            index = self._index(node, outer, axes[0], axes[-1])
        else:
            self._arguments[pointer] += f".expand({list(whole)}).contiguous()"
            index = "row" if outer else "i"
        return f"tl.load({pointer} + {index}{self.layout.keep if outer else ', mask'})"

    def _index(self, node: Operation, outer: bool, first: int, last: int) -> str:
        """An element's place along some adjacent axes."""
        tensor = "y" if outer or self._work in PRODUCTS else "x"
        if (tensor, first, last) not in self._indices:
            count = len(self._indices)
            letter = self._indices[tensor, first, last] = "cde"[count] if count < 3 else f"c{count}"
            rank = len(self._graph.shapes[node.result] if outer else self._group.shape)
            axis = last if last < 2 else last - rank
            stride, size = f"{letter.upper()}S", f"{letter.upper()}N"
            self._arguments[stride] = f"{tensor}.stride({axis})"
            self._arguments[size] = (
                f"{tensor}.size({axis})" if first == last else f"{tensor}.shape[{first}:{last + 1}].numel()"
            )
            self._lines.append((f"{letter} = {'row' if outer else 'i'} // {stride} % {size}", outer))
        return self._indices[tensor, first, last]

    def definition(self, name: str) -> str:
        result, layout = self._group.result, self.layout
        if result not in self._group.folded:
            store = f"tl.store(y_ptr + i, {result}, mask)", False
        else:
            row = "tl.program_id(0)" if self._work == "partial" else "row"
            store = f"tl.store(y_ptr + {row}, {result}{layout.keep})", True
        lines = [*self._lines, store]
        program = "tl.program_id(0).to(tl.int64)" if self._wide else "tl.program_id(0)"
        body = layout.head.format(program=program).split("\n")
        body += _in_passes(lines, layout) if layout.loop else [_in_one_block(line) for line, _ in lines]
        parameters = [*self._arguments, *layout.parameters.split()]
        signature = ", ".join(f"{name}: tl.constexpr" if name.isupper() else name for name in parameters)
        return f"@triton.jit\ndef {name}({signature}):\n{indented(body, 1)}"

    def launch(self, name: str, launch: Launch) -> list[str]:
        block, warps = launch
        arguments = ", ".join([*self._arguments.values(), self.layout.arguments])
        return [
            *self._settings(),
            *self.layout.host.format(block=block).split("\n"),
            f"y = {self._allocation()}",
            f"{name}[grid]({arguments}, num_warps={warps})",
        ]

    def _settings(self) -> Iterator[str]:
        """What the layout's launch needs to know of the op, copied from the trace."""
        lead, span = self._group.lead, self._span
        if lead is None or lead.work == "partial":
            return
        if span and span.groups:
            yield from (f"groups = {span.groups}", "n, s = x[0].numel() // groups, 1")
        elif span and len(span.axes) == 1:
            yield from (f"dim = {span.written[0]}", "n, s = x.size(dim), x.stride(dim)")
        elif span:
            yield from (f"dims = {list(span.written)}", "before, after = x.shape[: dims[0]], x.shape[dims[-1] :][1:]")
            yield "n, s = x.numel() // before.numel() // after.numel(), after.numel()"
        if lead.work in PRODUCTS:
            yield f"w = {self._held.get('factor') or self._held[lead.tensor('weight')]}{lead.flipped}"
        if lead.work in ("conv", "pool"):
            rank, pool = len(self._group.shape) - 2, lead.work == "pool"
            size = numbers(lead.args["size"]) if pool else ()
            defaults = {"size": size} if pool else {}
            defaults |= {"stride": size or (1,), "padding": (0,), "dilation": (1,)}
            defaults |= {"output_padding": (0,)} if "output_padding" in lead.args else {}
            if pool and len(size) != rank:
                raise NoRule(f"no rule for {lead.op} without a batch")
            for key, default in defaults.items():
                values = numbers(lead.args.get(key)) or default
                yield f"{key} = {list(values * (rank // len(values)))}"
            if not pool:
                yield f"groups = {lead.args['groups'] or 1}"

    def _allocation(self) -> str:
        group, dtypes = self._group, self._graph.dtypes
        dtype = f", dtype=torch.{dtypes[group.result]}" if dtypes[group.result] != dtypes[group.source] else ""
        if self._work in ("partial", "pool", *PRODUCTS):
            return f"x.new_empty({'grid' if self._work == 'partial' else 'shape'}{dtype})"
        if group.result not in group.folded or self._span is None:
            return f"torch.empty_like(x{dtype})"
        kept = len(self._graph.shapes[group.result]) == len(group.shape)
        if len(self._span.axes) == 1:
            return f"x.new_empty(x.{'narrow(dim, 0, 1)' if kept else 'select(dim, 0)'}.shape{dtype})"
        return f"x.new_empty(before + {'(1,) * len(dims) + ' if kept else ''}after{dtype})"


def _number(value: Argument) -> str:
    if value in (math.inf, -math.inf):
        return 'float("inf")' if value == math.inf else '-float("inf")'
    return repr(value)


def _masked(fold: re.Match[str]) -> str:
    return f"tl.where(mask, {fold[2]}, {NEUTRAL[fold[1]]})"


def _in_one_block(line: str) -> str:
    line = SCAN.sub(lambda scan: f"tl.cum{scan[1].lower()}({scan[2]}, 0)", line)
    return FOLD.sub(lambda fold: f"tl.{fold[1].lower()}({_masked(fold)}, 0)", line)


def _in_passes(lines: list[tuple[str, bool]], layout: Layout) -> list[str]:
    """Each fold is a pass over the row, which works out the elements anew. So is the store of a whole row."""
    body: list[str] = []
    carries: list[str] = []
    elements: list[str] = []

    def sweep(*last: str) -> None:
        body.extend([*carries, *layout.loop.split("\n"), *(f"    {line}" for line in (*elements, *last))])

    for line, folded in lines:
        if fold := FOLD.search(line):
            body.append(f"acc = tl.full({layout.accumulator}, {NEUTRAL[fold[1]]}, tl.float32)")
            sweep(COMBINE[fold[1]].format(_masked(fold)))
            total = "acc" if layout is layouts.POOL else f"tl.{fold[1].lower()}(acc, 0)"
            if not folded:
                name = f"r{sum(earlier.startswith('acc = ') for earlier in body) - 1}"
                body.append(f"{name} = {total}")
            line = line[: fold.start()] + (total if folded else name) + line[fold.end() :]
        if scan := SCAN.search(line):
            result = line.partition(" ")[0]
            carries.append(f"{result}_carry = tl.full([TILE], {NEUTRAL[scan[1]]}, tl.float32)")
            elements.append(f"{_in_one_block(line)} {'+' if scan[1] == 'SUM' else '*'} {result}_carry")
            line = f"{result}_carry = tl.sum(tl.where(j == start + BLOCK - 1, {result}, 0.0), 0)"
        (body if folded else elements).append(line)
    if not lines[-1][1]:
        sweep()
    return body


def indented(lines: list[str], depth: int) -> str:
    return "".join(f"{'    ' * depth}{line}\n" for line in lines)
