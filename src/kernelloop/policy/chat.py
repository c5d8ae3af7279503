"""One reply from an OpenAI-compatible server, put together from a stream's chunks or from a whole completion."""

from collections.abc import Iterable
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from kernelloop.policy.generation import Completion, estimate_tokens
from kernelloop.policy.prompt import Messages
from kernelloop.policy.reply import CLOSE, last_message, whole_text


class _Choice(BaseModel):
    """A reply, or the next piece of one."""

    message: dict[str, Any] | None = Field(default=None, validation_alias=AliasChoices("delta", "message"))
    finish_reason: str | None = None


class _Usage(BaseModel):
    """The tokens that a server counted."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(BaseModel):
    """The parts of a chunk, or of a whole completion, that are read."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class ChatReply:
    """What has arrived of one reply. Its tokens are known even if the rest never comes."""

    def __init__(self, prompt: Messages) -> None:
        self._prompt, self._usage = prompt, _Usage()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._finish: str | None = None

    def read_stream(self, chunks: Iterable[Any]) -> None:
        """Only the server's reason for ending shows that a stream is whole."""
        for chunk in chunks:
            self._add(_Chunk.model_validate(chunk))

    def read_whole(self, completion: Any) -> None:
        self._add(found := _Chunk.model_validate(completion))
        if found.choices and found.choices[0].message is not None:
            self._finish = self._finish or "stop"

    @property
    def finished(self) -> bool:
        return self._finish not in (None, "abort", "error", "insufficient_system_resource")

    def completion(self) -> Completion:
        """Reasoning that came in a field of its own is put in think tags."""
        text = whole_text([{"content": "".join(self._content), "reasoning": "".join(self._reasoning)}])
        cut = self._finish in ("length", "content_filter")
        return Completion(
            text=text.encode(errors="replace").decode(),
            finish="length" if cut else "stop",
            prompt_tokens=self._usage.prompt_tokens or prompt_tokens(self._prompt),
            tokens=self._usage.completion_tokens or estimate_tokens(text),
            thinking=cut and CLOSE not in text,  # The server's template may have opened the tag.
        )

    def _add(self, chunk: _Chunk) -> None:
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or [])[:1]:
            content, reasoning = last_message([(choice.message or {}) | {"role": "assistant"}])
            self._content.append(content)
            self._reasoning.append(reasoning)
            self._finish = choice.finish_reason or self._finish


def prompt_tokens(messages: Messages) -> int:
    return sum(estimate_tokens(message["content"]) for message in messages)
