"""The SFT run itself."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase
from trl import SFTConfig, SFTTrainer

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.policy import opens_thinking
from kernelloop.policy.checkpoint import set_style
from kernelloop.policy.reply import OPEN
from kernelloop.sft.config import SftConfig
from kernelloop.sft.renaming import renamed
from kernelloop.sft.samples import TrainingPair, prompt_style
from kernelloop.training import loop, models
from kernelloop.training.config import Scratch
from kernelloop.training.output import Summary

IGNORED = -100
SHOWN = {"loss": "loss {:.4f}", "mean_token_accuracy": "{:.1%} of tokens right"}


def arguments(config: SftConfig, folder: Path, device: str | None) -> Any:
    return loop.arguments(SFTConfig, {"max_length": None} | config.options, folder, device)


def run(
    config: SftConfig, model: str | Scratch, samples: list[TrainingPair], folder: Path, device: str | None
) -> Summary:
    args = arguments(config, folder, device)
    init, args.model_init_kwargs = args.model_init_kwargs, None
    name = models.locate(model, lambda: [f"{s.prompt[-1]['content']}\n{s.reply}" for s in samples], args)
    tokenizer = models.load_tokenizer(name, args.trust_remote_code)
    set_style(tokenizer, prompt_style(samples))
    context = models.context_length(name, args.trust_remote_code)
    args.max_length = min(args.max_length or context, context)

    rows = tokenize(tokenizer, samples)
    if config.renamed_copies:
        for copy in islice(renamed(samples, config.seed), config.renamed_copies):
            rows += tokenize(tokenizer, copy)
    kept = [row for row in rows if len(row["input_ids"]) <= args.max_length]
    if not kept:
        shortest = min(len(row["input_ids"]) for row in rows)
        raise UserError(f"every sample is over the limit of {args.max_length:,} tokens: the shortest has {shortest:,}")
    if args.should_log:
        tokens = sum(len(row["input_ids"]) for row in kept)
        left_out = f"{len(rows) - len(kept):,} left out as over {args.max_length:,} tokens"
        say(f"SFT: {len(kept):,} samples of {tokens // len(kept):,} tokens on average; {left_out}")

    if args.packing or args.padding_free:
        dataset, collator = Dataset.from_list(kept), None
    else:
        dataset, collator = with_lengths(kept, args.length_column_name), collate
        args.dataset_kwargs, args.remove_unused_columns = {"skip_prepare_dataset": True}, False
    policy = models.load_model(name, tokenizer, config.lora, args, init)
    if config.compile_layers:
        models.compile_layers(policy)
    with loop.refusals():
        trainer = SFTTrainer(
            model=policy, args=args, train_dataset=dataset, data_collator=collator, processing_class=tokenizer
        )
    return loop.fit(trainer, config, "SFT", SHOWN, too_long=len(rows) - len(kept))


class _WholeColumns(Dataset):
    """A column is a list. The lazy one of `datasets` costs a sampler that sorts it 0.3 ms a row, in every epoch."""

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return list(found[:]) if isinstance(key, str) else found


def with_lengths(rows: Sequence[dict[str, Any]], column: str) -> Dataset:
    """Without that column, a sampler that sorts by length would first read every row."""
    return _WholeColumns.from_list([row | {column: len(row["input_ids"])} for row in rows]).with_format("numpy")


def tokenize(tokenizer: PreTrainedTokenizerBase, samples: Sequence[TrainingPair]) -> list[dict[str, Any]]:
    """The prompt as generation renders it, then the reply and the end token, which alone are labels.

    The reply does not pass through the chat template, since many templates remove its reasoning.
    """
    prompts = models.render(tokenizer, [sample.prompt for sample in samples])
    replies = [
        sample.reply.removeprefix(OPEN).lstrip("\n") if opens_thinking(prompt) else sample.reply
        for prompt, sample in zip(prompts, samples, strict=True)
    ]
    rows = []
    for prompt, reply in zip(models.encode(tokenizer, prompts), models.encode(tokenizer, replies), strict=True):
        ids = np.array([*prompt, *reply, tokenizer.eos_token_id], dtype=np.int32)
        rows.append({"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(prompt), IGNORED, ids)})
    return rows


def collate(rows: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Pads on the right, where no real token of a causal model can look: with no mask, attention is much faster."""
    width = max(len(row["input_ids"]) for row in rows)
    ids, labels = np.zeros((len(rows), width), dtype=np.int64), np.full((len(rows), width), IGNORED, dtype=np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row["input_ids"])] = row["input_ids"]
        labels[index, : len(row["labels"])] = row["labels"]
    batch = {"input_ids": ids, "labels": labels, "attention_mask": np.ones_like(ids)}
    return {key: torch.from_numpy(value) for key, value in batch.items()}
