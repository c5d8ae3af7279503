"""A bfloat16 layer norm whose shift and scale come from a conditioning vector."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.modulation = nn.Linear(width, 2 * width, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shift, scale = self.modulation(F.silu(condition)).chunk(2, dim=-1)
        return self.norm(x) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 64, dtype=torch.bfloat16), torch.randn(2, 64, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [64]
