"""`kernelloop judge`, `kernelloop tasks check` and `kernelloop tasks backward`."""

import functools
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelloop.cli import common
from kernelloop.core.errors import JudgeOutage, UserError
from kernelloop.core.files import read_jsonl, read_text, write_atomic
from kernelloop.core.progress import printable, say
from kernelloop.sandbox import Judge, Status, Verdict
from kernelloop.sandbox.runtime.judgement import INTERPRETED_ELEMENTS
from kernelloop.sandbox.types import Admission
from kernelloop.tasks import MAX_SOURCE_BYTES, Task
from kernelloop.tasks.backward import backward_task

tasks = typer.Typer(help="Work with task files.", no_args_is_help=True)


@common.judging(*common.CHECKS, "engine", "protocol", "baseline", "extra_shapes", "outage_seconds")
def judge(
    judge_options: dict[str, Any],
    task: Annotated[Path | None, typer.Argument(help="A file that defines Model.")] = None,
    answer: Annotated[Path | None, typer.Argument(help="A file that defines ModelNew.")] = None,
    batch: Annotated[Path | None, typer.Option(help='JSON Lines of {"task": PATH, "answer": PATH}.')] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Judge an answer. Exits 0 if it is correct, 1 if it is at fault, and 2 if nothing can be said of it.

    With --batch, exits 0 once every row has its verdict.
    """
    if batch is not None and task is None:
        rows = _rows(batch)
    elif batch is None and task is not None and answer is not None:
        rows = [(_read_task(task), answer)]
        _read_answer(answer)
    else:
        raise UserError("give either TASK and ANSWER, or --batch FILE")
    with Judge(common.settings(**judge_options)) as judging:
        verdicts = judging.judge_many((task, _read_answer(path)) for task, path in rows)
        for (_, path), verdict in zip(rows, verdicts, strict=True):
            label = f"{printable(path.name)}: " if batch else ""
            print(verdict.model_dump_json() if as_json else label + _summary(verdict), flush=True)
    if batch is None and not verdict.correct:
        raise typer.Exit(1 if verdict.status.answers_fault else 2)


def _read_task(path: Path) -> Task:
    return Task(path.stem, read_text(path, MAX_SOURCE_BYTES))


def _read_answer(path: Path) -> str:
    """One that is too large is not read: the judge refuses any text of that size."""
    if path.is_file() and path.stat().st_size > MAX_SOURCE_BYTES:
        return "#" * (MAX_SOURCE_BYTES + 1)
    return read_text(path, MAX_SOURCE_BYTES)


def _rows(batch: Path) -> list[tuple[Task, Path]]:
    """Every row is looked at before any is judged."""
    rows, read_task = [], functools.cache(_read_task)
    for number, row in read_jsonl(batch):
        try:
            if not all(isinstance(row.get(key), str) and row[key].strip() for key in ("task", "answer")):
                raise UserError(f'a row needs the paths "task" and "answer", and this one has {list(row)}')
            task, answer = (_located(batch.parent, row[key]) for key in ("task", "answer"))
            _read_answer(answer)
            rows.append((read_task(task), answer))
        except UserError as error:
            raise UserError(f"{batch}, line {number}: {error}") from None
    if not rows:
        raise UserError(f"{batch} has no rows")
    return rows


def _located(folder: Path, written: str) -> Path:
    """The path as it is written, or failing that, as it would be read on Windows."""
    spellings = [folder / written, folder / written.strip().replace("\\", "/")]
    return next((path for path in spellings if os.path.exists(path)), spellings[0])  # noqa: PTH110


def _summary(verdict: Verdict) -> str:
    if verdict.speedup is None:
        return f"{verdict.status}: {verdict.message}"
    times = f"{verdict.time_ms:.4g} ms against {verdict.baseline_ms:.4g} ms on {verdict.gpu}"
    return f"{verdict.status}: {verdict.speedup:.2f}x, {times} ({verdict.message})"


@tasks.command()
@common.judging("outage_seconds")
def check(
    judge_options: dict[str, Any],
    paths: Annotated[list[Path], typer.Argument(help="Task files, or folders of them.")],
    as_json: common.JsonOption = False,
) -> None:
    """Say which tasks can tell right answers from lazy ones. Exits 1 if any cannot, and 2 if the judge failed."""
    found = [_read_task(file) for path in paths for file in _task_files(path)]
    refused = failed = False
    with Judge(common.settings(**judge_options)) as judging:
        for admission in judging.admit_many(found):
            refused |= not admission.admitted
            failed |= admission.judge_failed
            words = [admission.name, _outcome(admission), admission.reason]
            print(admission.model_dump_json() if as_json else ": ".join(filter(None, words)), flush=True)
    if refused:
        raise typer.Exit(2 if failed else 1)


@tasks.command()
@common.judging("outage_seconds")
def backward(
    judge_options: dict[str, Any],
    task: Annotated[Path, typer.Argument(help="A file that defines Model.")],
    output: Annotated[Path, typer.Option(help="The task file to write.")],
    wrt: Annotated[
        list[str] | None,
        typer.Option(help="Return only this gradient: of an input, as x0, or of a weight, by its path. Repeat it."),
    ] = None,
) -> None:
    """Write the task that takes TASK's inputs and its outputs' gradients, and gives those of inputs and weights."""
    forward = Task.load(task)
    if output.is_dir():
        raise UserError(f"{output} is a folder: --output takes a file")
    if output.exists() and output.samefile(task):
        raise UserError(f"{output} is the task itself: choose another output")
    with Judge(common.settings(**judge_options)) as judging:
        made = backward_task(forward, next(judging.graph_many([forward])) or judging.trace(forward), wrt=wrt)
        try:
            trace = judging.trace(made)
        except JudgeOutage:
            raise
        except UserError as error:
            reason = str(error).removeprefix(f"{made.name}: ")
            raise UserError(f"cannot differentiate {forward.name}: {reason}") from None
        write_atomic(output, made.source)
        say(f"Wrote {output}, with {len(trace.inputs)} inputs and {len(trace.outputs)} gradients")
        if judging.gpu is None and trace.largest() > INTERPRETED_ELEMENTS:
            return
        if not (admission := judging.admit(made)).admitted and not admission.judge_failed:
            say(f"warning: the judge refuses it: {admission.reason}. --wrt can leave out a gradient that is at fault")


def _outcome(admission: Admission) -> str:
    if admission.judge_failed:
        return Status.JUDGE_ERROR
    return "admitted" if admission.admitted else "refused"


def _task_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.rglob("*.py") if not file.name.startswith((".", "__"))):
        return files
    raise UserError(f"{path} holds no task files")
