"""Runs a recipe's stages in order. A stage is done when its final files exist, so a run continues from those alone."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.core.journal import Journal
from kernelloop.core.resume import guard
from kernelloop.data import curate, read_tasks
from kernelloop.data.records import RL_TASKS, SFT_SAMPLES, TEST_TASKS
from kernelloop.eval import evaluate, write_report
from kernelloop.pipeline.recipe import Recipe
from kernelloop.rl import train_grpo
from kernelloop.rl.config import LIMITS
from kernelloop.sandbox import Settings
from kernelloop.sft import train_sft
from kernelloop.training import launch
from kernelloop.training.config import Scratch, base_of, check_model
from kernelloop.training.held_out import curated_tasks
from kernelloop.training.inputs import LazyJudge, curated
from kernelloop.training.output import Summary, has_progress, read_summary
from kernelloop.training.ownership import finished, may_change
from kernelloop.training.provenance import JUDGE_RULES

Stage = Literal["curate", "sft", "grpo", "evaluate"]
STAGES: tuple[Stage, ...] = get_args(Stage)

VALIDATION_CURVES = {
    "eval_loss": "held-out loss",
    "eval_judge/correct": "held-out correct",
    "eval_judge/speedup": "held-out speedup",
}
CURVES = {
    "sft": {"loss": "loss", "mean_token_accuracy": "tokens right"} | VALIDATION_CURVES,
    "grpo": {
        "reward": "reward",
        "judge/correct": "correct",
        "judge/speedup": "speedup",
        "judge/equal_groups": "groups with equal rewards",
        "judge/wait_seconds": "seconds waiting for the judge",
    }
    | VALIDATION_CURVES,
}

FUNNEL = ("samples", "judged", "pairs", "rl_tasks", "test_tasks")
MAY_CHANGE = {"grpo": LIMITS, "judge": dict.fromkeys(Settings.model_fields.keys() - set(JUDGE_RULES), True)}


def run(recipe: Recipe, output: str | Path, until: Stage = "evaluate") -> dict[str, Any] | None:
    """Do what is left of the stages up to `until`. Returns the report, if the run came that far."""
    folder, wanted = Path(output), STAGES[: STAGES.index(until) + 1]
    if launch.ranks() > 1:
        raise UserError("kernelloop run is one process: start sft/train.py and rl/grpo.py on several")
    check_model(recipe.model, recipe.sft.lora)
    if recipe.grpo.lora and (recipe.sft.lora or (isinstance(recipe.model, str) and base_of(recipe.model))):
        raise UserError("grpo.lora: GRPO goes on training SFT's adapter, so remove this key")
    with Journal(folder / "recipe.jsonl") as journal, LazyJudge(recipe.grpo.judge_settings(recipe.judge)) as judge:
        _record(recipe, folder, journal)
        todo = [
            stage
            for stage in ("sft", "grpo")
            if stage in wanted and not finished(folder / stage, getattr(recipe, stage))
        ]

        def data(name: str) -> Path:
            return curated(recipe.curate, judge, folder / "data", name)

        if todo:
            _check_trainers(recipe, todo, folder, judge)
        if until == "curate" or "sft" in todo:
            if _funnel(folder).get("judge_failed") and not has_progress(folder / "sft"):
                curate(recipe.curate, judge(), folder / "data")
            samples = data(SFT_SAMPLES)
        if "sft" in todo:
            train_sft(recipe.sft, recipe.model, samples, folder / "sft", recipe.judge.device, judge)
        if "grpo" in todo:
            tasks, held_out = read_tasks(data(RL_TASKS)), curated_tasks(folder / "data")
            train_grpo(recipe.grpo, str(folder / "sft"), tasks, judge(), folder / "grpo", held_out=held_out)
        if until != "evaluate":
            return None
        tasks = read_tasks(data(TEST_TASKS))
        models = {"base": _base(recipe, folder), "sft": folder / "sft", "grpo": folder / "grpo"}
        scores = evaluate(tasks, models, judge(), folder / "eval", sampling=recipe.evaluate, suite="unseen tasks")
        summaries = {stage: summary for stage in CURVES if (summary := read_summary(folder / stage))}
        training = {stage: _curves(summary, CURVES[stage]) for stage, summary in summaries.items()}
        counts = {key: count for key, count in _funnel(folder).items() if key in FUNNEL}
        return write_report(folder, scores, training={"curate": counts} | training if counts else training)


def _record(recipe: Recipe, folder: Path, journal: Journal) -> None:
    """Refuse a change to anything that the work in `folder` depends on. Stages that have not begun may change."""
    earlier = [row["recipe"] for row in journal if isinstance(row.get("recipe"), dict)][-1:]
    begun = {
        "data": (folder / "data" / TEST_TASKS).exists(),  # Until then, curation guards its own folder.
        "sft": has_progress(folder / "sft"),
        "grpo": has_progress(folder / "grpo"),
        "eval": (folder / "eval" / "samples.jsonl").exists(),
    }
    keys = {"data": ["judge", "curate"], "sft": ["model", "sft"], "grpo": ["grpo"], "eval": ["evaluate"]}
    refusal = "{} holds a run of another recipe ({}): choose another output, or delete {}"
    free = MAY_CHANGE | {
        "sft": may_change(folder / "sft", recipe.sft, extend=not begun["grpo"]),
        "grpo": {**LIMITS, **may_change(folder / "grpo", recipe.grpo)},
    }
    for index, name in enumerate(keys):
        if earlier and (stale := ", ".join(str(folder / later) for later in list(keys)[index:] if begun[later])):
            saved, now = ({key: side.get(key) for key in keys[name]} for side in (earlier[0], dict(recipe)))
            guard(saved, now, lambda change: refusal.format(folder, change, stale), free)
    if earlier != [values := recipe.model_dump(mode="json", exclude=MAY_CHANGE)]:
        journal.append({"version": 1, "recipe": values})


def _check_trainers(recipe: Recipe, stages: Sequence[str], folder: Path, judge: LazyJudge) -> None:
    """What only TRL and the hub can refuse is found now, and not after curation."""
    for stage in stages:
        getattr(recipe, stage).check(recipe.judge.device)
    if recipe.judge.device == "cuda":
        judge()  # It finds a missing GPU sooner than torch does.

    from kernelloop.rl import trainer as grpo
    from kernelloop.sft import trainer as sft
    from kernelloop.training.models import load_tokenizer

    if "grpo" in stages:
        grpo.arguments(recipe.grpo, folder / "grpo", recipe.judge.device)
    if "sft" in stages:
        args = sft.arguments(recipe.sft, folder / "sft", recipe.judge.device)
        if isinstance(recipe.model, str):
            load_tokenizer(recipe.model, args.trust_remote_code)


def _base(recipe: Recipe, folder: Path) -> str | Path:
    """The model that SFT began with. One from scratch follows from its seed, so it is made again and not kept."""
    if not isinstance(recipe.model, Scratch):
        return recipe.model

    from kernelloop.training import models, scratch

    tokenizer = models.load_tokenizer(str(folder / "sft"))
    scratch.create(recipe.model, tokenizer, folder / "eval" / "base", recipe.sft.seed)
    return folder / "eval" / "base"


def _curves(summary: Summary, names: dict[str, str]) -> dict[str, Any]:
    curves = {
        title: [(row["step"], row[key]) for row in summary.history if row.get(key) is not None]
        for key, title in names.items()
    }
    figures = {"steps": summary.steps, "seconds": round(summary.seconds), "rows": summary.rows}
    if summary.judge_share is not None:
        figures["percent of the time waiting for the judge"] = round(100 * summary.judge_share)
    return figures | {"left out as too long": summary.too_long} | {k: curve for k, curve in curves.items() if curve}


def _funnel(folder: Path) -> dict[str, Any]:
    """Curation's counts. A folder that has moved may lack them."""
    try:
        return dict(json.loads(read_text(folder / "data" / "funnel.json")))
    except (UserError, ValueError, TypeError):
        return {}
