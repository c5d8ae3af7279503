"""The SFT run itself."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import GenerationConfig, PreTrainedTokenizerBase
from trl import SFTConfig, SFTTrainer

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.data.records import write_run_tasks
from kernelloop.policy import opens_thinking
from kernelloop.policy.checkpoint import set_style
from kernelloop.policy.reply import OPEN
from kernelloop.rewards import Scorer
from kernelloop.rewards.groups import Rollout
from kernelloop.sandbox import Judge
from kernelloop.sft.config import SftConfig
from kernelloop.sft.renaming import renamed
from kernelloop.sft.samples import TrainingPair, prompt_style
from kernelloop.sft.validation import HeldOutPairs
from kernelloop.tasks import Task
from kernelloop.training import loop, models
from kernelloop.training.config import Scratch
from kernelloop.training.output import VALIDATED, Summary
from kernelloop.training.ranks import Ranks
from kernelloop.training.trainers import Steered, generate, judge_reward
from kernelloop.training.validation import JudgedValidation, identify, patient

IGNORED = -100
REPLY_ROOM = 1.5
"""A reply in validation may be this many times as long as the longest in the data."""
UNJUDGED_METRICS = ("eval_loss", "eval_mean_token_accuracy")
"""These depend on the held-out pairs alone, and not on the judge."""
SHOWN = {"loss": "loss {:.4f}", "mean_token_accuracy": "{:.1%} of tokens right"}


class PairTrainer(Steered, SFTTrainer):
    """TRL's SFT trainer, with judged validation."""


def arguments(config: SftConfig, folder: Path, device: str | None) -> Any:
    return loop.arguments(SFTConfig, {"max_length": None} | config.options, folder, device)


def run(
    config: SftConfig,
    model: str | Scratch,
    samples: list[TrainingPair],
    folder: Path,
    device: str | None,
    held: HeldOutPairs | None = None,
    judge: Judge | None = None,
) -> Summary:
    args = arguments(config, folder, device)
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

    checked = (
        [row for row in tokenize(tokenizer, held.pairs) if len(row["input_ids"]) <= args.max_length] if held else []
    )
    if held and not checked:
        raise UserError(f"every validation pair is over the limit of {args.max_length:,} tokens: give other eval_data")

    if args.packing or args.padding_free:
        as_dataset, collator = Dataset.from_list, None
    else:
        as_dataset, collator = partial(with_lengths, column=args.length_column_name), collate
        args.dataset_kwargs, args.remove_unused_columns = {"skip_prepare_dataset": True}, False
    policy = models.load_model(name, tokenizer, config.lora, args)
    if config.compile_layers:
        models.compile_layers(policy)
    with loop.refusals():
        trainer = PairTrainer(
            model=policy,
            args=args,
            train_dataset=as_dataset(kept),
            eval_dataset=as_dataset(checked) if held else None,
            data_collator=collator,
            processing_class=tokenizer,
        )
    if held:
        longest = max(int((row["labels"] != IGNORED).sum()) for row in kept + checked)
        scorer = patient(Scorer(judge)) if judge else None
        _validate_on(trainer, held, scorer, math.ceil(REPLY_ROOM * longest), context)
        if config.best_metric in UNJUDGED_METRICS:
            trainer.measured_on = identify(held.pairs, None)
    return loop.fit(trainer, config, "SFT", SHOWN, too_long=len(rows) - len(kept))


def _validate_on(trainer: Any, held: HeldOutPairs, scorer: Scorer | None, limit: int, context: int) -> None:
    """The model's likeliest answers to the held-out tasks, of up to `limit` tokens, are judged beside the loss."""
    args, tokenizer, ranks = trainer.args, trainer.processing_class, Ranks()
    texts = models.render(tokenizer, list(held.prompts.values()))
    encoded = zip(held.prompts, models.encode(tokenizer, texts) if texts else [], strict=True)
    prompts = {task: ids for task, ids in encoded if len(ids) < args.max_length}
    trainer.measured_on = ranks.on_main(lambda: identify([held.pairs, [task.digest for task in prompts]], scorer))
    if args.should_log:
        say(f"SFT: validation has the loss on {len(held.pairs):,} pairs, and judged answers to {len(prompts):,} tasks")
    if not prompts:
        return
    ends, folder = trainer.model.generation_config.eos_token_id, Path(args.output_dir) / VALIDATED
    reward = judge_reward(
        scorer, prompts, tokenizer, ends, texts[0], folder if args.should_save else None, group_size=1
    )
    if args.should_save:
        write_run_tasks(folder, list(prompts))

    def answer(trainer: Any, tasks: list[Task]) -> list[Rollout]:
        asked = [prompts[task] for task in tasks]
        options = {
            "do_sample": False,
            "use_cache": True,
            "max_new_tokens": min(limit, context - max(map(len, asked))),
            "eos_token_id": ends,
            "pad_token_id": tokenizer.pad_token_id,
        }
        with torch.compiler.set_stance("force_eager"):  # Compiled layers would be compiled anew for a KV cache.
            replies = generate(trainer, asked, GenerationConfig(**options), options)
        return [rollout for rollout, _ in reward.score([task.digest for task in tasks], replies)]

    trainer.judged = JudgedValidation(reward, answer, args.per_device_eval_batch_size)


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
    return as_tensors(padded(rows))


def padded(rows: Sequence[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Pads on the right, where no real token of a causal model can look: with no mask, attention is much faster."""
    width = max(len(row["input_ids"]) for row in rows)
    ids, labels = np.zeros((len(rows), width), dtype=np.int32), np.full((len(rows), width), IGNORED, dtype=np.int32)
    for index, row in enumerate(rows):
        ids[index, : len(row["input_ids"])] = row["input_ids"]
        labels[index, : len(row["labels"])] = row["labels"]
    return {"input_ids": ids, "labels": labels}


def as_tensors(batch: dict[str, np.ndarray], device: torch.device | None = None) -> dict[str, torch.Tensor]:
    tensors = {key: torch.as_tensor(value, device=device).long() for key, value in batch.items()}
    return tensors | {"attention_mask": torch.ones_like(tensors["input_ids"])}
