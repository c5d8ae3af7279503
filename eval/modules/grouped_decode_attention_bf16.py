"""One new token attends to a bfloat16 cache whose heads are shared among query heads."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        k = k.repeat_interleave(self.groups, dim=1)
        v = v.repeat_interleave(self.groups, dim=1)
        scores = torch.matmul(q, k.transpose(2, 3)) / q.size(-1) ** 0.5
        probs = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
        return torch.matmul(probs, v).transpose(1, 2).flatten(2)


def get_inputs() -> list[torch.Tensor]:
    k, v = (torch.randn(2, 2, 12, 16, dtype=torch.bfloat16) for _ in range(2))
    return [torch.randn(2, 4, 1, 16, dtype=torch.bfloat16), k, v]


def get_init_inputs() -> list[int]:
    return [2]
