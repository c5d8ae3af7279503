"""Runs a recipe's stages in order. A stage is done when its final files exist, so a run continues from those alone."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_text
from kernelloop.core.journal import Journal, read_journal
from kernelloop.core.resume import Change, Keys, guard
from kernelloop.data import curate, read_tasks
from kernelloop.data.records import RL_TASKS, SAMPLES, SFT_SAMPLES, TEST_TASKS
from kernelloop.data.stages import MAY_CHANGE as CURATION_MAY_CHANGE
from kernelloop.eval import evaluate, write_report
from kernelloop.pipeline.pretraining import draw_ahead, prepare_stream, run_pretraining
from kernelloop.pipeline.recipe import Recipe
from kernelloop.pipeline.rounds import round_folder, run_round
from kernelloop.rl import train_grpo
from kernelloop.rl.config import LIMITS
from kernelloop.sandbox import Settings
from kernelloop.sft import train_sft
from kernelloop.training import launch
from kernelloop.training.config import Scratch, TrainConfig, base_of, check_model
from kernelloop.training.held_out import curated_tasks
from kernelloop.training.inputs import LazyJudge, curated
from kernelloop.training.output import RUN_RECIPE, STREAM_STAGES, Summary, has_progress, lost_weights, read_summary
from kernelloop.training.ownership import finished, may_change
from kernelloop.training.provenance import JUDGE_RULES

Stage = Literal["prepare", "curate", "pretrain", "midtrain", "sft", "rounds", "grpo", "evaluate"]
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


class TrainingStage(NamedTuple):
    """One run of a trainer. Each starts from the model of the one before it."""

    stage: Stage
    name: str
    """As the report calls its model."""
    folder: Path
    config: TrainConfig
    round: int = 0


def training_stages(recipe: Recipe, folder: Path) -> list[TrainingStage]:
    found = [TrainingStage(cast(Stage, name), name, folder / name, config) for name, config in recipe.streams.items()]
    found.append(TrainingStage("sft", "sft", folder / "sft", recipe.sft))
    if rounds := recipe.rounds:
        for number in range(1, rounds.count + 1):
            place = round_folder(folder, number) / "sft"
            found.append(TrainingStage("rounds", f"round {number}", place, rounds.sft, number))
    return [*found, TrainingStage("grpo", "grpo", folder / "grpo", recipe.grpo)]


def run(recipe: Recipe, output: str | Path, until: Stage = "evaluate") -> dict[str, Any] | None:
    """Do what is left of the stages up to `until`. Returns the report, if the run came that far."""
    folder, wanted = Path(output), STAGES[: STAGES.index(until) + 1]
    _check_recipe(recipe, until)
    with Journal(folder / RUN_RECIPE) as journal, LazyJudge(recipe.grpo.judge_settings(recipe.judge)) as judge:
        _record(recipe, folder, journal)
        chain = training_stages(recipe, folder)
        done = max((place + 1 for place, each in enumerate(chain) if finished(each.folder, each.config)), default=0)
        if todo := [each for each in chain[done:] if each.stage in wanted]:
            _check_trainers(recipe, todo, judge, first=not done)
        streams = [each for each in chain[done:] if each.stage in recipe.streams]
        if until == "prepare" and (streams or not done):
            _gather(recipe, judge, folder)
            for each in streams:
                stream = prepare_stream(recipe, each.stage, folder / "data", judge(), each.folder)
                draw_ahead(recipe.streams[each.stage], stream, each.folder)
        elif until == "curate":
            _curate(recipe, judge, folder)
        for place, each in enumerate(todo, done):
            _train(recipe, each, chain[place - 1].folder if place else None, judge, folder)
        return _evaluate(recipe, chain, judge, folder) if until == "evaluate" else None


def is_recorded(recipe: Recipe, folder: Path) -> bool:
    """Whether `recipe` is the one that the run in `folder` last accepted."""
    rows = [row.get("recipe") for row in read_journal(folder / RUN_RECIPE)]
    return rows[-1:] == [recipe.model_dump(mode="json", exclude=MAY_CHANGE)]


def _gather(recipe: Recipe, judge: LazyJudge, folder: Path) -> None:
    """Curation's tasks, which say what pre-training must leave out. Their answers can wait until SFT."""
    if not (folder / "data" / TEST_TASKS).exists():
        curate(recipe.curate, judge(), folder / "data", ["tasks"])


