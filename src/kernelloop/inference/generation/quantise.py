"""Rounds weights to the int8 and int4 formats that the kernel reads, and lets transformers read them too."""

import math

import torch
from torch import Tensor, nn

GROUP = 128
CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75)
"""An int4 group's range is tried at each of these shares of its largest weight."""


def quantise(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The levels and the scales of a matrix, or of a stack of them."""
    if bits == 8:
        scales = (weight.abs().amax(-1, keepdim=True).float() / 127).to(weight.dtype)
        return _levels(weight.float(), scales, 128).to(torch.int8), scales
    groups = weight.float().unflatten(-1, (-1, math.gcd(weight.shape[-1], GROUP)))
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    # Levels run from -8 to 7, so a scale's sign gives the longer side to the largest weight.
    tried = torch.stack([(extreme * clip / -8).to(weight.dtype) for clip in CLIPS])
    errors = [(_levels(groups, scales, 8) * scales - groups).square().sum(-1, keepdim=True) for scales in tried]
    scales = tried.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
    levels = (_levels(groups, scales, 8) + 8).flatten(-2).to(torch.uint8)
    return levels[..., ::2] | levels[..., 1::2] << 4, scales[..., 0]


def _levels(weight: Tensor, scales: Tensor, lowest: int) -> Tensor:
    return (weight / scales.masked_fill(scales == 0, 1)).round().clamp(-lowest, lowest - 1)


class Dequantised(nn.Module):
    """A parametrisation that makes a weight from levels and scales whenever it is read."""

    levels: Tensor
    scales: Tensor

    def __init__(self, levels: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("levels", levels)
        self.register_buffer("scales", scales)

    def forward(self, _: Tensor) -> Tensor:
        if self.levels.dtype == torch.int8:
            return self.levels.to(self.scales.dtype) * self.scales
        levels = torch.stack([self.levels & 15, self.levels >> 4], -1).to(self.scales.dtype) - 8
        return (levels.view(*self.scales.shape, -1) * self.scales[..., None]).flatten(-2)
