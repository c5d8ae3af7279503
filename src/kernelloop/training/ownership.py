"""Whose a training folder is: the record of each start, and what may differ between one start and the next."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.core.journal import Journal, read_journal
from kernelloop.core.progress import say
from kernelloop.core.record import Record
from kernelloop.core.resume import Change, Keys, guard
from kernelloop.policy.checkpoint import check_shipped_base
from kernelloop.training import output
from kernelloop.training.config import Scratch, TrainConfig
from kernelloop.training.launch import is_main_rank
from kernelloop.training.provenance import Provenance

LENGTH = ("max_steps", "num_train_epochs", "max_seconds")
WATCHING = """
    eval_strategy eval_steps eval_delay eval_on_start eval_data eval_tasks eval_judge num_generations_eval
    per_device_eval_batch_size metric_for_best_model greater_is_better logging_strategy logging_steps
    logging_first_step report_to run_name save_strategy save_steps save_seconds save_total_limit keep_steps
    keep_optimizer allow_change ahead
""".split()  # noqa: SIM905
"""These say what is measured, logged and saved, and change nothing that is learned."""
_MEANT = "if that is meant, set allow_change (--allow_change); if not, change it back or choose another output"


class RunStart(Record):
    """A row of `settings.jsonl`, added whenever a run starts with something changed. Format 1 has only settings."""

    version: int = Field(default=2, ge=1, le=2)
    settings: dict[str, Any]
    held_out: int = 0
    """How many rows of the data validation has taken."""
    made_by: Provenance = Provenance()
    started: str | None = None
    from_step: int | None = None


def starts(folder: Path) -> list[RunStart]:
    return [validate(RunStart, row, str(folder / output.SETTINGS)) for row in read_journal(folder / output.SETTINGS)]


def may_change(folder: Path, config: TrainConfig, extend: bool = True) -> Keys:
    """The keys in which `config` may differ from the run in `folder`. Its length may, down to what it has done."""
    keys, done = [*WATCHING], output.reached(folder)
    if config.allow_change:
        keys.append("reward")
    if extend and _steps_left(config, done) >= 0:
        keys += ["max_steps", "num_train_epochs"]
    if extend and (config.max_seconds is None or config.max_seconds >= done.seconds):
        keys.append("max_seconds")
    return dict.fromkeys(keys, True)


def finished(folder: Path, config: TrainConfig) -> output.Summary | None:
    """The summary of the run in `folder`, unless it has not ended or `config` extends it."""
    summary = output.read_summary(folder)
    if summary is None or not (earlier := starts(folder)):
        return summary
    done, values = output.reached(folder), config.model_dump(mode="json")
    same = all(earlier[-1].settings.get(key) == values.get(key) for key in LENGTH)
    time_left = config.max_seconds is None or config.max_seconds > done.seconds
    return None if not same and time_left and _steps_left(config, done) > 0 else summary


def _steps_left(config: TrainConfig, done: output.Reached) -> float:
    """In steps or in epochs, whichever limits the run: only its sign has a meaning."""
    if (steps := config.options.get("max_steps", -1)) > 0:
        return float(steps - done.step)
    return round(config.options.get("num_train_epochs", 3) - done.epoch, 6)


@contextmanager
def claim(
    folder: Path,
    config: TrainConfig,
    model: str | Scratch,
    data: str,
    unrecorded: Keys | None = None,
    *,
    held_out: int = 0,
    made_by: Provenance | None = None,
) -> Iterator[None]:
    """Hold `folder` for one run, and refuse it if it holds the work of another. `data` is text that identifies it.

    A finished run that `config` extends is reopened. The keys in `unrecorded` may change, and are not saved.
    """
    if not is_main_rank():
        yield
        return
    models = ("*config.json", "base", output.BEST, output.KEPT, output.RESUME)
    holds_model = output.checkpoints(folder) or any(any(folder.glob(pattern)) for pattern in models)
    if holds_model and not (folder / output.SETTINGS).exists() and not (folder / output.SUMMARY).exists():
        raise UserError(f"{folder} holds a model that kernelloop did not train there: choose another output")
    if isinstance(model, str) and output.has_progress(folder) and not finished(folder, config):
        check_shipped_base(output.last_checkpoint(folder) or folder, model)
    if isinstance(model, str) and Path(model).is_dir():
        model = os.path.relpath(model, folder)  # So that a run's folder can move.
    settings = config.model_copy(update={"model": model, "data": hashlib.sha256(data.encode()).hexdigest()[:16]})
    with Journal(folder / output.SETTINGS) as journal:
        values = settings.model_dump(mode="json", exclude={**(unrecorded or {}), "allow_change": True})
        start = RunStart(settings=values, held_out=held_out, made_by=made_by or Provenance.now())
        earlier = next(reversed(starts(folder)), None)
        if earlier and output.has_progress(folder):
            _guard(folder, earlier, start, settings, {**(unrecorded or {}), **may_change(folder, config)})
        elif earlier:  # It never saved, so it starts anew.
            for name in (output.BEST, output.KEPT, output.VALIDATED, output.ROLLOUTS):
                shutil.rmtree(folder / name, ignore_errors=True)
        if not finished(folder, config):
            if summary := output.read_summary(folder):
                _extend(folder, summary, config)
            output.drop_unsealed(folder)
            if earlier is None or start != earlier.model_copy(update={"started": None, "from_step": None}):
                when = {"started": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "from_step": output.reached(folder).step}
                journal.append(start.model_dump(mode="json") | when)
        elif earlier and any(earlier.settings.get(key) != values.get(key) for key in LENGTH):
            done = output.reached(folder)
            say(f"{folder} has made {done.step:,} steps in {done.seconds:.0f} s, which is all that its limits allow")
        yield


def _guard(folder: Path, earlier: RunStart, start: RunStart, settings: TrainConfig, free: Keys) -> None:
    def refusal(change: Change) -> str:
        advice = _MEANT if change.key.startswith("reward.") else "choose another output"
        if change.key in LENGTH:
            done = output.reached(folder)
            advice = f"it has gone further than that already, with {done.step:,} steps in {done.seconds:,.1f} s"
        return f"{folder} holds a run with other settings ({change}): {advice}"

    guard(earlier.settings, settings, refusal, free)
    if earlier.held_out != start.held_out:
        advice = "validate as it did" if earlier.held_out else "give eval_data, since it has trained on all of them"
        raise UserError(
            f"{folder} holds a run that kept {earlier.held_out:,} rows of its data for validation, and it would now be "
            f"{start.held_out:,}: {advice}"
        )
    breaks = start.made_by.breaks(earlier.made_by)
    if breaks and not settings.allow_change:
        raise UserError(f"{folder} holds a run with other rewards ({'; '.join(breaks)}): {_MEANT}")
    if not finished(folder, settings) and (changed := breaks + start.made_by.drifts(earlier.made_by)):
        say(f"warning: the run continues, though {'; '.join(changed)}")


def _extend(folder: Path, summary: output.Summary, config: TrainConfig) -> None:
    if not output.can_resume(folder, summary):
        if config.options.get("fsdp"):
            raise UserError(f"{folder} has not kept its sharded state: start a new run, with this folder as its model")
        say(f"warning: {folder} has not kept its optimiser, so the run goes on from its weights with a new one")
    output.reopen(folder, summary)
