"""The pre-norm feed-forward half of a GPT block, in bfloat16."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, dtype=torch.bfloat16)
        self.expand = nn.Linear(width, 4 * width, dtype=torch.bfloat16)
        self.project = nn.Linear(4 * width, width, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.project(F.gelu(self.expand(self.norm(x)), approximate="tanh"))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 32, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [32]
