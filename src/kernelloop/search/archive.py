"""An archive that lasts for one call, and the order of candidates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from kernelloop.policy.feedback import noting_cut_off
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.search.types import Candidate, CandidateKey, Scored
from kernelloop.tasks import Task

Chores = Iterator[Callable[[], object]]
"""Work that is done ahead, on the caller's own thread, while it waits for verdicts."""


class MemoryArchive:
    """An `Archive` that saves nothing. Equal answers share a verdict, unless the judge failed on it."""

    note = ""

    def __init__(self, judge: Judge, chores: Chores | None = None) -> None:
        self.candidates: list[Candidate] = []
        self._judge, self._chores, self._verdicts = judge, chores, dict[tuple[Task, str], Verdict]()

    @property
    def keys(self) -> set[CandidateKey]:
        return {candidate.key for candidate in self.candidates}

    def add(self, candidates: Sequence[Candidate]) -> None:
        self.candidates += candidates

    def judge(self) -> None:
        final = {pair for pair, verdict in self._verdicts.items() if verdict.status is not Status.JUDGE_ERROR}
        new = {pair: each for each in self._replies() if (pair := (each.task, each.code)) not in final}
        for candidate, verdict in zip(new.values(), self._judged(list(new)), strict=True):
            self._keep(candidate, verdict)

    def scored(self) -> Iterator[Scored]:
        for candidate in self._replies():
            if verdict := self._verdicts.get((candidate.task, candidate.code)):
                yield candidate, noting_cut_off(verdict, bool(candidate.reply and candidate.reply.finish == "length"))

    def _judged(self, pairs: Sequence[tuple[Task, str]]) -> Iterator[Verdict]:
        if self._chores is None:
            return self._judge.judge_many(pairs)
        verdicts = [self._judge.submit(*pair) for pair in pairs]
        while not all(each.done() for each in verdicts) and (chore := next(self._chores, None)):
            with suppress(Exception):  # Whoever needs its result will meet the error again.
                chore()
        return (each.result() for each in verdicts)

    def _keep(self, candidate: Candidate, verdict: Verdict) -> None:
        self._verdicts[candidate.task, candidate.code] = verdict

    def _replies(self) -> Iterator[Candidate]:
        return (each for each in self.candidates if not each.reply or each.reply.finish != "prompt_too_long")


def ranked(scored: Iterable[Scored]) -> list[Scored]:
    """The distinct answers to one task: the fastest correct one first, and the others by how far they got."""
    distinct: dict[str, Scored] = {}
    for candidate, verdict in sorted(scored, key=lambda pair: (pair[1].rank, pair[0].round, pair[0].sample)):
        if candidate.code:
            distinct.setdefault(candidate.code, (candidate, verdict))
    return list(distinct.values())
