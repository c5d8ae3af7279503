"""What a user sets for the synthesiser and the writer. `docs/synthesis.md` explains each key."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from kernelloop.data.synthesis.ops import OPS, Kind
from kernelloop.sandbox.types import Record

MAX_TASKS = 100_000

Length = Annotated[int, Field(ge=1, le=8)]
Count = Annotated[int, Field(ge=1, le=16)]


class SynthesisConfig(Record):
    seed: int = 0

    tasks: int = Field(default=256, ge=1, le=MAX_TASKS)
    test_tasks: int = Field(default=32, ge=1, le=MAX_TASKS)
    rl_tasks: int | None = Field(default=None, ge=1, le=MAX_TASKS)
    size: Literal["tiny", "gpu"] = "tiny"
    families: tuple[Kind, ...] = Field(default=get_args(Kind), min_length=1)
    ops: tuple[str, ...] = tuple(OPS)
    length: tuple[Length, Length] = (1, 4)
    constants: int | None = Field(default=None, ge=1)
    surface: Literal["plain", "varied"] = "varied"

    schedules: tuple[Count, Count] = (1, 2)
    split_share: float = Field(default=0.15, ge=0, le=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := [name for name in self.ops if name not in OPS]:
            raise ValueError(f"ops: unknown operator {unknown[0]!r}; choose from {', '.join(OPS)}")
        for key, (least, most) in {"length": self.length, "schedules": self.schedules}.items():
            if least > most:
                raise ValueError(f"{key}: expected [least, most], got [{least}, {most}]")
        for family in self.families:
            if not self.of_kind(family):
                raise ValueError(f"ops has no operator for the family '{family}': add one, or narrow families")
        if not self.of_kind("pointwise") and (self.length[1] > 1 or "linear" in self.families):
            raise ValueError("ops has no pointwise operator to make chains and tails from")
        if "linear" in self.families and self.length[1] < 2:
            raise ValueError("length: the family 'linear' needs at least 2 steps")
        return self

    def of_kind(self, kind: Kind) -> list[str]:
        return [name for name in self.ops if OPS[name].kind == kind]
