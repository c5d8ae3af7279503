"""Prompts as tokens, and tokens as completions, for the back ends that run a model on this machine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kernelloop.policy.generation import Completion
from kernelloop.policy.prompt import Messages
from kernelloop.policy.reply import opens_thinking


@dataclass(frozen=True)
class EncodedPrompt:
    """One row of a batch: a prompt's tokens under its key."""

    key: str
    prompt: list[int]
    room: int
    """How many tokens may follow the prompt."""
    thinking: bool


def context_of(config: Any) -> int | None:
    """The most tokens that a model of this `transformers` configuration takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def encode(tokenizer: Any, prompts: Mapping[str, Messages], context: int | None, limit: int) -> list[EncodedPrompt]:
    rows, encoded = [], {}
    for key, messages in prompts.items():
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        else:
            text = "".join(f"{message['content']}\n\n" for message in messages)
        if text not in encoded:
            encoded[text] = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template, verbose=False)
        room = limit if context is None else min(limit, context - len(encoded[text]))
        rows.append(EncodedPrompt(key, encoded[text], room, opens_thinking(text)))
    return rows


def too_long(rows: list[EncodedPrompt]) -> Iterator[dict[str, Completion]]:
    """One batch for the rows that have no room, if there are any."""
    if refused := [row for row in rows if row.room < 1]:
        yield {
            row.key: Completion(text="", finish="prompt_too_long", prompt_tokens=len(row.prompt), tokens=0)
            for row in refused
        }


def completion(tokenizer: Any, row: EncodedPrompt, reply: list[int], ends: set[int]) -> Completion:
    stopped = reply[-1] in ends
    # Special tokens stay, since think tags are special in some vocabularies.
    text = tokenizer.decode(reply[:-1] if stopped else reply, clean_up_tokenization_spaces=False)
    return Completion(
        text=text,
        finish="stop" if stopped else "length",
        prompt_tokens=len(row.prompt),
        tokens=len(reply),
        thinking=row.thinking,
    )
