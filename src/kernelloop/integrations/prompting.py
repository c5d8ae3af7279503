"""The prompts of a suite, for a trainer that brings its own data loader."""

from collections.abc import Sequence

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.progress import say, track
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy.prompt import Language, Messages, prompt_for
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task


def prompts(
    tasks: Sequence[Task], judge: Judge, language: Language = "triton", style: PromptStyle = "source"
) -> dict[Task, Messages]:
    """Each task's prompt. Tasks that the judge refuses are left out and counted, since no answer to them can earn."""
    found, refused = {}, []
    for task, admission in zip(tasks, track(judge.admit_many(tasks), "Admitting tasks", len(tasks)), strict=True):
        if admission.judge_failed:
            raise JudgeOutage(f"the judge failed on {task.name}: {admission.reason}")
        if admission.admitted:
            found[task] = prompt_for(task, judge.trace(task), judge, language, style)
        else:
            refused.append(f"{task.name}: {admission.reason}")
    if refused and not found:
        raise UserError(f"the judge refuses every task, such as {refused[0]}")
    if refused:
        say(f"Leaving out {len(refused):,} of {len(tasks):,} tasks that the judge refuses, such as {refused[0]}")
    return found
