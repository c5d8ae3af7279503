"""A round of expert iteration: sample from the model, search, select, and fine-tune on what was best."""

import random
from pathlib import Path

from kernelloop.core.files import read_jsonl
from kernelloop.core.progress import say
from kernelloop.data import CurateConfig, read_tasks, records
from kernelloop.data.config import Teacher
from kernelloop.data.folder import curated_rows
from kernelloop.data.stages import curate_again
from kernelloop.data.tables import write_table
from kernelloop.pipeline.recipe import Recipe, Rounds
from kernelloop.policy import Sampling
from kernelloop.sft import train_sft
from kernelloop.training.inputs import LazyJudge

MIX = "mix.jsonl"


def round_folder(folder: Path, number: int) -> Path:
    return folder / "rounds" / str(number)


def run_round(recipe: Recipe, number: int, model: str, judge: LazyJudge, folder: Path) -> None:
    """Round `number`, counted from 1, of the run in `folder`. Its data is finished once the mix is written."""
    rounds, here = recipe.rounds, round_folder(folder, number)
    assert rounds
    say(f"Round {number} of {rounds.count}")
    if not (mix := here / "data" / MIX).exists():
        tasks = _tasks(rounds, number, folder / "data")
        curate_again(
            _curation(recipe.curate, rounds, number, model), tasks, judge(), mix.parent, rounds.writer != "none"
        )
        _mix(rounds, number, folder, mix)
    train_sft(rounds.sft, model, mix, here / "sft", recipe.judge.device, judge)


def _tasks(rounds: Rounds, number: int, data: Path) -> list[records.TaskRow]:
    """RL tasks, in one shuffled order in which each round goes on where the last one stopped."""
    names = {task.name for task in read_tasks(data / records.RL_TASKS)}
    rows = [row for row in curated_rows(data) if row.name in names]
    random.Random(rounds.seed).shuffle(rows)
    count = min(rounds.tasks or len(rows), len(rows))
    return [rows[((number - 1) * count + place) % len(rows)] for place in range(count)]


def _curation(base: CurateConfig, rounds: Rounds, number: int, model: str) -> CurateConfig:
    sampling = rounds.model_dump(include={*Sampling.model_fields, "turns", "vllm"}) | {"seed": rounds.seed + number}
    teacher = Teacher.model_validate(sampling | {"model": model, "name": f"the model before round {number}"})
    changes = rounds.model_dump(include={"select", "repairs", "judge_seconds", "search_budget"})
    if rounds.writer != "none":
        changes["writer"] = rounds.writer
    return base.model_copy(update=changes | {"teacher": teacher})


def _mix(rounds: Rounds, number: int, folder: Path, mix: Path) -> None:
    """The round's pairs, and earlier ones so that nothing is forgotten. None of those answers the same task."""
    new = [row for _, row in read_jsonl(mix.parent / records.SFT_SAMPLES)]
    replayed = []
    if wanted := round(rounds.replay * len(new)):
        sources = [folder, *(round_folder(folder, earlier) for earlier in range(1, number))]
        answered, pool = {row["task_id"] for row in new}, []
        for source in reversed(sources):
            rows = [row for _, row in read_jsonl(source / "data" / records.SFT_SAMPLES)]
            pool += [row for row in rows if row.get("task_id") not in answered]
            answered |= {row.get("task_id") for row in rows}
        replayed = random.Random(rounds.seed + number).sample(pool, min(wanted, len(pool)))
    write_table(mix, lambda: [*new, *replayed])
