"""How the looped kernel cuts up and runs its work, as plain data. No choice changes what it computes."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

TILE_BYTES = 32_768
"""Half the registers of a program, when four share an SM."""


@dataclass(frozen=True)
class LoopSchedule:
    """The tiles of the looped kernel, and its programs. All but `programs_per_sm` are powers of 2."""

    attention_rows: int = 16
    """Of a tile of the QKV and output projections."""
    mlp_rows: int = 16
    head_rows: int = 16
    """Of a tile of the LM head or a router, which are never quantised."""
    columns: int = 1024
    most_splits: int = 16
    """The most items that share the context of one KV head."""
    warps: int = 4
    programs_per_sm: int = 4

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, int) or value < 1 or (name != "programs_per_sm" and value & (value - 1)):
                raise ValueError(f"{name} cannot be {value!r}")
        if self.columns < max(self.mlp_rows, self.head_rows, 64):
            raise ValueError("columns must be at least 64, mlp_rows and head_rows")

    @classmethod
    def first_choice(cls, hidden: int, batch: int, item_size: int, bits: int | None) -> "LoopSchedule":
        """For activations of `item_size` bytes, and projections that are quantised to `bits`, if they are."""
        if hidden < 256:
            return cls(32, 32, 32, 128 if bits else 64)
        if batch > 1:  # Tensor cores take tall tiles.
            return cls(64, 64, 64, TILE_BYTES // 64 // item_size)
        rows = TILE_BYTES // 1024 // item_size
        return cls(32, 32, rows) if bits else cls(rows, rows, rows)

    def neighbours(self) -> Iterator["LoopSchedule"]:
        """Those one step away, for a search to try."""
        for name in "attention_rows", "mlp_rows", "head_rows", "most_splits":
            for value in getattr(self, name) // 2, getattr(self, name) * 2:
                if 2 <= value <= self.columns:
                    yield replace(self, **{name: value})
        for programs in self.programs_per_sm - 1, self.programs_per_sm + 1:
            if programs:
                yield replace(self, programs_per_sm=programs)
