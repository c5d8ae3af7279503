"""The columns of published data sets. A row's format is told by the column that holds its task."""

import json
from typing import Any, NamedTuple

from kernelloop.data.tables import Values
from kernelloop.policy.reply import REASONING_FIELDS, split_reply


class Format(NamedTuple):
    """The columns in which one kind of data set keeps a task, its answer and the reasoning."""

    task: str
    answer: str = ""
    reasoning: str = ""


FORMATS = (
    Format("original_python_code"),  # Dr. Kernel's conversations
    Format("reward_model.ground_truth"),  # Dr. Kernel's tasks for RL
    Format("pytorch_code", "generated_code", "generated_think"),  # ConCuR
    Format("python_code", "triton_code"),  # KernelBook
    Format("code", "answer", "reasoning"),  # CUDA-Agent and KernelBench
    Format("source", "answer", "reasoning"),  # Ours
)
TASK_COLUMNS = ", ".join(form.task for form in FORMATS[:-1]) + f" or {FORMATS[-1].task}"


class Answer(NamedTuple):
    """One imported reply."""

    reasoning: str
    code: str
    said_before: str = ""
    """In a conversation, what the user said of the answer before."""


class Fields(NamedTuple):
    """What was read from one row, whatever its format."""

    task: str
    entry: str
    name: str
    group: str
    licence: str
    repository: str
    answers: list[Answer]
    """The turns of one conversation."""


def format_of(row: Values) -> Format | None:
    present = [form for form in FORMATS if form.task.partition(".")[0] in row]
    return next((form for form in present if _get(row, form.task) is not None), next(iter(present), None))


def read_row(row: Values, form: Format) -> Fields:
    """Raises ValueError for a malformed row."""
    if not isinstance(task := _get(row, form.task), str) or not task.strip():
        raise ValueError(f"{form.task}: expected the task's code")
    entry = _label(row, "entry_point", "extra_info.entry_point")
    licences = _decoded(next((row[key] for key in ("licence", "license", "licenses") if row.get(key)), []))
    return Fields(
        task=task,
        entry=entry,
        name=_label(row, "name", "problem_name") or (entry if entry != "Model" else ""),
        group=_label(row, "group"),
        licence=", ".join(map(str, licences if isinstance(licences, list) else [licences])),
        repository=_label(row, "repo_name", "provenance"),
        answers=_answer(row, form) or _turns(_decoded(row.get("messages")) or []),
    )


def _answer(row: Values, form: Format) -> list[Answer]:
    code, reasoning = (row.get(name) or "" if name else "" for name in (form.answer, form.reasoning))
    if not isinstance(code, str) or not isinstance(reasoning, str):
        raise ValueError(f"{form.reasoning if isinstance(code, str) else form.answer}: expected text")
    if not code.strip():
        return []
    found = split_reply(code)
    reasoning = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
    if found.code and not code.lstrip().startswith(("import ", "from ")):
        return [Answer(reasoning or found.reasoning, found.code)]
    return [Answer(reasoning, code)]


def _turns(messages: Any) -> list[Answer]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError("messages: expected a list of messages")
    turns, said = list[Answer](), ""
    for message in messages:
        if not isinstance(content := message.get("content") or "", str):
            raise ValueError("messages: expected text as content")
        if message.get("role") == "assistant":
            apart = {name: message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)}
            turns.append(Answer(*split_reply([apart | {"content": content}]), said_before=said if turns else ""))
        said = content
    return turns


def _get(row: Any, dotted: str) -> Any:
    head, _, rest = dotted.partition(".")
    value = row.get(head, row.get(dotted)) if isinstance(row, dict) else None
    return _get(_decoded(value), rest) if rest else value


def _label(row: Values, *names: str) -> str:
    values = (_get(row, name) for name in names)
    return next((" ".join(str(value).split()) for value in values if isinstance(value, str | int) and value != ""), "")


def _decoded(value: Any) -> Any:
    """Some exports hold lists and mappings as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        return value
