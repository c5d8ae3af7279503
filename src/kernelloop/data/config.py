"""What a user sets for curation. `docs/data.md` explains each key."""

from typing import Literal

from pydantic import Field

from kernelloop.data.synthesis.config import SynthesisConfig

Rule = Literal["concur", "shortest", "fastest", "random", "all"]


class CurateConfig(SynthesisConfig):
    judge_seconds: float | None = Field(default=None, gt=0)
    select: Rule = "concur"
