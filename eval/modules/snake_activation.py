"""The periodic activation of neural audio codecs, with a frequency for each channel."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, channels, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.sin(self.alpha * x).pow(2) / (self.alpha + 1e-9)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 16, 32)]


def get_init_inputs() -> list[int]:
    return [16]
