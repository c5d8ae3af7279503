"""The GRPO run itself."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kernelloop.errors import UserError
from kernelloop.policy import Messages, build_prompt, opens_thinking
from kernelloop.progress import say, track
from kernelloop.rewards import JudgeReward
from kernelloop.rl.train import GrpoConfig
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task
from kernelloop.training import loop, models
from kernelloop.training.config import Scratch
from kernelloop.training.output import Summary

DEFAULTS = {
    # Scaling by a group's spread would blow a difference of one timing step up to that between right and wrong.
    "scale_rewards": "none",
    "max_completion_length": 2048,
    "disable_dropout": True,
    "logging_steps": 1,
}
SHOWN = {
    "reward": "reward {:.2f}",
    "judge/correct": "{:.0%} correct",
    "judge/speedup": "speedup {:.2f}",
    "judge/equal_groups": "{:.0%} equal groups",
}


def arguments(config: GrpoConfig, folder: Path, device: str | None) -> Any:
    return loop.arguments(GRPOConfig, DEFAULTS | config.options, folder, device)


def run(config: GrpoConfig, model: str | Scratch, tasks: Sequence[Task], judge: Judge, folder: Path) -> Summary:
    args = arguments(config, folder, judge.settings.device)
    init, args.model_init_kwargs = args.model_init_kwargs, None
    prompts = _prompts(tasks, judge)
    name = models.locate(model, lambda: [prompt[-1]["content"] for prompt in prompts.values()], args)
    tokenizer = models.load_tokenizer(name, args.trust_remote_code)
    context = models.context_length(name, args.trust_remote_code)
    limit = min(config.max_prompt_length or context, context - args.max_completion_length)
    if limit < 1:
        raise UserError(f"max_completion_length leaves no room for a prompt in the model's context of {context:,}")

    texts = models.render(tokenizer, list(prompts.values()), **args.chat_template_kwargs or {})
    kept = [task for task, ids in zip(prompts, models.encode(tokenizer, texts), strict=True) if len(ids) <= limit]
    counts = f"{len(kept):,} tasks; {len(prompts) - len(kept):,} left out as prompts over {limit:,} tokens"
    if len(kept) < (needed := args.generation_batch_size // args.num_generations):
        raise UserError(f"one GRPO batch needs {needed:,} tasks, but there are {counts}")
    if args.should_log:
        say(f"GRPO: {counts}")

    policy = models.load_model(name, tokenizer, config.lora, args, init)
    if args.bf16:
        # Under autocast, float32 embeddings make the whole KV cache float32, and each step of generation casts it all.
        policy.get_input_embeddings().register_forward_hook(lambda _, __, vectors: vectors.to(torch.bfloat16))
    reward = JudgeReward(
        judge,
        kept,
        config.reward,
        group_size=args.num_generations,
        end_tokens=policy.generation_config.eos_token_id,
        decode=lambda ids: str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)),
        thinking=opens_thinking(texts[0]),
        folder=folder / "rollouts" if args.should_save else None,
        gather=gather_object,
        before=loop.release_gpu,
    )
    trainer = GRPOTrainer(
        model=policy,
        reward_funcs=reward,
        args=args,
        train_dataset=Dataset.from_list([{"prompt": prompts[task], "task": task.digest} for task in kept]),
        processing_class=tokenizer,
    )
    passes = args.steps_per_generation * args.num_iterations
    stride = math.lcm(passes, args.gradient_accumulation_steps) // args.gradient_accumulation_steps
    return loop.fit(trainer, config, "GRPO", SHOWN, too_long=len(prompts) - len(kept), stride=stride)


def _prompts(tasks: Sequence[Task], judge: Judge) -> dict[Task, Messages]:
    traces = track(judge.trace_many(tasks), "Tracing tasks", len(tasks))
    prompts = {
        task: build_prompt(task, trace, policy=judge.settings.policy or "library", target=judge.target)
        for task, trace in zip(tasks, traces, strict=True)
        if trace is not None
    }
    if not prompts:
        raise UserError("no task could be traced: `kernelloop tasks check` says why")
    if missing := [task.name for task in tasks if task not in prompts]:
        say(f"GRPO: {len(missing):,} tasks cannot be traced and are left out, such as {missing[0]}")
    return prompts
