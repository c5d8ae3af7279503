"""The folder of a GRPO run or of an evaluation, as tasks with the attempts that are worth judging again."""

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelloop.core.errors import UserError, explain
from kernelloop.core.journal import read_journal
from kernelloop.core.progress import say
from kernelloop.data import records
from kernelloop.data.config import MAX_REPAIRS
from kernelloop.data.records import Origin, TaskText
from kernelloop.data.repairs import MENDABLE
from kernelloop.data.tables import Rejects, read_table
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy import Completion, Messages
from kernelloop.policy.checkpoint import TOKENIZER, saved_style
from kernelloop.policy.prompt import style_of_prompt
from kernelloop.policy.reply import split_reply
from kernelloop.rewards.presets import trusted_speedup
from kernelloop.sandbox import Verdict
from kernelloop.tasks import Task
from kernelloop.tasks.suite import load_suite

FASTEST = 3
"""So many of a task's correct answers are judged again, since the best of many times is partly luck."""
_ROLLOUTS, _SAMPLES, _SETTINGS = "rollouts/step-*.jsonl", "samples.jsonl", "settings.jsonl"
_MARKS = [
    (records.RUN_TASKS,),
    (_SAMPLES, "report.json"),
    ("replies.jsonl", "verdicts.jsonl"),
    (_SETTINGS, "training.json"),
]
"""Files that, together, only a run's folder has."""
_SHOWN_SOURCE = re.compile(r"^(`{3,})python\n(.*)\n\1\nTrace:$", re.MULTILINE | re.DOTALL)


class RunAnswer(NamedTuple):
    """One answer of a run, with the verdict that it got there."""

    author: str
    reasoning: str
    code: str
    history: Messages
    verdict: Verdict
    style: PromptStyle
    origin: Origin = "model-written"


class _Row(BaseModel):
    """What is read of a row of any run's file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    version: int = Field(default=1, ge=1, le=1)
    task: str
    verdict: Verdict


class _RolloutRow(_Row):
    """A row of `rollouts/step-N.jsonl`."""

    completion: str | Messages
    history: Messages | None = None
    cut_off: bool = False


class _Turn(BaseModel):
    """One turn of an evaluation's sample."""

    reply: Completion | None = None
    answer: str | None = None
    history: Messages = Field(default_factory=list)
    verdict: Verdict


class _EvaluationRow(_Row, _Turn):
    """A row of an evaluation's `samples.jsonl`."""

    model: str
    file: str | None = None
    group: str = ""
    prompt: Messages | None = None
    turns: list[_Turn] | None = None


def run_folder(path: Path) -> Path | None:
    """The folder to read, if `path` is a run. Of a recipe's folder that is GRPO's: its evaluation is held out."""
    if (path / "recipe.jsonl").is_file():
        path = path / "grpo"
    elif not any(path.glob(_ROLLOUTS)) and not any(all((path / name).is_file() for name in each) for each in _MARKS):
        return None
    if any(path.glob(_ROLLOUTS)) or (path / _SAMPLES).is_file():
        return path
    raise UserError(f"{path} holds no rollouts and no finished evaluation, so it has no answers to import")


def is_evaluation(folder: Path) -> bool:
    return not any(folder.glob(_ROLLOUTS))


def run_style(folder: Path) -> PromptStyle:
    """The style of the run's prompts; for an evaluation of several models, the commonest."""
    if is_evaluation(folder):
        prompts = (row.prompt for row in _rows([folder / _SAMPLES], _EvaluationRow, Rejects(folder)) if row.prompt)
        return statistics.mode([*map(style_of_prompt, prompts), "source"])
    started_from = _settings(folder).get("model")
    places = [folder, *folder.glob("checkpoint-*"), *([folder / started_from] if isinstance(started_from, str) else [])]
    return next((saved_style(place) for place in places if (place / TOKENIZER).is_file()), "source")


def read_run(folder: Path, suite: str | None, rejects: Rejects) -> Iterator[tuple[TaskText, list[RunAnswer]]]:
    """Each task that was tried, with its fastest correct answers and then its latest mistakes, all distinct."""
    tasks = _tasks(folder, suite, rejects)
    kept: dict[str, _Shortlist] = defaultdict(_Shortlist)
    for name, answer in _evaluated(folder, rejects) if is_evaluation(folder) else _rolled_out(folder, rejects):
        kept[name].add(answer)
    if unknown := [name for name in kept if name not in tasks]:
        if len(unknown) == len(kept):
            raise UserError(
                f"{folder} names its tasks, such as {unknown[0]}, but their text is not "
                + (f"in {suite}" if suite else "there: give the suite that it ran on as --run-tasks SUITE")
            )
        say(f"Passing over {len(unknown):,} tasks of {folder} whose text is not known, such as {unknown[0]}")
    for name in sorted(kept.keys() & tasks.keys()):
        yield tasks[name], kept[name].answers()


