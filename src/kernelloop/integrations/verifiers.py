"""An environment for `verifiers`: a taskset, the loop of reply and feedback, and a harness that only chats.

`verifiers` finds plugins by a top-level package's name, so `kernelloop_verifiers` exports these.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

import httpx
import verifiers.v1 as vf
from pydantic import Field
from verifiers.v1.dialects.chat import message_to_wire

from kernelloop.core.errors import UserError
from kernelloop.graph.canonical import PromptStyle
from kernelloop.integrations.grading import Grade, RawReply, check, grade, shared_judge
from kernelloop.integrations.prompting import prompts
from kernelloop.policy.feedback import worth_another_turn
from kernelloop.policy.prompt import Language
from kernelloop.policy.reply import whole_text
from kernelloop.rewards.presets import named, trusted_speedup, try_out
from kernelloop.sandbox import Judge
from kernelloop.tasks import Task
from kernelloop.tasks.decoder import Size
from kernelloop.tasks.suite import load_suite


class KernelData(vf.TaskData):
    """A task as `verifiers` sends it between processes."""

    source: str
    language: Language = "triton"


class KernelState(vf.State):
    """The grades of a rollout's replies so far, so that none is judged twice."""

    grades: list[Grade] = Field(default_factory=list)


class KernelTaskConfig(vf.TaskConfig):
    """How replies are judged and rewarded."""

    url: str | None = None
    """A `kernelloop serve`. Without one, each process starts a judge of its own."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The judge's settings. Not a `Settings`, whose defaults `verifiers` would save as if they had been asked for."""
    reward: str = "ours"
    """A preset, a YAML file, or FILE.py:FUNCTION."""
    thinking: bool = False
    """The chat template ends the prompt with an opening think tag, and the server does not set reasoning apart."""

    def judge(self) -> Judge:
        return shared_judge(self.settings | ({"url": self.url} if self.url else {}))


class KernelTask(vf.Task[KernelData, KernelState, KernelTaskConfig]):
    """A rollout earns what its best reply earns. One that cannot be judged is an error, and never a 0."""

    async def grades(self, trace: vf.Trace) -> list[Grade]:
        """One for each of the model's replies so far."""
        calls = [call for call in trace.calls if call.node is not None]
        for turn in range(len(trace.state.grades), len(calls)):
            call = calls[turn]
            reply = RawReply(
                reply=whole_text([trace.nodes[call.node].message.model_dump()]),
                cut_off=call.finish_reason == "length",
                thinking=self.config.thinking,
                tokens=call.usage.completion_tokens if call.usage else None,
                turn=turn,
                language=self.data.language,
            )
            trace.state.grades.append(await asyncio.to_thread(self._grade, reply))
        return list(trace.state.grades)

    @vf.reward
    async def kernel(self, trace: vf.Trace) -> float:
        if not (grades := await self.grades(trace)):
            raise UserError("the model gave no reply")
        best = max(grades, key=lambda each: each.reward or 0.0)
        trace.info["verdicts"] = [each.verdict.model_dump(mode="json") for each in grades]
        trace.record_metrics({"correct": float(best.verdict.correct), "speedup": trusted_speedup(best.verdict) or 0.0})
        return best.reward or 0.0

    def _grade(self, reply: RawReply) -> Grade:
        task = Task(self.data.name or "task", self.data.source)
        if (graded := grade(task, reply, self.config.judge(), named(self.config.reward))).reward is None:
            raise UserError(f"{task.name}: {graded.verdict.message}")
        return graded


class KernelTasksetConfig(vf.TasksetConfig):
    """Which tasks to load, and how to ask for answers to them."""

    suite: str = "kernelbench"
    """As for `kernelloop eval --suite`, and so are `levels`, `limit` and `size`."""
    levels: list[int] = Field(default_factory=list)
    limit: int | None = None
    size: Size | None = None
    language: Language = "triton"
    style: PromptStyle = "source"
    task: KernelTaskConfig = KernelTaskConfig()


class KernelTaskset(vf.Taskset[KernelTask, KernelTasksetConfig]):
    """The tasks of a suite that the judge admits."""

    def load(self) -> Iterator[KernelTask]:
        config = self.config
        tasks = load_suite(config.suite, levels=config.levels, limit=config.limit, size=config.size)
        try_out(reward := named(config.task.reward))
        check(reward, config.language, (judge := config.task.judge()).settings)
        for task, (message,) in prompts(tasks, judge, config.language, config.style).items():
            about = {"id": task.digest, "name": task.name, "source": task.source, "language": config.language}
            yield KernelTask(KernelData(prompt=message["content"], **about), config.task)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """One request a turn, from this process. The built-in harnesses install packages, and start a program a turn."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        body, headers = {"model": ctx.model, "messages": messages}, {"authorization": f"Bearer {secret}"}
        async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
            response = await client.post(f"{endpoint}/chat/completions", json=body, headers=headers)
        return vf.ProgramResult(int(response.is_error), "", response.text if response.is_error else "")


class KernelEnvConfig(vf.EnvConfig):
    """The agent, and how many tries it has."""

    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())
    """`verifiers` would by default rent a sandbox and open a tunnel to it. Here only the judge runs a model's code."""
    turns: int = Field(default=1, ge=1, le=100)


class KernelEnv(vf.Env[KernelEnvConfig]):
    """The model answers, hears the judge's feedback, and answers again."""

    async def run(self, task: KernelTask, agents: vf.Agents) -> None:
        async with agents.agent.interaction(task) as conversation:
            segment = await conversation.turn()
            for _ in range(self.config.turns - 1):
                if segment.terminated:
                    break
                last = (await task.grades(conversation.trace))[-1]
                if not worth_another_turn(last.verdict):
                    break
                segment = await conversation.turn(last.feedback)
