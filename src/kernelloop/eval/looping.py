"""The looped test: an answer is looped when its launches do not grow with the number of layers."""

from collections.abc import Sequence

from kernelloop.core.journal import Journal
from kernelloop.eval.saved import judge_once
from kernelloop.sandbox import Judge, Verdict
from kernelloop.tasks import Task
from kernelloop.tasks.decoder import DecoderTask, Spec


def looped_spec(task: Task) -> Spec | None:
    return task.spec if isinstance(task, DecoderTask) and task.spec.rung == "looped" else None


def find_looped(journal: Journal, judge: Judge, judged: Sequence[tuple[Task, str, Verdict]]) -> list[bool | None]:
    """Judges each correct answer to a task of the looped rung at a second depth. None where that tells nothing."""
    found: list[bool | None] = [None] * len(judged)
    if judge.settings.policy == "mixed":  # PyTorch may run the layers, and its launches are not counted.
        return found
    again = []
    for index, (task, answer, verdict) in enumerate(judged):
        if (spec := looped_spec(task)) and verdict.correct:
            again.append((index, spec, spec.at_other_depth(), answer, verdict))
        elif spec and verdict.status.answers_fault:
            found[index] = False
    verdicts = judge_once(journal, judge, [(other.task, answer) for _, _, other, answer, _ in again])
    for (index, spec, other, _, first), second in zip(again, verdicts, strict=True):
        if second.correct or second.status.answers_fault:
            grows = (first.launches - second.launches) * (spec.layers - other.layers) > 0
            found[index] = second.correct and not grows
    return found
