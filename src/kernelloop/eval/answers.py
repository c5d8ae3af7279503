"""Ready answers: those in a folder, matched to tasks by file name, and the writer's."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelloop.compiler import NoRule
from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.core.progress import printable, say, track
from kernelloop.sandbox import Judge
from kernelloop.search import tune
from kernelloop.search.writer import compiler_for, declining, graphs_or_reasons
from kernelloop.tasks import MAX_SOURCE_BYTES, Task, kernelbench
from kernelloop.tasks.decoder import DecoderTask
from kernelloop.tasks.suite import python_files

MAX_ANSWERS = 1_000_000


@dataclass(frozen=True)
class Answers:
    """For each task's name, the source of each of its answers by where it came from."""

    by_task: dict[str, dict[str, str]]
    declined: dict[str, str] = field(default_factory=dict)
    """Why the writer has no answer to a task."""


def read_answers(folder: str | Path, tasks: Sequence[Task]) -> Answers:
    """The files `NAME.py`, `NAME/*.py`, either of them under `levelN/`, and those of a KernelBench run folder."""
    if folder == "reference":
        own = {task.name: {"reference": task.spec.answer} for task in tasks if isinstance(task, DecoderTask)}
        if own:
            return Answers(own)
        raise UserError("this suite has no reference answers: give a folder (./reference, if that is its name)")
    root = Path(folder)
    if not root.is_dir():
        raise UserError(f"no folder of answers {folder}")
    files = _candidates(root)
    by_name: dict[str | tuple[int, int], list[Path]] = defaultdict(list)
    for file in files:
        by_name[kernelbench.problem_answered_by(file.name) or printable(file.with_suffix("").as_posix())].append(file)
        by_name[printable(file.parent.as_posix())].append(file)

    short_names = Counter(_short(task) for task in tasks)
    found, used = {}, set[Path]()
    for task in tasks:
        if task.name != _short(task) and short_names[_short(task)] > 1 and _short(task) in by_name:
            raise UserError(f"several tasks are called {_short(task)}: name their answers in full, as {task.name}.py")
        names = (task.name, _short(task), kernelbench.problem_of(task))
        matches = dict.fromkeys(file for name in names if name for file in by_name.get(name, ()))
        if matches:
            found[task.name] = {file.as_posix(): read_text(root / file, MAX_SOURCE_BYTES) for file in matches}
            used.update(matches)
    if not found:
        raise UserError(f"no file in {folder} is named after a task of the suite, such as {tasks[0].name}.py")
    if unused := [file for file in files if file not in used]:
        say(f"{len(unused):,} of the files in {folder} match none of the chosen tasks, such as {unused[0]}")
    return Answers(found)


def writers_answers(tasks: Sequence[Task], judge: Judge) -> Answers:
    """The compiler's first choices."""
    answers = Answers({})
    for task, graph in zip(tasks, track(graphs_or_reasons(tasks, judge), "Writing", len(tasks)), strict=True):
        compiler = graph if isinstance(graph, str) else compiler_for(task, graph, judge.settings.policy)
        if isinstance(compiler, str):
            answers.declined[task.name] = compiler
            continue
        try:
            with declining():
                answers.by_task[task.name] = {"rule-generated": compiler.answer()}
        except NoRule as error:
            answers.declined[task.name] = str(error)
    return answers


def searched_answers(tasks: Sequence[Task], judge: Judge, budget: int, archive: Path) -> Answers:
    """The best that search finds. They are then judged like any others, so the luck of being picked does not count."""
    answers = Answers({})
    for found in track(tune(tasks, judge, budget, archive), "Searching", len(tasks)):
        if found.candidate:
            answers.by_task[found.task.name] = {f"rule-generated, best of {found.verdicts}": found.candidate.code}
        else:
            answers.declined[found.task.name] = found.declined
    return answers


def _short(task: Task) -> str:
    return task.name.rpartition("/")[2]


def _candidates(root: Path) -> list[Path]:
    """Python files as deep as `levelN/NAME/sample.py`, relative to `root`."""
    files: list[Path] = []
    for folder in [root, *sorted(root.glob("[!.]*/")), *sorted(root.glob("[!.]*/[!.]*/"))]:
        files += [file.relative_to(root) for file in python_files(folder)]
        if len(files) > MAX_ANSWERS:
            raise UserError(f"{root} holds more than the limit of {MAX_ANSWERS:,} answers")
    return files
