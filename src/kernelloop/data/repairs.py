"""Repair pairs: a model's own wrong answer and the judge's message in the prompt, and a verified fix as the reply."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kernelloop.data.records import Judged
from kernelloop.policy.feedback import follow_up
from kernelloop.policy.prompt import language_of
from kernelloop.sandbox import Status, Verdict

MENDABLE = (Status.COMPILE_ERROR, Status.RUNTIME_ERROR, Status.WRONG, Status.FALLBACK)
"""`timeout` and `unsupported` may be the machine's doing, and `no_code` leaves nothing to mend."""


def repair_pairs(judged: Iterable[Judged], selected: Sequence[Judged], most: int) -> list[Judged]:
    """Up to `most` for each task, each for another message. The fix is the task's fastest selected answer."""
    fixes = {row.task_id: row for row in sorted(selected, key=_preference, reverse=True)}
    known = {(row.task_id, row.answer, repr(row.history)) for row in selected}
    found: dict[str, dict[str, Judged]] = defaultdict(dict)
    for row in judged:
        fix = fixes.get(row.task_id)
        if fix is None or row.origin != "model-written" or row.status not in MENDABLE or not row.answer:
            continue
        history = follow_up(row.answer, Verdict(status=row.status, message=row.message, engine=row.engine))
        new = (row.task_id, fix.answer, repr(history)) not in known
        if new and language_of(row.answer) == language_of(fix.answer) and len(found[row.task_id]) < most:
            found[row.task_id].setdefault(row.message, fix.model_copy(update={"history": history, "turn": 1}))
    return [pair for name in sorted(found) for pair in found[name].values()]


def _preference(row: Judged) -> tuple[bool, float, float, int]:
    """A first turn comes first, since a later one's reasoning speaks of another mistake."""
    return bool(row.history), -(row.speedup or 0), -(row.earlier_speedup or 0), len(row.reasoning)
