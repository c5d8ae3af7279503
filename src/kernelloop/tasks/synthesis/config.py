"""What a user sets for the synthesiser and the writer. `docs/synthesis.md` explains each key."""

import functools
from typing import Annotated, Literal, Self, cast, get_args

from pydantic import Field, model_validator

from kernelloop.core.errors import UserError
from kernelloop.core.record import Record
from kernelloop.graph.canonical import PromptStyle
from kernelloop.tasks import decoder
from kernelloop.tasks.synthesis.blocks import BUILDERS, BlockFamily
from kernelloop.tasks.synthesis.op import Kind
from kernelloop.tasks.synthesis.ops import OPS
from kernelloop.tasks.synthesis.types import Size, Surface

MAX_TASKS = 100_000

Family = Literal[Kind, BlockFamily, "decoder"]
Length = Annotated[int, Field(ge=1, le=8)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=16)]
# Layers with tails are most of what people write, and have the most ways to differ.
FAMILIES: tuple[Family, ...] = (*get_args(Kind), "decoder", "pointwise", "reduction", "norm")
FAMILIES += ("linear",) * 3 + ("conv",) * 6


class SynthesisConfig(Record):
    """Which tasks to draw, and how many answers to write for each."""

    seed: int = 0

    tasks: int = Field(default=256, ge=1, le=MAX_TASKS)
    test_tasks: int = Field(default=32, ge=1, le=MAX_TASKS)
    rl_tasks: int | None = Field(default=None, ge=1, le=MAX_TASKS)
    size: Size = "tiny"
    tiny_share: float = Field(default=0, ge=0, le=1)
    size_shares: dict[Size, Share] = Field(default_factory=dict)
    families: tuple[Family, ...] = Field(default=FAMILIES, min_length=1)
    rl_families: tuple[Family, ...] | None = Field(default=None, min_length=1)
    ops: tuple[str, ...] = tuple(OPS)
    op_weights: dict[str, Annotated[int, Field(ge=1, le=100)]] = Field(default_factory=dict)
    length: tuple[Length, Length] = (1, 6)
    stage_share: Share | None = None
    constants: int | None = Field(default=None, ge=1)
    surface: Surface = "varied"
    decoder_features: bool = False
    decoder_leave_out: tuple[str, ...] = ()
    held_out_pairs: float = Field(default=0, ge=0, le=0.5)
    half_share: float = Field(default=0, ge=0, le=1)
    backward_share: float = Field(default=0, ge=0, le=1)
    fragment_shares: dict[BlockFamily, Share] = Field(default_factory=dict)

    writer: Literal["chains", "compiler", "search"] | None = None
    search_budget: int = Field(default=32, ge=1, le=1024)
    schedules: tuple[Count, Count] = (1, 2)
    split_share: float = Field(default=0.05, ge=0, le=1)
    library_share: float = Field(default=1, ge=0, le=1)
    prompt_style: PromptStyle = "source"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := [name for name in self.ops if name not in OPS]:
            raise ValueError(f"ops: unknown operator {unknown[0]!r}; choose from {', '.join(OPS)}")
        if stray := self.op_weights.keys() - set(self.ops):
            raise ValueError(f"op_weights: {min(stray)!r} is not among ops")
        if self.surface != "varied" and (self.op_weights or self.stage_share is not None):
            raise ValueError("op_weights and stage_share are for a varied surface")
        if self.decoder_leave_out:
            try:
                decoder.training(1, "tiny", features=self.decoder_features, leave_out=self.decoder_leave_out)
            except UserError as error:
                raise ValueError(f"decoder_leave_out: {error}") from None
        for key, (least, most) in {"length": self.length, "schedules": self.schedules}.items():
            if least > most:
                raise ValueError(f"{key}: expected [least, most], got [{least}, {most}]")
        if sum(self.size_shares.values()) > 1 + 1e-9:
            raise ValueError("size_shares: the shares add up to more than 1")
        if others := set(self.rl_families or ()) - set(self.families):
            raise ValueError(f"rl_families: '{min(others)}' is not among families")
        chains = [family for family in self.families if family in get_args(Kind)]
        for family in chains:
            if not self.of_kind(cast(Kind, family)):
                raise ValueError(f"ops has no operator for the family '{family}': add one, or narrow families")
        if not self.of_kind("pointwise") and ("branches" in self.families or (chains and self.length[1] > 1)):
            raise ValueError("ops has no pointwise operator to make chains and tails from")
        if "linear" in self.families and self.length[1] < 2 and self.surface != "varied":
            raise ValueError(f"length: on a {self.surface} surface, the family 'linear' needs at least 2 steps")
        if self.held_out_pairs and (self.length[1] < 2 or not chains):
            raise ValueError("held_out_pairs needs tasks of at least 2 steps, in a family of chains")
        return self

    @property
    def writes_chains(self) -> bool:
        """Unless `writer` is set, the writer for chains answers as long as only chains that it knows are drawn."""
        large = {"large", "huge"} & {self.size, *self.size_shares}
        wide = self.half_share or self.backward_share or large or BUILDERS.keys() & set(self.families)
        return self.writer == "chains" or not (self.writer or wide)

    def of_kind(self, kind: Kind) -> tuple[str, ...]:
        """The operators to draw from. For varied tasks, common ones stand there several times."""
        return _of_kind(self.ops, kind, tuple(self.op_weights.items()) if self.surface == "varied" else None)


@functools.lru_cache(maxsize=64)
def _of_kind(ops: tuple[str, ...], kind: Kind, weights: tuple[tuple[str, int], ...] | None) -> tuple[str, ...]:
    names = tuple(name for name in ops if OPS[name].kind == kind)
    if weights is None:
        return names
    return tuple(name for name in names for _ in range(dict(weights).get(name, OPS[name].weight)))
