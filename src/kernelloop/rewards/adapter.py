"""The judge as a TRL reward function."""

import json
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.files import write_atomic
from kernelloop.policy import Reply, extract
from kernelloop.policy.reply import whole_text
from kernelloop.rewards.groups import Rollout, advantages, chunks, metrics
from kernelloop.rewards.presets import DEFAULT
from kernelloop.rewards.scoring import ReplyFacts, Scorer
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task

T = TypeVar("T")
# The unscored share is taken over at least this many answers, so that one bad task in a small batch is no outage.
WINDOW = 64


class OneRank:
    """How ranks work together, when there is only one. `training.ranks.Ranks` does it for several."""

    index = 0

    def gather(self, own: list[T]) -> list[T]:
        """Every rank's list, joined in order."""
        return own

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs on the first rank. All get its result, or its `UserError`."""
        return work()

    def own(self, batch: Sequence[T], size: int) -> list[T]:
        return list(batch[self.index * size : (self.index + 1) * size])


class JudgeReward:
    """Judges a whole batch at once. The data set needs a column `task` that holds each task's `digest`.

    It must be the trainer's only reward function: a second one turns None into 0. Only the first rank needs `judge`,
    which is a `Scorer` for any reward but the default.

    An answer whose last token is not in `end_tokens` was cut off, and counts as no code. With `decode`, the text is
    made from the tokens as evaluation makes it; TRL's own text lacks all special tokens, which think tags may be.
    `before` runs just before a batch is judged, and each of `listeners` gets the whole batch after it.
    """

    __name__ = "judge"  # What TRL calls it in the logs.

    def __init__(
        self,
        judge: Judge | Scorer | None,
        tasks: Iterable[Task],
        *,
        group_size: int,
        turns: int = 1,
        discount: float = 0.0,
        max_unscored: float = DEFAULT.max_unscored,
        end_tokens: Collection[int] = (),
        decode: Callable[[Sequence[int]], str] | None = None,
        thinking: bool = False,
        folder: Path | None = None,
        ranks: OneRank | None = None,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        self.scorer: Any = judge if judge is None or isinstance(judge, Scorer) else Scorer(judge)
        self.group_size, self.turns, self.discount, self.max_unscored = group_size, turns, discount, max_unscored
        self.end_tokens, self.decode, self.thinking = end_tokens, decode, thinking
        self.folder, self.ranks, self.before = folder, ranks or OneRank(), before
        self.tasks = {task.digest: task for task in tasks}
        self.listeners: list[Callable[[list[Rollout]], None]] = []
        self.waited = self._logged_wait = 0.0
        self._unscored: deque[bool] = deque(maxlen=WINDOW)

    def __call__(
        self,
        completions: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        task: Sequence[str] = (),
        trainer_state: Any = None,
        log_metric: Callable[[str, float], None] = lambda name, value: None,
        rollout: Sequence[Rollout] = (),
        **_: Any,
    ) -> list[float | None]:
        """`rollout` comes from a rollout function that has had its answers judged already."""
        own = list(rollout) or [scored for scored, _ in self.score(task, completion_ids, completions)]
        batch = self.ranks.gather(own)
        values = [r.reward for r in batch]
        if self.turns > 1:
            batch, values = self._across_turns(batch)
        wait, self._logged_wait = self.waited - self._logged_wait, self.waited
        for name, value in (metrics(batch, self.group_size, self.turns) | {"wait_seconds": wait}).items():
            log_metric(f"judge/{name}", value)
        self.save(batch, trainer_state.global_step if trainer_state else 0)
        self._check_unscored(batch)
        for listener in self.listeners:
            listener(batch)
        return self.ranks.own(values, len(own))

    def score(
        self,
        digests: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        completions: Sequence[Any] = (),
        turn: int = 0,
    ) -> list[tuple[Rollout, str]]:
        """This rank's replies, judged, each with its code. Every rank must call it, with as many."""
        if len(digests) != len(completion_ids) or not self.tasks.keys() >= set(digests):
            raise UserError("the data set needs a column 'task' with the digest of one of JudgeReward's tasks a row")
        if self.decode:
            completions = [self.decode(ids[:-1] if self._ended(ids) else ids) for ids in completion_ids]
        cut = [bool(self.end_tokens) and not self._ended(ids) for ids in completion_ids]
        replies = [self._read(*pair) for pair in zip(completions, cut, strict=True)]
        self.before()
        asked = self.ranks.gather([(digest, reply.code) for digest, reply in zip(digests, replies, strict=True)])
        written = zip(completions, completion_ids, cut, strict=True)
        facts = self.ranks.gather([ReplyFacts(whole_text(text), len(ids), turn, off) for text, ids, off in written])
        started = time.monotonic()
        scores = self.ranks.on_main(lambda: self.scorer([(self.tasks[digest], code) for digest, code in asked], facts))
        self.waited += time.monotonic() - started
        found = []
        for index, (verdict, parts) in enumerate(self.ranks.own(scores, len(replies))):
            name, reply = self.tasks[digests[index]].name, replies[index]
            earned = None if parts is None else sum(parts.values())
            scored = Rollout(name, completions[index], len(reply.reasoning), verdict, earned, parts, cut[index])
            found.append((scored, reply.code))
        return found

    def prepare(self, digest: str, ids: Sequence[int]) -> None:
        """Have a finished reply compiled while others are still being written. Only the first rank can."""
        if self.scorer and self.decode:
            self.scorer.prepare(self.tasks[digest], self._read(self.decode(ids[:-1]), cut_off=False).code)

    def _read(self, completion: Any, cut_off: bool) -> Reply:
        reply = extract(completion, thinking=self.thinking)
        return reply._replace(code="") if cut_off else reply

    def _ended(self, ids: Sequence[int]) -> bool:
        return len(ids) > 0 and ids[-1] in self.end_tokens

    def _across_turns(self, batch: list[Rollout]) -> tuple[list[Rollout], list[float | None]]:
        """The batch with its advantages, and the values from which TRL gets just those.

        TRL takes a task's mean from each value. The advantages sum to zero, so adding the mean reward to them changes
        nothing but the `reward` that TRL logs, which is then the true one.
        """
        rollouts: list[Rollout] = []
        values: list[float | None] = []
        for group in chunks(batch, self.group_size * self.turns):
            table = advantages(chunks([r.reward for r in group], self.turns), self.discount)
            mean = statistics.fmean([r.reward for r in group if r.reward is not None] or [0.0])
            for rollout, advantage in zip(group, (value for row in table for value in row), strict=True):
                rollouts.append(rollout._replace(advantage=advantage))
                values.append(None if advantage is None else mean + advantage)
        return rollouts, values

    def save(self, batch: list[Rollout], step: int) -> None:
        """One file a batch, so that a step which is repeated after a kill replaces its own rows."""
        if self.folder is None:
            return
        rows = (
            {"version": 1, "step": step, "group": index // (self.group_size * self.turns), "turn": index % self.turns}
            | rollout._asdict()
            | {"verdict": rollout.verdict.model_dump(mode="json")}
            for index, rollout in enumerate(batch)
        )
        write_atomic(self.folder / f"step-{step:06d}.jsonl", (json.dumps(row) + "\n" for row in rows))

    def _check_unscored(self, batch: list[Rollout]) -> None:
        flags = [rollout.reward is None for rollout in batch]
        self._unscored.extend(flags)
        recent = flags if len(flags) >= WINDOW else self._unscored
        if any(flags) and sum(recent) > self.max_unscored * max(len(recent), WINDOW):
            first = batch[flags.index(True)]
            raise JudgeOutage(
                f"{sum(recent)} of the last {len(recent)} answers could not be judged, which is over "
                f"reward.max_unscored ({first.task}: {first.verdict.status}: {first.verdict.message[:200]})"
            )
