"""Training pairs: from rows of chat messages to tokens and labels."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_jsonl
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy import Messages, extract
from kernelloop.policy.prompt import style_of_prompt
from kernelloop.policy.reply import CLOSE, OPEN

ROLES = ("system", "developer", "user", "assistant", "tool")


class TrainingPair(NamedTuple):
    """A prompt, and the reply to learn."""

    prompt: Messages
    reply: str


def read_samples(path: Path) -> list[TrainingPair]:
    """Rows with `prompt` and `completion`, or with `messages` whose last one is the reply."""
    samples = []
    for number, row in read_jsonl(path):
        try:
            samples.append(_sample(row))
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    if not samples:
        raise UserError(f"{path} holds no samples")
    return samples


def prompt_style(samples: Sequence[TrainingPair]) -> PromptStyle:
    """The style that a model trained on these is asked in: that of most of them."""
    return statistics.mode(style_of_prompt(sample.prompt) for sample in samples)


def _sample(row: dict[str, Any]) -> TrainingPair:
    if "prompt" in row and "completion" in row:
        messages = _messages(row["prompt"], "user") + _messages(row["completion"], "assistant")
    elif "messages" in row:
        messages = _messages(row["messages"], "user")
    else:
        raise ValueError(f"expected the keys prompt and completion, or messages; found {', '.join(row)[:200]}")
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or not all(m["content"].strip() for m in messages[-2:]):
        raise ValueError("expected a prompt, and then the assistant's reply")
    reply, found = messages[-1]["content"], extract(messages[-1:])
    if found.reasoning and not extract(reply).reasoning:  # It came in a field of its own.
        reply = f"{OPEN}\n{found.reasoning}\n{CLOSE}\n\n{reply.lstrip()}"
    return TrainingPair([{"role": m["role"], "content": m["content"]} for m in messages[:-1]], reply)


def _messages(value: Any, role: str) -> list[dict[str, Any]]:
    messages = [{"role": role, "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise ValueError("expected text, or a list of messages that each have a role and text as content")
    for message in messages:
        if message["role"] not in ROLES:  # Most templates would render it, and teach a prompt that never comes.
            raise ValueError(f"unknown role {message['role'][:40]!r}: expected {', '.join(ROLES)}")
        message["content"].encode()  # JSON can hold half of a character, on which a tokenizer crashes.
    return messages


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
