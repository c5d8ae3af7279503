"""Judged validation: the model in training answers held-out tasks, and the scores join the trainer's `eval_*`."""

import hashlib
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kernelloop.core.errors import JudgeOutage
from kernelloop.core.progress import say
from kernelloop.rewards import JudgeReward, Scorer
from kernelloop.rewards.groups import Rollout, chunks, metrics
from kernelloop.tasks import Task
from kernelloop.training.provenance import JUDGE_RULES, Provenance

Answering = Callable[[Any, list[Task]], list[Rollout]]
"""Given the trainer and this rank's share of a batch, the judged replies: every turn of each task in turn."""


class JudgedValidation:
    """Has each of `reward`'s tasks answered `reward.group_size` times, `batch` at a time on each rank."""

    def __init__(self, reward: JudgeReward, answer: Answering, batch: int) -> None:
        self.reward, self.answer, self.batch = reward, answer, batch

    def __call__(self, trainer: Any) -> dict[str, float]:
        """The scores. There are none while the judge is away, which is no reason to stop training."""
        reward, world, rollouts = self.reward, trainer.args.world_size, list[Rollout]()
        asked = [task for task in reward.tasks.values() for _ in range(reward.group_size)]
        trainer.model.eval()
        try:
            for rows in chunks(asked, self.batch * world):
                each = -(-len(rows) // world)
                own = reward.ranks.own(rows + rows[-1:] * (each * world - len(rows)), each)  # All ranks need as many.
                rollouts += reward.ranks.gather(self.answer(trainer, own))[: len(rows) * reward.turns]
        except JudgeOutage as outage:
            if trainer.is_world_process_zero():
                say(f"warning: step {trainer.state.global_step} has no judged validation: {outage}")
            return {}
        reward.save(rollouts, trainer.state.global_step)
        found = metrics(rollouts, reward.group_size, reward.turns)
        scores = {f"eval_judge/{name}": value for name, value in found.items() if name != "equal_groups"}
        earned = [rollout.reward for rollout in rollouts if rollout.reward is not None]
        return scores | {"eval_reward": statistics.fmean(earned)} if earned else scores


def patient(scorer: Scorer) -> Scorer:
    """A scorer that waits for every verdict, since a score must count each answer."""
    return Scorer(scorer.judge, scorer.config.model_copy(update={"patience": 1.0}), scorer.language)


def identify(held_out: Sequence[object], scorer: Scorer | None) -> str:
    """All that a validation's scores depend on, apart from the model."""
    parts: list[object] = [held_out]
    if scorer:
        made_by = Provenance.now(scorer.judge, scorer.config)
        weights = scorer.config.model_dump(exclude={"max_unscored", "batch_seconds", "patience"})
        parts += [[(made_by.judge or {})[key] for key in (*JUDGE_RULES, "gpu")], weights, made_by.reward_code]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


@contextmanager
def own_randomness(args: Any) -> Iterator[None]:
    """Every validation draws the same numbers, and training goes on as if there had been none."""
    on_gpu = args.device.type == "cuda"
    with torch.random.fork_rng(devices=[args.device] if on_gpu else []):
        torch.default_generator.manual_seed(args.seed + args.process_index)
        if on_gpu:
            torch.cuda.manual_seed(args.seed + args.process_index)
        yield
