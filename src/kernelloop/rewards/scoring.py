"""From a batch of code to verdicts and rewards, on the one rank that holds the judge."""

import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelloop.policy.feedback import noting_cut_off
from kernelloop.policy.prompt import Language
from kernelloop.rewards.groups import tied
from kernelloop.rewards.presets import DEFAULT, Attempt, Parts, RewardConfig, parts
from kernelloop.rewards.waiting import BatchWaiter, Pair
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.tasks import Task

_IMPORTS_TRITON = re.compile(r"^\s*(import|from)\s+triton\b", re.MULTILINE)
REMEMBERED = 20_000
LASTING = (Status.CORRECT, Status.WRONG, Status.FALLBACK, Status.COMPILE_ERROR)
"""Any other status may be down to the machine's load at the time, so its answer is judged again."""


class ReplyFacts(NamedTuple):
    """The fields of an `Attempt` that follow its code."""

    reply: str = ""
    tokens: int = 0
    turn: int = 0
    cut_off: bool = False


class Scorer:
    """Judges batches of answers and works out their rewards. It remembers recent verdicts."""

    def __init__(self, judge: Judge, config: RewardConfig = DEFAULT, language: Language = "triton") -> None:
        self.judge, self.config, self.language = judge, config, language
        self._earlier: OrderedDict[bytes, Verdict] = OrderedDict()
        self._waiter = BatchWaiter(judge, config)

    def __call__(self, pairs: Sequence[Pair], replies: Sequence[ReplyFacts] = ()) -> list[tuple[Verdict, Parts | None]]:
        """Each answer's verdict, and the parts of its reward. Equal answers are judged once, across batches too.

        `replies` says what each answer came in. Equal answers may earn differently for that.
        """
        verdicts = {pair: found for pair in pairs if (found := wrong_language(pair[1], self.language))}
        keys = {pair: _key(*pair) for pair in pairs}
        verdicts |= {pair: self._earlier[key] for pair, key in keys.items() if key in self._earlier}
        verdicts |= self._waiter.verdicts(Counter(pairs), verdicts)
        self._remember((keys[pair], verdict) for pair, verdict in verdicts.items() if verdict.status in LASTING)
        attempts = tied([Attempt(verdict, *pair) for pair, verdict in verdicts.items()], self.config)
        evened = {pair: attempt.verdict for pair, attempt in zip(verdicts, attempts, strict=True)}
        scores = []
        for pair, facts in zip(pairs, replies or [ReplyFacts()] * len(pairs), strict=True):
            attempt = Attempt(noting_cut_off(evened[pair], facts.cut_off), *pair, **facts._asdict())
            scores.append((noting_cut_off(verdicts[pair], facts.cut_off), parts(attempt, self.config)))
        return scores

    def prepare(self, task: Task, code: str) -> None:
        if _key(task, code) not in self._earlier:
            self.judge.prepare(task, code)

    def _remember(self, verdicts: Iterable[tuple[bytes, Verdict]]) -> None:
        for key, verdict in verdicts:
            self._earlier[key] = verdict
            self._earlier.move_to_end(key)
        while len(self._earlier) > REMEMBERED:
            self._earlier.popitem(last=False)


def wrong_language(code: str, language: Language) -> Verdict | None:
    """The verdict on a Triton answer to a prompt for CUDA C++, which the judge itself would accept."""
    if language != "cuda" or not _IMPORTS_TRITON.search(code):
        return None
    message = "the answer imports Triton, and CUDA C++ was asked for"
    return Verdict(status=Status.UNSUPPORTED, message=message, engine="live")


def _key(task: Task, code: str) -> bytes:
    return hashlib.sha256(f"{task.digest} {code}".encode(errors="surrogatepass")).digest()
