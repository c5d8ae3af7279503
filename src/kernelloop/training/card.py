"""A model's card, from the files of its run and from reports. It is published, so it shows no path or address."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kernelloop.core.errors import UserError
from kernelloop.core.files import read_jsonl, read_text
from kernelloop.core.markdown import plain, table
from kernelloop.policy import LocalModel
from kernelloop.tasks.suite import natural
from kernelloop.training.card_scores import READY, looped_sameness, scores
from kernelloop.training.output import PACKED, STREAM, STREAM_STAGES, SUMMARY, packings, reached, read_summary

CARD, RECIPE = "README.md", "recipe.yaml"
USE = """\
It expects kernelloop's prompt, in the style that it was trained on. Its kernels can be wrong, so use it with the
judge:

```sh
kernelloop write task.py --model THIS_MODEL --output kernel.py
```"""
STYLES = {
    "source": "Its prompt style is `source`: a task's text and its traced ops.",
    "graph": "Its prompt style is `graph`: a task's graph, and nothing of its text.",
}
UNSCORED = "No scores were given for this card."
FROM_RULES = (
    "It learned from a rule-based writer, whose reasoning and code are rule-generated. It shows that the pipeline "
    "learns, and is no expert: expect it to fail on operators, dtypes, sizes and styles that the writer's tasks lack."
)


def run_card(stage: str, step: int, base: str | None) -> str:
    """The card in a run's own folders, where `base` is the model under an adapter. `kernelloop export` says more."""
    adapter = [f"It is a LoRA adapter for {plain(_on_the_hub(base) or Path(base).name)}."] if base else []
    trained = f"It has had {step:,} steps of {stage}. `kernelloop export` gives it a card with its data and scores."
    return "\n\n".join([*_opening(base, None, "peft" if base else "transformers"), *adapter, trained]) + "\n"


def _on_the_hub(name: str | None) -> str | None:
    return name if name and not Path(name).exists() else None


def _opening(base: str | None, licence: str | None, library: str = "transformers") -> list[str]:
    head = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["kernelloop", "triton"]}
    head |= {key: value for key, value in {"license": licence, "base_model": _on_the_hub(base)}.items() if value}
    return [_front(head), "# A model that writes GPU kernels", USE]


def _front(head: dict[str, Any]) -> str:
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in head.items()), "---"])


def card_files(name: str, base: str | None, licence: str | None, reports: Sequence[Path]) -> dict[str, str]:
    """The card, and beside it the recipe if `name` is a stage of `kernelloop run`.

    A stream's stage keeps its records too, so that it can take that stage's place in another run.
    """
    folder = Path(name).resolve()
    records = (SUMMARY, STREAM, PACKED) if (folder / STREAM).exists() else ()
    files = {file: read_text(folder / file) for file in records if (folder / file).exists()}
    if (folder / CARD).is_file() and (folder / RECIPE).is_file():  # It was exported before, and its run may be gone.
        return files | {RECIPE: read_text(folder / RECIPE), CARD: _amended(folder, licence, reports)}
    parts = _opening(base, licence)
    held_out = None
    parts.append(STYLES[LocalModel(name).prompt_style])
    if base:
        parts.append(f"It is a LoRA adapter merged into {plain(_on_the_hub(base) or Path(base).name)}.")
    if summary := read_summary(folder):
        supervised = STREAM_STAGES.get(folder.name, "pre-training").lower() if records else "SFT"
        stage = supervised if summary.judge_share is None else "GRPO"
        parts.append(f"Its last stage was {stage}: {summary.steps:,} steps on {summary.rows:,} rows.")
    run = folder.parents[2] if folder.match("rounds/*/sft") else folder.parent
    if summary and folder.name in (*STREAM_STAGES, "sft", "grpo") and (journal := run / "recipe.jsonl").exists():
        with _reading(journal):
            recipe = _public([row["recipe"] for _, row in read_jsonl(journal)][-1])
            stages = _stages(run, recipe, folder)
            parts += _training(stages, recipe)
            if folder.name in STREAM_STAGES:
                parts += ["## Data", FROM_RULES, _left_out(recipe["curate"]["exclude"])]
            elif (run / "data" / "funnel.json").exists():
                parts += _data(run / "data" / "funnel.json")
            parts += _further_data(stages, recipe)
            if (held_out := _held_out(recipe)) is not None:
                parts.append(looped_sameness())
        files[RECIPE] = yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None, width=120)
    parts += [_scores(report, held_out) for report in reports] or [UNSCORED]
    return files | {CARD: "\n\n".join(parts) + "\n"}


