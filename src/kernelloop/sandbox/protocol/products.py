"""The matrix products and convolutions of an answer, with the types of their operands."""

import math
import re
from collections.abc import Iterable, Iterator

from kernelloop.core.record import Record
from kernelloop.graph.trace import Trace
from kernelloop.sandbox.protocol.ops import LIBRARY, RECURRENT, base_name, kind_of
from kernelloop.sandbox.protocol.plan import ITEM_SIZE, Call, Index, Name, Plan, TensorArg

DOT = re.compile(r"= tt\.dot(?:_scaled)? [^:\n]*: tensor<(?:\d+x)+(\w+)>")
IR_TYPES = {"f16": "float16", "bf16": "bfloat16", "f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2", "i8": "int8"}
FUSED_PRODUCTS = (*RECURRENT, "_addmm", "attention", "convolution", "rnn")
"""In the names of other ops that multiply matrices, such as those that autograd calls."""


class Product(Record):
    """One product: a PyTorch op such as `aten.linear`, or a kernel that holds a `tl.dot`."""

    name: Name
    line: Index
    dtype: Name


def is_product(op: str) -> bool:
    return kind_of(op) in LIBRARY or any(word in op for word in FUSED_PRODUCTS)


def dot_types(ir: str) -> set[str]:
    """The operand types of a kernel's `tl.dot`s, where they are narrower than 32 bits."""
    return {IR_TYPES[element] for element in DOT.findall(ir) if element in IR_TYPES}


def products_of(plan: Plan, blob: bytes) -> Iterator[Product]:
    dots = [dot_types(kernel.ir.of(blob).decode(errors="replace")) for kernel in plan.kernels]
    for step in {id(form): form for form in (*plan.prepare.forms, *plan.forward.forms)}.values():
        if not isinstance(step, Call):
            for number in {config.kernel for config in step.configs}:
                yield from (
                    Product(name=plan.kernels[number].name, line=step.line, dtype=kind) for kind in dots[number]
                )
        elif is_product(step.op) and step.args and isinstance(first := step.args[0], TensorArg):
            yield Product(name=f"aten.{base_name(step.op)}", line=step.line, dtype=step.tensors[first.tensor].dtype)


def first_narrow(products: Iterable[Product], trace: Trace) -> Product | None:
    """A product whose operands are narrower than any floats that the task holds, and of no type that it holds."""
    held = {spec.dtype.removeprefix("u") for spec in trace.tensors()} | {trace.precision.replace("tf32", "float32")}
    narrowest = min(ITEM_SIZE.get(dtype, 1) for dtype in held if "float" in dtype)
    narrow = (product for product in products if ITEM_SIZE.get(product.dtype, math.inf) < narrowest)
    return next((product for product in narrow if product.dtype.removeprefix("u") not in held), None)
