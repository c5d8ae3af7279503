"""A unit-length sentence vector from the mean of the tokens that are not padding."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        keep = mask.unsqueeze(-1).to(hidden.dtype)
        pooled = (hidden * keep).sum(dim=1) / keep.sum(dim=1).clamp(min=1e-9)
        return F.normalize(pooled, p=2, dim=-1)


def get_inputs() -> list[torch.Tensor]:
    lengths = torch.randint(2, 9, (4, 1))
    return [torch.randn(4, 8, 64), (torch.arange(8) < lengths).long()]


def get_init_inputs() -> list[int]:
    return []
