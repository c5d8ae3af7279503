"""A reward function for veRL, and the rows of its data set. It imports neither veRL nor Ray."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.graph.canonical import PromptStyle
from kernelloop.integrations.grading import RawReply, grade, shared_judge
from kernelloop.integrations.prompting import prompts
from kernelloop.policy.prompt import Language
from kernelloop.rewards.presets import named, trusted_speedup
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task


def rows(
    tasks: Sequence[Task], judge: Judge, language: Language = "triton", style: PromptStyle = "source"
) -> list[dict[str, Any]]:
    """A row for each task that the judge admits. The ground truth is the task's source."""
    return [
        {
            "data_source": f"kernelloop/{task.group}" if task.group else "kernelloop",
            "prompt": prompt,
            "reward_model": {"style": "rule", "ground_truth": task.source},
            "extra_info": {"index": index, "name": task.name, "language": language},
        }
        for index, (task, prompt) in enumerate(prompts(tasks, judge, language, style).items())
    ]


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Mapping[str, Any] | None = None,
    *,
    judge: str | Mapping[str, Any] | None = None,
    reward: str = "ours",
    thinking: bool = False,
    reward_router_address: Any = None,
    reward_model_tokenizer: Any = None,
) -> dict[str, float | str]:
    """One reply's `score`, and figures that veRL logs. Every result has the same keys, since veRL stacks them.

    `judge`, `reward` and `thinking` come from `reward_kwargs`. veRL adds the last two when it has a reward model.
    It cannot leave a reply out, so a judge that keeps failing raises `JudgeOutage`. All replies to a bad task
    score 0, which prefers none of them.
    """
    if judge is None:  # Each reward worker would start its own, and none of them sees a GPU.
        raise UserError("set reward_kwargs.judge to the address of a `kernelloop serve`, or to a judge's settings")
    about = extra_info or {}
    task = Task(str(about.get("name", data_source)), str(ground_truth))
    if problem := task.problem():
        raise UserError(f"{task.name}: reward_model.ground_truth must be a task's source, but {problem}")
    values = {"reply": solution_str, "thinking": thinking, "language": about.get("language") or "triton"}
    graded = grade(task, validate(RawReply, values, "compute_score"), shared_judge(judge), named(reward))
    return {
        "score": graded.reward or 0.0,
        "acc": float(graded.verdict.correct),
        "speedup": trusted_speedup(graded.verdict) or 0.0,
        "status": graded.verdict.status.value,
    }
