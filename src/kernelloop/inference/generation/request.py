"""What is asked for and what comes back, and the checks of a request that need no weights."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field, NonNegativeInt

from kernelloop.core.errors import UserError
from kernelloop.core.record import Record
from kernelloop.tasks.decoder.reading import rope_limit

MAX_BATCH = 8
MAX_STOPS = 32
MAX_PROMPT_CHARACTERS = 10_000_000
MIN_CONTEXT = 256

Prompt = str | Sequence[int]
"""Text, or its tokens."""


class Decoding(Record):
    """How to continue a prompt. By default greedily, and with the prompt as it is."""

    max_new_tokens: int = Field(default=128, ge=1)
    temperature: float = Field(default=0, ge=0, le=1000)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    chat: bool = False
    """Each prompt is a user's message, for the tokenizer's chat template."""
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """Besides the model's own end tokens."""
    ignore_eos: bool = False


class Continuation(Record):
    """What the model added to one prompt."""

    text: str | None
    """Without special tokens. None if there is no tokenizer."""
    token_ids: tuple[int, ...]
    """With the stop token, if one came."""
    stopped: bool
    """By a stop token, and not at `max_new_tokens`."""
    tokens_per_second: float
    """Of all prompts together, by the wall clock, after the prefill."""


def encode(prompts: Sequence[Prompt], tokenizer: Any, config: Any, decoding: Decoding) -> list[list[int]]:
    """The tokens of each prompt. Refuses any that the model's context cannot hold with its continuation."""
    if not 1 <= len(prompts) <= MAX_BATCH:
        raise UserError(f"give from 1 to {MAX_BATCH} prompts, and not {len(prompts)}")
    encoded = [_tokens(prompt, tokenizer, decoding.chat) for prompt in prompts]
    limit, why = config.max_position_embeddings, "the model's context"
    if (rope := rope_limit(config)) and rope < limit:
        limit, why = rope, "the context within which the model's RoPE does not change"
    for number, tokens in enumerate(encoded, 1):
        prompt = f"prompt {number}" if len(prompts) > 1 else "the prompt"
        if not tokens:
            raise UserError(f"{prompt} has no tokens")
        if not 0 <= min(tokens) <= max(tokens) < config.vocab_size:
            raise UserError(f"{prompt} has a token outside the model's vocabulary of {config.vocab_size:,}")
        if len(tokens) >= limit:
            raise UserError(f"{prompt} has {len(tokens):,} tokens, and {why} is {limit:,}")
        if len(tokens) + decoding.max_new_tokens > limit:
            raise UserError(
                f"{prompt} has {len(tokens):,} tokens, and {why} is {limit:,}: "
                f"ask for at most {limit - len(tokens):,} new tokens"
            )
    if outside := [token for token in decoding.stop_token_ids if token >= config.vocab_size]:
        raise UserError(f"the stop token {outside[0]} is outside the model's vocabulary of {config.vocab_size:,}")
    return encoded


def _tokens(prompt: Prompt, tokenizer: Any, chat: bool) -> list[int]:
    if not isinstance(prompt, str):
        if chat or not isinstance(prompt, Sequence) or not all(isinstance(token, int) for token in prompt):
            raise UserError(f"a prompt must be text{'' if chat else ', or a list of token ids'}")
        return [int(token) for token in prompt]
    if tokenizer is None:
        raise UserError("a prompt of text needs a tokenizer")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"a prompt is longer than the limit of {MAX_PROMPT_CHARACTERS:,} characters")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError("a prompt is not valid UTF-8") from None
    if not chat:
        return tokenizer(prompt, verbose=False)["input_ids"]
    if not tokenizer.chat_template:
        raise UserError("the model's tokenizer has no chat template")
    return tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]


def stop_tokens(model: Any, tokenizer: Any, decoding: Decoding) -> set[int]:
    """Those asked for, and those at which transformers would stop. A chat also ends at its tokenizer's."""
    stops = set(decoding.stop_token_ids)
    if not decoding.ignore_eos:
        ends = model.generation_config.eos_token_id
        ends = [*ends] if isinstance(ends, list | tuple) else [ends]
        if decoding.chat:
            ends.append(tokenizer.eos_token_id)
        stops.update(token for token in ends if token is not None)
    if len(stops) > MAX_STOPS:
        raise UserError(f"there are {len(stops)} stop tokens, and the limit is {MAX_STOPS}")
    return stops


def context_for(prompts: Sequence[Sequence[int]], decoding: Decoding) -> int:
    """The cache's length. It is a power of 2, since each length is compiled anew."""
    return max(MIN_CONTEXT, 1 << (max(map(len, prompts)) + decoding.max_new_tokens - 1).bit_length())


def free_memory(device: torch.device) -> int:
    """In bytes. Of the host, all that it has."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def check_fit(needs: dict[str, int], device: torch.device) -> None:
    """Refuses if `device` lacks room for all of these bytes."""
    if sum(needs.values()) > (free := free_memory(device)):
        parts = " and ".join(f"{size / 1e9:,.1f} GB of {what}" for what, size in needs.items())
        where = "the GPU has free" if device.type == "cuda" else "this machine has"
        raise UserError(f"the model does not fit: it needs {parts}, and {where} {free / 1e9:,.1f} GB")
