"""A few steps of the real trainers on random weights and random tokens, for their seconds and their memory."""

import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from transformers import GenerationConfig, StoppingCriteria, TrainerCallback

from kernelloop.pipeline.doctor.memory import Workload
from kernelloop.rl import GrpoConfig
from kernelloop.rl import trainer as grpo
from kernelloop.sft import SftConfig
from kernelloop.sft import trainer as sft
from kernelloop.training import loop, trainers

STEPS, PASSES, TOKENS = 3, 2, 24
"""The first step only warms up. Each has two passes, so that one of them runs beside the other's gradients."""
_KEPT = """
    bf16 fp16 tf32 use_cpu gradient_checkpointing gradient_checkpointing_kwargs activation_offloading optim optim_args
    max_grad_norm loss_type importance_sampling_level cast_lm_head_to_fp32 use_liger_kernel muon
""".split()  # noqa: SIM905
"""The keys that bear on the cost of a pass. Compiling would take longer than the trial, and is left out."""


class Trial(NamedTuple):
    """What was measured. The peaks are of the bytes that PyTorch allocated on a GPU, and None on a CPU."""

    pass_seconds: float
    peak: int | None
    token_seconds: float | None = None
    """For one more token in each of the generated rows."""
    generation_peak: int | None = None


def measure(
    config: SftConfig | GrpoConfig,
    work: Workload,
    tokenizer: Any,
    device: str | None,
    context: int | None = None,
    so_far: Callable[[Trial], None] = lambda _: None,
) -> Trial:
    """Generation is measured after `context` tokens: by default, half way through a reply.

    `so_far` gets each step's own figures as it ends.
    """
    values = {key: value for key, value in config.model_dump().items() if key in _KEPT}
    values |= {"max_steps": STEPS, "gradient_accumulation_steps": PASSES, "per_device_train_batch_size": work.rows}
    values |= {"save_strategy": "no", "logging_steps": 1}
    with tempfile.TemporaryDirectory() as folder, _freed_afterwards():
        if isinstance(config, GrpoConfig):
            config = GrpoConfig.model_validate(values | {"num_generations": 2, "max_completion_length": work.reply})
            trainer = _grpo_trainer(grpo.arguments(config, Path(folder), device), work, tokenizer)
        else:
            config = SftConfig(**values)
            trainer = _sft_trainer(sft.arguments(config, Path(folder), device), work, tokenizer)
        loop.prepare(trainer, config)
        place = trainer.args.device
        trainer.add_callback(steps := _Stopwatch(lambda seconds: so_far(Trial(seconds / PASSES, _peak(place)))))
        _reset_peak(place)
        trainer.train()
        found = Trial(steps.typical() / PASSES, _peak(place))
        if work.generated_rows:
            _reset_peak(place)
            seconds = _token_seconds(trainer, work, context or work.prompt + work.reply // 2)
            found = found._replace(token_seconds=seconds, generation_peak=_peak(place))
        del trainer
    return found


class _Stopwatch(TrainerCallback, StoppingCriteria):
    """Notes when each step, or each generated token, is done."""

    def __init__(self, lap: Callable[[float], None] = lambda _: None) -> None:
        self._lap, self._times = lap, [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._times.append(time.perf_counter())
        self._lap(self._times[-1] - self._times[-2])

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self.on_step_end()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def typical(self) -> float:
        return float(np.median([end - start for start, end in pairwise(self._times[1:])]))


@contextmanager
def _freed_afterwards() -> Iterator[None]:
    try:
        yield
    finally:
        gc.collect()
        loop.release_gpu()


def _peak(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else None


def _reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def _tokens(work: Workload, rows: int, length: int) -> Any:
    return np.random.default_rng(0).integers(work.architecture.get_text_config().vocab_size, size=(rows, length))


def _sft_trainer(args: Any, work: Workload, tokenizer: Any) -> Any:
    args.dataset_kwargs, args.remove_unused_columns = {"skip_prepare_dataset": True}, False
    rows = [
        {"input_ids": ids, "labels": np.where(np.arange(len(ids)) < work.prompt, sft.IGNORED, ids)}
        for ids in _tokens(work, work.rows * PASSES, work.prompt + work.reply)
    ]
    return sft.PairTrainer(
        model=work.random_model(args.device, args.bf16),
        args=args,
        train_dataset=sft.with_lengths(rows, args.length_column_name),
        data_collator=sft.collate,
        processing_class=tokenizer,
    )


def _grpo_trainer(args: Any, work: Workload, tokenizer: Any) -> Any:
    def full_length(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        known = len(tokenizer)  # TRL decodes the replies, and the model's vocabulary may be larger.
        replies = np.random.default_rng(0).integers(known, size=(len(prompts), work.reply))
        asked = _tokens(work, len(prompts), work.prompt)
        return {"prompt_ids": asked.tolist(), "completion_ids": replies.tolist(), "logprobs": None}

    def alternating(completions: list[Any], **_: Any) -> list[float | None]:
        return [float(index % 2) for index in range(len(completions))]

    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    return grpo.RewardTrainer(
        model=grpo.for_generation(work.random_model(args.device, args.bf16), args),
        reward_funcs=alternating,
        args=args,
        train_dataset=Dataset.from_list([{"prompt": "a"}] * work.rows * PASSES),
        processing_class=tokenizer,
        rollout_func=full_length,
    )


def _token_seconds(trainer: Any, work: Workload, context: int) -> float:
    options = trainer.generation_kwargs | {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    prompts, tokens = _tokens(work, work.generated_rows, context).tolist(), _Stopwatch()
    trainers.generate(trainer, prompts, GenerationConfig(**options), options, [tokens])
    return tokens.typical()
