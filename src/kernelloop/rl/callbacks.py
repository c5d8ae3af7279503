"""What GRPO adds to a checkpoint, to the trackers, and to the user's screen."""

import html
import json
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from kernelloop.core.files import read_text, write_atomic
from kernelloop.core.progress import say
from kernelloop.rewards import JudgeReward
from kernelloop.rewards.groups import Rollout
from kernelloop.rl.sampler import TaskSampler
from kernelloop.training.output import GENERATING, WAITING, last_checkpoint, read_summary

STATE = "rollouts.json"
COLUMNS = ("task", "status", "reward", "speedup", "message", "reply")
SAMPLES, SAMPLE_CHARS = 8, 20_000
MAX_GAP = 0.1
"""Of a token's log-probability, on average. Rounding in bfloat16 explains a few hundredths."""
BARREN_LOGS = 10


class RolloutState(TrainerCallback):
    """Puts the sampler and the time spent on rollouts into each checkpoint. It must run before that is sealed."""

    def __init__(self, reward: JudgeReward, sampler: TaskSampler | None) -> None:
        self.reward, self.sampler = reward, sampler
        self._earlier_wait = self._generating = 0.0
        self._at_step = {WAITING: 0.0, GENERATING: 0.0}
        reward.listeners.append(self._batch_judged)

    def spent(self) -> dict[str, float]:
        """Seconds up to the last finished step: the wait that ends in an outage belongs to no step."""
        return self._at_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        checkpoint = last_checkpoint(Path(args.output_dir))
        if checkpoint and (summary := read_summary(checkpoint)):  # Only the final weights were left of the run.
            self._earlier_wait = summary.judge_seconds or 0.0
        elif checkpoint:
            saved = json.loads(read_text(checkpoint / STATE))
            self._earlier_wait, self._generating = saved["judge_seconds"], saved.get("generation_seconds", 0.0)
            if self.sampler:
                self.sampler.state = saved["sampler"]
        self.on_step_end(args, state, control)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.monotonic() - self.reward.waited

    on_substep_end = on_step_begin  # A batch may be generated for any pass of a step.

    def _batch_judged(self, _: list[Rollout]) -> None:
        self._generating += time.monotonic() - self.reward.waited - self._began

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._at_step = {WAITING: self._earlier_wait + self.reward.waited, GENERATING: self._generating}

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            seconds = {"judge_seconds": self._at_step[WAITING], "generation_seconds": self._at_step[GENERATING]}
            saved = {"version": 1, **seconds, "sampler": self.sampler and self.sampler.state}
            write_atomic(Path(args.output_dir) / f"checkpoint-{state.global_step}" / STATE, json.dumps(saved))


class SampleTable(TrainerCallback):
    """A table of answers, from the latest batch's best to its worst, for wandb and TensorBoard."""

    def __init__(self, reward: JudgeReward, tensorboard: Any) -> None:
        self.tensorboard, self._rows = tensorboard, list[list[Any]]()
        reward.listeners.append(self._pick)

    def _pick(self, batch: list[Rollout]) -> None:
        ranked = sorted(batch, key=lambda r: (r.reward is None, -(r.reward or 0.0)))
        picks = [ranked[i] for i in sorted({round(n * (len(ranked) - 1) / (SAMPLES - 1)) for n in range(SAMPLES)})]
        self._rows = [_cells(rollout) for rollout in picks]

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rows, self._rows = self._rows, []
        if not (rows and state.is_world_process_zero):
            return
        if "wandb" in args.report_to:
            import wandb

            wandb.log({"samples": wandb.Table(list(COLUMNS), rows), "train/global_step": state.global_step})
        if self.tensorboard is not None:
            cells = (
                "".join(f"<td><pre>{html.escape(str(cell))}</pre></td>" for cell in row) for row in [COLUMNS, *rows]
            )
            table = "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"
            self.tensorboard.tb_writer.add_text("samples", table, state.global_step)


def _cells(rollout: Rollout) -> list[Any]:
    verdict, reply = rollout.verdict, rollout.completion[-SAMPLE_CHARS:]
    return [rollout.task, verdict.status.value, rollout.reward, verdict.speedup, verdict.message, reply]


class HealthWarnings(TrainerCallback):
    """Warns, once each, of the two ways in which a run goes on and learns nothing."""

    def __init__(self) -> None:
        self._barren, self._told_gap = 0, False

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if not state.is_world_process_zero:
            return
        if (gap := logs.get("sampling/sampling_logp_difference/mean") or 0) > MAX_GAP and not self._told_gap:
            self._told_gap = True
            say(
                f"warning: vLLM's log-probabilities are {gap:.2f} a token from the trainer's: it may hold other weights"
            )
        if (equal := logs.get("judge/equal_groups")) is not None and self._barren < BARREN_LOGS:
            self._barren = self._barren + 1 if equal == 1 else 0
            if self._barren == BARREN_LOGS:
                first = "give it harder tasks" if (logs.get("judge/correct") or 0) > 0.5 else "run SFT first"
                say(
                    f"warning: every group had equal rewards in the last {BARREN_LOGS} logs, so nothing is learned: "
                    f"{first}, raise the temperature, or set sampler: pass_rate"
                )
