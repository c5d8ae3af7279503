"""Batched sampling from a Hugging Face causal model. Only this and `graphed` import torch in `policy`."""

import gc
import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelloop.core.errors import UserError
from kernelloop.policy import graphed
from kernelloop.policy.checkpoint import loading, tokenizer_source
from kernelloop.policy.generation import Completion, Sampling
from kernelloop.policy.prompt import Messages
from kernelloop.policy.rows import EncodedPrompt, completion, context_of, encode, too_long

MAX_ROWS = {"cpu": 32, "cuda": 512}
MAX_BATCH_TOKENS = 1 << 21
CPU_CACHE_BYTES = 4 << 30
LONG_PROMPT = 2048
"""Past this, batches shrink: a padded batch's attention mask grows with the square of its width."""
# Not cuDNN's attention: it plans anew for each sequence length, and here the length changes with every token.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def generate(
    name: str, base: str | None, device: str | None, prompts: Mapping[str, Messages], sampling: Sampling
) -> Iterator[dict[str, Completion]]:
    """See `Generator.generate`."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch finds no GPU to generate on: use --device cpu")
    model, tokenizer = _load(name, base, device)
    try:
        rows = encode(tokenizer, prompts, context_of(model.config), sampling.max_new_tokens)
        yield from too_long(rows)
        ends = _end_tokens(model, tokenizer)
        waiting = batches([row for row in rows if row.room > 0], MAX_ROWS[device], _token_budget(model))
        while waiting:
            batch = waiting.pop(0)
            try:
                with sdpa_kernel(ATTENTION):
                    replies = _sample(model, batch, ends, sampling)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise UserError(f"the GPU has too little free memory to generate with {name}") from None
                waiting[:0] = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
                continue
            yield {row.key: completion(tokenizer, row, reply, ends) for row, reply in zip(batch, replies, strict=True)}
    finally:
        del model
        gc.collect()
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def batches(rows: Sequence[EncodedPrompt], max_rows: int, budget: int) -> list[list[EncodedPrompt]]:
    """Rows of like length together, at most `budget` tokens a batch once it is padded and every reply is at its limit.

    The longest come first, so that a lack of memory shows at once.
    """
    result: list[list[EncodedPrompt]] = []
    for row in sorted(rows, key=lambda row: (-len(row.prompt), row.key)):
        last = result[-1] if result else []
        width = len((last or [row])[0].prompt)
        # A shorter prompt never has less room, so the newest row sets the batch's length.
        most = min(budget // (width + row.room), max_rows * LONG_PROMPT**2 // max(width, LONG_PROMPT) ** 2)
        if 0 < len(last) < most:
            last.append(row)
        else:
            result.append([row])
    return result


def _load(name: str, base: str | None, device: str) -> tuple[Any, Any]:
    dtype = torch.bfloat16 if device == "cuda" and torch.cuda.is_bf16_supported() else torch.float32
    with loading(name), ExitStack() as restore:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            restore.callback(transformers.logging.enable_progress_bar)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source(name, base))
        if base is None:
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        else:
            from peft import AutoPeftModelForCausalLM

            adapted = AutoPeftModelForCausalLM.from_pretrained(name, dtype=dtype)
            # Merging into bfloat16 weights would round away updates as small as RL's.
            model = adapted.merge_and_unload() if dtype == torch.float32 else adapted.get_base_model()
        return model.to(device).eval(), tokenizer


def _end_tokens(model: Any, tokenizer: Any) -> set[int]:
    """Both the model's and the tokenizer's: fine-tuning often changes only one of them."""
    own = model.generation_config.eos_token_id
    return {*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None}


def _token_budget(model: Any) -> int:
    """How many tokens of KV cache fit. Taken from total memory, not free memory, so that batches are repeatable."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * heads * width * model.dtype.itemsize
    memory = CPU_CACHE_BYTES
    if model.device.type == "cuda":
        memory = (torch.cuda.get_device_properties(model.device).total_memory - model.get_memory_footprint()) // 2
    return min(MAX_BATCH_TOKENS, memory // per_token)


@torch.inference_mode()
def _sample(model: Any, batch: Sequence[EncodedPrompt], ends: set[int], sampling: Sampling) -> list[list[int]]:
    """Each row's new tokens.

    Not `model.generate`, which computes every row until the last one ends, and has one length limit for all of them.
    """
    device, temperature = model.device, sampling.effective_temperature
    prompts, rooms = [row.prompt for row in batch], [row.room for row in batch]
    # Seeded by the batch itself, so that a run that continues after a kill draws what an unbroken one would.
    seed = hashlib.sha256(repr((sampling.seed, [row.key for row in batch])).encode()).digest()
    random = torch.Generator(device).manual_seed(int.from_bytes(seed[:7]))
    if model.dtype == torch.bfloat16 and (quick := graphed.sample(model, prompts, rooms, ends, temperature, random)):
        return quick
    small = device.type == "cpu" and graphed.suits(model)
    rows = graphed.CpuBatch(model, prompts, rooms, model.dtype) if small else _PaddedBatch(model, prompts)

    replies: list[list[int]] = [[] for _ in batch]
    active = list(range(len(batch)))
    while active:
        logits = rows.logits()
        if temperature > 0:  # The Gumbel-max trick: a draw from softmax(logits / temperature).
            logits = logits - temperature * torch.empty_like(logits).exponential_(generator=random).log()
        tokens, going = logits.argmax(-1), []
        for place, (index, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            replies[index].append(token)
            if token not in ends and len(replies[index]) < rooms[index]:
                going.append(place)
        if active := [active[place] for place in going]:
            rows.advance(tokens, going)
    return replies


class _PaddedBatch:
    """Rows that `transformers` computes, padded on the left."""

    def __init__(self, model: Any, prompts: Sequence[list[int]]) -> None:
        self._model, device, width = model, model.device, max(map(len, prompts))
        self._tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        padding = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
        positions = torch.arange(width, device=device) - padding[:, None]
        self._mask, self._positions = positions >= 0, positions.clamp(min=0)
        takes = inspect.signature(model.forward).parameters
        self._cache = "cache" if "cache" in takes else "past_key_values"  # Later releases of transformers renamed it.
        self._options: dict[str, Any] = {"use_cache": True, self._cache: None}
        if "logits_to_keep" in takes:
            self._options["logits_to_keep"] = 1

    def logits(self) -> Tensor:
        """Of each row's next token."""
        output = self._model(self._tokens, attention_mask=self._mask, position_ids=self._positions, **self._options)
        self._options[self._cache] = output[self._cache]
        return output.logits[:, -1].float()

    def advance(self, tokens: Tensor, going: list[int]) -> None:
        """Add a token to each row, and keep the rows at the places `going`."""
        tokens, positions = tokens[:, None], self._positions[:, -1:] + 1
        mask = torch.nn.functional.pad(self._mask, (0, 1), value=True)
        if len(going) < len(tokens):
            keep = torch.tensor(going, device=tokens.device)
            self._options[self._cache].reorder_cache(keep)
            tokens, mask, positions = tokens[keep], mask[keep], positions[keep]
        self._tokens, self._mask, self._positions = tokens, mask, positions
