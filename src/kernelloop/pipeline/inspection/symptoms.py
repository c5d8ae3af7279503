"""The signs that a run is going wrong, each with what to do about it."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from kernelloop.pipeline.inspection.types import AnswerStats, StageHealth

RECENT, STALE_VALIDATIONS = 10, 3
BARREN, CUT_OFF, UNSCORED = 0.9, 0.2, 0.1


def symptoms(stage: StageHealth, history: list[dict[str, Any]]) -> list[str]:
    """`history` is the stage's log, which also holds the values that are not finite."""
    found = list(_of_training(stage, history))
    for name, stats in stage.answers.items():
        found += (f"{name}: {sign}" for sign in _of_answers(stats))
    return found


def _of_training(stage: StageHealth, history: list[dict[str, Any]]) -> Iterator[str]:
    for key in ("loss", "grad_norm"):
        broken = [row.get("step") for row in history if key in row and not _is_finite(row[key])]
        if broken:
            yield f"{key} was not finite in {len(broken):,} logs, first at step {broken[0]}: lower the learning rate"
    if (equal := _lately(stage, "judge/equal_groups")) > BARREN:
        first = "give it harder tasks" if _lately(stage, "judge/correct") > 0.5 else "run SFT first"
        yield (
            f"{equal:.0%} of the latest groups had equal rewards, and those teach nothing: "
            f"{first}, raise the temperature, or set sampler: pass_rate"
        )
    if best := stage.best:
        later = [step for step, _ in stage.curves.get(best.metric, []) if step > best.step]
        if len(later) >= STALE_VALIDATIONS:
            yield f"{best.metric} has not improved in the {len(later):,} validations since step {best.step:,}"


def _lately(stage: StageHealth, metric: str) -> float:
    return fmean([value for _, value in stage.curves.get(metric, [])[-RECENT:]] or [0.0])


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _of_answers(stats: AnswerStats) -> Iterator[str]:
    if stats.cut_off > CUT_OFF * stats.answers:
        yield f"{stats.cut_off / stats.answers:.0%} of the replies reached the token limit, and count as no code"
    unscored = stats.statuses.get("bad_task", 0) + stats.statuses.get("judge_error", 0)
    if unscored > UNSCORED * stats.answers:
        yield f"{unscored / stats.answers:.0%} of the answers have no score: see the errors of the task or the judge"
    if stats.suspect_speedups:
        yield f"{len(stats.suspect_speedups):,} of the tasks have a speedup that may be too good to be true"
    if stats.unreadable:
        yield f"{stats.unreadable:,} lines could not be read, and are left out"
