"""A bfloat16 vocabulary head whose logits are bounded by a tanh."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, width: int, vocab: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, vocab, bias=False, dtype=torch.bfloat16)
        self.cap = 30.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits = self.head(x).float()
        return self.cap * torch.tanh(logits / self.cap)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 8, 64, dtype=torch.bfloat16) * 16]


def get_init_inputs() -> list[int]:
    return [64, 100]
