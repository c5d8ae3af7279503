"""Propose, judge, refine."""

from collections.abc import Callable, Sequence

from kernelloop.search.types import Archive, Proposer


def search(
    proposers: Sequence[Proposer],
    archive: Archive,
    rounds: int,
    *,
    done: Callable[[], bool] = lambda: False,
    judge_last: bool = True,
) -> None:
    """Fill `archive` round by round. Each round's proposers see the verdicts of all the rounds before it.

    `done` is asked after each round, and may end the search. Without `judge_last`, the last round's candidates are
    left for the caller to judge.
    """
    for round in range(rounds):
        for proposer in proposers:
            for batch in proposer.propose(round, archive):
                archive.add(batch)
        if judge_last or round + 1 < rounds:
            archive.judge()
        if done():
            return
