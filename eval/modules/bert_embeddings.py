"""Token, position and segment embeddings, summed and normalised."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, vocab: int, positions: int, width: int) -> None:
        super().__init__()
        self.token = nn.Embedding(vocab, width, padding_idx=0)
        self.position = nn.Embedding(positions, width)
        self.segment = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps=1e-12)

    def forward(self, ids: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        places = torch.arange(ids.size(1), device=ids.device).unsqueeze(0)
        return self.norm(self.token(ids) + self.segment(segments) + self.position(places))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(0, 100, (2, 8)), torch.randint(0, 2, (2, 8))]


def get_init_inputs() -> list[int]:
    return [100, 16, 64]
