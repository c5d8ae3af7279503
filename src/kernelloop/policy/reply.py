"""A model's reply: how one is written for training, and how its reasoning and code are found again."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernelloop.policy.prompt import Messages, fence

OPEN, CLOSE = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_TAG = re.compile("</?think>")
_OPENING = re.compile(r"(?P<before>[^`]*)(?P<ticks>`{3,})[ \t]*(?P<language>[\w+#.-]*)[^`]*")
_DEFINES_ANSWER = re.compile(r"^(class[ \t]+ModelNew\b|ModelNew[ \t]*=)", re.MULTILINE)
_PREAMBLE = r'''(?:\s++|#[^\n]*+|"""[\s\S]*?""")*+'''
_STARTS_AS_CODE = re.compile(_PREAMBLE + r"(import \w|from [\w.]+ import |class \w+[(:])")
_PYTHON = ("", "python", "python3", "py", "triton")


class Reply(NamedTuple):
    """A model's reply, split into its two parts."""

    reasoning: str
    code: str
    """Empty if the reply holds no finished answer."""


def format_reply(reasoning: str, code: str) -> str:
    """The assistant's text: reasoning in think tags, then one fenced block."""
    plain = _TAG.sub(lambda tag: f"[{tag[0][1:-1]}]", reasoning).strip()
    return f"{OPEN}\n{plain}\n{CLOSE}\n\n{fence(code)}"


def extract(reply: str | Sequence[Mapping[str, Any]], *, thinking: bool = False) -> Reply:
    """The reasoning and the code in raw text, or in the last assistant message of a list.

    Code never comes from reasoning, finished or not, nor from a block that was cut off. Pass `thinking` if the chat
    template ended the prompt with an opening think tag (see `opens_thinking`): nothing in the text itself shows
    that such a reply was cut off while it reasoned.
    """
    text, apart = (reply, "") if isinstance(reply, str) else last_message(reply)
    text = text.replace("\r\n", "\n")
    if thinking and not apart:
        text = OPEN + text
    thoughts, answer, finished = _split(text)
    reasoning = "\n\n".join(part.strip() for part in [apart, *thoughts] if part.strip())
    return Reply(reasoning, _code(answer) if finished else "")


def split_reply(reply: str | Messages, *, thinking: bool = False) -> Reply:
    """As `extract`, but a model that has no think tags reasons in the prose before its code."""
    reasoning, code = extract(reply, thinking=thinking)
    text = (reply if isinstance(reply, str) else reply[-1]["content"]).replace("\r\n", "\n")
    if not reasoning and CLOSE not in text:
        place = text.rfind(code.strip()) if code else -1
        start = text.rfind("```", 0, place) if place >= 0 else text.find("```")
        reasoning = text[:start].rstrip("`").strip() if start >= 0 else "" if code else text.strip()
    return Reply(reasoning, code)


def whole_text(reply: str | Sequence[Mapping[str, Any]]) -> str:
    """All that the model wrote. Reasoning that a message holds in a field of its own goes in think tags."""
    text, apart = (reply, "") if isinstance(reply, str) else last_message(reply)
    return f"{OPEN}\n{apart}\n{CLOSE}\n\n{text}" if apart else text


def opens_thinking(rendered_prompt: str) -> bool:
    """Whether a prompt, as its chat template renders it, leaves the model inside a think tag."""
    return rendered_prompt.rstrip().endswith(OPEN)


def last_message(messages: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
    """The text of the last assistant message, and the reasoning that it holds in a field of its own."""
    message: Mapping[str, Any] = next((m for m in reversed(messages) if m.get("role", "assistant") == "assistant"), {})
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text") or "" for part in content if part.get("type", "text") == "text")
    fields = (message.get(name) for name in REASONING_FIELDS)
    return content, next((field for field in fields if isinstance(field, str) and field), "")


def _split(text: str) -> tuple[list[str], str, bool]:
    """The spans of reasoning, the text after the last one, and whether that one ended."""
    # A closing tag ends reasoning even with no opening tag, which the template may have supplied.
    before, _, answer = text.rpartition(CLOSE)
    if OPEN in answer:
        return _TAG.split(text), "", False
    return _TAG.split(before), answer, True


def _code(text: str) -> str:
    """The last block that defines ModelNew; failing that, the last Python block, or a reply that is bare code."""
    blocks = list(_blocks(text))
    if not blocks:
        return text.strip() + "\n" if _STARTS_AS_CODE.match(text) and _DEFINES_ANSWER.search(text) else ""
    answers = [(code, closed) for _, code, closed in blocks if _DEFINES_ANSWER.search(code)]
    python = [(code, closed) for language, code, closed in blocks if language in _PYTHON]
    code, closed = (answers or python or [("", False)])[-1]
    return code.strip("\n").rstrip() + "\n" if closed and code.strip() else ""


def _blocks(text: str) -> Iterator[tuple[str, str, bool]]:
    """Each fenced block's language and body, and whether it was closed."""
    lines = iter(text.split("\n"))
    for line in lines:
        if "```" not in line or not (opening := _OPENING.fullmatch(line[:1000])):
            continue
        indent = "" if opening["before"].strip() else opening["before"]
        body, closed = [], False
        for inner in lines:
            if closed := inner.strip().startswith(opening["ticks"]) and not inner.strip().lstrip("`")[:1].isalnum():
                break
            body.append(inner.removeprefix(indent))
        yield opening["language"].lower(), "\n".join(body), closed
