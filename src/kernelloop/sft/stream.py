"""The pre-training run itself. Its data set holds only numbers, and the data loader's workers draw the pairs."""

import random
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from multiprocessing import RawValue
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import get_worker_info
from transformers import PreTrainedTokenizerBase, TrainerCallback

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say
from kernelloop.data.stream import PATIENCE, PairStream, StreamPair
from kernelloop.policy.checkpoint import set_style
from kernelloop.sft import trainer as sft
from kernelloop.sft.ahead import StoredStream, settle_worker
from kernelloop.sft.pretrain import PretrainConfig
from kernelloop.sft.samples import TrainingPair
from kernelloop.training import loop, models
from kernelloop.training.config import Scratch
from kernelloop.training.output import Summary

MEASURED = 300
"""Every start measures this many examples against the context."""


def run(
    config: PretrainConfig,
    model: str | Scratch,
    stream: PairStream,
    examples: Sequence[TrainingPair],
    folder: Path,
    device: str | None,
    title: str,
) -> Summary:
    args = sft.arguments(config, folder, device)
    name = models.locate(model, lambda: [f"{pair.prompt[-1]['content']}\n{pair.reply}" for pair in examples], args)
    tokenizer = models.load_tokenizer(name, args.trust_remote_code)
    set_style(tokenizer, stream.config.prompt_style)
    context = models.context_length(name, args.trust_remote_code)
    args.max_length = min(args.max_length or context, context)

    lengths = [len(row["input_ids"]) for row in sft.tokenize(tokenizer, examples[:MEASURED])]
    too_long = sum(length > args.max_length for length in lengths)
    if too_long == len(lengths):
        raise UserError(
            f"every pair is over the limit of {args.max_length:,} tokens: the shortest has {min(lengths):,}"
        )
    say(
        f"{title} on unjudged pairs: of {len(lengths):,} examples, {too_long:,} are over {args.max_length:,} "
        "tokens, and such pairs are left out"
    )

    args.train_sampling_strategy, args.remove_unused_columns = "sequential", False
    args.dataset_kwargs = {"skip_prepare_dataset": True}
    if args.dataloader_num_workers:  # A worker is silent while it draws a block, and then has all of its batches.
        args.dataloader_prefetch_factor = args.dataloader_prefetch_factor or config.block_batches * config.repeats + 1
    stored = StoredStream(stream, folder)
    stored.say_what_is_stored()
    batches = StreamBatches(
        stored,
        tokenizer,
        batch_size=args.per_device_train_batch_size,
        block_batches=config.block_batches,
        lanes=max(1, args.dataloader_num_workers),
        max_length=args.max_length,
        repeats=config.repeats,
    )
    numbers = Dataset.from_dict({"number": np.arange(args.max_steps * config.pairs_a_step, dtype=np.int32)})
    policy = models.load_model(name, tokenizer, None, args)
    if config.compile_layers:
        models.compile_layers(policy)
    with loop.refusals():
        trainer = StreamTrainer(
            model=policy, args=args, train_dataset=numbers, data_collator=batches, processing_class=tokenizer
        )
    trainer.add_callback(_AtTheEnd(batches.close))
    with closing(batches):
        fresh = config.pairs_a_step / config.repeats
        return loop.fit(trainer, config, title, sft.SHOWN, too_long=too_long, rows_a_step=fresh)


class _AtTheEnd(TrainerCallback):
    """Calls a function after the last step, and before the trainer waits for the data loader's workers."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._call()


class StreamTrainer(sft.PairTrainer):
    """Gets its batches as arrays. As tensors, the hundreds that wait could fill `/dev/shm` and the open files."""

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches = (sft.as_tensors(batch, device) for batch in epoch_iterator)
        return super().get_batch_samples(batches, num_batches, device)


class StreamBatches:
    """A collator that turns the numbers of a batch's pairs into that batch of the stream.

    Workers take batches in turn, so a block holds every `lanes`-th batch, and only one worker draws it. A run that
    continues skips numbers, and draws nothing that it has had but the rest of its open blocks. A block's batches
    have about as many tokens each, and `batch_size` pairs on average.
    """

    def __init__(
        self,
        stream: PairStream | StoredStream,
        tokenizer: PreTrainedTokenizerBase,
        *,
        batch_size: int,
        block_batches: int,
        lanes: int,
        max_length: int,
        repeats: int = 1,
    ) -> None:
        self._stream, self._tokenizer, self._max_length, self._repeats = stream, tokenizer, max_length, repeats
        self._batch_size, self._block_batches, self._lanes = batch_size, block_batches, lanes
        self._number, self._batches = -1, list[list[dict[str, Any]]]()
        self._closed = RawValue("b", 0)

    def close(self) -> None:
        """Have every worker give up the block that it is drawing, which may take a minute."""
        self._closed.value = 1

    def __call__(self, rows: Sequence[dict[str, int]]) -> dict[str, np.ndarray]:
        if self._number < 0 and get_worker_info():
            settle_worker()
        turn, lane = divmod(rows[0]["number"] // self._batch_size, self._lanes)
        lap, place = divmod(turn, self._block_batches * self._repeats)
        if (number := lap * self._lanes + lane) != self._number:
            self._number, self._batches = number, self._draw(number)
        return sft.padded(self._batches[place])

    def _draw(self, number: int) -> list[list[dict[str, Any]]]:
        pairs: Iterator[StreamPair | TrainingPair] = self._stream.block(number)
        rows, skipped = list[dict[str, Any]](), 0
        while len(rows) < self._batch_size * self._block_batches:
            if self._closed.value:
                raise ValueError("the stream is closed")
            pair = next(pairs)
            (row,) = sft.tokenize(self._tokenizer, [TrainingPair(pair.prompt, pair.reply)])
            if len(row["input_ids"]) <= self._max_length:
                rows.append(row)
                skipped = 0
            elif (skipped := skipped + 1) > PATIENCE:
                raise UserError(f"nearly every pair of the stream is over the limit of {self._max_length:,} tokens")
        rows.sort(key=lambda row: -len(row["input_ids"]))
        ends = even_batches([len(row["input_ids"]) for row in rows], self._block_batches)
        batches, rng = [rows[start:end] for start, end in pairwise([0, *ends])], random.Random(number)
        return [batch for _ in range(self._repeats) for batch in rng.sample(batches, len(batches))]


def even_batches(lengths: Sequence[int], count: int) -> list[int]:
    """Where `count` batches end among falling `lengths`, so that the largest is as small as can be, once padded.

    None has a single row if that can be helped, since compiled layers would be compiled anew for it.
    """
    least = min(2, len(lengths) // count)

    def ends(tokens: int) -> list[int]:
        found = [0]
        for later in reversed(range(count)):
            rows = max(least, tokens // lengths[found[-1]])
            found.append(min(found[-1] + rows, len(lengths) - later * least))
        return found[1:]

    limits = range(lengths[0] * len(lengths) + 1)
    return ends(bisect_left(limits, True, key=lambda tokens: ends(tokens)[-1] == len(lengths)))
