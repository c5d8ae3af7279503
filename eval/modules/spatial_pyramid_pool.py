"""Three chained max pools, stacked with their input and mixed, as in YOLO."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.mix = nn.Sequential(nn.Conv2d(4 * channels, channels, 1, bias=False), nn.BatchNorm2d(channels), nn.SiLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        near = self.pool(x)
        middle = self.pool(near)
        return self.mix(torch.cat([x, near, middle, self.pool(middle)], dim=1))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 10, 10)]


def get_init_inputs() -> list[int]:
    return [8]
