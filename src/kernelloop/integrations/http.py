"""The service's routes for a trainer in any language: a task's prompt, and the reward of a raw reply."""

from collections.abc import Callable
from typing import Literal

from fastapi import FastAPI, Request, Response
from pydantic import field_validator

from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.record import Record
from kernelloop.graph.canonical import PromptStyle
from kernelloop.integrations.grading import Grade, RawReply, check, grade_with
from kernelloop.policy.prompt import Language, Messages, prompt_under
from kernelloop.rewards.presets import DEFAULT, PRESETS, RewardConfig
from kernelloop.sandbox.backend import Backend
from kernelloop.sandbox.service import protocol
from kernelloop.sandbox.service.app import Service
from kernelloop.sandbox.service.protocol import Refused, Submission
from kernelloop.sandbox.types import Verdict
from kernelloop.tasks import Task


class PromptReply(Record):
    """The chat messages that ask for an answer to a task."""

    version: Literal[1] = 1
    messages: Messages


class PromptRequest(protocol.Request):
    """Asks for a task's prompt."""

    task: str
    language: Language = "triton"
    style: PromptStyle = "source"

    def run(self, backend: Backend) -> PromptReply:
        task = Task("task", self.task)
        if isinstance(trace := backend.trace(task), str):
            raise Refused(400, f"task: {trace}")
        found = backend.graph(task) if self.style == "graph" else None
        graph = None if isinstance(found, str) else found
        messages = prompt_under(backend.settings, task, trace, graph, target=backend.target, language=self.language)
        return PromptReply(messages=messages)


class RewardRequest(protocol.Request, RawReply):
    """Asks what a raw reply to a task earns."""

    task: str
    preset: str | None = None

    @field_validator("preset")
    @classmethod
    def _is_built_in(cls, preset: str | None) -> str | None:
        """Any other name would have the service run a file of the client's choosing, outside the jail."""
        if preset is not None and preset not in PRESETS:
            raise ValueError(f"expected one of {', '.join(PRESETS)}; a function of your own goes in `serve --reward`")
        return preset


def routes(config: RewardConfig = DEFAULT) -> Callable[[FastAPI, Service], None]:
    """What adds the routes to a service. `config` is the reward of a request that names no preset."""

    def add(app: FastAPI, service: Service) -> None:
        @app.post("/prompt", response_model=PromptReply)
        async def prompt(body: PromptRequest, request: Request) -> Response:
            """A task's prompt."""
            return await service.reply(request, body.settings, [body.run])

        @app.post("/reward", response_model=Grade)
        async def reward(body: RewardRequest, request: Request) -> Response:
            """The verdict, the reward and the feedback for a raw reply."""
            chosen = config.model_copy(update={"preset": body.preset}) if body.preset else config
            return await service.reply(request, body.settings, [lambda backend: _grade(service, backend, body, chosen)])

    return add


def _grade(service: Service, backend: Backend, body: RewardRequest, config: RewardConfig) -> Grade:
    def verdict_of(code: str) -> Verdict:
        return service.judging(Submission(task=body.task, answer=code))(backend)

    try:
        check(config, body.language, backend.settings)
    except UserError as error:
        raise Refused(409, f"settings: {error}") from None
    try:
        return grade_with(verdict_of, backend.settings, Task("task", body.task), body, config)
    except JudgeOutage:
        raise
    except UserError as error:  # The service's own reward function failed.
        raise Refused(500, str(error)) from None
