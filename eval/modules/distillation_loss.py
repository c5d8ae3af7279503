"""The divergence of a student from its teacher, both softened by a temperature."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.temperature = 2.0

    def forward(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        guess = F.log_softmax(student / self.temperature, dim=-1)
        target = F.softmax(teacher / self.temperature, dim=-1)
        return F.kl_div(guess, target, reduction="batchmean") * self.temperature**2


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(16, 50), torch.randn(16, 50)]


def get_init_inputs() -> list[int]:
    return []