def _curate(recipe: Recipe, judge: LazyJudge, folder: Path) -> None:
    users = (each for each in training_stages(recipe, folder) if each.stage not in recipe.streams)
    if _funnel(folder).get("judge_failed") and not any(has_progress(each.folder) for each in users):
        curate(recipe.curate, judge(), folder / "data")
    curated(recipe.curate, judge, folder / "data", SFT_SAMPLES)


def _train(recipe: Recipe, stage: TrainingStage, before: Path | None, judge: LazyJudge, folder: Path) -> None:
    model, data = str(before) if before else recipe.model, folder / "data"
    match stage.stage:
        case "pretrain" | "midtrain":
            _gather(recipe, judge, folder)
            run_pretraining(recipe, stage.stage, model, data, judge(), stage.folder)
        case "sft":
            _curate(recipe, judge, folder)
            train_sft(recipe.sft, model, data / SFT_SAMPLES, stage.folder, recipe.judge.device, judge)
        case "rounds":
            run_round(recipe, stage.round, str(model), judge, folder)
        case _:
            tasks = read_tasks(curated(recipe.curate, judge, data, RL_TASKS))
            train_grpo(recipe.grpo, model, tasks, judge(), stage.folder, held_out=curated_tasks(data))


def _evaluate(recipe: Recipe, chain: Sequence[TrainingStage], judge: LazyJudge, folder: Path) -> dict[str, Any]:
    """Every model that the folder still holds, but of the rounds only the last."""
    tasks = read_tasks(curated(recipe.curate, judge, folder / "data", TEST_TASKS))
    summaries = [(each, summary) for each in chain if (summary := read_summary(each.folder))]
    scored = {each.stage: each for each, _ in summaries if not lost_weights(each.folder)}.values()
    models = {"base": _base(recipe, folder)} | {each.name: each.folder for each in scored}
    scores = evaluate(tasks, models, judge(), folder / "eval", sampling=recipe.evaluate, suite="unseen tasks")
    training = {each.name: _curves(each, summary) for each, summary in summaries}
    counts = {key: count for key, count in _funnel(folder).items() if key in FUNNEL}
    return write_report(folder, scores, training={"curate": counts} | training if counts else training)


def _check_recipe(recipe: Recipe, until: Stage) -> None:
    if launch.ranks() > 1:
        raise UserError("kernelloop run is one process: start sft/train.py and rl/grpo.py on several")
    if until != "prepare" and getattr(recipe, until) is None:
        raise UserError(f"--until {until}: the recipe has no such section")
    check_model(recipe.model, None if recipe.pretrain else recipe.sft.lora)
    if recipe.grpo.lora and (recipe.sft.lora or (isinstance(recipe.model, str) and base_of(recipe.model))):
        raise UserError("grpo.lora: GRPO goes on training SFT's adapter, so remove this key")


def _record(recipe: Recipe, folder: Path, journal: Journal) -> None:
    """Refuse a change to anything that the work in `folder` depends on. Stages that have not begun may change."""
    earlier = [row["recipe"] for row in journal if isinstance(row.get("recipe"), dict)][-1:]
    begun = {
        "data": (folder / "data" / TEST_TASKS).exists(),  # Until then, curation guards its own folder.
        "pretrain": has_progress(folder / "pretrain"),
        "midtrain": has_progress(folder / "midtrain"),
        "sft": has_progress(folder / "sft"),
        "rounds": any(file.stat().st_size for file in folder.glob(f"rounds/*/data/{SAMPLES}"))
        or any(map(has_progress, folder.glob("rounds/*/sft"))),
        "grpo": has_progress(folder / "grpo"),
        "eval": (folder / "eval" / "samples.jsonl").exists(),
    }
    keys = {name: [name] for name in begun}
    keys |= {"data": ["judge", "curate"], "pretrain": ["model", "pretrain"], "eval": ["evaluate"]}

    def refusal(change: Change, stale: str) -> str:
        meant = "if that is meant, set grpo.allow_change; if not, " if change.key.startswith("grpo.reward.") else ""
        return f"{folder} holds a run of another recipe ({change}): {meant}choose another output, or delete {stale}"

    free = _free_keys(recipe, folder, begun)
    for index, name in enumerate(keys):
        if earlier and (stale := ", ".join(str(folder / later) for later in list(keys)[index:] if begun[later])):
            saved, now = ({key: side.get(key) for key in keys[name]} for side in (earlier[0], dict(recipe)))
            guard(saved, now, partial(refusal, stale=stale), free)
    if not is_recorded(recipe, folder):
        journal.append({"version": 1, "recipe": recipe.model_dump(mode="json", exclude=MAY_CHANGE)})


