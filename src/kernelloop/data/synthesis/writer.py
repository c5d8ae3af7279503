"""The rule-based writer: Triton answers with reasoning, from a task's trace alone.

Answers are as regular as they can be, so that a small model learns them from a few thousand pairs: sizes are read at
run time, and every choice of schedule is correct for every task.
"""

import random
from dataclasses import dataclass

from kernelloop.data.synthesis.lowering import LOWERINGS, NoRule, bind, lower
from kernelloop.sandbox import Trace, TracedOp

# Elements and warps a program. The first two spend most of their time starting programs.
BLOCKS = ((64, 2), (128, 4), (256, 4), (512, 4), (1024, 4), (2048, 8))
WARPS = (1, 2, 4, 8, 16)
MAX_PER_THREAD = 32  # beyond this, a kernel is slow to compile
MAX_ROW = 32 * max(WARPS) * MAX_PER_THREAD
NORMS = {"layer_norm": "nn.LayerNorm", "rms_norm": "nn.RMSNorm"}

IMPORTS = """\
import torch
import torch.nn as nn
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


@dataclass(frozen=True)
class Schedule:
    """`block` is None where a program takes a whole row."""

    block: int | None
    warps: int
    split: bool = False

    def __str__(self) -> str:
        return f"block={self.block or 'row'} warps={self.warps} {'split' if self.split else 'fused'}"


class Writer:
    """Answers one task: an optional linear layer, then ops that are pointwise or work along one axis."""

    def __init__(self, trace: Trace) -> None:
        ops = list(trace.ops)
        if len(trace.inputs) != 1 or len(trace.outputs) != 1 or trace.outputs[0].dtype != "float32":
            raise NoRule("no rule for anything but one input and one float32 output")
        self.linear = ops.pop(0) if ops and ops[0].name == "linear" else None
        ((self.source, spec),) = (self.linear.results if self.linear else trace.inputs).items()
        if not ops:
            raise NoRule("nothing is left for a kernel to do")
        self.ops, self.shape, self.output = ops, spec.shape, trace.outputs[0].shape
        bound = [bind(op) for op in ops]
        dims = {args.get("dim", "-1").strip("[]") for op, args in zip(ops, bound, strict=True) if _along_row(op)}
        if len(dims) > 1 or not all(dim.lstrip("-").isdigit() for dim in dims):
            raise NoRule("no rule for work along several axes")
        self.dim = int(dims.pop()) if dims else None
        if self.dim is not None and self.shape[self.dim] > MAX_ROW:
            raise NoRule(f"no rule for rows longer than {MAX_ROW}")
        self.norm = next((op for op in ops if op.name in NORMS), None)
        self.cut = self._cut()

    def _cut(self) -> int:
        """How many ops the first of two launches takes: up to the first full-size value that is all the rest reads."""
        earlier = {self.source}
        for index, op in enumerate(self.ops[:-1], 1):
            read_later = {argument for later in self.ops[index:] for argument in later.args}
            if not earlier & read_later and op.results[_result(op)].shape == self.shape:
                return index
            earlier |= set(op.results)
        return 0

    def schedules(self) -> list[Schedule]:
        """Every schedule, fused ones first."""
        launches: list[tuple[int | None, int]] = list(BLOCKS)
        if self.dim is not None:
            launches = [(None, warps) for warps in WARPS if self.shape[self.dim] <= 32 * warps * MAX_PER_THREAD]
        splits = (False, True) if self.cut else (False,)
        return [Schedule(block, warps, split) for split in splits for block, warps in launches]

    def draw(self, rng: random.Random, count: int, split_share: float) -> list[Schedule]:
        """Up to `count` different schedules."""
        left = [schedule for schedule in self.schedules() if split_share or not schedule.split]
        drawn: list[Schedule] = []
        while left and len(drawn) < count:
            split = rng.random() < split_share
            drawn.append(rng.choice([schedule for schedule in left if schedule.split == split] or left))
            left.remove(drawn[-1])
        return drawn

    def reasoning(self, schedule: Schedule) -> str:
        shape = list(self.shape)
        parts = [f"The library's matmul gives {shape}." if self.linear else f"The input is {shape}."]
        if self.dim is None:
            parts.append("Each element stands alone, so treat it as flat.")
        else:
            result = "one value" if self.output != self.shape else "a whole row"
            parts.append(f"A program holds one row along dim {self.dim}, masks its padding and writes {result}.")
        parts.append("Two launches pass over memory twice." if schedule.split else "One fused launch reads it once.")
        block = f"blocks of {schedule.block} and " if schedule.block else ""
        parts.append(f"Use {block}num_warps={schedule.warps}.")
        return " ".join(parts)

    def answer(self, schedule: Schedule) -> str:
        parts = {"kernel": (self.source, self.ops)}
        if schedule.split:
            head, tail = self.ops[: self.cut], self.ops[self.cut :]
            parts = {"first": (self.source, head), "second": (_result(head[-1]), tail)}
        kernels = [self._kernel(name, source, ops) for name, (source, ops) in parts.items()]
        return "\n".join([IMPORTS, *kernels, self._module(schedule)])

    def _weights(self) -> dict[str, str]:
        """The kernel's pointers to a norm's weights, and what is passed for each."""
        args = bind(self.norm) if self.norm else {}
        return {f"{name[0]}_ptr": f"self.{args[name]}" for name in ("weight", "bias") if name in args}

    def _kernel(self, name: str, source: str, ops: list[TracedOp]) -> str:
        if self.dim is None:
            sizes, body = ["n"], ["i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)", "mask = i < n"]
        else:
            # Triton specialises on a stride of 1, so the last axis pays nothing for this generality.
            sizes, body = ["n", "s"], ["row = tl.program_id(0)", "j = tl.arange(0, BLOCK)"]
            body += ["i = (row // s * n + j) * s + row % s", "mask = j < n"]
        body += [f"{source} = tl.load(x_ptr + i, mask)", *(line for op in ops for line in lower(op))]
        last = _result(ops[-1])
        reduced = ops[-1].results[last].shape != self.shape
        body.append(f"tl.store(y_ptr + row, {last})" if reduced else f"tl.store(y_ptr + i, {last}, mask)")
        parameters = ", ".join(["x_ptr", "y_ptr", *self._weights(), *sizes, "BLOCK: tl.constexpr"])
        return f"@triton.jit\ndef {name}({parameters}):\n" + _block(body, 1)

    def _module(self, schedule: Schedule) -> str:
        sizes, init, forward = [], ["super().__init__()"], ["x = x.contiguous()"]
        if self.linear:
            layer = _owner(self.linear.args[1])
            sizes = ["in_features", "out_features"]
            init.append(f"self.{layer} = nn.Linear(in_features, out_features)")
            forward = [f"x = self.{layer}(x)"]
        if self.norm:
            sizes = sizes or ["num_features"]
            init.append(f"self.{_owner(bind(self.norm)['weight'])} = {NORMS[self.norm.name]}({sizes[-1]})")
        if self.dim is None:
            forward += ["n = x.numel()", f"block = {schedule.block}", "grid = (triton.cdiv(n, block),)"]
        else:
            forward += [f"dim = {self.dim}", "n, s = x.size(dim), x.stride(dim)"]
            forward += ["block = triton.next_power_of_2(n)", "grid = (x.numel() // n,)"]
        if self.output == self.shape:
            forward.append("y = torch.empty_like(x)")
        else:
            view = "narrow(dim, 0, 1)" if len(self.output) == len(self.shape) else "select(dim, 0)"
            forward.append(f"y = x.new_empty(x.{view}.shape)")
        rest = ", ".join([*self._weights().values(), "n" if self.dim is None else "n, s", "block"])
        rest += f", num_warps={schedule.warps}"
        if schedule.split:
            forward += ["h = torch.empty_like(x)", f"first[grid](x, h, {rest})", f"second[grid](h, y, {rest})"]
        else:
            forward.append(f"kernel[grid](x, y, {rest})")
        return (
            f"class ModelNew(nn.Module):\n    def __init__({', '.join(['self', *sizes, '*args'])}):\n"
            f"{_block(init, 2)}\n    def forward(self, x):\n{_block([*forward, 'return y'], 2)}"
        )


def _along_row(op: TracedOp) -> bool:
    return LOWERINGS[op.name].row


def _result(op: TracedOp) -> str:
    return next(iter(op.results))


def _owner(weight: str) -> str:
    owner, _, name = weight.partition(".")
    if name != "weight":
        raise NoRule(f"no rule for the weight {weight}")
    return owner


def _block(lines: list[str], depth: int) -> str:
    return "".join(f"{'    ' * depth}{line}\n" for line in lines)
