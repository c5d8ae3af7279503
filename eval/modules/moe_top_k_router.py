"""A router that picks each token's best experts and rescales their weights to sum to one."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, width: int, experts: int, k: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, experts, bias=False)
        self.k = k

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        probs = F.softmax(self.gate(x.view(-1, x.size(-1))), dim=-1)
        weights, chosen = torch.topk(probs, self.k, dim=-1)
        return weights / weights.sum(dim=-1, keepdim=True), chosen


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 64)]


def get_init_inputs() -> list[int]:
    return [64, 8, 2]
