"""Channels rescaled by a gate computed from their spatial means."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, channels: int, inner: int) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.squeeze = nn.Conv2d(channels, inner, 1)
        self.excite = nn.Conv2d(inner, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * torch.sigmoid(self.excite(F.relu(self.squeeze(self.pool(x)))))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 16, 8, 8)]


def get_init_inputs() -> list[int]:
    return [16, 4]
