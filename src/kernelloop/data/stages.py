"""Curation as five stages, each of which reads the files before it and continues where it stopped."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from kernelloop.core.config import load_config
from kernelloop.core.errors import UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.resume import guard
from kernelloop.data import records
from kernelloop.data.answering import generate
from kernelloop.data.card import CARD
from kernelloop.data.config import CurateConfig
from kernelloop.data.export import export
from kernelloop.data.folder import Folder, has, opened
from kernelloop.data.imported import with_run_defaults
from kernelloop.data.judging import judge_samples
from kernelloop.data.records import TaskRow
from kernelloop.data.screening import gather_tasks
from kernelloop.data.select import select_file
from kernelloop.data.tables import write_table
from kernelloop.policy import open_model
from kernelloop.policy.prompt import style_of
from kernelloop.sandbox import Judge

CurationStage = Literal["tasks", "generate", "judge", "select", "export"]
STAGES: tuple[CurationStage, ...] = get_args(CurationStage)

CONFIG = "curate.yaml"
MAY_CHANGE = dict.fromkeys(["teacher", "judge_seconds", "retime", "select", "noise", "repairs"], True)
MAY_CHANGE |= dict.fromkeys(["rl_pass_rate", "rl_reasoning_tokens", "format", "validation_share", "plots"], True)
_WRITES = {"tasks": records.TASKS, "generate": records.SAMPLES, "judge": records.JUDGED, "select": records.SELECTED}


def curate(
    config: CurateConfig, judge: Judge | None, output_dir: str | Path, stages: Sequence[CurationStage] = STAGES
) -> None:
    """Write `sft.jsonl`, `rl_tasks.jsonl`, `test_tasks.jsonl`, `funnel.json` and a card. See `needs_a_judge`."""
    path, config = Path(output_dir), with_run_defaults(config)
    check_folder(config, path, stages)
    if judge is None and needs_a_judge(config, stages):
        raise ValueError("these stages need a judge")
    if config.teacher and "generate" in stages:
        style = style_of(open_model(config.teacher))
        if style not in ("source", config.prompt_style):
            raise UserError(f"the teacher was trained on prompts of the style '{style}': set prompt_style={style}")
    with opened(path, config.format == "parquet") as folder:
        values = config.model_dump(mode="json").items()
        write_atomic(path / CONFIG, (f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in values))
        for stage in stages:
            if stage == "generate":
                generate(config, judge, folder)
            elif stage == "select":
                _select(config, folder)
            elif stage == "export":
                export(config, folder)
            elif judge:
                (gather_tasks if stage == "tasks" else judge_samples)(config, judge, folder)


def curate_again(config: CurateConfig, tasks: Sequence[TaskRow], judge: Judge, path: Path, writer: bool) -> None:
    """New pairs for tasks that a curation has gathered: from `config`'s teacher and, with `writer`, the writer too."""
    only_pairs = {"tasks": 0, "rl_tasks": None, "imports": (), "rl_pass_rate": None, "rl_reasoning_tokens": None}
    config = config.model_copy(update=only_pairs | {"format": "jsonl", "validation_share": 0.0, "plots": False})
    with opened(path, parquet=False) as folder:
        write_table(folder / records.TASKS, lambda: (row.model_dump(mode="json") | {"split": "train"} for row in tasks))
        if writer:  # First, so that its answers have verdicts even if the time for judging runs out.
            generate(config.model_copy(update={"teacher": None}), judge, folder)
        generate(config, judge, folder)
        judge_samples(config, judge, folder)
        _select(config, folder)
        export(config, folder)


def needs_a_judge(config: CurateConfig, stages: Sequence[CurationStage]) -> bool:
    judges_answers = config.teacher is not None or config.writer == "search"
    return "tasks" in stages or "judge" in stages or ("generate" in stages and judges_answers)


def check_folder(config: CurateConfig, folder: Path, stages: Sequence[CurationStage]) -> None:
    """Refuse to mix two runs in one folder, to overwrite a stranger's file, or to run a stage too early."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    if not (folder / CONFIG).exists():
        if own := next((name for name in (CARD, records.TASKS) if has(folder, name)), None):
            raise UserError(f"{folder} holds a {own} but no {CONFIG}: choose another output")
    elif has(folder, records.TASKS):
        guard(
            load_config(CurateConfig, folder / CONFIG).model_dump(mode="json"),
            with_run_defaults(config),
            lambda change: f"{folder} was curated with {change.key}: {change.was}; keep that, or choose another output",
            MAY_CHANGE,
        )
    for earlier in STAGES[: STAGES.index(stages[0])]:
        if not has(folder, _WRITES[earlier]):
            raise UserError(f"{folder} has no {_WRITES[earlier]}: run the stage '{earlier}' first")


def _select(config: CurateConfig, folder: Folder) -> None:
    judged, selected = folder / records.JUDGED, folder / records.SELECTED
    if not judged.stat().st_size:  # Tasks without answers still serve RL.
        write_atomic(selected, "")
        return
    select_file(judged, selected, config.select, folder.rejects, noise=config.noise, seed=config.seed)
    folder.rejects.save()
