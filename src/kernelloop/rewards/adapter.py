"""The judge as a TRL reward function."""

import json
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import Any, NamedTuple

from kernelloop.errors import UserError
from kernelloop.files import write_atomic
from kernelloop.policy import Reply, extract
from kernelloop.rewards.speed import DEFAULT, RewardConfig, reward, trusted_speedup
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.tasks import Task

# The unscored share is taken over at least this many answers, so that one bad task in a small batch is no outage.
WINDOW = 64


class Rollout(NamedTuple):
    task: str
    completion: Any
    reasoning_chars: int
    verdict: Verdict
    reward: float | None


class JudgeReward:
    """Judges a whole batch at once. The data set needs a column `task` that holds each task's `digest`.

    It must be the trainer's only reward function: a second one turns None into 0.

    An answer whose last token is not in `end_tokens` was cut off, and counts as no code. With `decode`, the text is
    made from the tokens as evaluation makes it; TRL's own text lacks all special tokens, which think tags may be.
    `gather` joins one list from each rank, since groups span ranks. `before` runs just before a batch is judged.
    """

    __name__ = "judge"  # What TRL calls it in the logs.

    def __init__(
        self,
        judge: Judge,
        tasks: Iterable[Task],
        config: RewardConfig = DEFAULT,
        *,
        group_size: int,
        end_tokens: Collection[int] = (),
        decode: Callable[[Sequence[int]], str] | None = None,
        thinking: bool = False,
        folder: Path | None = None,
        gather: Callable[[list[Any]], list[Any]] = list,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        self.judge, self.config, self.group_size = judge, config, group_size
        self.end_tokens, self.decode, self.thinking = end_tokens, decode, thinking
        self.folder, self.gather, self.before = folder, gather, before
        self.tasks = {task.digest: task for task in tasks}
        self._unscored: deque[bool] = deque(maxlen=WINDOW)

    def __call__(
        self,
        completions: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        task: Sequence[str],
        trainer_state: Any,
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float | None]:
        tasks = [self.tasks[digest] for digest in task]
        if self.decode:
            completions = [self.decode(ids[:-1] if self._ended(ids) else ids) for ids in completion_ids]
        replies = [self._read(*pair) for pair in zip(completions, completion_ids, strict=True)]
        self.before()
        started = time.monotonic()
        verdicts = self._verdicts([(task, reply.code) for task, reply in zip(tasks, replies, strict=True)])
        own = [
            Rollout(task.name, completion, len(reply.reasoning), verdict, reward(verdict, self.config))
            for task, completion, reply, verdict in zip(tasks, completions, replies, verdicts, strict=True)
        ]
        batch = self.gather(own)
        for name, value in (metrics(batch, self.group_size) | {"wait_seconds": time.monotonic() - started}).items():
            log_metric(f"judge/{name}", value)
        self._save(batch, trainer_state.global_step)
        self._check_unscored(batch)
        return [rollout.reward for rollout in own]

    def _read(self, completion: Any, ids: Sequence[int]) -> Reply:
        reply = extract(completion, thinking=self.thinking)
        return reply if self._ended(ids) or not self.end_tokens else reply._replace(code="")

    def _ended(self, ids: Sequence[int]) -> bool:
        return len(ids) > 0 and ids[-1] in self.end_tokens

    def _verdicts(self, pairs: list[tuple[Task, str]]) -> list[Verdict]:
        futures = {pair: self.judge.submit(*pair) for pair in dict.fromkeys(pairs)}
        if late := wait(futures.values(), self.config.batch_seconds).not_done:
            for future in late:
                future.cancel()
            # They get no reward of 0: an answer that waits in the queue has done nothing wrong.
            raise UserError(
                f"the judge left {len(late)} of {len(futures)} answers open after {self.config.batch_seconds:g} s: "
                "lower judge.timeout or the batch size, or raise reward.batch_seconds"
            )
        return [futures[pair].result() for pair in pairs]

    def _save(self, batch: list[Rollout], step: int) -> None:
        """One file a batch, so that a step which is repeated after a kill replaces its own rows."""
        if self.folder is None:
            return
        rows = (
            {"version": 1, "step": step, "group": index // self.group_size}
            | rollout._asdict()
            | {"verdict": rollout.verdict.model_dump(mode="json")}
            for index, rollout in enumerate(batch)
        )
        write_atomic(self.folder / f"step-{step:06d}.jsonl", (json.dumps(row) + "\n" for row in rows))

    def _check_unscored(self, batch: list[Rollout]) -> None:
        flags = [rollout.reward is None for rollout in batch]
        self._unscored.extend(flags)
        recent = flags if len(flags) >= WINDOW else self._unscored
        if any(flags) and sum(recent) > self.config.max_unscored * max(len(recent), WINDOW):
            first = batch[flags.index(True)]
            raise UserError(
                f"training stopped: {sum(recent)} of the last {len(recent)} answers could not be judged, which is over "
                f"reward.max_unscored ({first.task}: {first.verdict.status}: {first.verdict.message[:200]})"
            )


def metrics(batch: Sequence[Rollout], group_size: int) -> dict[str, float]:
    """Each status's share, the share of groups that teach nothing, and the geometric mean of any speedups."""
    groups = [batch[start : start + group_size] for start in range(0, len(batch), group_size)]
    found = {status.value: statistics.fmean(r.verdict.status is status for r in batch) for status in Status}
    found["equal_groups"] = statistics.fmean(len({r.reward for r in group} - {None}) <= 1 for group in groups)
    found["reasoning_chars"] = statistics.fmean(r.reasoning_chars for r in batch)
    if speedups := [speedup for r in batch if (speedup := trusted_speedup(r.verdict))]:
        found["speedup"] = statistics.geometric_mean(speedups)
    return found
