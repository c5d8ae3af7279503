"""The scripts `sft/train.py`, `rl/grpo.py` and `rewards/score.py`."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field

from kernelloop.cli.common import CHECKS, errors_as_lines
from kernelloop.core.config import override, read_yaml, validate
from kernelloop.core.errors import UserError
from kernelloop.core.files import read_jsonl
from kernelloop.core.progress import say
from kernelloop.core.record import Record
from kernelloop.data import CurateConfig
from kernelloop.data.records import RL_TASKS, SFT_SAMPLES
from kernelloop.rewards import RewardConfig, reward
from kernelloop.rl import GrpoConfig, train_grpo
from kernelloop.sandbox import Settings, Verdict
from kernelloop.sft import SftConfig, train_sft
from kernelloop.tasks import Task
from kernelloop.tasks.suite import load_suite
from kernelloop.training.config import Model, TrainConfig, check_model, name_or
from kernelloop.training.held_out import curated_tasks
from kernelloop.training.inputs import LazyJudge, curated
from kernelloop.training.launch import is_main_rank, spare_gpus
from kernelloop.training.output import BEST, Summary, read_best

Config = TypeVar("Config", bound=TrainConfig)

# The flags that all commands that judge have.
_JUDGE_KEYS = ("device", "timeout", "protocol", "baseline", *CHECKS, "outage_seconds", "unsafe_no_jail")
_JUDGE_FLAGS = {"judge": "judge.url"} | {name: f"judge.{name}" for name in _JUDGE_KEYS}


class TrainingJob(Record):
    """What is trained on what, and where it goes. All other keys of the file belong to the trainer."""

    model: Model
    data: Annotated[str | CurateConfig, name_or(CurateConfig)]
    """A file, a folder that curation wrote, or settings to curate with first. For GRPO, also any suite."""
    output_dir: str = Field(min_length=1, coerce_numbers_to_str=True)
    judge: Settings = Settings()

    def file(self, name: str, judge: LazyJudge) -> Path:
        if isinstance(self.data, CurateConfig):
            return curated(self.data, judge, Path(self.output_dir) / "data", name)
        return Path(self.data) / name if Path(self.data).is_dir() else Path(self.data)

    def tasks(self, judge: LazyJudge) -> list[Task]:
        if isinstance(self.data, CurateConfig) or (Path(self.data) / RL_TASKS).exists():
            return load_suite(self.file(RL_TASKS, judge))
        on_cpu = self.data.startswith("decoder") and not Path(self.data).exists() and self.judge.device == "cpu"
        return load_suite(self.data, size="tiny" if on_cpu else None)


@errors_as_lines()
def sft(argv: Sequence[str] | None = None) -> None:
    job, config = _parse(SftConfig, "Fine-tune a model on judged kernels.", argv)
    with LazyJudge(job.judge) as judge:
        data = job.file(SFT_SAMPLES, judge)
    with LazyJudge(spare_gpus(job.judge)) as judge:
        _report(job, train_sft(config, job.model, data, Path(job.output_dir), job.judge.device, judge))


@errors_as_lines()
def grpo(argv: Sequence[str] | None = None) -> None:
    job, config = _parse(GrpoConfig, "Train a model with GRPO, rewarded by the judge.", argv)
    with LazyJudge(config.judge_settings(job.judge)) as judge:
        tasks = job.tasks(judge)
        if not is_main_rank():
            judge.close()  # This rank may have curated. In training, all share the first rank's judge.
        shared = judge() if is_main_rank() else None
        held_out = curated_tasks(job.file(RL_TASKS, judge).parent) if config.validates else []
        _report(job, train_grpo(config, job.model, tasks, shared, Path(job.output_dir), job.judge.device, held_out))


@errors_as_lines()
def score(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the reward of each verdict, one a line.")
    parser.add_argument("verdicts", nargs="?", default="/dev/stdin", help="JSON Lines (default: standard input)")
    parser.add_argument("--config", default="ours", help="a YAML file of reward settings, or a preset")
    args = parser.parse_args(argv)
    config = validate(RewardConfig, args.config, args.config)
    for number, row in read_jsonl(args.verdicts):
        fields = {key: value for key, value in row.items() if key in Verdict.model_fields}
        print(json.dumps(reward(validate(Verdict, fields, f"{args.verdicts}, line {number}"), config)))


def load(kind: type[Config], path: str | Path, flags: Sequence[str] = ()) -> tuple[TrainingJob, Config]:
    values = override(read_yaml(path), _overrides(flags))
    source = f"{path} with its flags" if flags else str(path)
    job = {key: values.pop(key) for key in TrainingJob.model_fields if key in values}
    config = validate(kind, values, source)
    return validate(TrainingJob, job, source), config


def _parse(kind: type[Config], description: str, argv: Sequence[str] | None) -> tuple[TrainingJob, Config]:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Any key of the file is also a flag: --output_dir runs/a --learning_rate 1e-4 --lora.rank 8. "
        "Run again, it continues. docs/training.md lists the keys.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="a YAML file")
    known, flags = parser.parse_known_args(argv)
    job, config = load(kind, known.config, flags)
    check_model(job.model, config.lora)
    config.check(job.judge.device)
    return job, config


def _overrides(flags: Sequence[str]) -> list[str]:
    """`--key value`, `--key=value` and a bare `--key`, each as `key=value`."""
    found: list[list[str]] = []
    for word in flags:
        if word.startswith("--"):
            key, *value = word[2:].split("=", 1)
            key = key.replace("-", "_")
            found.append([_JUDGE_FLAGS.get(key, key), *value])
        elif found and len(found[-1]) == 1:
            found[-1].append(word)
        else:
            raise UserError(f"unexpected argument '{word}': flags have the form --key value")
    return [f"{key}={_quoted(key, value[0]) if value else 'true'}" for key, *value in found]


def _quoted(key: str, value: str) -> str:
    """A path stays as it was typed, even if it looks like a number or holds ` #` or `: `."""
    is_path = key in ("output_dir", "model", "data", "eval_data") and not re.fullmatch(r"\{.*\}", value)
    return "'" + value.replace("'", "''") + "'" if is_path else value


def _report(job: TrainingJob, summary: Summary) -> None:
    if is_main_rank():
        waiting = "" if summary.judge_share is None else f", {summary.judge_share:.0%} of it waiting for the judge"
        say(f"The model is in {job.output_dir} ({summary.steps:,} steps in {summary.seconds:.0f} s{waiting})")
        if best := read_best(Path(job.output_dir)):
            say(f"The best, of step {best.step:,} ({best.metric} {best.value:.4g}), is in {Path(job.output_dir, BEST)}")
