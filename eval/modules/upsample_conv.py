"""A decoder step that doubles the resolution and smooths it with a convolution."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 4, 4)]


def get_init_inputs() -> list[int]:
    return [8]
