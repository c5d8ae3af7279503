"""Image patches as tokens, behind a class token, with learned positions."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, size: int, patch: int, width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(3, width, patch, stride=patch)
        self.class_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(1, (size // patch) ** 2 + 1, width) * 0.02)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        patches = self.project(image).flatten(2).transpose(1, 2)
        first = self.class_token.expand(image.size(0), -1, -1)
        return torch.cat([first, patches], dim=1) + self.positions


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 3, 16, 16)]


def get_init_inputs() -> list[int]:
    return [16, 4, 32]
