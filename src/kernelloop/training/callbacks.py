"""What the trainers lack: a wall-clock budget, checkpoints that are known to be whole, a log and a progress bar."""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object, wait_for_everyone
from transformers import TrainerCallback

from kernelloop.core.errors import UserError
from kernelloop.core.files import write_atomic
from kernelloop.core.journal import Journal, read_journal
from kernelloop.core.progress import Progress, say
from kernelloop.training import stopping
from kernelloop.training.config import TrainConfig
from kernelloop.training.output import LOG, packings, seal

STOP_FILE = "KERNELLOOP_STOP_FILE"
"""Names a file. Once that exists, training saves and stops. A signal would not get through every launcher."""
REWARM_STEPS = 50
VALIDATION_SHOWN = ("eval_loss", "eval_reward", "eval_judge/correct", "eval_judge/speedup")


class ClockCallback(TrainerCallback):
    """Saves and stops by the clock, only every `stride` steps so that no generated batch is thrown away."""

    def __init__(self, config: TrainConfig, spent: float, stride: int) -> None:
        self.budget, self.save_seconds, self.stride = config.max_seconds, config.save_seconds, stride
        self.seconds = self._saved = self._stride_began = spent
        self._origin, self._stopping, self._due, self._strides = 0.0, False, False, 0
        self._saves_last = config.keep_optimizer or config.keeps_checkpoints

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._origin = time.monotonic() - self.seconds
        if self.budget is None:
            return
        scheduler = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])
        if not hasattr(scheduler, "lr_lambdas"):
            raise UserError("max_seconds needs a learning rate that depends on the step alone, such as cosine")
        warmup, steps_a_second = args.get_warmup_steps(state.max_steps), state.max_steps / self.budget

        def hurried(schedule: Callable[[int], float]) -> Callable[[int], float]:
            def factor(step: int) -> float:
                by_clock = min(int(self._stride_began * steps_a_second), state.max_steps - 1)
                return schedule(step if step < warmup else max(step, by_clock))

            return factor

        scheduler.lr_lambdas = [hurried(schedule) for schedule in scheduler.lr_lambdas]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._read_clock()
        if state.global_step % self.stride == 0:
            stride_seconds, self._stride_began = self.seconds - self._stride_began, self.seconds
            if self.budget is not None and self.seconds + stride_seconds / 2 >= self.budget:
                control.should_training_stop = True
            if self.seconds - self._saved >= self.save_seconds:
                control.should_save = True
            if os.environ.get(STOP_FILE) and not control.should_training_stop:
                self._stopping = any(gather_object([Path(os.environ[STOP_FILE]).exists()]))
                if self._stopping:
                    control.should_save = True
            # The first stride of a start may hold a compilation, and says nothing of the next.
            if stopping.due(within=stride_seconds if self._strides else 0) and not control.should_training_stop:
                self._due = control.should_save = True
            self._strides += 1
        if control.should_training_stop:
            control.should_log, control.should_save = True, self._saves_last
            control.should_evaluate = args.eval_strategy == "steps"  # By the epoch, the trainer does so next.

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._read_clock()

    def _read_clock(self) -> None:
        self.seconds = max(gather_object([time.monotonic() - self._origin]))  # All ranks must decide alike.

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = self.seconds
        wait_for_everyone()
        if args.should_save:
            seal(Path(args.output_dir) / f"checkpoint-{state.global_step}", self.seconds)
        if self._due:
            raise stopping.stopped(f"Step {state.global_step:,} is saved in {args.output_dir}. ")
        if self._stopping:
            wait_for_everyone()  # The launcher ends every rank as soon as one has left.
            raise UserError(
                f"training stopped, since {os.environ[STOP_FILE]} exists. Step {state.global_step} is saved: "
                "without that file, the same command continues from there"
            )


class Rewarm(TrainerCallback):
    """After a pack, the new optimiser knows nothing of the gradients, so the learning rate warms up again."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        scheduler = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])
        moved = max((row.step for row in packings(Path(args.output_dir))), default=None)
        steps = min(args.get_warmup_steps(state.max_steps), REWARM_STEPS) if hasattr(scheduler, "lr_lambdas") else 0
        if moved == state.global_step and args.should_log:
            warming = f", and {steps} steps of warm-up" if steps else ""
            say(f"The run was packed at step {moved:,}: it goes on from 16-bit weights, with a new optimiser{warming}")
        if moved is not None and steps:

            def warmed(schedule: Callable[[int], float]) -> Callable[[int], float]:
                return lambda step: schedule(step) * min(1.0, max(1, step - moved + 1) / steps)

            scheduler.lr_lambdas = [warmed(schedule) for schedule in scheduler.lr_lambdas]


class NewLimits(TrainerCallback):
    """A checkpoint holds the intervals and the learning rate of the settings that saved it. This puts today's in.

    It comes after the callbacks that change the schedule.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        state.compute_steps(args, state.max_steps)
        scheduler = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])
        if state.global_step and hasattr(scheduler, "lr_lambdas"):
            step = scheduler.last_epoch = scheduler.last_epoch or state.global_step
            rates = [rate * factor(step) for rate, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)]
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
            scheduler._last_lr = rates  # The trainer logs this one.


class RunLog(TrainerCallback):
    """Appends each log to `log.jsonl` as it comes, with the seconds so far and `spent`, some of their parts."""

    def __init__(self, stack: ExitStack, clock: ClockCallback, spent: Callable[[], dict[str, float]]) -> None:
        self.stack, self.clock, self.spent = stack, clock, spent

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Steps after the checkpoint are made again, so their rows go."""
        path, step = Path(args.output_dir) / LOG, state.global_step
        rows = [row for row in read_journal(path) if step and row.get("step", 0) <= step]
        rows = rows or [{"version": 1} | row for row in history(state)]
        write_atomic(path, (json.dumps(row) + "\n" for row in rows))
        self.journal = self.stack.enter_context(Journal(path))

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if row := _public(state.log_history[-1]):
            seconds = self.clock.seconds + row.get("eval_runtime", 0.0)  # The clock is read after this log.
            self.journal.append(
                {"version": 1, **row, "max_steps": state.max_steps, "seconds": seconds, "spent": self.spent()}
            )


def history(state: Any) -> list[dict[str, Any]]:
    """The logs of training and of validation."""
    return [row for row in map(_public, state.log_history) if row]


def _public(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN. The trainer's closing log is left out."""
    if not {"loss", "eval_runtime"} & row.keys():
        return {}
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


class ProgressBar(TrainerCallback):
    """Shows the steps, and the latest of the metrics that `shown` maps to a format."""

    def __init__(self, stack: ExitStack, title: str, shown: dict[str, str]) -> None:
        self.stack, self.title, self.shown = stack, title, shown

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step:
            say(f"{self.title}: continuing from step {state.global_step}")
        self.progress = self.stack.enter_context(Progress(self.title, state.max_steps, state.global_step))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress.advance()

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if notes := [text.format(logs[key]) for key, text in self.shown.items() if logs.get(key) is not None]:
            self.progress.advance(0, ", ".join(notes))

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        found = parts["metrics"]
        if scores := [f"{key} {found[key]:.4g}" for key in VALIDATION_SHOWN if found.get(key) is not None]:
            say(f"{self.title}: validation at step {state.global_step}: {', '.join(scores)}")
