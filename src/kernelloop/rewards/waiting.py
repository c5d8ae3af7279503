"""Waiting for a batch's verdicts, without letting one slow answer hold all the others."""

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait

from kernelloop.core.errors import JudgeOutage
from kernelloop.rewards.presets import RewardConfig
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.tasks import Task

Pair = tuple[Task, str]
LEFT_BEHIND = "the batch went on without this verdict"
SHARE, WINDOW, REMEMBERED = 0.05, 64, 1024


class BatchWaiter:
    """Leaves the last few answers of a batch unscored once they alone have held it for `patience` of the timeout.

    Such an answer has broken no limit, so it earns neither a reward nor a zero. As that beats being wrong, it must not
    be something that a model can count on: it is granted to at most `SHARE` of the recent answers, and once to each.
    """

    def __init__(self, judge: Judge, config: RewardConfig) -> None:
        self.judge, self.config = judge, config
        self._recent: deque[bool] = deque(maxlen=WINDOW)
        self._left: deque[Pair] = deque(maxlen=REMEMBERED)

    def verdicts(self, batch: Mapping[Pair, int], known: Mapping[Pair, Verdict]) -> dict[Pair, Verdict]:
        """Verdicts for the answers in `batch`, which counts each one's copies, apart from those that are `known`."""
        waiting = {self.judge.submit(*pair): pair for pair in batch if pair not in known}
        found, size = dict(known), sum(batch.values())
        try:
            self._collect(waiting, found, batch, size)
        finally:
            for future in waiting:
                future.cancel()
        left = sum(batch[pair] for pair in waiting.values())
        self._recent.extend([False] * (size - left) + [True] * left)
        self._left.extend(waiting.values())
        return found | {pair: self._unscored() for pair in waiting.values()}

    def _collect(
        self, waiting: dict[Future[Verdict], Pair], found: dict[Pair, Verdict], batch: Mapping[Pair, int], size: int
    ) -> None:
        """Move answers from `waiting` to `found`, until those that remain have been waited for long enough."""
        asked, deadline, moving_on = len(waiting), time.monotonic() + self.config.batch_seconds, None
        room = self._room(size)
        while waiting:
            few = len(waiting) <= room and sum(batch[pair] for pair in waiting.values()) <= room
            if moving_on is None and few and all(self._is_slow_itself(pair, found) for pair in waiting.values()):
                moving_on = time.monotonic() + self.config.patience * self.judge.settings.timeout
            until = min(deadline, moving_on or deadline)
            done, _ = wait(waiting, max(0.0, until - time.monotonic()), FIRST_COMPLETED)
            if not done and until < deadline:
                return
            if not done:  # They get no reward of 0: an answer that waits in the queue has done nothing wrong.
                raise JudgeOutage(
                    f"the judge left {len(waiting)} of {asked} answers open after {self.config.batch_seconds:g} s: "
                    "lower judge.timeout or the batch size, or raise reward.batch_seconds"
                )
            for future in done:
                found[waiting.pop(future)] = future.result()

    def _room(self, size: int) -> int:
        """How many answers of a batch of `size` may go unscored."""
        if self.config.patience == 1:
            return 0
        earlier = list(self._recent)[size - WINDOW :] if size < WINDOW else []
        return int(min(SHARE, self.config.max_unscored) * max(size, WINDOW)) - sum(earlier)

    def _is_slow_itself(self, pair: Pair, found: Mapping[Pair, Verdict]) -> bool:
        """Another answer to its task is through, so it is not waiting for that task's admission.

        A compiled baseline takes long too, and only correct answers wait for it: those must not be the ones to go.
        """
        settings = self.judge.settings
        others = [verdict for (task, _), verdict in found.items() if task == pair[0]]
        if settings.baseline != "eager" or settings.all_baselines:
            others = [verdict for verdict in others if verdict.correct]
        return bool(others) and pair not in self._left

    def _unscored(self) -> Verdict:
        settings = self.judge.settings
        message = f"{LEFT_BEHIND}, after waiting {self.config.patience * settings.timeout:g} s for it alone"
        engine = settings.engine or "replay"
        return Verdict(status=Status.JUDGE_ERROR, message=message, engine=engine, protocol=settings.protocol)
