"""A 7x7 depthwise convolution, then a channels-last MLP, a layer scale and a skip."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.expand = nn.Linear(channels, 4 * channels)
        self.project = nn.Linear(4 * channels, channels)
        self.scale = nn.Parameter(torch.full((channels,), 0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
        h = self.scale * self.project(F.gelu(self.expand(h)))
        return x + h.permute(0, 3, 1, 2)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 8, 8)]


def get_init_inputs() -> list[int]:
    return [8]
