"""A task and an answer that touch the common paths, for the warm parent to record before it forks."""

TASK = """
import torch
import torch.nn as nn
import torch.nn.functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(512, 512), nn.LayerNorm(512)

    def forward(self, x):
        x = self.norm(F.gelu(self.linear(x)))
        return torch.softmax(torch.relu(x) * 2 + x.sum(-1, keepdim=True), -1)

def get_inputs():
    return [torch.randn(64, 2, 4, 512)]

def get_init_inputs():
    return []
"""

ANSWER = """
import torch
import triton
import triton.language as tl
import triton.testing
import triton.tools.tensor_descriptor
from triton.language.extra import libdevice
from task import Model

@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(out_ptr + offsets, libdevice.tanh(tl.sigmoid(x)) / tl.sum(x) + tl.max(x), mask=offsets < n)

class ModelNew(Model):
    def forward(self, x):
        out = torch.zeros_like(x)
        kernel[(triton.cdiv(x.numel(), 128),)](self.linear(x).contiguous(), out, x.numel(), BLOCK=128)
        return out
"""