class _Shortlist:
    """What stays of one task's answers, so that a run of any length is read in little memory."""

    def __init__(self) -> None:
        self._correct: dict[str, RunAnswer] = {}
        self._wrong: dict[str, RunAnswer] = {}

    def add(self, answer: RunAnswer) -> None:
        if not answer.code:
            return
        if answer.verdict.correct:
            ranked = sorted([*self._correct.values(), answer], key=self._rank)
            self._correct = {}
            for each in ranked:
                if len(self._correct) < FASTEST:
                    self._correct.setdefault(each.code, each)
        elif answer.verdict.status in MENDABLE and answer.origin == "model-written":
            others = [(code, each) for code, each in self._wrong.items() if not self._alike(each, answer)]
            self._wrong = dict([(answer.code, answer), *others][:MAX_REPAIRS])

    def answers(self) -> list[RunAnswer]:
        """A ready answer has no reasoning, so beside a model's it stays only if it is faster."""
        own = [self._rank(each)[0] for each in self._correct.values() if each.origin == "model-written"]
        correct = [
            each
            for each in self._correct.values()
            if each.origin == "model-written" or not own or self._rank(each)[0] < min(own)
        ]
        return [*correct, *(each for code, each in self._wrong.items() if code not in self._correct)]

    @staticmethod
    def _rank(answer: RunAnswer) -> tuple[float, bool, int, int]:
        speedup = trusted_speedup(answer.verdict) or 0
        return -speedup, answer.origin != "model-written", len(answer.history), len(answer.reasoning)

    @staticmethod
    def _alike(one: RunAnswer, other: RunAnswer) -> bool:
        return one.code == other.code or one.verdict.message == other.verdict.message != ""


def _rows(files: list[Path], kind: type[_Row], rejects: Rejects) -> Iterator[Any]:
    for file in files:
        for number, values in read_table(file, rejects):
            try:
                yield kind.model_validate(values)
            except ValidationError as error:
                rejects.add(file, number, explain(error))


def _rolled_out(folder: Path, rejects: Rejects) -> Iterator[tuple[str, RunAnswer]]:
    style, author = run_style(folder), folder.resolve().name
    for row in _rows(sorted(folder.glob(_ROLLOUTS)), _RolloutRow, rejects):
        reasoning, code = split_reply(row.completion) if row.completion and not row.cut_off else ("", "")
        yield row.task, RunAnswer(author, reasoning, code, row.history or [], row.verdict, style)


def _evaluated(folder: Path, rejects: Rejects) -> Iterator[tuple[str, RunAnswer]]:
    for row in _rows([folder / _SAMPLES], _EvaluationRow, rejects):
        style, author = style_of_prompt(row.prompt or []), Path(row.model).name or row.model
        ready: Origin = "rule-generated" if (row.file or "").startswith("rule-generated") else "imported"
        for turn in row.turns or [row]:
            reasoning, code, origin = "", turn.answer or "", ready
            if turn.reply:  # Under KernelBench's protocol, `answer` may have an ending that the model did not write.
                reasoning, code = split_reply(turn.reply.text, thinking=turn.reply.thinking)
                origin = "model-written"
            yield row.task, RunAnswer(author, reasoning, code, turn.history, turn.verdict, style, origin)


def _tasks(folder: Path, suite: str | None, rejects: Rejects) -> dict[str, TaskText]:
    """By name. Folders of the first release do not keep their tasks, so those are sought where they can be verified."""
    curated = [
        [*_curated(file)]
        for name in (records.RL_TASKS, records.TEST_TASKS)
        for file in [folder / "data" / name, *sorted(folder.resolve().parent.glob(f"*/{name}"))]
        if file.is_file()
    ]
    if (own := folder / records.RUN_TASKS).is_file():
        tasks = load_suite(own)
    elif suite:
        tasks = load_suite(suite)
    elif is_evaluation(folder):
        tasks = [*_in_prompts(folder, rejects)]
    else:
        wanted = _settings(folder).get("data")
        tasks = next(([row.task for row in rows] for rows in curated if _data_hash(rows) == wanted), [])
    licences = {row.source.strip(): row.licence for rows in curated for row in rows}
    return {
        task.name: TaskText(
            name=task.name, source=task.source, group=task.group, licence=licences.get(task.source.strip(), "")
        )
        for task in tasks
    }


def _curated(file: Path) -> Iterator[TaskText]:
    """A neighbour's file is only a guess, so its faults are not this import's."""
    with suppress(UserError, ValidationError):
        yield from (TaskText.model_validate(values) for _, values in read_table(file, Rejects(file)))


def _in_prompts(folder: Path, rejects: Rejects) -> Iterator[Task]:
    for row in _rows([folder / _SAMPLES], _EvaluationRow, rejects):
        if row.prompt and (shown := _SHOWN_SOURCE.search(row.prompt[0].get("content", ""))):
            yield Task(row.task, shown[2] + "\n", row.group)


def _settings(folder: Path) -> dict[str, Any]:
    saved = [row.get("settings") for row in read_journal(folder / _SETTINGS)]
    return saved[-1] if saved and isinstance(saved[-1], dict) else {}


def _data_hash(rows: list[TaskText]) -> str:
    """As the first release's GRPO noted its tasks."""
    return hashlib.sha256("".join(row.task.digest for row in rows).encode()).hexdigest()[:16]
