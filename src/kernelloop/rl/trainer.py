"""The GRPO run itself."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from datasets import Dataset
from transformers.trainer_utils import EvalLoopOutput
from trl import GRPOConfig, GRPOTrainer

from kernelloop.core.errors import UserError
from kernelloop.core.progress import say, track
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy import LocalModel, Messages
from kernelloop.policy.prompt import prompt_for
from kernelloop.policy.vllm import keep_to_loopback
from kernelloop.rewards import JudgeReward, Scorer
from kernelloop.rl.callbacks import HealthWarnings, RolloutState, SampleTable
from kernelloop.rl.config import GrpoConfig
from kernelloop.rl.curriculum import CurriculumSampler
from kernelloop.rl.rollouts import Rollouts
from kernelloop.rl.sampler import PassRateSampler, TaskSampler
from kernelloop.sandbox.types import is_loopback
from kernelloop.tasks import Task
from kernelloop.training import loop, models
from kernelloop.training.config import Scratch
from kernelloop.training.output import ROLLOUTS, VALIDATED, Summary
from kernelloop.training.ranks import Ranks
from kernelloop.training.trainers import Steered, judge_reward
from kernelloop.training.validation import JudgedValidation, identify, patient

DEFAULTS = {
    # Scaling by a group's spread would blow a difference of one timing step up to that between right and wrong.
    "scale_rewards": "none",
    "max_completion_length": 2048,
    "disable_dropout": True,
    "logging_steps": 1,
    "num_generations_eval": 1,
    # TRL's own corrects whole sequences, whose ratio drifts so far over a long answer that most would be dropped.
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_server_host": "127.0.0.1",
}
SHOWN = {
    "reward": "reward {:.2f}",
    "judge/correct": "{:.0%} correct",
    "judge/speedup": "speedup {:.2f}",
    "judge/equal_groups": "{:.0%} equal groups",
}


class RewardTrainer(Steered, GRPOTrainer):
    """TRL's GRPO trainer, with judged validation in place of its own."""

    def held_out_loss(self, *arguments: Any, **options: Any) -> EvalLoopOutput:
        """None: on a model's own samples it is zero by construction. vLLM gets the weights that are to be scored."""
        if self.args.use_vllm:
            self.vllm_generation.sync_weights()
        return EvalLoopOutput(
            np.empty(0), None, metrics={}, num_samples=len(self.judged.reward.tasks) if self.judged else 0
        )


def arguments(config: GrpoConfig, folder: Path, device: str | None) -> Any:
    options = DEFAULTS | config.options
    if config.validates:  # TRL checks this batch size, which our validation does not use.
        options["per_device_eval_batch_size"] = options["num_generations_eval"] = options["num_generations_eval"] or 1
        options.setdefault("metric_for_best_model", config.best_metric)
    args = loop.arguments(GRPOConfig, options, folder, device)
    for name in ("num_generations", "generation_batch_size", "steps_per_generation", "gradient_accumulation_steps"):
        setattr(args, name, getattr(args, name) * config.turns)  # Each turn is a row.
    return args


