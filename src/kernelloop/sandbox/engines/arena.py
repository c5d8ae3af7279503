"""Buffers for an answer: poisoned to begin with, and with a guard band on each side."""

from collections.abc import Sequence

import torch
from torch import Tensor

GUARD = 16_384
ALIGNMENT = 512
WORTH_SKIPPING = 32 << 20
POISONS = (0xFF, 0x7B, 0x7A)
"""As floats of any width the first is NaN, and the others are huge: some arithmetic, such as `maximum`, hides a NaN."""


class Arena:
    """One allocation, cut into slots."""

    def __init__(
        self, sizes: Sequence[int], device: torch.device, poison: int, memory: Tensor | None = None, whole: bool = True
    ) -> None:
        """Without `whole`, the caller is about to fill every slot, so only the bands need poison."""
        self.sizes, self.poison = list(sizes), poison
        self.starts, total = self.layout(sizes)
        self.memory = torch.empty(total, dtype=torch.uint8, device=device) if memory is None else memory[:total]
        if whole or total < WORTH_SKIPPING * len(sizes):
            self.refill()
        else:
            for band in self.bands():
                band.fill_(poison)

    @staticmethod
    def layout(sizes: Sequence[int]) -> tuple[list[int], int]:
        starts, end = [], GUARD
        for size in sizes:
            starts.append(end)
            end += -(-size // ALIGNMENT) * ALIGNMENT + GUARD
        return starts, end

    def refill(self) -> None:
        self.memory.view(torch.int64).fill_(int.from_bytes(bytes([self.poison]) * 8, signed=True))

    def slot(self, index: int) -> Tensor:
        return self.memory[self.starts[index] : self.starts[index] + self.sizes[index]]

    def bands(self) -> list[Tensor]:
        """The band before each slot, and the one after the last."""
        ends = [0, *(start + size for start, size in zip(self.starts, self.sizes, strict=True))]
        return [self.memory[end:start] for end, start in zip(ends, [*self.starts, len(self.memory)], strict=True)]

    def damaged(self) -> Tensor:
        return (torch.cat(self.bands()) != self.poison).any()

    def damage(self) -> tuple[int, str]:
        """The slot nearest to the first byte that was overwritten, and where that byte is."""
        for index, band in enumerate(self.bands()):
            hits = (band != self.poison).nonzero()
            if len(hits):
                first, last = int(hits[0]), int(hits[-1])
                if index == len(self.sizes) or (index and first <= len(band) - 1 - last):
                    return index - 1, f"up to {last + 1:,} bytes past the end of"
                return index, f"up to {len(band) - first:,} bytes before the start of"
        return 0, "outside"


def first_damaged(arenas: Sequence[Arena]) -> int | None:
    """The place of the first arena with a band that was written to, found with one trip to the GPU."""
    bands = [arena.bands() for arena in arenas]
    found, start = torch.cat([band for each in bands for band in each]).cpu().numpy(), 0
    for place, (arena, each) in enumerate(zip(arenas, bands, strict=True)):
        end = start + sum(band.shape[0] for band in each)
        if (found[start:end] != arena.poison).any():
            return place
        start = end
    return None


def typed(memory: Tensor, dtype: str, shape: Sequence[int], stride: Sequence[int], offset: int = 0) -> Tensor:
    """A view of bytes as a tensor."""
    kind: torch.dtype = getattr(torch, dtype)
    items = memory[: len(memory) // kind.itemsize * kind.itemsize].view(kind)
    return items.as_strided(tuple(shape), tuple(stride), int(items.storage_offset()) + offset)
