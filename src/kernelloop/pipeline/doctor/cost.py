"""The doctor's findings on what a training stage will cost: memory by arithmetic, and time from a trial."""

import math
import os
from typing import Any

import torch

from kernelloop.core.progress import duration
from kernelloop.pipeline.doctor import trial
from kernelloop.pipeline.doctor.memory import Workload, estimate
from kernelloop.rl import GrpoConfig
from kernelloop.sandbox.runtime import gpus
from kernelloop.sft import SftConfig

CPU_FLOPS, MOST_CPU_FLOPS = 1e11, 1e12
"""A trial on a CPU takes as many rows as fit in the first. If one row is over the second, it must be asked for."""


class StageCost:
    """`args` is TRL's configuration, and `rows` the size of the data if that is at hand."""

    def __init__(self, config: SftConfig | GrpoConfig, args: Any, work: Workload, rows: int | None) -> None:
        self.config, self.args, self.work, self.rows = config, args, work, rows
        self.on_gpu, cards = not args.use_cpu, gpus.find()
        self.capacity = cards[0].memory if self.on_gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.shards = max(2, len(cards)) if config.options.get("fsdp") else 1
        self.need = estimate(work, args, self.shards)

    def memory(self) -> tuple[str, str]:
        need, work, args = self.need, self.work, self.args
        parts = [
            f"{_gb(need.state)} for {need.parameters / 1e6:,.1f}M weights and their optimiser"
            + (f", split over {self.shards} ranks" if self.shards > 1 else ""),
            f"{_gb(need.activations)} to train on {work.rows:,} x {work.prompt + work.reply:,} tokens",
        ]
        peak = need.peak
        if need.cache:
            parts.append(f"before that, {_gb(need.cache)} to generate {work.generated_rows:,} replies at once")
        if self.on_gpu and getattr(args, "use_vllm", False) and args.vllm_mode == "colocate":
            share = args.vllm_gpu_memory_utilization * self.capacity
            peak = max(peak, need.state + share) if args.vllm_enable_sleep_mode else peak + share
            parts.append(f"{_gb(share)} for vLLM")
        where = f"the {'GPU' if self.on_gpu else 'machine'}'s {_gb(self.capacity)}"
        return (
            "warn" if peak > self.capacity else "ok",
            f"at the longest lengths, an estimated {_gb(peak)} of {where}: {'; '.join(parts)}",
        )

    def time(self, tokenizer: Any, insist: bool, usual: float | None) -> tuple[str, str]:
        """`insist` makes the trial even if it is slow, or may not fit. `usual` is a row's mean length, if known."""
        work, args, context = self.work, self.args, None
        if not insist and self.need.peak + (self.shards - 1) * self.need.state > self.capacity:
            return "skipped", "a trial in one process may not fit here; --measure makes it anyway"
        if not (self.on_gpu or insist):
            row = 6 * self.need.parameters * (work.prompt + work.reply) * trial.STEPS * trial.PASSES
            if row > MOST_CPU_FLOPS:
                return "skipped", "a trial would be slow on a CPU; --measure makes it anyway"
            work = work._replace(rows=max(1, min(work.rows, int(CPU_FLOPS / row))))
            affordable = int(CPU_FLOPS / (2 * self.need.parameters * max(1, work.generated_rows)))
            context = max(1, min(work.prompt + work.reply // 2, affordable))
        try:
            found = trial.measure(self.config, work, tokenizer, "cuda" if self.on_gpu else "cpu", context)
        except torch.OutOfMemoryError:
            return "warn", f"a trial on {work.rows:,} x {work.prompt + work.reply:,} tokens ran out of GPU memory"

        step = found.pass_seconds * self.work.rows / work.rows * args.gradient_accumulation_steps
        if usual:
            step *= usual / (work.prompt + work.reply)
        notes = [f"measured {found.pass_seconds:.3g} s a pass of {work.rows:,} x {work.prompt + work.reply:,} tokens"]
        if found.token_seconds and isinstance(self.config, GrpoConfig):
            batches = args.gradient_accumulation_steps / (args.steps_per_generation * args.num_iterations)
            step += found.token_seconds * work.reply * self.config.turns * batches
            notes.append(f"{work.generated_rows / found.token_seconds:,.0f} tokens a second in generation")
        if found.peak:
            notes.append(f"a peak of {_gb(max(found.peak, found.generation_peak or 0))}")
        if isinstance(self.config, GrpoConfig):
            notes.append("judging and vLLM not counted" if args.use_vllm else "judging not counted")
        whole = ""
        if steps := self._steps():
            whole = f", and {duration(step * steps)} for {steps:,} steps"
        if self.config.max_seconds:
            whole += f"; max_seconds ends it after {duration(self.config.max_seconds)}"
        basis = f"at the data's mean of {usual:,.0f} tokens" if usual else "at most, with every row at its limit"
        return "ok", f"{basis}: {duration(step)} a step{whole} ({'; '.join(notes)})"

    def _steps(self) -> int | None:
        args = self.args
        if args.max_steps > 0 or self.rows is None:
            return args.max_steps if args.max_steps > 0 else None
        if isinstance(self.config, GrpoConfig):
            rows = self.rows * args.num_generations * args.num_iterations
        else:
            rows = self.rows * (1 + (self.config.renamed_copies or 0))
        a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * self.shards
        return math.ceil(args.num_train_epochs * math.ceil(rows / a_step))


def _gb(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
