"""What the trainers lack: a wall-clock budget, checkpoints that are known to be whole, and our progress bar."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object, wait_for_everyone
from transformers import TrainerCallback

from kernelloop.core.errors import UserError
from kernelloop.core.progress import Progress, say
from kernelloop.training.config import TrainConfig
from kernelloop.training.output import seal


class ClockCallback(TrainerCallback):
    """Saves and stops by the clock, only every `stride` steps so that no generated batch is thrown away."""

    def __init__(self, config: TrainConfig, spent: float, stride: int) -> None:
        self.budget, self.save_seconds, self.stride = config.max_seconds, config.save_seconds, stride
        self.seconds = self._saved = self._stride_began = spent
        self._origin = 0.0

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
        self.seconds = max(gather_object([time.monotonic() - self._origin]))  # All ranks must decide alike.
        if state.global_step % self.stride == 0:
            stride_seconds, self._stride_began = self.seconds - self._stride_began, self.seconds
            if self.budget is not None and self.seconds + stride_seconds / 2 >= self.budget:
                control.should_training_stop = True
            if self.seconds - self._saved >= self.save_seconds:
                control.should_save = True
        if control.should_training_stop:
            control.should_log, control.should_save = True, False  # The final model is saved next.

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = self.seconds
        wait_for_everyone()
        if args.should_save:
            seal(Path(args.output_dir) / f"checkpoint-{state.global_step}", self.seconds)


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
