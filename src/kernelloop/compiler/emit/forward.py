"""The lines of `forward`: allocations, launches and library calls."""

from collections.abc import Callable, Mapping

from kernelloop.compiler.emit.kernel import KernelSource
from kernelloop.compiler.emit.text import Names, as_tuple, called, indented, listed, noun, number
from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.plan.fusion import FusedKernel, reads_of
from kernelloop.compiler.plan.steps import AnswerPlan, library_name
from kernelloop.compiler.plan.strides import channels_last, has_order
from kernelloop.compiler.schedule import KernelSchedule, cdiv

INDENT = 8


class ForwardWriter:
    """`sources` holds the text of each input and weight. A dead tensor's name is reused, which frees it."""

    def __init__(
        self, steps: AnswerPlan, kernels: Mapping[str, KernelSource], sources: Callable[[str], str], names: Names
    ) -> None:
        self._steps, self._kernels, self._sources, self._names = steps, kernels, sources, names
        self._strides = steps.strides
        self._held: dict[Tensor, str] = {}
        joined = (each for each in steps.steps if isinstance(each, Tensor) and isinstance(each.op, ops.Joined))
        self._wholes = {part: whole for whole in joined for part in whole.args}
        self.lines: list[str] = []

    def write(self) -> list[str]:
        """Writes the steps and the updates, and returns the text of each output."""
        steps, program = self._steps.steps, self._steps.program
        last_read = {read: place for place, step in enumerate(steps) for read in reads_of(step)}
        last_read |= {result.base: len(steps) for result in program.results}
        for place, step in enumerate(steps):
            if isinstance(step, FusedKernel):
                self._launch(step, self._steps.shared[place].name)
            elif isinstance(step.op, ops.Recurrence):
                recurrent = self._steps.recurrences[place]
                self._recur(step, step.op, recurrent.name, recurrent.choice)
            elif not isinstance(step.op, ops.Joined):
                self._call(step)
            for read in reads_of(step):
                if last_read[read] == place and read in self._held:
                    self._names.taken.discard(self._held.pop(read))
        for target, new in program.updates:
            if self._text(target) != self._text(new):
                self.lines.append(f"{self._text(target)}.copy_({self._text(new)})")
        return [self._text(output) for output in program.outputs]

    def _launch(self, kernel: FusedKernel, name: str) -> None:
        for tensor in kernel.writes:
            if tensor in self._steps.in_place:
                self._held[tensor] = self._text(tensor.args[0])
                continue
            if tensor in self._wholes:
                self._place_part(tensor, self._wholes[tensor])
                continue
            self._allocate(tensor)
            if isinstance(tensor.op, ops.Scatter):
                base = tensor.args[0]
                start = (
                    f"fill_({number(base.op.value)})" if isinstance(base.op, ops.Fill) else f"copy_({self._text(base)})"
                )
                self.lines.append(f"{self._held[tensor]}.{start}")
        source = self._kernels[name]
        arguments = []
        for place, descriptor in source.operands:
            text = self._text(kernel.reads[place])
            if descriptor:
                lists = (", ".join(listed(each)) for each in descriptor[1:])
                text = f"TensorDescriptor({text}, {', '.join(f'[{each}]' for each in lists)})"
            arguments.append(text)
        arguments += [*map(self._text, kernel.writes), *source.options]
        self.lines += called(f"{name}[{as_tuple([source.programs])}]", arguments, INDENT)

    def _place_part(self, part: Tensor, whole: Tensor) -> None:
        assert isinstance(whole.op, ops.Joined)
        if whole not in self._held:
            self._allocate(whole)
        dim = whole.op.dim
        start = sum(each.shape[dim] for each in whole.args[: whole.args.index(part)])
        self._held[part] = self._text(Tensor(ops.Slice(dim, start, 1), (whole,), part.shape, part.dtype))

    def _allocate(self, tensor: Tensor) -> str:
        name, strides = self._hold(tensor), self._strides(tensor)
        function, arguments = "empty", [as_tuple(tensor.shape)]
        options = [f"dtype=torch.{tensor.dtype}", "device=device"]
        if not has_order(tensor.shape, strides, range(tensor.rank)):
            if tensor.rank in (4, 5) and has_order(tensor.shape, strides, channels_last(tensor.rank)):
                options.append(f"memory_format={_format(tensor)}")
            else:
                function, arguments = "empty_strided", [*arguments, as_tuple(strides)]
        self.lines += called(f"{name} = torch.{function}", [*arguments, *options], INDENT)
        return name

    def _call(self, tensor: Tensor) -> None:
        op, arguments, tail = tensor.op, [*map(self._text, tensor.args)], ""
        match op:
            case ops.Concat(dim):
                out = self._allocate(tensor)
                self.lines += [*called("pieces = ", arguments, INDENT), f"torch.cat(pieces, {dim}, out={out})"]
                return
            case ops.HostView():
                self.lines.append(f"{self._hold(tensor)} = {arguments[0]}")
                return
            case ops.Table(values):
                function, arguments = (
                    "torch.tensor",
                    [f"[{', '.join(map(number, values))}]", f"dtype=torch.{tensor.dtype}"],
                )
                arguments, tail = [*arguments, "device=device"], "" if tensor.rank == 1 else f".view({tensor.shape})"
            case ops.Conv():
                function = f"torch.conv{'_transpose' if op.transposed else ''}{tensor.rank - 2}d"
                arguments += _conv_settings(tensor, op)
                tail = f".contiguous(memory_format={_format(tensor)})" if op.schedule.layout else ".contiguous()"
            case _ if library_name(tensor) == "linear":
                b = tensor.args[1]
                function, arguments[1] = (
                    "nn.functional.linear",
                    self._text(b.args[0]) if isinstance(b.op, ops.Permute) else f"{arguments[1]}.t()",
                )
            case _:
                function, tail = "torch.matmul", ".contiguous()" if tensor.rank > 2 else ""
        self.lines += called(f"{self._hold(tensor)} = {function}", arguments, INDENT, tail)

    def _recur(self, states: Tensor, op: ops.Recurrence, name: str, choice: KernelSchedule) -> None:
        gates, weight, bias, first = map(self._text, states.args)
        out, (length, _, batch, width) = self._allocate(states), states.shape
        rows, columns, depth = choice.tiles
        arguments = [f"{gates}[step]", weight, bias, "previous", f"{out}[step]", str(batch), str(width)]
        arguments += [f"ROWS={rows}", f"COLS={columns}", f"DEPTH={depth}", f"num_warps={choice.warps}"]
        if choice.method == "overlapped":  # The first waits for whatever made the weights.
            arguments.append(f"launch_pdl=step != {listed([length - 1])[0] if op.reverse else 0}")
        grid = ", ".join(listed([cdiv(width, columns), cdiv(batch, rows)]))
        launch = called(f"{name}[{grid}]", arguments, INDENT + 4)
        order = f"reversed(range({length}))" if op.reverse else f"range({length})"
        self.lines += [f"previous = {first}", f"for step in {order}:", *indented([*launch, f"previous = {out}[step]"])]

    def _hold(self, tensor: Tensor) -> str:
        packed = isinstance(tensor.op, ops.Copy) and isinstance(tensor.args[0].base.op, ops.Source)
        self._held[tensor] = self._names.new(f"packed_{noun(tensor)}" if packed else noun(tensor))
        return self._held[tensor]

    def _text(self, tensor: Tensor) -> str:
        """A stored tensor, or a view of one."""
        match tensor.op:
            case ops.Source(name):
                return self._sources(name)
            case ops.Reshape():
                suffix = f"view({', '.join(listed(tensor.shape)) or '()'})"
            case ops.Expand():
                suffix = f"expand{as_tuple(tensor.shape)}"
            case ops.Permute(dims):
                suffix = "t()" if len(dims) == 2 else f"permute{dims}"
            case ops.Slice(dim, start, step):
                first, end = listed([start, start + (tensor.shape[dim] - 1) * step + 1])
                bounds = f"{first if start else ''}:{end}{f':{step}' if step > 1 else ''}"
                return f"{self._text(tensor.args[0])}[{':, ' * dim}{bounds}]"
            case _:
                return self._held[tensor]
        return f"{self._text(tensor.args[0])}.{suffix}"


def _format(tensor: Tensor) -> str:
    return "torch.channels_last" if tensor.rank == 4 else "torch.channels_last_3d"


def _conv_settings(conv: Tensor, op: ops.Conv) -> list[str]:
    settings = {"stride": (op.stride, 1), "padding": (op.padding, 0), "dilation": (op.dilation, 1)}
    if op.transposed:
        x, weight = conv.args
        axes = zip(conv.shape[2:], x.shape[2:], weight.shape[2:], op.stride, op.padding, op.dilation, strict=True)
        settings["output_padding"] = tuple(o - (i - 1) * s + 2 * p - d * (k - 1) - 1 for o, i, k, s, p, d in axes), 0
    found = [f"groups={op.groups}"] if op.groups > 1 else []
    changed = {key: value for key, (value, default) in settings.items() if set(value) != {default}}
    return [*(f"{key}={value[0] if len(set(value)) == 1 else value}" for key, value in changed.items()), *found]