def _amended(folder: Path, licence: str | None, reports: Sequence[Path]) -> str:
    """An exported model's card, with another licence and the scores that it lacks."""
    card = read_text(folder / CARD)
    if licence:
        with _reading(folder / CARD, "card"):
            _, head, body = card.split("---", 2)
            card = _front(yaml.safe_load(head) | {"license": licence}) + body
    for report in reports:
        with _reading(folder / RECIPE):
            held_out = _held_out(yaml.safe_load(read_text(folder / RECIPE)))
        if (section := _scores(report, held_out)) not in card:
            card = f"{card.strip().removesuffix(UNSCORED).strip()}\n\n{section}\n"
    return card


@contextmanager
def _reading(path: Path, name: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        raise UserError(f"{path} is not a {name or path.name} of kernelloop") from None


class _Stage(NamedTuple):
    """A stage of a recipe that trained."""

    title: str
    folder: Path
    seed: int


def _stages(run: Path, recipe: dict[str, Any], last: Path) -> list[_Stage]:
    """Those that led to the model in `last`."""
    found = [
        _Stage(title, run / name, recipe[name]["seed"]) for name, title in STREAM_STAGES.items() if recipe.get(name)
    ]
    found.append(_Stage("SFT", run / "sft", recipe["sft"]["seed"]))
    if rounds := recipe.get("rounds"):
        numbers = range(1, rounds["count"] + 1)
        found += [_Stage(f"Round {n}", run / f"rounds/{n}/sft", rounds["sft"]["seed"]) for n in numbers]
    found.append(_Stage("GRPO", run / "grpo", recipe["grpo"]["seed"]))
    return found[: next((place for place, stage in enumerate(found, 1) if stage.folder == last), None)]


def _training(stages: list[_Stage], recipe: dict[str, Any]) -> list[str]:
    rows = [
        (stage.title, summary.steps, summary.rows, f"{summary.seconds / 60:.1f}", str(stage.seed))
        for stage in stages
        if (summary := read_summary(stage.folder))
    ]
    start = plain(recipe["model"]) if isinstance(recipe["model"], str) else "random weights"
    settings = f"[{RECIPE}]({RECIPE}) has every setting; curation's seed was {recipe['curate']['seed']}"
    head = ("stage", "steps", "rows", "minutes", "seed")
    moves = [
        f"{stage.title} at step {row.step:,}"
        for stage in stages
        for row in packings(stage.folder)
        if row.weights == "16-bit" and (stage is not stages[-1] or row.step < reached(stage.folder).step)
    ]
    moved = [f"The run was packed as 16-bit weights, and went on with a new optimiser: {'; '.join(moves)}."]
    return ["## Training", f"It started from {start}. {settings}.", table(head, rows), *(moved if moves else [])]


def _data(path: Path) -> list[str]:
    with _reading(path):
        funnel = json.loads(read_text(path))
        pairs, origins = _by_origin(funnel)
        where = plain(", ".join(funnel["gpus"])) or "a CPU. Nothing was timed, so it has learned nothing of speed"
        if funnel["gpus"] and (untimed := funnel.get("untimed_pairs")):
            where += f" but for {untimed:,} small ones, which a CPU checked"
        parts = ["## Data", f"The judge accepted {pairs} pairs, on {where}."]
        if origins == {"rule-generated"}:
            parts.append(FROM_RULES)
        parts.append(_left_out(funnel["suites"]))
        shared = {match.rpartition(": ")[2] for match in funnel["single_operators"].values() if ": " in match}
    listed = plain(", ".join(sorted(shared, key=natural)))
    singles = f"It was trained on the operators of these tasks, and so of others that are the same operator: {listed}."
    return [*parts, singles] if shared else parts


def _left_out(suites: Sequence[str] | None) -> str:
    if not suites:
        return "Its tasks were not held against any evaluation suite."
    names = plain(", ".join(map(_public, suites)))
    return f"Tasks with the graph of a task in {names} were dropped, unless they are a single operator."


def _further_data(stages: list[_Stage], recipe: dict[str, Any]) -> list[str]:
    """What the streams and the rounds added to the curated pairs, and which architectures no stage saw."""
    parts = [_stream(stage, recipe[stage.folder.name]) for stage in stages if stage.folder.name in STREAM_STAGES]
    if parts:
        parts[-1] += " Nearly every single operator stands among such pairs, so count none as unseen."
    for stage in stages:
        if stage.title.startswith("Round") and (path := stage.folder.parent / "data" / "funnel.json").exists():
            with _reading(path):
                funnel = json.loads(read_text(path))
                pairs, repairs = _by_origin(funnel)[0], funnel["repair_pairs"]
            parts.append(f"{stage.title} added {pairs} pairs, {repairs:,} of them repairs.")
    if left_out := recipe["curate"].get("decoder_leave_out"):
        parts.append(f"No synthesised task had the combination of features of {plain(' or '.join(left_out))}.")
    return parts


def _stream(stage: _Stage, config: dict[str, Any]) -> str:
    said = f"{stage.title}'s pairs were rule-generated and unjudged."
    if (label := stage.folder / STREAM).exists():
        with _reading(label):
            sample = json.loads(read_text(label))["sample"]
            said += f" Of a sample of {sample['pairs']:,}, the judge accepted {sample['correct']:,}."
            if unchecked := sample["statuses"].get("unchecked"):
                said += f" It only compiled {unchecked:,} more, which were too large to run there."
    if (repeats := config.get("repeats", 1)) > 1:
        said += f" Each pair was trained on {repeats} times."
    return said


def _held_out(recipe: dict[str, Any]) -> list[str] | None:
    """The architectures that training left out, or None if it had no decoder tasks."""
    draws = ((recipe.get(name) or {}).get("draw", {}) for name in STREAM_STAGES)
    streamed = [family for draw in draws for family in draw.get("families", ())]
    if "decoder" in streamed or (recipe["curate"]["tasks"] > 0 and "decoder" in recipe["curate"]["families"]):
        return list(recipe["curate"].get("decoder_leave_out") or ())
    return None


def _by_origin(funnel: dict[str, Any]) -> tuple[str, set[str]]:
    """The counts of pairs as text, and their origins."""
    origins = Counter[str]()
    for row in funnel["authors"]:
        origins[row["origin"]] += row["pairs"]
    return " and ".join(f"{count:,} {plain(origin)}" for origin, count in origins.items()), set(origins)


def _scores(path: Path, held_out: Sequence[str] | None) -> str:
    with _reading(path, "report.json"):
        report = json.loads(read_text(path))
        names = [*report["models"]]
        shown = dict(zip(names, map(_public, names), strict=True))
        if len(set(shown.values())) < len(names):  # Such as two runs' last stages.
            shown = {name: name if name in READY else f"{shown[name]} ({n})" for n, name in enumerate(names, 1)}
        report["models"] = {shown[name]: whole for name, whole in report["models"].items()}
        for gain in report.get("gains", ()):
            gain["model"], gain["over"] = shown[gain["model"]], shown[gain["over"]]
        return "\n\n".join([f"## Scores on {plain(_public(report['suite']))}", *scores(report, held_out)])


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items() if key != "extra"}
    if isinstance(value, list):
        return [*map(_public, value)]
    if isinstance(value, str) and re.match(r"\w+://", value):
        return None
    return Path(value).name if isinstance(value, str) and value.startswith(("/", ".", "~")) else value
