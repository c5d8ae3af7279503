"""A synthesised task before it is text: steps, each of which fills the slots of its operator's templates."""

from dataclasses import dataclass, field
from typing import Literal

Shape = tuple[int, ...]
Size = Literal["tiny", "gpu", "large", "huge"]
Surface = Literal["plain", "tidy", "varied"]


@dataclass(frozen=True)
class TaskForm:
    """What may be changed about a task of any family: the dtype of its inputs and weights, and its direction."""

    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    backward: bool = False

    @property
    def suffix(self) -> str:
        """For its program."""
        return ("" if self.dtype == "float32" else f" {self.dtype}") + (" backward" if self.backward else "")


@dataclass(frozen=True)
class Setting:
    """A value that a task may write in place or pass to its constructor. `name` is a key of `words.NAMES`."""

    name: str
    value: object


@dataclass(frozen=True)
class Options:
    """A layer's arguments by keyword. The first `positional` usually go without it."""

    settings: dict[str, Setting]
    positional: int = 0


@dataclass(frozen=True)
class WeightSlot:
    """A parameter or a buffer. `view` is how `forward` reshapes it, if at all."""

    shape: Shape
    view: Shape = ()


@dataclass(frozen=True)
class Input:
    """An argument of `forward`, and what kind of values it holds."""

    shape: Shape
    values: Literal["float", "number", "mask", "probabilities", "signs", "classes"] = "float"
    classes: int = 0


@dataclass(frozen=True)
class Earlier:
    """The value that an earlier step was given."""

    step: int


Slot = str | Setting | Options | WeightSlot | Input | Earlier


@dataclass(frozen=True)
class ProgramStep:
    """One operator with its constants, and what fills the slots of its templates."""

    op: str
    constants: tuple[float, ...] = ()
    slots: dict[str, Slot] = field(default_factory=dict)
    axes: Shape = ()
    width: int = 0
    """How many values make a row or a window, if the step works on such."""
    geometry: str = ""
    """What, beside its constants, makes this another program: a window's size, stride and so on."""

    def __str__(self) -> str:
        given = ", ".join(map(str, self.constants)) or self.geometry
        return f"{self.op}({given})" if given else self.op


@dataclass(frozen=True)
class Program:
    """A chain of steps."""

    family: str
    steps: tuple[ProgramStep, ...]
    shape: Shape
    """The first input's."""
    signed: bool
    result: Shape = ()
    """The output's shape, unless it ends in a loss that is not reduced."""

    @property
    def key(self) -> str:
        """The operators and constants, whatever the shapes and the spelling."""
        return " ".join(map(str, self.steps)).replace("hardtanh", "clamp")
