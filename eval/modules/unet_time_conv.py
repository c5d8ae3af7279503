"""Group norm, SiLU and a convolution, with the step's embedding added to each channel."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, channels: int, groups: int, time_width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.time = nn.Linear(time_width, channels)

    def forward(self, x: torch.Tensor, embedding: torch.Tensor) -> torch.Tensor:
        return self.conv(F.silu(self.norm(x))) + self.time(F.silu(embedding))[:, :, None, None]


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 16, 8, 8), torch.randn(2, 32)]


def get_init_inputs() -> list[int]:
    return [16, 4, 32]
