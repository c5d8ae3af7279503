"""TRL's `rollout_func`, for what its own generation cannot do: several turns, tasks chosen as training goes, and
replies handed to the judge as they end.

Each turn is a sample of its own, whose prompt holds the earlier code and feedback. So the reasoning of earlier turns
can leave the context, and only the model's own tokens are ever scored. To TRL, a task has trajectories x turns
generations.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from transformers import StoppingCriteria

from kernelloop.policy import Messages, graphed
from kernelloop.policy.feedback import follow_up
from kernelloop.rewards import JudgeReward
from kernelloop.rewards.groups import Rollout, chunks
from kernelloop.rl.sampler import TaskSampler
from kernelloop.tasks import Task
from kernelloop.training import models, trainers

SERVER_PROMPTS = 1024
"""vLLM's server refuses a request with more, unless it was started with another `VLLM_MAX_COMPLETION_PROMPTS`."""


class Rollouts:
    """Generates and judges every turn of a batch, and gives TRL a row for each."""

    def __init__(
        self,
        prompts: Mapping[Task, Messages],
        reward: JudgeReward,
        limit: int,
        sampler: TaskSampler | None,
        compile_ahead: bool = False,
    ) -> None:
        self.prompts, self.reward, self.limit, self.sampler = prompts, reward, limit, sampler
        self.tasks, self._drawn, self._compile_ahead = list(prompts), list[int](), compile_ahead
        self._by_text = {prompt[-1]["content"]: task for task, prompt in prompts.items()}
        reward.listeners.append(self._learn)

    def __call__(self, prompts: Sequence[Messages], trainer: Any) -> dict[str, Any]:
        """One row for each of `prompts`, which TRL has repeated already, whatever its documentation says."""
        return self.play(trainer, self._choose(prompts, trainer)[:: self.reward.turns])

    def play(self, trainer: Any, tasks: Sequence[Task]) -> dict[str, Any]:
        """One trajectory for each of `tasks`, as columns with a row for each turn."""
        turns = self.reward.turns
        histories: list[Messages] = [[] for _ in tasks]
        columns: dict[str, list[Any]] = {
            name: [None] * (len(tasks) * turns) for name in ("prompt_ids", "completion_ids", "logprobs", "rollout")
        }

        def prepare(row: int, reply: list[int]) -> None:
            self.reward.prepare(tasks[row].digest, reply)

        for turn in range(turns):
            fitted = [self._fit(trainer, task, history) for task, history in zip(tasks, histories, strict=True)]
            asked = columns["prompt_ids"][turn::turns] = [ids for ids, _ in fitted]
            replies, logprobs = generate(trainer, asked, prepare if self._compile_ahead else None)
            columns["completion_ids"][turn::turns], columns["logprobs"][turn::turns] = replies, logprobs
            scored = self.reward.score([task.digest for task in tasks], replies, turn=turn)
            for index, (rollout, code) in enumerate(scored):
                columns["rollout"][index * turns + turn] = rollout._replace(history=fitted[index][1] or None)
                histories[index] = histories[index] + follow_up(code, rollout.verdict)
        return columns if trainer.args.use_vllm else columns | {"logprobs": None}

    def _choose(self, prompts: Sequence[Messages], trainer: Any) -> list[Task]:
        """The task of each row. The sampler chooses here, since the data loader reads ahead of the rewards."""
        if self.sampler is None:
            return [self._by_text[prompt[-1]["content"]] for prompt in prompts]  # TRL passes no other column.
        rows = trainer.args.num_generations
        self._drawn = self.sampler.draw(trainer.args.generation_batch_size // rows, trainer.state.global_step)
        return self.reward.ranks.own([self.tasks[index] for index in self._drawn for _ in range(rows)], len(prompts))

    def _learn(self, batch: list[Rollout]) -> None:
        if self.sampler is not None:
            for index, group in zip(self._drawn, chunks(batch, len(batch) // len(self._drawn)), strict=True):
                self.sampler.update(index, group)

    def _fit(self, trainer: Any, task: Task, history: Messages) -> tuple[list[int], Messages]:
        """The prompt's tokens with as many of the latest turns as fit, and those turns."""
        tokenizer, options = trainer.processing_class, trainer.args.chat_template_kwargs or {}
        while True:
            (ids,) = models.encode(tokenizer, models.render(tokenizer, [self.prompts[task] + history], **options))
            if len(ids) <= self.limit or not history:
                return ids, history
            history = history[2:]


class Endings(StoppingCriteria):
    """Stops nothing: it reports each row's reply once, when it ends."""

    def __init__(self, width: int, ends: Collection[int], report: Callable[[int, list[int]], None]) -> None:
        self._width, self._ends, self._report, self._reported = width, ends, report, set[int]()

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            if token in self._ends and row not in self._reported:
                self._reported.add(row)
                self._report(row, input_ids[row, self._width :].tolist())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _samples_plainly(args: Any) -> bool:
    """Whether one process samples in bfloat16, and nothing is asked for that only `transformers` can do."""
    filtered = args.top_p != 1 or args.top_k or args.min_p or args.repetition_penalty != 1
    return args.bf16 and args.world_size == 1 and not (filtered or args.generation_kwargs or args.cache_implementation)


def generate(
    trainer: Any, prompts: list[list[int]], ended: Callable[[int, list[int]], None] | None = None
) -> tuple[list[list[int]], list[Any]]:
    """A reply to each prompt, sampled as TRL would sample it, and from vLLM its tokens' log-probabilities."""
    args = trainer.args
    if not args.use_vllm:
        if _samples_plainly(args):
            rooms, ends = [args.max_completion_length] * len(prompts), trainer.eos_token_ids
            if quick := graphed.sample(trainer.model, prompts, rooms, ends, args.temperature, ended=ended):
                return quick, [None] * len(quick)
        watchers = [Endings(max(map(len, prompts)), trainer.eos_token_ids, ended)] if ended else []
        replies = trainers.generate(trainer, prompts, trainer.generation_config, trainer.generation_kwargs, watchers)
        return replies, [None] * len(replies)
    # All ranks' prompts reach a server as one request. Each rank has as many, so all make as many requests.
    most = max(1, SERVER_PROMPTS // trainer.args.world_size) if trainer.args.vllm_mode == "server" else len(prompts)
    replies, logprobs = [], list[Any]()
    for part in chunks(prompts, most):
        _, ids, chances, *_ = trainer.vllm_generation.generate(prompts=part, images=None, num_generations=1)
        replies += map(list, ids)
        logprobs += ([choices[0] for choices in reply] for reply in chances)
    return replies, logprobs
