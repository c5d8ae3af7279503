"""The export stage: the files that training and evaluation read, and the funnel that led to them."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from kernelloop.core.errors import UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.progress import say
from kernelloop.data import card, records
from kernelloop.data.config import CurateConfig
from kernelloop.data.difficulty import Rating, SampleFacts, rate
from kernelloop.data.folder import Folder
from kernelloop.data.judging import admitted
from kernelloop.data.records import AdmissionRow, Dropped, Evaluated, Judged, SampleRow, TaskRow, TaskText
from kernelloop.data.repairs import repair_pairs
from kernelloop.data.tables import Values, write_table
from kernelloop.graph.canonical import PromptStyle
from kernelloop.policy import format_reply
from kernelloop.policy.prompt import language_of
from kernelloop.sandbox import Status


def export(config: CurateConfig, folder: Folder) -> None:
    tasks = folder.tasks()
    outcomes = [SampleFacts.of(row) for row in folder.rows(records.JUDGED, Judged)]
    ratings, sound = rate(outcomes), admitted(folder)
    pairs = _pairs(folder, tasks)
    repairs = repair_pairs(folder.rows(records.JUDGED, Judged), pairs, config.repairs) if config.repairs else []
    pairs += repairs
    aside = _validation_tasks({pair.task_id for pair in pairs}, config)
    test = [row for row in tasks.values() if row.split == "test" and row.name in sound]
    usable = sound - aside
    candidates = [row for row in tasks.values() if _for_rl(row, config) and row.name in usable]
    rl = [row for row in candidates if ratings.get(row.name, Rating()).suits(config)]

    funnel: dict[str, Any] = _funnel(config, folder, tasks, sound, outcomes, pairs) | {
        "validation_pairs": sum(pair.task_id in aside for pair in pairs),
        "repair_pairs": len(repairs),
        "difficulty": dict(Counter(rating.difficulty for rating in ratings.values())),
        "rl_filtered": len(candidates) - len(rl),
        "rl_tasks": len(rl),
        "test_tasks": len(test),
    }
    write_atomic(folder / "funnel.json", json.dumps(funnel, indent=2) + "\n")
    if failed := funnel["judge_failed"]:
        say(f"warning: the judge failed on {failed:,} tasks or answers; run again to try them once more")
    if len(rl) < len(candidates):
        unrated = sum(row.name not in ratings for row in candidates)
        say(
            f"The filters leave {len(rl):,} of {len(candidates):,} RL tasks; {unrated:,} had no answers to rate them by"
        )
    described = tasks, ratings, config.prompt_style
    tables = {
        records.RL_TASKS: partial(_task_rows, rl, ratings),
        records.TEST_TASKS: partial(_task_rows, test, ratings),
        records.VALIDATION: partial(_pair_rows, [pair for pair in pairs if pair.task_id in aside], *described),
        records.SFT_SAMPLES: partial(_pair_rows, [pair for pair in pairs if pair.task_id not in aside], *described),
    }
    counts = ", ".join(f"{count:,} {status}" for status, count in funnel["statuses"].items()) or "none"
    if outcomes and not pairs:
        write_table(folder / records.RL_TASKS, tables[records.RL_TASKS])
        hint = next((f"; {hint}" for status, hint in _HINTS.items() if status in funnel["statuses"]), "")
        raise UserError(f"no pair is left to train on (verdicts: {counts}){hint}")
    if not candidates or (config.tasks and not test):
        raise UserError(
            f"the judge admitted no {'test' if candidates else 'RL'} task: see {folder / records.ADMISSIONS}"
        )

    files = {}
    for name, rows in tables.items():
        write_table(folder / name, rows)
        (packed := (folder / name).with_suffix(".parquet")).unlink(missing_ok=True)
        if (folder / name).stat().st_size:
            files[name.partition(".")[0]] = packed.name if config.format == "parquet" else name
            if config.format == "parquet":
                write_table(packed, rows)
    card.write(folder.path, config, funnel, files, outcomes)
    kept = f"{len(pairs):,} pairs" + (f", {len(repairs):,} of them repairs" if repairs else "")
    say(f"Kept {kept} (verdicts: {counts}), {len(rl):,} RL tasks and {len(test):,} test tasks")


_HINTS = {
    Status.CORRECT: "another rule of selection would keep some",
    Status.UNCHECKED: "tasks of this size need a GPU",
    Status.UNSUPPORTED: "CUDA C++ needs --engine live",
}


def _for_rl(row: TaskRow, config: CurateConfig) -> bool:
    return row.split == "rl" or (row.split == "train" and (config.rl_tasks is None or not row.program))


def _pairs(folder: Folder, tasks: Mapping[str, TaskRow]) -> list[Judged]:
    """Answers to RL tasks only serve to rate them."""
    pairs = {}
    for row in folder.rows(records.SELECTED, Judged):
        if (task := tasks.get(row.task_id)) is None or task.trace is None or task.split == "test":
            raise UserError(f"{records.SELECTED} has an answer to {row.task_id!r}, which is no traced training task")
        if task.split == "train" and row.status is Status.CORRECT:
            pairs[row.key] = row
    return [pairs[key] for key in sorted(pairs)]


def _validation_tasks(names: set[str], config: CurateConfig) -> set[str]:
    shuffled = sorted(names, key=lambda name: hashlib.sha256(f"{config.seed} {name}".encode()).digest())
    return set(shuffled[: int(len(names) * config.validation_share + 1e-9)])


def _task_rows(rows: list[TaskRow], ratings: Mapping[str, Rating]) -> Iterator[Values]:
    for row in rows:
        yield row.model_dump(include=set(TaskText.model_fields)) | ratings.get(row.name, Rating())._asdict()


def _pair_rows(
    pairs: list[Judged], tasks: Mapping[str, TaskRow], ratings: Mapping[str, Rating], style: PromptStyle
) -> Iterator[Values]:
    for pair in pairs:
        task = tasks[pair.task_id]
        yield {
            "version": 1,
            "prompt": task.prompt(style, pair.policy, pair.target, language_of(pair.answer)) + pair.history,
            "completion": [{"role": "assistant", "content": format_reply(pair.reasoning, pair.answer)}],
            "group": task.group,
            "difficulty": ratings.get(task.name, Rating()).difficulty,
            **pair.model_dump(include=set(card.PAIR_COLUMNS) - {"version"}),
        }


def _funnel(
    config: CurateConfig,
    folder: Folder,
    tasks: Mapping[str, TaskRow],
    sound: set[str],
    outcomes: list[SampleFacts],
    pairs: list[Judged],
) -> dict[str, Any]:
    dropped = Counter(row.why for row in folder.rows(records.DROPPED, Dropped))
    costs = [row.cost for row in folder.rows(records.SAMPLES, SampleRow)]
    ruled = {row.name for row in folder.rows(records.ADMISSIONS, AdmissionRow)}
    undecided = sum(row.split != "train" and row.name not in ruled for row in tasks.values())
    sources: dict[tuple[str, str], Counter[str]] = {}
    for kind, rows in {"tasks": tasks.values(), "pairs": pairs}.items():
        for row in rows:
            sources.setdefault((row.provenance.partition(" (")[0], row.licence), Counter())[kind] += 1
    authors = Counter((pair.origin, pair.author) for pair in pairs)
    return {
        "version": 1,
        "gathered": len(tasks) + dropped.total(),
        "dropped": dict(dropped),
        "suites": dict(Counter(row.suite for row in folder.rows(records.EVALUATION, Evaluated))),
        "single_operators": {row.name: row.matches for row in tasks.values() if row.matches},
        "tasks": dict(Counter(row.split for row in tasks.values())),
        "admitted": len(sound & set(tasks)),
        "refused": len(ruled - sound),
        "judge_failed": undecided + sum(outcome.status is Status.JUDGE_ERROR for outcome in outcomes),
        "samples": len(costs),
        "teacher_tokens": sum(costs),
        "judged": len(outcomes),
        "cut_off": sum(outcome.finish != "stop" for outcome in outcomes),
        "statuses": dict(sorted(Counter(o.status.value for o in outcomes).items(), key=lambda s: (-s[1], s[0]))),
        "timed": any(outcome.speedup for outcome in outcomes),
        "shared_gpu": sum(outcome.shared_gpu and bool(outcome.speedup) for outcome in outcomes),
        "gpus": sorted({pair.gpu for pair in pairs if pair.gpu}),
        "rule": config.select,
        "pairs": len(pairs),
        "untimed_pairs": sum(not pair.gpu for pair in pairs),
        "sources": [
            {"provenance": name, "licence": licence, "tasks": counts["tasks"], "pairs": counts["pairs"]}
            for (name, licence), counts in sorted(sources.items())
        ],
        "authors": [{"origin": origin, "author": name, "pairs": n} for (origin, name), n in sorted(authors.items())],
    }
