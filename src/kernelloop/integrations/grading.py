"""From one raw reply to its verdict, reward and feedback, for callers that hand over a reply at a time."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import Field

from kernelloop.core.config import validate
from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.record import Record
from kernelloop.policy.feedback import feedback, noting_cut_off
from kernelloop.policy.generation import estimate_tokens
from kernelloop.policy.prompt import Language
from kernelloop.policy.reply import extract
from kernelloop.rewards import presets
from kernelloop.rewards.presets import DEFAULT, Attempt, Parts, RewardConfig
from kernelloop.rewards.scoring import wrong_language
from kernelloop.sandbox import Judge, Settings, Status, Verdict
from kernelloop.tasks import Task

TRIES = 3
"""How often an answer is judged before a failure of the judge counts as an outage."""
_starting = threading.Lock()


class RawReply(Record):
    """A model's reply as it came, with what its text does not show."""

    reply: str
    cut_off: bool = False
    """It reached the token limit, so it counts as no code."""
    thinking: bool = False
    """The chat template ended the prompt with an opening think tag."""
    tokens: int | None = Field(default=None, ge=0, le=10**9)
    turn: int = Field(default=0, ge=0, le=10**9)
    language: Language = "triton"
    """What the prompt asked for."""


class Grade(Record):
    """What a reply earned, and what to tell the model next."""

    version: Literal[1] = 1
    verdict: Verdict
    reward: float | None
    """None if the task or the judge is at fault. Leave such a reply out of its group."""
    parts: Parts | None
    feedback: str
    code: str


def grade(task: Task, reply: RawReply, judge: Judge, config: RewardConfig = DEFAULT) -> Grade:
    """Raises `JudgeOutage` if the judge keeps failing, so only a bad task gives no reward."""

    def verdict_of(code: str) -> Verdict:
        for _ in range(TRIES):
            if (verdict := judge.judge(task, code)).status is not Status.JUDGE_ERROR:
                return verdict
        raise JudgeOutage(f"the judge failed {TRIES} times on an answer to {task.name}: {verdict.message[:300]}")

    return grade_with(verdict_of, judge.settings, task, reply, config)


def grade_with(
    verdict_of: Callable[[str], Verdict], settings: Settings, task: Task, raw: RawReply, config: RewardConfig
) -> Grade:
    """`verdict_of` judges code on `task`, under `settings`."""
    check(config, raw.language, settings)
    code = "" if raw.cut_off else extract(raw.reply, thinking=raw.thinking).code
    verdict = noting_cut_off(wrong_language(code, raw.language) or verdict_of(code), raw.cut_off)
    tokens = estimate_tokens(raw.reply) if raw.tokens is None else raw.tokens
    parts = presets.parts(Attempt(verdict, task, code, raw.reply, tokens, raw.turn, raw.cut_off), config)
    reward = None if parts is None else sum(parts.values())
    return Grade(verdict=verdict, reward=reward, parts=parts, feedback=feedback(verdict), code=code)


def check(config: RewardConfig, language: Language, settings: Settings) -> None:
    """Refuse a judge under which right answers would not earn what they should."""
    presets.check_judge(config, settings)
    if language == "cuda" and settings.engine != "live":
        raise UserError(f"language: cuda needs the live engine, and the judge's is {settings.engine}")


def shared_judge(where: str | Mapping[str, Any]) -> Judge:
    """This process's one judge for an address or for settings. Frameworks that call a function have no place for it."""
    settings = validate(Settings, {"url": where} if isinstance(where, str) else dict(where), "judge")
    with _starting:
        return _judge(settings)


_judge = functools.cache(Judge)
