"""Answers seen beside each other: which are equally fast, what each turn is worth, and a batch's figures."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelloop.policy import Messages
from kernelloop.rewards.presets import DEFAULT, Attempt, Parts, RewardConfig, trusted_speedup
from kernelloop.sandbox import Status, Verdict

Table = list[list[float | None]]
"""One task's values: a row for each trajectory, and a column for each turn."""


class Rollout(NamedTuple):
    """One reply. A batch holds them task by task, then trajectory by trajectory, then turn by turn."""

    task: str
    completion: Any
    reasoning_chars: int
    verdict: Verdict
    reward: float | None
    parts: Parts | None = None
    cut_off: bool = False
    advantage: float | None = None
    """Only with several turns. With one, TRL works it out."""
    history: Messages | None = None
    """In a later turn: the messages that followed the task's prompt."""


def tied(attempts: Sequence[Attempt], config: RewardConfig = DEFAULT) -> list[Attempt]:
    """Each run of answers to one task whose neighbours in time are within the noise takes the times of its median.

    Rounding alone cannot do this: however wide its steps, some speeds lie on an edge, where noise decides.
    """
    result, by_task = list(attempts), defaultdict(list)
    micros = [1000 * (attempt.verdict.time_ms or 0) for attempt in attempts]
    for index, attempt in enumerate(attempts):
        if micros[index] and trusted_speedup(attempt.verdict):
            by_task[attempt.task].append(index)
    for indices in by_task.values():
        runs: list[list[int]] = []
        for index in sorted(indices, key=micros.__getitem__):
            if not runs or micros[index] >= micros[runs[-1][-1]] * (1 + config.tie) + config.tie_us:
                runs.append([])
            runs[-1].append(index)
        for run in runs:
            times = attempts[run[(len(run) - 1) // 2]].verdict.model_dump(include={"time_ms", "baseline_ms", "speedup"})
            for index in run:
                result[index] = attempts[index]._replace(verdict=attempts[index].verdict.model_copy(update=times))
    return result


def advantages(rewards: Table, discount: float) -> Table:
    """Each turn's discounted return, less the mean return of the other trajectories at that turn.

    A turn with no reward has no advantage. To the turns before it, it is worth what that turn earned on average.
    """
    result: Table = [[None] * len(row) for row in rewards]
    returns = [0.0] * len(rewards)
    for turn in reversed(range(len(rewards[0]))):
        scored = {index: value for index, row in enumerate(rewards) if (value := row[turn]) is not None}
        typical = statistics.fmean(scored.values()) if scored else 0.0
        returns = [scored.get(index, typical) + discount * later for index, later in enumerate(returns)]
        for index in scored:
            others = [returns[other] for other in scored if other != index]
            result[index][turn] = returns[index] - statistics.fmean(others) if others else 0.0
    return result


def chunks(items: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def teaches(group: Sequence[Rollout]) -> bool:
    """Whether any of these answers to one task is preferred to another."""
    values = [r.reward if r.advantage is None else r.advantage for r in group if r.reward is not None]
    return bool(values) and max(values) - min(values) > 1e-9


def metrics(batch: Sequence[Rollout], group_size: int, turns: int = 1) -> dict[str, float]:
    """Shares of the batch, each part's mean over the scored answers, and the geometric mean of any speedups."""
    groups = [group[turn::turns] for group in chunks(batch, group_size * turns) for turn in range(turns)]
    found = {status.value: statistics.fmean(r.verdict.status is status for r in batch) for status in Status}
    found["equal_groups"] = statistics.fmean(not teaches(group) for group in groups)
    found["reasoning_chars"] = statistics.fmean(r.reasoning_chars for r in batch)
    found["cut_off"] = statistics.fmean(r.cut_off for r in batch)
    scored = [r.parts for r in batch if r.parts is not None]
    for name in sorted({name for parts in scored for name in parts}):
        found[f"reward/{name}"] = statistics.fmean(parts.get(name, 0.0) for parts in scored)
    if turns > 1:
        for turn in range(turns):
            found[f"correct_in_turn_{turn + 1}"] = statistics.fmean(r.verdict.correct for r in batch[turn::turns])
    if speedups := [speedup for r in batch if (speedup := trusted_speedup(r.verdict))]:
        found["speedup"], found["best_speedup"] = statistics.geometric_mean(speedups), max(speedups)
    return found
