"""Each 2x2 square of tokens joined into one, normalised and narrowed."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.narrow = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        corners = [x[:, row::2, column::2] for column in range(2) for row in range(2)]
        return self.narrow(self.norm(torch.cat(corners, dim=-1)))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 8, 16)]


def get_init_inputs() -> list[int]:
    return [16]
