"""Finding a run's stages, and reading each one's state from the files that it has so far."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.core.journal import in_use
from kernelloop.data.records import JUDGED, LOCK, RL_TASKS, RUN_TASKS, SAMPLES, SFT_SAMPLES, TASKS
from kernelloop.pipeline.inspection.answers import AnswerTally, rows_of
from kernelloop.pipeline.inspection.symptoms import symptoms
from kernelloop.pipeline.inspection.types import AnswerStats, RunHealth, RunState, StageHealth
from kernelloop.sandbox import Verdict
from kernelloop.tasks.suite import natural
from kernelloop.training import output
from kernelloop.training.ownership import starts

REPORT = "report.json"
CURATION = ("curate.yaml", LOCK, JUDGED)
"""A round's curation lacks the first, and after a pack the second too."""
EVALUATION = ("replies.jsonl", "verdicts.jsonl")
DEPTH = 3
ORDER = ("data", *output.STREAM_STAGES, ".", "sft", "rounds", "grpo", "eval")
FUNNEL = ("gathered", "admitted", "samples", "judged", "pairs", "repair_pairs", "validation_pairs")
SPLITS = ("rl_tasks", "test_tasks")


def inspect_run(run: str | Path, last: int | None = None) -> RunHealth:
    """The health of every stage in the folder `run`. With `last`, only that many of the latest batches are read."""
    root = Path(run)
    if not root.is_dir():
        raise UserError(f"{run} is {'a file' if root.exists() else 'not there'}: give the output folder of a run")
    found = sorted(_stages(root, root, last), key=lambda stage: (_place(stage.name), natural(stage.name)))
    is_recipe = (root / output.RUN_RECIPE).exists()
    if not (found or is_recipe):
        raise UserError(f"{run} holds no run: give the output folder of `kernelloop run`, sft/train.py or rl/grpo.py")
    states = {stage.state for stage in found}
    done = states == {"finished"} and (not is_recipe or _is_reported(root, found))
    running = "running" in states or in_use(root / output.RUN_RECIPE)
    return RunHealth(run=str(run), state=_state(running, done), stages=found)


def _is_reported(root: Path, stages: list[StageHealth]) -> bool:
    """Whether a recipe's report is of its last model. One from before GRPO was extended or deleted is not."""
    with suppress(UserError, ValueError, LookupError, TypeError):
        steps = json.loads(read_text(root / REPORT))["training"]["grpo"]["steps"]
        return any((stage.name, stage.steps) == ("grpo", steps) for stage in stages)
    return False


def _place(name: str) -> int:
    top = name.partition("/")[0]
    return ORDER.index(top) if top in ORDER else len(ORDER)


def _state(running: bool, finished: bool) -> RunState:
    return "running" if running else "finished" if finished else "stopped"


def _stages(folder: Path, root: Path, last: int | None) -> Iterator[StageHealth]:
    name = str(folder.relative_to(root))
    if any((folder / file).exists() for file in (output.SETTINGS, output.SUMMARY, output.STREAM)):
        yield _training(name, folder, root, last)
    elif any((folder / file).exists() for file in CURATION):
        yield _curation(name, folder, root)
    elif any((folder / file).exists() for file in EVALUATION):
        yield _evaluation(name, folder, root)
    if len(folder.relative_to(root).parts) < DEPTH:
        with suppress(OSError):
            inner = [path for path in folder.iterdir() if path.is_dir() and not path.is_symlink()]
            for path in inner:
                if not path.name.startswith((".", "checkpoint-")) and path.name != output.RESUME:
                    yield from _stages(path, root, last)


def _curation(name: str, folder: Path, root: Path) -> StageHealth:
    """With the answers of a teacher, or of the model in a round. The writer's say nothing of a run's health."""
    counts = {}
    with suppress(UserError, ValueError, AttributeError):
        funnel = json.loads(read_text(folder / "funnel.json"))
        counts = {key: funnel[key] for key in FUNNEL + SPLITS if isinstance(funnel.get(key), int)}
    tally = None
    for row, file, line in rows_of(folder.glob(JUDGED), root):
        if row.get("origin") == "model-written":
            tally = tally or AnswerTally(_families([folder / TASKS]))
            tally.add(_as_rollout(row), file, line)
    state = _state(in_use(folder / LOCK), (folder / SFT_SAMPLES).exists())
    answers = {"model-written": tally.stats()} if tally else {}
    stage = StageHealth(name=name, kind="curate", state=state, counts=counts, answers=answers)
    return stage.model_copy(update={"warnings": symptoms(stage, [])})


def _as_rollout(judged: dict[str, Any]) -> dict[str, Any]:
    return {
        "task": judged.get("task_id"),
        "answer": judged.get("answer") or judged.get("unfinished"),
        "cut_off": judged.get("finish") == "length",
        "verdict": {key: value for key, value in judged.items() if key in Verdict.model_fields},
    }


def _evaluation(name: str, folder: Path, root: Path) -> StageHealth:
    tallies = defaultdict[str, AnswerTally](lambda: AnswerTally({}))
    for row, file, line in rows_of(folder.glob(SAMPLES), root):
        tallies[str(row.get("model", "unknown"))].add(row, file, line)
    state = _state(any(in_use(folder / file) for file in EVALUATION), (folder / SAMPLES).exists())
    answers = {model: tally.stats() for model, tally in tallies.items()}
    stage = StageHealth(name=name, kind="evaluate", state=state, answers=answers)
    return stage.model_copy(update={"warnings": symptoms(stage, [])})


