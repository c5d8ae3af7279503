"""From a batch of code to verdicts and rewards, on the one rank that holds the judge."""

import re
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import wait

from kernelloop.errors import JudgeOutage
from kernelloop.policy.prompt import Language
from kernelloop.rewards.groups import tied
from kernelloop.rewards.presets import DEFAULT, MARGIN, Attempt, Parts, RewardConfig, parts
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.tasks import Task

Pair = tuple[Task, str]
_IMPORTS_TRITON = re.compile(r"^\s*(import|from)\s+triton\b", re.MULTILINE)


class Scorer:
    """`compiled` is a second judge, whose baseline is `torch.compile`. It is asked once a task, for that time."""

    def __init__(
        self, judge: Judge, config: RewardConfig = DEFAULT, language: Language = "triton", compiled: Judge | None = None
    ) -> None:
        self.judge, self.config, self.language, self.compiled = judge, config, language, compiled
        self._compile_ms: dict[Task, float | None] = {}

    def __call__(self, pairs: Sequence[Pair]) -> list[tuple[Verdict, Parts | None]]:
        deadline = time.monotonic() + self.config.batch_seconds
        verdicts = {
            pair: self._not_cuda() for pair in pairs if self.language == "cuda" and _IMPORTS_TRITON.search(pair[1])
        }
        verdicts |= self._ask(self.judge, (pair for pair in pairs if pair not in verdicts), deadline)
        if self.compiled is not None:
            fast = {task: code for (task, code), verdict in verdicts.items() if Attempt(verdict).speedup > MARGIN}
            new = [(task, code) for task, code in fast.items() if task not in self._compile_ms]
            self._compile_ms |= {
                task: v.baseline_ms for (task, _), v in self._ask(self.compiled, new, deadline).items()
            }
        attempts = [Attempt(verdict, *pair, self._compile_ms.get(pair[0])) for pair, verdict in verdicts.items()]
        earned = dict(zip(verdicts, (parts(a, self.config) for a in tied(attempts, self.config.tie)), strict=True))
        return [(verdicts[pair], earned[pair]) for pair in pairs]

    def _ask(self, judge: Judge, pairs: Iterable[Pair], deadline: float) -> dict[Pair, Verdict]:
        futures = {pair: judge.submit(*pair) for pair in dict.fromkeys(pairs)}
        try:
            late = wait(futures.values(), deadline - time.monotonic(), return_when="FIRST_EXCEPTION").not_done
            verdicts = {pair: future.result() for pair, future in futures.items() if future not in late}
        finally:
            for future in futures.values():
                future.cancel()
        if late:  # They get no reward of 0: an answer that waits in the queue has done nothing wrong.
            raise JudgeOutage(
                f"the judge left {len(late)} of {len(futures)} answers open after {self.config.batch_seconds:g} s: "
                "lower judge.timeout or the batch size, or raise reward.batch_seconds"
            )
        return verdicts

    def _not_cuda(self) -> Verdict:
        message = "the answer imports Triton, and CUDA C++ was asked for"
        return Verdict(status=Status.UNSUPPORTED, message=message, engine=self.judge.settings.engine or "live")
