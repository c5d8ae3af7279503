"""The prompt, in each of its styles, for curation, SFT, GRPO, evaluation and inference."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from kernelloop.graph import Graph
from kernelloop.graph.canonical import PromptStyle, canonical, without_noise
from kernelloop.graph.outline import outline
from kernelloop.graph.trace import Precision, Trace
from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.types import Policy
from kernelloop.tasks import Task

Messages = list[dict[str, str]]
Language = Literal["triton", "cuda"]

MAX_OPS = 48
MAX_TENSORS = 24
MAX_LINE = 240
_GRAPH_OPENING = "Write ModelNew for this graph"

_PRECISIONS: dict[Precision, str] = {
    "float32": "float32",
    "tf32": "float32, TF32 allowed",
    "float16": "float16",
    "bfloat16": "bfloat16",
}
_KERNELS: dict[Language, str] = {
    "triton": "Triton kernels",
    "cuda": "CUDA C++ kernels, built with torch.utils.cpp_extension.load_inline",
}


def build_prompt(task: Task, trace: Trace, *, policy: Policy, target: str, language: Language = "triton") -> Messages:
    """Chat messages that ask for an answer to `task`.

    One user message, since some chat templates have no system role. Its fixed text is short because small models
    pay for every token, and it leaves out the task's name, which a model could learn in place of the code.
    """
    inputs = [f"{name}: {spec}" for name, spec in trace.inputs.items()]
    weights = [f"{name}: {spec}" for name, spec in trace.weights.items()]
    lines = [
        f"Write ModelNew: Model with fast {_KERNELS[language]}, in one Python block.",
        _rule(policy, trace.library),
        f"Precision: {_PRECISIONS[trace.precision]}. GPU: {target}.",
        fence("\n".join(map(str.rstrip, task.source.split("\n")))),  # Trailing blanks put a small model off.
        "Trace:",
        *_capped(inputs, MAX_TENSORS, "inputs"),
        *_capped(weights, MAX_TENSORS, "weights"),
        *_capped([str(op) for op in trace.ops], MAX_OPS, "ops"),
    ]
    return [{"role": "user", "content": "\n".join(lines)}]


def graph_prompt(graph: Graph, *, policy: Policy, target: str, language: Language = "triton") -> Messages:
    """The style `graph`: nothing of the task's text, so there are no names to copy, and far fewer tokens."""
    lines = [
        f"{_GRAPH_OPENING} with fast {_KERNELS[language]}, in one Python block.",
        "It takes and ignores any constructor arguments, and holds each weight under the name that it has here.",
        _rule(policy, graph.library),
        f"Precision: {_PRECISIONS[graph.precision]}. GPU: {target}.",
        *outline(without_noise(canonical(graph))),
    ]
    return [{"role": "user", "content": "\n".join(lines)}]


def prompt_for(
    task: Task, trace: Trace, judge: Judge, language: Language = "triton", style: PromptStyle = "source"
) -> Messages:
    """The prompt under this judge's policy, for its GPU. A task that has no graph is shown by its source."""
    graph = next(judge.graph_many([task])) if style == "graph" else None
    return prompt_under(judge.settings, task, trace, graph, target=judge.target, language=language)


def prompt_under(
    settings: Settings, task: Task, trace: Trace, graph: Graph | None, *, target: str, language: Language
) -> Messages:
    """The prompt with the rule that goes with these settings. It has the style `graph` if there is one."""
    policy = settings.policy or "library"
    if graph is None:
        return build_prompt(task, trace, policy=policy, target=target, language=language)
    if policy == "mixed" and settings.protocol == "kernelbench":
        policy = "library"  # The protocol implies a rule that no training states, and that this one is within.
    return graph_prompt(graph, policy=policy, target=target, language=language)


def style_of(model: object) -> PromptStyle:
    """The style that a `Generator` was trained on: its attribute `prompt_style`, if it has one."""
    return getattr(model, "prompt_style", None) or "source"


def style_of_prompt(prompt: Messages) -> PromptStyle:
    """Any prompt that is not ours counts as `source`."""
    asked = next((message["content"] for message in prompt if message["role"] == "user"), "")
    return "graph" if asked.startswith(_GRAPH_OPENING) else "source"


def language_of(answer: str) -> Language:
    """The language that a prompt must ask for, if this is to be its answer."""
    return "cuda" if re.search(r"^[^#\n]*\bload_inline\(", answer, re.MULTILINE) else "triton"


def fence(code: str) -> str:
    """`code` as a Markdown block, in a fence longer than any run of backticks within it."""
    ticks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    body = code.strip("\n").rstrip()
    return f"{ticks}python\n{body}\n{ticks}"


def _rule(policy: Policy, library: Mapping[Any, int]) -> str:
    if policy == "mixed":
        return "PyTorch may do any part, if your kernels feed the output."
    calls = ", ".join(f"{count} {kind}" for kind, count in sorted(library.items()) if count)
    if policy == "library" and calls:
        return f"PyTorch may only allocate, view, copy and call: {calls}."
    return "PyTorch may only allocate, view and copy."


def _capped(lines: Sequence[str], limit: int, what: str) -> list[str]:
    """At most `limit` lines. The last few stay, since they show what the model returns."""
    if len(lines) > limit:
        tail = limit // 4
        head = limit - tail - 1
        lines = [*lines[:head], f"... {len(lines) - head - tail} more {what}", *lines[-tail:]]
    return [line if len(line) <= MAX_LINE else f"{line[: MAX_LINE - 65]} ... {line[-60:]}" for line in lines]