def _training(name: str, folder: Path, root: Path, last: int | None) -> StageHealth:
    summary, begun, checkpoint = output.read_summary(folder), starts(folder), output.last_checkpoint(folder)
    settings = begun[-1].settings if begun else {}
    log, damage = _log(folder / output.LOG, root)
    history = summary.history if summary else log or (output.saved_history(checkpoint) if checkpoint else [])
    latest, saved = log[-1] if log else {}, output.reached(folder)
    steps, seconds = max(saved.step, latest.get("step", 0)), max(saved.seconds, latest.get("seconds", 0.0))
    is_grpo = "reward" in settings or (summary is not None and summary.judge_share is not None)
    planned = settings.get("max_steps", -1)

    answers = {}
    batches = [path for path in _batches(folder / output.ROLLOUTS) if _step(path) <= steps or not log]
    if batches:
        sources = [folder / RUN_TASKS, folder / "data" / RL_TASKS, folder.parent / "data" / RL_TASKS]
        answers["training"] = _answers(batches[-last:] if last else batches, sources, root)
    if validated := _batches(folder / output.VALIDATED):
        answers["latest validation"] = _answers(validated[-1:], [folder / output.VALIDATED / RUN_TASKS], root)
    stage = StageHealth(
        name=name,
        kind="grpo" if is_grpo else "pretrain" if (folder / output.STREAM).exists() else "sft",
        state=_state(in_use(folder / output.SETTINGS), summary is not None),
        steps=steps,
        max_steps=planned if planned > 0 else latest.get("max_steps"),
        max_seconds=settings.get("max_seconds"),
        saved_step=None if summary else saved.step,
        seconds=seconds,
        time=_time(seconds, latest.get("spent"), history),
        best=output.read_best(folder),
        kept=sorted((f"{output.KEPT}/{path.name}" for path in folder.glob(f"{output.KEPT}/step-*")), key=natural),
        counts=_counts(folder, summary),
        curves=_curves(history),
        answers=answers,
        starts=[start.model_dump(mode="json", include={"started", "from_step", "made_by"}) for start in begun],
    )
    return stage.model_copy(update={"warnings": symptoms(stage, history) + damage})


def _log(path: Path, root: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """The sound rows, and a warning of any others. The last one may be torn only because it is being written."""
    rows = list(rows_of([path] if path.is_file() else [], root))
    damaged = [f"{file}:{line}" for row, file, line in rows[:-1] if not _is_sound(row)]
    warning = [f"{len(damaged):,} lines of the log could not be read, first {damaged[0]}"] if damaged else []
    return [row for row, _, _ in rows if _is_sound(row)], warning


def _is_sound(row: dict[str, Any]) -> bool:
    return isinstance(row.get("step"), int) and isinstance(row.get("seconds", 0), int | float)


def _counts(folder: Path, summary: output.Summary | None) -> dict[str, int]:
    if not (folder / output.STREAM).exists():
        return {"rows": summary.rows, "too_long": summary.too_long} if summary else {}
    counts = {"unjudged_pairs": summary.rows} if summary else {}
    with suppress(UserError, ValueError, LookupError, TypeError):
        sample = json.loads(read_text(folder / output.STREAM))["sample"]
        counts |= {"in_the_judged_sample": int(sample["pairs"]), "of_those_correct": int(sample["correct"])}
    return counts


def _batches(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*.jsonl") if path.stem[5:].isdecimal()), key=_step)


def _step(batch: Path) -> int:
    return int(batch.stem.removeprefix("step-"))


def _families(task_files: list[Path]) -> dict[str, str]:
    """Answers only name their tasks. The first of `task_files` that exists has their groups."""
    known = [path for path in task_files if path.is_file()][:1]
    rows = rows_of(known, known[0].parent) if known else ()
    return {str(row.get("name")): str(row.get("group", "")) for row, _, _ in rows}


def _answers(batches: list[Path], task_files: list[Path], root: Path) -> AnswerStats:
    tally = AnswerTally(_families(task_files))
    for row in rows_of(batches, root):
        tally.add(*row)
    return tally.stats()


def _curves(history: list[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    curves = defaultdict[str, dict[int, float]](dict)
    for row in history:
        for key, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value) and "step" in row:
                curves[key][row["step"]] = value
    own = ("step", "version", "max_steps", "seconds")
    return {key: list(points.items()) for key, points in curves.items() if key not in own}


def _time(seconds: float, spent: dict[str, float] | None, history: list[dict[str, Any]]) -> dict[str, float]:
    """Runs of format 1 logged the wait for the judge, but not generation."""
    parts, rest = dict(spent or {}), "training and saving"
    if spent is None and (waits := [row["judge/wait_seconds"] for row in history if row.get("judge/wait_seconds")]):
        parts, rest = {output.WAITING: sum(waits)}, "generating, training and saving"
    parts["validating"] = sum(row.get("eval_runtime") or 0.0 for row in history)
    parts[rest] = seconds - sum(parts.values())
    return {name: part for name, part in parts.items() if part > 0}
