"""Figures over judged answers, gathered one at a time, since a long run's rollouts do not fit in memory."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelloop.core.files import parse_row, read_lines
from kernelloop.pipeline.inspection.types import AnswerStats, CommonError, FamilyResult, SavedReply, SuspectSpeedup
from kernelloop.policy.reply import whole_text
from kernelloop.rewards.presets import trusted_speedup
from kernelloop.sandbox import Status, Verdict
from kernelloop.tasks.suite import natural

LISTED, ERROR_KINDS, REPLY_CHARS = 10, 2000, 6000
TOO_FAST, TOO_NOISY = 10.0, 0.25
"""A speedup over the first is rare, though some are real. The second is a spread at which a gain may be noise."""
_VARYING = re.compile(r"-?\d[\w.,+-]*|'[^']*'|`[^`]*`")


@dataclass
class _Family:
    """The running sums of one group of tasks."""

    tasks: set[str] = field(default_factory=set)
    answers: int = 0
    scored: int = 0
    correct: int = 0
    timed: int = 0
    log_speedup: float = 0.0

    def result(self) -> FamilyResult:
        return FamilyResult(
            tasks=len(self.tasks),
            answers=self.answers,
            correct=self.correct / self.scored if self.scored else None,
            speedup=math.exp(self.log_speedup / self.timed) if self.timed else None,
        )


class AnswerTally:
    """Takes rows of rollouts or of an evaluation's samples. `families` has the group of each task that is known."""

    def __init__(self, families: Mapping[str, str]) -> None:
        self._known, self._families = families, defaultdict[str, _Family](_Family)
        self._statuses, self._scored, self._kinds = Counter[str](), Counter[str](), Counter[str]()
        self._solved, self._seen = set[str](), set[int]()
        self._examples: dict[str, tuple[Verdict, SavedReply]] = {}
        self._suspects: dict[str, SuspectSpeedup] = {}
        self._stages = defaultdict[str, float](float)
        self._cut_off = self.unreadable = 0

    def add(self, row: Mapping[str, Any], file: str, line: int) -> None:
        try:
            task, verdict, reply = str(row["task"]), Verdict.model_validate(row["verdict"]), row.get("reply") or {}
            text = whole_text(row.get("completion") or reply.get("text") or row.get("answer") or "")
        except (LookupError, ValueError, TypeError, AttributeError):
            self.unreadable += 1
            return
        saved = SavedReply(task=task, file=file, line=line, reply=text[-REPLY_CHARS:].encode(errors="replace").decode())
        self._statuses[verdict.status.value] += 1
        self._cut_off += bool(row.get("cut_off")) or reply.get("finish") == "length"
        named = row.get("family") or row.get("group")  # A rollout's `group` is its place in the batch.
        self._count(task, named if isinstance(named, str) else self._known.get(task, ""), verdict)
        if not verdict.correct:
            self._note_error(verdict, saved)
        elif why := _doubt(verdict):
            speedup, earlier = verdict.speedup or 0.0, self._suspects.get(task)
            if math.isfinite(speedup) and (earlier is None or speedup > earlier.speedup):
                self._suspects[task] = SuspectSpeedup(speedup=speedup, why=why, example=saved)
        if (key := hash((task, *verdict.stages.values()))) not in self._seen:  # Equal answers share one verdict.
            self._seen.add(key)
            for stage, seconds in verdict.stages.items():
                self._stages[stage] += seconds

    def _count(self, task: str, name: str, verdict: Verdict) -> None:
        family = self._families[name or "other"]
        family.tasks.add(task)
        family.answers += 1
        if verdict.status not in (Status.BAD_TASK, Status.JUDGE_ERROR):
            family.scored += 1
            self._scored[task] += 1
        if verdict.correct:
            family.correct += 1
            self._solved.add(task)
        if speedup := trusted_speedup(verdict):
            family.timed += 1
            family.log_speedup += math.log(speedup)

    def _note_error(self, verdict: Verdict, saved: SavedReply) -> None:
        kind = verdict.status + _VARYING.sub("#", " ".join(verdict.message.split()))[:80]
        self._kinds[kind] += 1
        self._examples[kind] = verdict, saved  # The latest says most of the model as it is now.
        if len(self._kinds) > 2 * ERROR_KINDS:
            self._kinds = Counter(dict(self._kinds.most_common(ERROR_KINDS)))
            self._examples = {kind: self._examples[kind] for kind in self._kinds}

    def stats(self) -> AnswerStats:
        common = ((count, *self._examples[kind]) for kind, count in self._kinds.most_common(LISTED))
        return AnswerStats(
            answers=self._statuses.total(),
            tasks=len({task for family in self._families.values() for task in family.tasks}),
            statuses=dict(self._statuses.most_common()),
            cut_off=self._cut_off,
            errors=[CommonError(status=v.status.value, count=n, message=v.message, example=e) for n, v, e in common],
            never_solved={task: count for task, count in self._scored.most_common() if task not in self._solved},
            families={name: self._families[name].result() for name in sorted(self._families, key=natural)},
            suspect_speedups=sorted(self._suspects.values(), key=lambda suspect: -suspect.speedup),
            judge_seconds=dict(sorted(self._stages.items(), key=lambda stage: -stage[1])),
            unreadable=self.unreadable,
        )


def _doubt(verdict: Verdict) -> str:
    if verdict.below_floor:
        return "faster than its inputs and outputs can cross the memory bus"
    if (verdict.speedup or 0) > TOO_FAST:
        return f"over {TOO_FAST:g} times: read it, and check that the task is not degenerate"
    if (verdict.speedup or 0) > 1 and (verdict.spread or 0) > TOO_NOISY:
        return f"its timed calls spread by {verdict.spread:.0%}"
    return ""


def rows_of(paths: Iterable[Path], root: Path) -> Iterator[tuple[dict[str, Any], str, int]]:
    """Each row with its file and line. A line that is no JSON object gives an empty row."""
    for path in paths:
        for number, line in read_lines(path):
            row = parse_row(line)
            yield row if isinstance(row, dict) else {}, str(path.relative_to(root)), number
