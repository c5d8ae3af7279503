"""How the looped kernel cuts up and runs its work, as plain data. No choice changes what it computes."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

TILE_BYTES = 32_768
"""Half the registers of a program, when four share an SM."""
NARROW = 2048
"""Up to this width, a layer's waits take a good share of its time."""


@dataclass(frozen=True)
class LoopSchedule:
    """The tiles of the looped kernel, and its programs. All numbers but `programs_per_sm` are powers of 2."""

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
    late_merge: bool = False
    """Each tile of the output projection merges the splits for itself: more reading, and one wait fewer."""
    parts: int = 1
    """From 4 up, a tile whose inputs are not ready is asked for in so many parts. Not if quantised, or in a mixture."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name == "late_merge":
                continue
            if not isinstance(value, int) or value < 1 or (name != "programs_per_sm" and value & (value - 1)):
                raise ValueError(f"{name} cannot be {value!r}")
        if self.columns < max(self.attention_rows, self.mlp_rows, self.head_rows, 64):
            raise ValueError("columns must be at least 64, and no fewer than the rows of any tile")

    @classmethod
    def first_choice(cls, hidden: int, head_dim: int, batch: int, dtype: str, bits: int | None) -> "LoopSchedule":
        """Fitted to an H100. `bits` is what the projections are quantised to, if they are."""
        elements = TILE_BYTES // (4 if dtype == "float32" else 2)
        if hidden < 256:
            return cls(32, 32, 32, 128 if bits else 64)
        if batch > 1:  # Tensor cores take tall tiles.
            return cls(64, 64, 64, elements // 64)
        rows = elements // 1024
        if bits:
            return cls(32, 256 // bits, rows)
        if dtype == "bfloat16" and head_dim % 64 == 0:  # No tile may straddle two heads.
            return cls(64, 64, 64, 256, late_merge=True, parts=4 if hidden <= NARROW else 1)
        return cls(rows, rows, rows)

    def neighbours(self) -> Iterator["LoopSchedule"]:
        """Those one step away, for a search to try. One kind of step makes all tiles taller and narrower alike."""
        rows = "attention_rows", "mlp_rows", "head_rows"
        steps: list[dict[str, Any]] = [{"late_merge": not self.late_merge}]
        steps += [{"parts": parts} for parts in (1, 4, 8) if parts != self.parts]
        steps += [{"programs_per_sm": self.programs_per_sm + more} for more in (-1, 1)]
        steps += [{name: int(getattr(self, name) * factor)} for name in (*rows, "most_splits") for factor in (0.5, 2)]
        for factor in 0.25, 0.5, 2, 4:
            taller = {name: int(getattr(self, name) * factor) for name in rows}
            steps.append(taller | {"columns": int(self.columns / factor)})
        for step in steps:
            try:
                other = replace(self, **step)
            except ValueError:
                continue
            yield other
