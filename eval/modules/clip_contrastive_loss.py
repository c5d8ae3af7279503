"""The two-way loss that pairs each image with its own caption."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(2.66))

    def forward(self, image: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        image = image / image.norm(dim=-1, keepdim=True)
        text = text / text.norm(dim=-1, keepdim=True)
        logits = self.log_scale.exp() * image @ text.t()
        pairs = torch.arange(logits.size(0), device=logits.device)
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.t(), pairs)) / 2


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(8, 32), torch.randn(8, 32)]


def get_init_inputs() -> list[int]:
    return []
