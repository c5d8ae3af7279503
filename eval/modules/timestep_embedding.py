"""Cosines and sines of a diffusion step, passed through a small MLP."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.pairs = features // 2
        self.mlp = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        index = torch.arange(self.pairs, dtype=torch.float32, device=steps.device)
        angles = steps[:, None].float() * torch.exp(-9.21034 * index / self.pairs)[None]
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=-1))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(0, 1000, (8,))]


def get_init_inputs() -> list[int]:
    return [32, 64]