def run(
    config: GrpoConfig,
    model: str | Scratch,
    tasks: Sequence[Task],
    scorer: Any,
    folder: Path,
    device: str | None,
    held_out: Sequence[Task] = (),
) -> Summary:
    args, ranks = arguments(config, folder, device), Ranks()
    if args.use_vllm and args.vllm_mode == "server":
        args.vllm_max_model_length = ranks.on_main(lambda: server_context(args))
    everything = [*tasks, *held_out]
    asked = ranks.on_main(lambda: prompts_for(everything, scorer, model))
    known = {task: prompt for task, prompt in zip(everything, asked, strict=True) if prompt}
    prompts = {task: known[task] for task in tasks if task in known}
    name = models.locate(model, lambda: [prompt[-1]["content"] for prompt in prompts.values()], args)
    tokenizer = models.load_tokenizer(name, args.trust_remote_code)
    limit = prompt_limit(config, args, models.context_length(name, args.trust_remote_code))

    texts = models.render(tokenizer, list(known.values()), **args.chat_template_kwargs or {})
    fitting = {task for task, ids in zip(known, models.encode(tokenizer, texts), strict=True) if len(ids) <= limit}
    kept, checked = ({task: known[task] for task in some if task in fitting} for some in (tasks, held_out))
    counts = f"{len(kept):,} tasks; {len(prompts) - len(kept):,} left out as prompts over {limit:,} tokens"
    if held_out:
        counts += f"; {len(checked):,} held out for validation"
    if len(kept) < (needed := args.generation_batch_size // args.num_generations):
        raise UserError(f"one GRPO batch needs {needed:,} tasks, but there are {counts}")
    if held_out and not checked:
        raise UserError(
            f"no validation task has a trace and a prompt of at most {limit:,} tokens: give other eval_data"
        )
    if args.should_log:
        say(f"GRPO: {counts}")

    policy = for_generation(models.load_model(name, tokenizer, config.lora, args), args)
    group_size = args.num_generations // config.turns

    def reward_for(tasks: Iterable[Task], scorer: Any, name: str, group_size: int) -> JudgeReward:
        ends, saved = policy.generation_config.eos_token_id, folder / name if args.should_save else None
        options = {"turns": config.turns, "discount": config.discount, "max_unscored": config.reward.max_unscored}
        return judge_reward(scorer, tasks, tokenizer, ends, texts[0], saved, group_size=group_size, **options)

    reward = reward_for(kept, scorer, ROLLOUTS, group_size)
    sampler = ranks.on_main(lambda: _sampler(config, list(kept), group_size, scorer))
    saved = RolloutState(reward, sampler)
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # Its notice about rollout_func is ours to heed.
    rollouts: Any = Rollouts(kept, reward, limit, sampler, config.compile_ahead) if config.own_rollouts else None
    with loop.refusals():
        trainer = RewardTrainer(
            model=policy,
            reward_funcs=reward,
            args=args,
            train_dataset=_dataset(kept),
            eval_dataset=_dataset(checked) if checked else None,
            processing_class=tokenizer,
            callbacks=[saved, HealthWarnings()],
            rollout_func=rollouts,
        )
    if checked:
        scoring = reward_for(checked, scorer and patient(scorer), VALIDATED, args.num_generations_eval)
        player, batch = Rollouts(checked, scoring, limit, None), args.generation_batch_size // args.world_size
        trainer.judged = JudgedValidation(scoring, lambda *asked: player.play(*asked)["rollout"], batch // config.turns)
        trainer.measured_on = ranks.on_main(lambda: identify([task.digest for task in checked], scorer))
    if args.report_to:
        boards = [c for c in trainer.callback_handler.callbacks if hasattr(c, "tb_writer")]
        trainer.add_callback(SampleTable(reward, boards[0] if boards else None))
    passes = args.steps_per_generation * args.num_iterations
    stride = math.lcm(passes, args.gradient_accumulation_steps) // args.gradient_accumulation_steps
    too_long = len(prompts) - len(kept)
    return loop.fit(trainer, config, "GRPO", SHOWN, too_long=too_long, stride=stride, spent=saved.spent)


def for_generation(policy: Any, args: Any) -> Any:
    """Under autocast, float32 embeddings make the whole KV cache float32, and each step of generation casts it all."""
    if args.bf16:
        policy.get_input_embeddings().register_forward_hook(lambda _, __, vectors: vectors.to(torch.bfloat16))
    return policy


def _dataset(prompts: Mapping[Task, Messages]) -> Dataset:
    return Dataset.from_list([{"prompt": prompt, "task": task.digest} for task, prompt in prompts.items()])


def _sampler(config: GrpoConfig, tasks: Sequence[Task], group_size: int, scorer: Scorer) -> TaskSampler | None:
    if config.sampler == "curriculum":
        operators = [len(trace.ops) if trace else 0 for trace in scorer.judge.trace_many(tasks)]
        return CurriculumSampler(config.curriculum, config.curriculum.levels_of(tasks, operators), config.seed)
    return PassRateSampler(len(tasks), group_size, config.seed) if config.sampler == "pass_rate" else None


def prompts_for(tasks: Sequence[Task], scorer: Scorer, model: str | Scratch) -> list[Messages | None]:
    """In the style that `model` was trained on. None for a task that cannot be traced."""
    style: PromptStyle = LocalModel(model).prompt_style if isinstance(model, str) else "source"
    traces = zip(tasks, track(scorer.judge.trace_many(tasks), "Tracing tasks", len(tasks)), strict=True)
    prompts = [
        prompt_for(task, trace, scorer.judge, scorer.language, style) if trace else None for task, trace in traces
    ]
    if not any(prompts):
        raise UserError("no task could be traced: `kernelloop tasks check` says why")
    if missing := [task.name for task, prompt in zip(tasks, prompts, strict=True) if not prompt]:
        say(f"GRPO: {len(missing):,} tasks cannot be traced and are left out, such as {missing[0]}")
    return prompts


def prompt_limit(config: GrpoConfig, args: Any, context: int) -> int:
    """The longest prompt that leaves a whole reply room, in the model's context and in vLLM's."""
    if args.use_vllm:
        context = min(context, args.vllm_max_model_length or context)
    limit = min(config.max_prompt_length or context, context - args.max_completion_length)
    if limit < 1:
        raise UserError(f"max_completion_length leaves no room for a prompt in the model's context of {context:,}")
    args.vllm_max_model_length = limit + args.max_completion_length
    return int(limit)


def server_context(args: Any) -> int:
    """The vLLM server's limit of tokens. It is refused for raw log-probabilities, of which TRL only warns."""
    from trl.generation.vllm_client import VLLMClient

    url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
    if is_loopback(urlsplit(url).hostname or ""):
        keep_to_loopback()
    with loop.refusals():
        info = VLLMClient(base_url=url, connection_timeout=args.vllm_server_timeout).get_server_info()["model_config"]
    if args.vllm_importance_sampling_correction and info["logprobs_mode"] != "processed_logprobs":
        raise UserError(f"start the vLLM server at {url} with --logprobs-mode processed_logprobs")
    return int(info["max_model_len"])
