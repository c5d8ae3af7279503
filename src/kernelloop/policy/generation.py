"""What a generation back end takes and gives."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal, Protocol, Self

from pydantic import Field, model_validator

from kernelloop.core.record import Record
from kernelloop.policy.prompt import Messages

SampleCount = Annotated[int, Field(ge=1, le=1024)]
Temperature = Annotated[float, Field(ge=0, le=10)]
TokenLimit = Annotated[int, Field(ge=1, le=1_000_000)]


class Sampling(Record):
    """Plain temperature sampling: no top-k, top-p or penalty, whatever the model's own defaults are."""

    _same_prompt: ClassVar[bool] = True
    """Whether a task's samples all have one prompt, so that only the temperature can make them differ."""

    samples: SampleCount = 1
    temperature: Temperature | None = None
    """By default 0 (greedy) for one sample a task, and 0.8 for several."""
    max_new_tokens: TokenLimit = 8192
    """The model's context may end a reply sooner."""
    seed: int = 0

    @property
    def effective_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return 0.0 if self.samples == 1 else 0.8

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self._same_prompt and self.samples > 1 and self.temperature == 0:
            raise ValueError("at temperature 0 all samples are the same: raise it, or take one sample")
        return self


class Completion(Record):
    """The text that a back end generated for one prompt, and why it ended."""

    text: str
    finish: Literal["stop", "length", "prompt_too_long"]
    prompt_tokens: int
    tokens: int
    thinking: bool = False
    """The chat template ended the prompt with an opening think tag. Pass it on to `extract`."""

    @property
    def cost(self) -> int:
        """The tokens that a server bills."""
        return 0 if self.finish == "prompt_too_long" else self.prompt_tokens + self.tokens


def estimate_tokens(text: str) -> int:
    """For text that no tokenizer has counted: four characters a token."""
    return -(-len(text) // 4)


class Generator(Protocol):
    """A generation back end. `backends.open_model` makes the built-in ones."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the model does, so that saved replies are never credited to another."""

    def generate(self, prompts: Mapping[str, Messages], sampling: Sampling) -> Iterator[dict[str, Completion]]:
        """One completion for each key, a batch at a time, in any order. Repeat a prompt for several samples.

        Once the iterator has ended or is closed, the back end has no weights and no work on this machine's GPU.
        """
