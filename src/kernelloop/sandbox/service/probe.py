"""A small task and a correct answer, to see that a judge works."""

from kernelloop.tasks import Task

TASK = Task(
    "probe",
    """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2

def get_inputs():
    return [torch.randn(16, 1000)]

def get_init_inputs():
    return []
""",
)


def _answer(expression: str) -> str:
    return f"""
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    x = tl.load(x_ptr + offsets, mask=mask)
    tl.store(out_ptr + offsets, {expression}, mask=mask)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
        return out
"""


ANSWER = _answer("tl.maximum(x, 0) * 2")
WRONG = _answer("x * 2")