def _free_keys(recipe: Recipe, folder: Path, begun: Mapping[str, bool]) -> Keys:
    """What may change. A stage may be extended until a later one has begun to train on its model."""
    free = MAY_CHANGE | {
        "curate": {} if begun["data"] else CURATION_MAY_CHANGE,
        "sft": may_change(folder / "sft", recipe.sft, extend=not (begun["rounds"] or begun["grpo"])),
        "grpo": {**LIMITS, **may_change(folder / "grpo", recipe.grpo)},
    }
    for stage, config in recipe.streams.items():
        later = STAGES[STAGES.index(stage) + 1 : STAGES.index("evaluate")]
        free[stage] = may_change(folder / stage, config, extend=not any(begun[name] for name in later))
    if recipe.rounds:
        watching = may_change(round_folder(folder, 1) / "sft", recipe.rounds.sft, extend=False)
        free["rounds"] = {"judge_seconds": True, "sft": watching} | ({} if begun["grpo"] else {"count": True})
    return free


def _check_trainers(recipe: Recipe, stages: Sequence[TrainingStage], judge: LazyJudge, first: bool) -> None:
    """What only TRL and the hub can refuse is found now, and not after curation."""
    distinct = {each.stage: each for each in stages}.values()
    for each in distinct:
        each.config.check(recipe.judge.device)
    if recipe.judge.device == "cuda":
        judge()  # It finds a missing GPU sooner than torch does.

    from kernelloop.rl import trainer as grpo
    from kernelloop.sft import trainer as sft
    from kernelloop.training.models import load_tokenizer

    for each in distinct:
        trainer: Any = grpo if each.stage == "grpo" else sft
        trainer.arguments(each.config, each.folder, recipe.judge.device)
    if first and isinstance(recipe.model, str):
        load_tokenizer(recipe.model, bool(stages[0].config.options.get("trust_remote_code")))


def _base(recipe: Recipe, folder: Path) -> str | Path:
    """The model that training began with. One from scratch follows from its seed, so it is made again and not kept."""
    if not isinstance(recipe.model, Scratch):
        return recipe.model

    from kernelloop.training import models, scratch

    tokenizer = models.load_tokenizer(str(folder / "grpo"))
    scratch.create(recipe.model, tokenizer, folder / "eval" / "base", (recipe.pretrain or recipe.sft).seed)
    return folder / "eval" / "base"


def _curves(stage: TrainingStage, summary: Summary) -> dict[str, Any]:
    names = CURVES["grpo" if stage.stage == "grpo" else "sft"]
    curves = {
        title: [(row["step"], row[key]) for row in summary.history if row.get(key) is not None]
        for key, title in names.items()
    }
    figures = {"steps": summary.steps, "seconds": round(summary.seconds)}
    if stage.stage in STREAM_STAGES:
        figures["unjudged, rule-generated pairs"] = summary.rows
    else:
        figures |= {"rows": summary.rows, "left out as too long": summary.too_long}
    if summary.judge_share is not None:
        figures["percent of the time waiting for the judge"] = round(100 * summary.judge_share)
    return figures | {title: curve for title, curve in curves.items() if curve}


def _funnel(folder: Path) -> dict[str, Any]:
    """Curation's counts. A folder that has moved may lack them."""
    try:
        return dict(json.loads(read_text(folder / "data" / "funnel.json")))
    except (UserError, ValueError, TypeError):
        return {}
