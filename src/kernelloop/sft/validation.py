"""The pairs that SFT holds out, and the tasks behind them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_jsonl
from kernelloop.policy import Messages
from kernelloop.sft.config import SftConfig
from kernelloop.sft.samples import TrainingPair, read_samples
from kernelloop.tasks import Task
from kernelloop.training import held_out

_BLOCK = re.compile(r"^(`{3,})(?:python|py)?\n(.*?)^\1$", re.MULTILINE | re.DOTALL)


class HeldOutPairs(NamedTuple):
    """What SFT validates on: the loss is on `pairs`, and the judge gets the model's answers to `prompts`."""

    pairs: list[TrainingPair]
    prompts: dict[Task, Messages]


def split(samples: list[TrainingPair], data: Path, config: SftConfig) -> tuple[list[TrainingPair], HeldOutPairs]:
    """The pairs to train on, and the others: `eval_data`, or what curation held out, or some tasks of `data`."""
    path = held_out.curated_pairs(data.parent)
    if config.eval_data:
        given = Path(config.eval_data)
        if not (path := held_out.curated_pairs(given) if given.is_dir() else given):
            raise UserError(f"eval_data: {given} has no validation pairs: give a file of pairs")
    rows = _task_columns(path or data)
    held = list(zip(read_samples(path) if path else samples, rows, strict=True))
    if path:
        trained = set(map(_question, samples))
        held_out.warn_of_overlap(len(trained & {_question(pair) for pair, _ in held}))
    else:
        names = held_out.set_aside((_name(*item) for item in held), config)
        questions = {_question(pair) for pair, row in held if _name(pair, row) in names}
        samples = [pair for pair in samples if _question(pair) not in questions]
        held = [(pair, row) for pair, row in held if _question(pair) in questions]
        if not samples:
            raise UserError(f"every pair of {data} has the same prompt, so none can be held out: give eval_data")
    prompts = _prompts(held, (path or data).parent, config) if config.eval_judge else {}
    return samples, HeldOutPairs([pair for pair, _ in held], prompts)


def _task_columns(path: Path) -> list[dict[str, str]]:
    return [{key: str(row[key]) for key in ("task_id", "group") if row.get(key)} for _, row in read_jsonl(path)]


def _opening(pair: TrainingPair) -> Messages:
    """The prompt without any earlier answers and feedback."""
    roles = [message["role"] for message in pair.prompt]
    return pair.prompt[: roles.index("assistant") or None] if "assistant" in roles else pair.prompt


def _question(pair: TrainingPair) -> str:
    return _opening(pair)[-1]["content"]


def _name(pair: TrainingPair, row: dict[str, str]) -> str:
    return row.get("task_id") or _question(pair)


def _prompts(held: Sequence[tuple[TrainingPair, Any]], folder: Path, config: SftConfig) -> dict[Task, Messages]:
    """A pair's task is the curation's of that name, or else the one that its prompt shows."""
    by_name = {_name(pair, row): (pair, row) for pair, row in held}
    names = held_out.judged_names(by_name, config)
    known, prompts = held_out.named_tasks(folder, set(names)), {}
    for number, name in enumerate(names, 1):
        pair, row = by_name[name]
        sources = (source for _, source in _BLOCK.findall(_question(pair)))
        shown = (Task(row.get("task_id", f"held-out task {number}"), text, row.get("group", "")) for text in sources)
        if task := known.get(name) or next((task for task in shown if not task.problem()), None):
            prompts[task] = _opening(pair)
    return prompts
