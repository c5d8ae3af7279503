"""Short ways to write a task or an answer in a test."""

import textwrap

from kernelloop.tasks import Task

IMPORTS = """import torch
import torch.nn as nn
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


def _block(text, depth):
    return textwrap.indent(textwrap.dedent(text).strip("\n") or "pass", "    " * depth)


def _module(name, init, arguments, forward):
    return (
        f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n{_block(init, 2)}\n\n"
        f"    def forward(self, {arguments}):\n{_block(forward, 2)}\n"
    )


def task(forward, inputs="torch.randn(37, 101)", init="", arguments="x"):
    """`forward` is an expression, or statements with a `return`."""
    body = forward if "return" in forward else f"return {forward}"
    header = "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"
    footer = f"def get_inputs():\n    return [{inputs}]\n\ndef get_init_inputs():\n    return []\n"
    return Task("task", f"{header}\n{_module('Model', init, arguments, body)}\n{footer}")


def answer(kernels, forward, init="", arguments="x"):
    return f"{IMPORTS}\n{textwrap.dedent(kernels)}\n\n{_module('ModelNew', init, arguments, forward)}"


def pointwise(expression, name="k", decorator="", extra=""):
    """A kernel `name(x_ptr, out_ptr, n, *extra, BLOCK)` that stores an expression of `x` and its index `i`."""
    return f"""
{decorator}
@triton.jit
def {name}(x_ptr, out_ptr, n, {extra}BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
    tl.store(out_ptr + i, {expression}, mask=i < n)
"""


def launch(source="x", target="out", name="k", extra=""):
    return f"{name}[(triton.cdiv({source}.numel(), 256),)]({source}, {target}, {source}.numel(), {extra}BLOCK=256)"


def mapped(expression, before="", init="", top="", extra=("", ""), after="return out", arguments="x"):
    """The usual answer: one pointwise kernel from `x` to a new tensor."""
    forward = [textwrap.dedent(before), "out = torch.empty_like(x)", launch(extra=extra[1]), textwrap.dedent(after)]
    return answer(textwrap.dedent(top) + pointwise(expression, extra=extra[0]), "\n".join(forward), init, arguments)
